"""Today's publisher with the readers of release 0.1.0, and the reverse.

The archive has that release's `malus.stream` and example readers, from `git archive`.
"""

import json
import os
import sys
import zipfile
from pathlib import Path

import pytest

import malus
from malus.errors import StreamError
from tests.stream.support import intact, python, running, wait_until
from tests.stream.test_plain_readers import node_reader
from tests.support.running import streaming

ARCHIVE = Path(__file__).parents[1] / "fixtures" / "stream-0.1.0.zip"
SOURCE = {"type": "simulated_dofp", "width": 64, "height": 48, "fps": 50, "noise": False}
IMPORT_RELEASE = f"""
import json, sys
sys.path.insert(0, {str(ARCHIVE)!r})
import malus
assert ".zip" in malus.__file__
"""
SUBSCRIBER_SCRIPT = """
print(json.dumps(list(malus.Control(sys.argv[1]).describe()["planes"])))
for every_frame in (False, True):
    for shared in (False, True):
        with malus.Subscriber(sys.argv[1], None, 20, every_frame, shared_memory=shared) as frames:
            frame = [next(frames) for _ in range(8)][-1]
            print(json.dumps({name: array.tobytes().hex() for name, array in frame.items()}))
try:
    malus.Control(sys.argv[1]).statistics()
except malus.MalusError as error:
    print(json.dumps(str(error)))
"""
PUBLISHER_SCRIPT = """
from malus.stream.publisher import Publisher
from tests.stream.support import ANY_PORT, PLANES, publish
with Publisher(ANY_PORT, PLANES, commands={"statistics": dict}) as publisher:
    print(publisher.endpoint)
    while True:
        publish(publisher, dropped={"busy": int(input())})
"""


@pytest.fixture
def served_frame(tmp_path):
    """A pipeline that also has a raw subscriber, and its frame, which never changes."""
    with (
        streaming(tmp_path, source=SOURCE, outputs="s0,dolp,saturated") as (pipeline, frames),
        malus.Subscriber(pipeline.publisher.endpoint, "raw", 20) as raw_frames,
    ):
        assert next(raw_frames)["raw"].dtype == "uint8"
        yield pipeline.publisher, next(frames)


def test_released_subscriber_gets_the_maps_and_no_raw_frame(served_frame):
    publisher, frame = served_frame
    with python(IMPORT_RELEASE + SUBSCRIBER_SCRIPT, publisher.endpoint) as process:
        names, *received, refusal = map(json.loads, process.stdout)
    assert names == list(frame)
    assert received == [{name: array.tobytes().hex() for name, array in frame.items()}] * 4
    assert "with a current Malus" in refusal


@pytest.mark.parametrize("script", ["read_stream.py", "read_stream.cjs"])
def test_released_example_readers_get_the_maps_and_no_raw_frame(served_frame, tmp_path, script):
    publisher, frame = served_frame
    interpreter = node_reader()[:1] if script.endswith("js") else [sys.executable, "-u"]
    with zipfile.ZipFile(ARCHIVE) as archive:
        path = archive.extract(f"examples/{script}", tmp_path)
    module_paths = [str(ARCHIVE.parents[2] / "node_modules"), os.environ.get("NODE_PATH", "")]
    environment = os.environ | {"NODE_PATH": os.pathsep.join(module_paths)}
    with running(*interpreter, path, publisher.pub_endpoint, env=environment) as process:
        lines = [process.stdout.readline().split() for _ in range(9)]
    assert [line[1:3] for line in lines] == [[name, "48x64"] for name in frame] * 3
    assert float(lines[0][3]) == pytest.approx(frame["s0"].mean(dtype=float))


def test_released_publisher_serves_frames_and_new_options_are_refused():
    with python(IMPORT_RELEASE + PUBLISHER_SCRIPT) as process:
        endpoint = process.stdout.readline().strip()
        for options in ({"step": 2}, {"region": (0, 0, 1, 1)}, {"max_fps": 1}, {"outputs": "raw"}):
            with pytest.raises(StreamError, match=r"does not support .* Upgrade"):
                next(malus.Subscriber(endpoint, timeout=20, **options))
        assert malus.Control(endpoint).statistics() == {}
        with malus.Subscriber(endpoint, timeout=20, every_frame=True) as frames:
            wait_until(lambda: malus.Control(endpoint).describe()["statistics"]["subscribers"])
            print("5\n7", file=process.stdin, flush=True)
            received = [next(frames), next(frames)]
    assert [(frame.lost, intact(frame)) for frame in received] == [(0, True), (2, True)]
