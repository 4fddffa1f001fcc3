import json
import subprocess
import sys

import malus
from tests.support.running import assert_refused, command, serving, write_config

SOURCE = {"type": "simulated_dofp", "width": 64, "height": 48, "fps": 20}


def test_a_pipeline_is_driven_from_the_command_line_with_a_key(tmp_path):
    assert "lab.secret" in command("keys", tmp_path / "keys", "--client", "lab").stdout
    config = write_config(tmp_path, source=SOURCE, stream={"keys": "keys"})
    with serving("run", config) as (_, endpoint):

        def control(*words):
            key = tmp_path / "keys" / "lab.secret"
            return command("control", "--endpoint", endpoint, "--key", key, *words)

        def answer(*words):
            result = control(*words)
            assert result.returncode == 0, result.stderr
            return json.loads(result.stdout or "null")

        answer("adjust", "--exposure-us", 1000, "--gain-db", 2)
        answer("transform", "--rotate", -30, "--flip", 0)
        answer("outputs", "s1,s2", "dolp")
        assert answer("describe")["planes"]["s2"]["dtype"] == "float32"
        with malus.Subscriber(endpoint, timeout=20) as frames:
            frame = next(frames)
        path = answer("start-recording", "--maps", "s1")["path"]
        assert answer("statistics")["recording"]["path"] == path
        assert answer("stop-recording")["frames"] == len(malus.open_recording(path)) > 0
        saved = answer("capture", "--name", "A 1", "--average", 2, "--meta", "note=a=b")
        twice = ("--meta", "a=1", "--meta", "a=2")
        assert_refused(control("capture", "--name", "A", *twice), "each key once")
        assert_refused(control("outputs", "dlop"), "Did you mean 'dolp'")
        (tmp_path / "keys" / "lab.public").unlink()
        assert_refused(control("statistics"), "refused this key")
    assert (frame.exposure_us, frame.gain_db, list(frame)) == (1000, 2, ["s1", "s2", "dolp"])
    assert (frame.settings["rotate"], frame.settings["flip"]) == (-30, 0)
    assert malus.open_recording(saved["path"]).meta == {"note": "a=b"}
    silent = command("control", "--endpoint", endpoint, "--timeout", 0.1, "statistics")
    assert_refused(silent, "no answer")


def test_the_client_imports_nothing_heavy():
    code = "import sys, malus; malus.Control(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"pydantic", "llvmlite", "h5py", "cv2", "typer", "asyncio"}.isdisjoint(loaded)
