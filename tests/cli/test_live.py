import json
import os
import signal
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest

import malus
from tests.support.gentl import VIKY
from tests.support.running import MALUS, assert_refused, command, serving, write_config

SMALL = {"type": "simulated_dofp", "width": 64, "height": 48}
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")


def test_real_frames_reach_another_process_as_process_computes_them(data, tmp_path):
    pattern = data / "mosaics" / "mono_*.png"
    source = {"type": "files", "path": str(pattern), "fps": 20}
    config = write_config(tmp_path, source=source, stream={"wait_for_subscribers": 1})
    with serving("run", config) as (process, endpoint):
        with malus.Subscriber(endpoint, timeout=30, every_frame=True) as subscriber:
            frames = list(subscriber)
        assert process.wait(10) == 0
        assert "3 frames acquired, 3 published, 0 dropped" in process.stdout.read()
    assert command("process", pattern, "-o", tmp_path / "maps.npz").returncode == 0
    with np.load(tmp_path / "maps.npz") as saved:
        for name in ("s0", "dolp", "aop"):
            np.testing.assert_array_equal([frame[name] for frame in frames], saved[name])


@pytest.mark.parametrize(
    ("instrument", "name", "shape"),
    [("dofp", "aop", (2048, 2448)), ("mueller", "fast_axis", (388, 516))],
)
def test_the_demos(instrument, name, shape):
    with serving("demo", instrument) as (process, endpoint):
        with malus.Subscriber(endpoint, outputs=[name], timeout=10) as subscriber:
            angles = next(iter(subscriber))[name]
        described = command("info", endpoint).stdout
        assert any(" fps | latency " in line for line in process.stderr)
        process.terminate()
        assert process.wait(10) == 0 or os.name != "posix"
    assert angles.shape == shape
    assert np.isfinite(angles).mean() > 0.99
    assert f"{shape} float32 deg" in described
    assert "pub endpoint:" in described


@posix
@pytest.mark.parametrize(
    ("name", "waiting_for"), [("SIGINT", 0), ("SIGINT", 2), ("SIGTERM", 0), ("SIGTERM", 2)]
)
def test_a_signal_stops_it_cleanly(tmp_path, name, waiting_for):
    config = write_config(tmp_path, source=SMALL, stream={"wait_for_subscribers": waiting_for})
    with (
        serving("run", config) as (process, endpoint),
        malus.Subscriber(endpoint, every_frame=True),
    ):
        time.sleep(0.3)
        process.send_signal(signal.Signals[name])
        assert process.wait(2) == 0
        assert "Traceback" not in process.stderr.read()


@posix
@pytest.mark.parametrize("nohup", [False, True])
def test_closing_the_terminal_finishes_a_recording_unless_under_nohup(tmp_path, nohup):
    config = write_config(tmp_path, source=SMALL | {"fps": 5})
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN if nohup else signal.SIG_DFL)
    try:
        with serving("run", config, "--record", tmp_path / "a.h5") as (process, _):
            process.send_signal(signal.SIGHUP)
            if nohup:
                assert any(" fps " in line for line in process.stderr)
                process.terminate()
            assert process.wait(10) == 0
    finally:
        signal.signal(signal.SIGHUP, before)
    assert not malus.open_recording(tmp_path / "a.h5").flaws


@posix
@pytest.mark.parametrize("every_frame", [False, True])
def test_a_limit_on_the_size_of_files_only_costs_the_shared_memory(tmp_path, every_frame):
    import resource

    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (8192, 8192))
    with (
        serving("run", write_config(tmp_path, source=SMALL), preexec_fn=limit) as (_, endpoint),
        malus.Subscriber(endpoint, timeout=10, every_frame=every_frame) as frames,
    ):
        assert next(frames)["s0"].std() > 0


@posix
def test_a_terminal_shows_a_warning_above_the_status_line(tmp_path):
    import pty
    import resource

    arguments = ["run", write_config(tmp_path, source=SMALL), "--headless", "--record", "a.h5"]
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (900_000, 900_000))
    screen, terminal = pty.openpty()
    options = {"cwd": tmp_path, "env": os.environ | {"TERM": "xterm", "COLUMNS": "200"}}
    options |= {"stdout": terminal, "stderr": terminal, "preexec_fn": limit}
    with subprocess.Popen([*MALUS, *arguments], **options) as run, os.fdopen(screen, "rb") as shown:
        os.close(terminal)
        try:
            line = next(line for line in shown if b"what was written is kept" in line)
        finally:
            run.kill()
    left_after_erasing = line.rpartition(b"\x1b[2K")[2]
    assert left_after_erasing.startswith(b"a.h5: can't be written")


def test_mistakes_are_short(tmp_path):
    config = write_config(tmp_path, source=SMALL)
    with serving("run", config) as (_, endpoint):
        assert_refused(command("run", config, "--bind", endpoint), endpoint, "in use")
    assert_refused(command("run", config, "--bind", "tcp://*:5555"), "allow_remote")
    assert_refused(command("run", config, "--bind", "5555"), "--bind")
    assert_refused(command("run", config, "--outputs", "retardance"), "unknown output")
    assert_refused(command("run", write_config(tmp_path)), "config.yaml", "source")
    assert_refused(command("info", endpoint), "no answer")


def test_devices(monkeypatch, tmp_path):
    monkeypatch.delenv("GENICAM_GENTL64_PATH", raising=False)
    assert "GENICAM_GENTL64_PATH" in command("devices").stdout
    assert json.loads(command("devices", "--json").stdout) == []
    cameras = json.loads(command("devices", "--json", "--producer", VIKY).stdout)
    assert cameras[0]["serial"] in command("devices", "--producer", VIKY).stdout
    assert_refused(command("devices", "--producer", tmp_path / "none.cti"), "none.cti")


def test_calibrate_dark(tmp_path):
    config = write_config(tmp_path, source=SMALL | {"exposure_us": 0})
    assert command("calibrate", "dark", config, "--frames", 4, cwd=tmp_path).returncode == 0
    assert "exposure_us:" in command("info", tmp_path / "dark.h5").stdout
    assert_refused(command("calibrate", "dark", config, cwd=tmp_path), "exists")


@pytest.mark.parametrize(
    ("arguments", "needless"),
    [
        (["-c", "from malus import Subscriber"], {"typer"}),
        (["-m", "malus", "--help"], {"numpy", "zmq"}),
    ],
)
def test_starting_loads_nothing_heavy(arguments, needless):
    heavy = {"cv2", "llvmlite", "h5py", "pydantic", "scipy", "matplotlib", "harvesters", "cupy"}
    heavy |= {"torch", "onnxruntime", "PySide6", "rich", "yaml"}
    python = [sys.executable, "-X", "importtime", *arguments]
    lines = subprocess.run(python, capture_output=True, text=True, check=True).stderr.splitlines()
    loaded = {line.split()[-1].split(".")[0] for line in lines}
    assert "malus" in loaded
    assert not loaded & (heavy | needless)


@posix
@pytest.mark.parametrize(
    "moment",
    [
        "sys.addaudithook(lambda _, about: about[:1] == ('typer',) and hit())",
        "import typer.main; typer.main.get_command = lambda app: hit()",
    ],
    ids=["importing", "building the commands"],
)
def test_ctrl_c_at_the_very_start_gives_no_traceback(moment):
    code = f"import runpy, signal, sys; hit = lambda: signal.raise_signal(2); {moment}"
    code += "; runpy.run_module('malus', run_name='__main__')"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode in (130, -signal.SIGINT), result.stderr) == (True, "")


HANGING_DISK = """
import pathlib, sys, time
if "writer" in sys.orig_argv[-1]:
    from malus.storage.appending import Appender

    def add(*arguments, add=Appender.add):
        while pathlib.Path("hang").exists():
            pathlib.Path("hanging").touch()
            time.sleep(0.02)
        add(*arguments)

    Appender.add = add
"""


@posix
def test_a_stop_leaves_a_hung_disk_to_the_writer_which_loses_nothing(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(HANGING_DISK)
    (tmp_path / "hang").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), os.pathsep)
    config = write_config(tmp_path, source=SMALL | {"fps": 20})
    with serving("run", config, "--record", "a.h5", cwd=tmp_path) as (process, endpoint):
        try:
            while malus.Control(endpoint, timeout=30).statistics()["published"] < 5:
                time.sleep(0.05)
            process.send_signal(signal.SIGINT)
            assert process.wait(20) == 1  # Unhurried, it would wait for 30 s.
            assert (tmp_path / "hanging").exists()
        finally:
            (tmp_path / "hang").unlink()
        assert "a.h5: the disk doesn't answer" in process.stderr.read()  # Until the writer ends.
        acquired = int(process.stdout.read().split()[0])
    recording = malus.open_recording(tmp_path / "a.h5")
    assert len(recording) == acquired >= 5
    assert recording.lost.keys() <= {"overrun"}
    assert "interrupted" not in recording.flaws
