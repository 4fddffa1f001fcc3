"""Configs, pipelines and the command, as tests use them."""

import subprocess
import sys
import time
from contextlib import contextmanager
from subprocess import PIPE

import numpy as np
import pytest
import yaml

import malus
from malus.acquisition.simulated.sensor import VARIATIONS
from malus.pipeline.config import load_config
from malus.pipeline.live import Pipeline

ANY_PORT = "tcp://127.0.0.1:*"
MALUS = [sys.executable, "-m", "malus"]


@pytest.fixture
def no_overruns(monkeypatch):
    """A simulated instrument keeps its frames however long a busy machine stalls."""
    monkeypatch.setattr("malus.acquisition.simulated.sensor._BUFFERED_FRAMES", 10**6)


def write_config(folder, **sections):
    sections["stream"] = {"endpoint": ANY_PORT} | sections.get("stream", {})
    path = folder / "config.yaml"
    path.write_text(yaml.safe_dump({"device": "cpu"} | sections), encoding="utf-8")
    return path


@contextmanager
def streaming(folder, **sections):
    """A running pipeline, and a subscriber that gets every frame from the first."""
    config = load_config(write_config(folder, stream={"wait_for_subscribers": 1}, **sections))
    with (
        Pipeline(config) as pipeline,
        malus.Subscriber(pipeline.publisher.endpoint, timeout=20, every_frame=True) as frames,
    ):
        yield pipeline, frames


def read_past_change(frames, frame_count=4):
    """Return the frames up to the `frame_count`-th one that arrives at the pipeline from now on.

    Sequence numbers would not do: a busy pipeline holds several frames from before a change.
    """
    changed_at_ns, seen = time.time_ns(), []
    while len(seen) < frame_count or seen[-frame_count].arrival_ns <= changed_at_ns:
        seen.append(next(frames))
    return seen


def simulated_frames(config):
    """The frames that a simulated source repeats, by their id modulo their number."""
    source, frames = config.source.open(), {}
    while len(frames) < VARIATIONS:
        raw = np.empty(source.info.shape, source.info.dtype)
        frames[source.read(raw, 10).frame_id % VARIATIONS] = raw
    return frames


def command(*arguments, cwd=None):
    return subprocess.run([*MALUS, *map(str, arguments)], capture_output=True, text=True, cwd=cwd)


def assert_refused(result, *words):
    assert result.returncode == 1, result.stderr
    assert len(result.stderr.splitlines()) <= 2, result.stderr
    for word in words:
        assert word in result.stderr


@contextmanager
def serving(*arguments, headless=True, **options):
    """The command in another process, and the endpoint that it announces."""
    words = [*MALUS, *map(str, arguments), *["--headless"] * headless, "--bind", ANY_PORT]
    with subprocess.Popen(words, stdout=PIPE, stderr=PIPE, text=True, **options) as process:
        try:
            endpoint = next((line.split()[-1] for line in process.stdout if "tcp://" in line), None)
            assert endpoint, process.stderr.read()
            yield process, endpoint
        finally:
            process.kill()
