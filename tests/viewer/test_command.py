import numpy as np
import pytest
from PIL import Image

from malus.stream.subscriber import describe
from tests.support.running import assert_refused, command, serving, write_config
from tests.viewer.support import saved, until

SOURCE = {"type": "simulated_dofp", "width": 160, "height": 120, "fps": 20}


@pytest.fixture
def no_display(monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.usefixtures("no_display")
def test_a_snapshot_of_a_stream_needs_no_display(tmp_path):
    path = tmp_path / "window.png"
    with serving("run", write_config(tmp_path, source=SOURCE)) as (_, endpoint):
        result = command("view", endpoint, "--snapshot", path)
    assert (result.returncode, result.stderr) == (0, "")
    with Image.open(path) as picture:
        pixels = np.array(picture.convert("RGB")).astype(int)
    assert (np.ptp(pixels, axis=2) > 100).mean() > 0.1


def test_mistakes_are_refused_in_a_line(tmp_path):
    path, picture = saved(tmp_path, s0=np.ones((8, 8))), tmp_path / "old.png"
    picture.write_bytes(b"mine")
    assert_refused(command("view", path, "--snapshot", picture), "exists already")
    assert picture.read_bytes() == b"mine"
    assert_refused(command("view", tmp_path / "run.h5"), "no such file")


@pytest.mark.skipif("sys.platform != 'linux'", reason="other systems always have a display")
@pytest.mark.usefixtures("no_display")
def test_without_a_display_a_run_says_so_and_goes_on(tmp_path):
    assert_refused(command("view", tmp_path / "maps.npz"), "no display")
    result = command("run", write_config(tmp_path, source=SOURCE), "--seconds", 0.7)
    assert result.returncode == 0
    assert result.stderr.count("no display") == 1


def test_a_run_opens_the_viewer_and_closes_it(tmp_path, monkeypatch):
    monkeypatch.setenv("DISPLAY", "unused, as Qt is offscreen")
    config = write_config(tmp_path, source=SOURCE)
    with serving("run", config, headless=False) as (process, endpoint):
        try:
            until(lambda: describe(endpoint, 20)["statistics"]["subscribers"] == 1, 60)
        finally:
            process.terminate()
        # The viewer has these pipes too, so they end only once it has.
        _, errors = process.communicate(timeout=30)
    assert "Traceback" not in errors


def test_the_viewer_is_not_the_subscriber_that_a_run_waits_for(tmp_path, monkeypatch):
    from malus.cli import live
    from malus.pipeline.config import load_config

    opened = []
    monkeypatch.setattr("malus.cli.view._has_display", lambda: opened.append(True))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    for wanted in (1, 0):
        path = write_config(tmp_path, source=SOURCE, stream={"wait_for_subscribers": wanted})
        live._serve(load_config(path), 0.5, None, False, headless=False)
        assert bool(opened) == (not wanted)


@pytest.mark.skipif("sys.platform != 'linux'", reason="other systems always have a display")
@pytest.mark.usefixtures("no_display")
def test_a_display_that_does_not_open_is_an_error_and_no_crash(tmp_path, monkeypatch):
    monkeypatch.setenv("DISPLAY", "no display's name")
    result = command("view", saved(tmp_path, s0=np.ones((8, 8))))
    assert result.returncode == 1
    assert "DISPLAY" in result.stderr.splitlines()[-1]
    assert "Reinstalling" not in result.stderr
