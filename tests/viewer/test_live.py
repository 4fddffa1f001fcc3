"""The window against real pipelines and publishers."""

import csv
import time
import weakref
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from PySide6.QtCore import Qt
from PySide6.QtTest import QTest

import malus
from malus.errors import InputError
from malus.pipeline.config import load_config
from malus.pipeline.live import Pipeline
from malus.stream.keys import make_keys
from malus.stream.publisher import Publisher
from malus.stream.wire import FrameInfo, Plane
from malus.viewer.trace import Box
from tests.support.running import ANY_PORT, serving, write_config
from tests.viewer.support import (
    choose,
    is_checked_grey,
    is_striped_red,
    patch,
    press,
    rows,
    screen,
    type_in,
    until,
)  # fmt: skip

PLANES = {name: Plane((40, 60), np.float32) for name in ("s0", "dolp", "aop")}


def source(kind="dofp"):
    return {"type": f"simulated_{kind}", "width": 160, "height": 120, "fps": 20}


@contextmanager
def running(folder, kind="dofp", **sections):
    sections |= {"source": source(kind), "recording": {"folder": str(folder)}}
    with Pipeline(load_config(write_config(folder, **sections))) as pipeline:
        yield pipeline, pipeline.publisher.endpoint


def send(window, publisher, maps, **info):
    """Until the window has it."""
    first = publisher.statistics()["published"]

    def shown():
        draft = publisher.reserve()
        for name, array in draft.arrays.items():
            array[...] = maps.get(name, 0)
        publisher.publish(draft, FrameInfo(frame_id=0, arrival_ns=time.time_ns(), **info))
        return window.board.shot and window.board.shot.number >= first

    until(shown)


def status(window, field):
    return window.status.fields[field].text()


def state(window):
    return window.status.state.text()


def test_a_camera_s_settings_are_changed_and_shown(view, tmp_path):
    with running(tmp_path) as (_, endpoint):
        window = view(endpoint)
        panel = window.instrument
        assert window.board.keys == ["s0", "dolp", "aop", "composite"]
        until(lambda: panel.exposure.isEnabled() and panel.exposure.value() == 5000)

        def settings():
            facts = window.board.shot.facts
            return [facts[key] for key in ("exposure_us", "gain_db", "rotate", "flip")]

        type_in(panel.exposure, "2000")
        type_in(panel.rotation, "30")
        press(window, "G", "Ctrl+F")
        until(lambda: settings() == [2000, 1, 30, "left-right"])
        assert is_checked_grey(patch(window, "s0", 1, 1, 10, 8))
        press(window, "]", "Ctrl+Right")
        until(lambda: settings() == [2520, 1, 25, "left-right"])
        type_in(panel.gain, "90")
        until(lambda: "0 to 48" in window.banner.text() and panel.gain.value() == 1)
        panel.gain.setFocus()
        panel.gain.stepBy(60)
        until(lambda: panel.gain.value() == 1)
        QTest.mouseClick(window.banner, Qt.LeftButton)
        assert not window.banner.isVisible()
        malus.Control(endpoint).set_transform(rotate=-12, flip="up-down")
        until(lambda: (panel.rotation.value(), panel.flip.currentText()) == (-12, "up-down"))
        assert "simulated DoFP camera, 160x120 on cpu" in status(window, "source")
        assert "fps" in status(window, "rate")
        assert status(window, "latency").endswith(" ms")


def test_maps_are_computed_while_they_are_shown_and_no_longer(view, tmp_path):
    with running(tmp_path, outputs=["s0", "dolp"]) as (pipeline, endpoint):
        window = view(endpoint)
        until(lambda: window.commands["Channels"].isVisible())
        assert list(pipeline.processor.outputs) == window.board.keys == ["s0", "dolp"]
        press(window, "3")
        window.board.draw()
        assert window.board.panels[0].note.text() == "waiting for i0, i45, i90, i135…"
        until(lambda: "i135" in window.board.shot.maps)
        behind_the_0_degree_polarizer = [
            patch(window, "channels", 10, 11, 16, 16, tile).mean() for tile in range(4)
        ]
        assert np.argmax(behind_the_0_degree_polarizer) == 0
        assert np.argmin(behind_the_0_degree_polarizer) == 2
        press(window, "1")
        until(lambda: list(window.board.shot.maps) == ["s0", "dolp"])
        choose(window, "dolp", "S1")
        until(lambda: list(window.board.shot.maps) == ["s0", "dolp", "s1"])
        window.close()
        assert list(pipeline.processor.outputs) == ["s0", "dolp"]


def test_the_overview_follows_outputs_that_someone_else_sets(view, tmp_path):
    with running(tmp_path) as (pipeline, endpoint):
        window = view(endpoint)
        until(lambda: window.feed.computable)
        malus.Control(endpoint).set_outputs(["s0", "s2"])
        until(lambda: window.board.keys == ["s0", "s2"] and not window.feed.busy)
        assert list(pipeline.processor.outputs) == ["s0", "s2"]


def test_recording_and_capture_outlast_the_window(view, tmp_path):
    with running(tmp_path, "mueller") as (pipeline, endpoint):
        window = view(endpoint)
        keys = ["intensity", "depolarization", "linear_retardance", "fast_axis"]
        assert window.board.keys == keys
        until(lambda: window.commands["Capture…"].isEnabled())
        press(window, "C")
        dialog = window.capture_dialog
        assert dialog.isVisible()
        dialog.average.setValue(2)
        QTest.keyClicks(dialog.name, "slide 12")
        QTest.keyClick(dialog.name, Qt.Key_Return)
        until(lambda: "Saved 2 frames" in window.banner.text())
        assert [malus.open_recording(path).name for path in tmp_path.glob("*.h5")] == ["slide 12"]
        for count in (1, 2):
            window.commands["Record"].trigger()
            until(lambda: "recorded" in status(window, "recording") and not window.feed.busy)
            assert window.commands["Record"].isChecked()
            if count == 1:
                window.commands["Record"].trigger()
                until(lambda: pipeline.storing is None and not status(window, "recording"))
        window.close()
        frames = pipeline.recordings()[1].frames
        until(lambda: pipeline.recordings()[1].frames > frames + 3)


def test_pause_holds_the_picture_and_a_snapshot_saves_it(view, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with running(tmp_path) as (pipeline, endpoint):
        window = view(endpoint)
        press(window, "N")
        until(lambda: len(window.regions.regions["A"].trace.readings()) > 2)
        press(window, "Space")
        number, before = window.board.shot.number, patch(window, "dolp", 0, 0, 160, 120)
        until(lambda: pipeline.statistics().published > number + 12)
        assert state(window) == "PAUSED"
        assert (patch(window, "dolp", 0, 0, 160, 120) == before).all()
        press(window, "S")
        until(lambda: "Saved" in window.banner.text())
        with Image.open(*tmp_path.glob("malus-*.png")) as picture:
            assert (np.array(picture)[100:300, :400, :3] == screen(window)[100:300, :400]).all()
        press(window, "Space")
        until(lambda: window.board.shot.number > number + 10)


def test_waiting_losing_and_regaining_the_publisher(view, tmp_path):
    with Publisher(ANY_PORT, PLANES) as publisher:
        config = write_config(tmp_path, source=source())
        with serving("run", config) as (process, endpoint):
            window = view(endpoint)
            until(lambda: window.commands["Channels"].isVisible())
            press(window, "3")
            until(lambda: "i0" in window.board.shot.maps)
            bright = patch(window, "channels", 0, 0, 160, 120).mean()
            process.kill()
        until(lambda: state(window) == "LOST")
        assert window.banner.isVisible() and endpoint in window.banner.text()
        assert patch(window, "channels", 0, 0, 160, 120).mean() < 0.7 * bright
        assert not window.commands["Record"].isEnabled()
        with running(tmp_path, stream={"endpoint": endpoint}):
            run = window.board.shot.facts["run"]
            until(lambda: window.board.shot.facts["run"] != run and "i0" in window.board.shot.maps)
            assert (state(window), window.board.keys) == ("LIVE", ["channels"])
            assert "is back" in window.banner.text()
        until(lambda: state(window) == "ENDED")
        with running(tmp_path, "mueller", stream={"endpoint": endpoint}):
            until(lambda: window.board.keys[0] == "intensity" and not window.feed.busy)
            assert "unknown" not in window.banner.text()
        window.close()
        window = view(publisher.endpoint, wait=False)
        until(lambda: state(window) == "NO FRAMES")
        window.close()
    window = view(endpoint, wait=False)
    assert state(window) == "WAITING"
    assert endpoint in window.board.placeholder.text()
    with Publisher(endpoint, PLANES) as publisher:
        send(window, publisher, {})
        assert not window.board.placeholder.isVisible()


def test_the_header_is_shown_and_tells_saturated_from_dark(view):
    s0, dolp = np.full((40, 60), 100.0), np.full((40, 60), np.nan)
    s0[:, 40:] = 1
    settings = {"min_signal": 5.0, "check_age_s": 3 * 3600.0, "temperature_change_c": -1.25}
    info = {"calibration": "0123456789abcdef", "calibrated": True, "dropped": {"busy": 3}}
    info["dark_applied"] = True
    with Publisher(ANY_PORT, PLANES) as publisher:
        window = view(publisher.endpoint, wait=False)
        send(window, publisher, {"s0": s0, "dolp": dolp}, saturated=1600, settings=settings, **info)
        assert is_striped_red(patch(window, "dolp", 2, 2, 25, 38))
        assert is_checked_grey(patch(window, "dolp", 42, 2, 58, 38))
        assert rows(window.probe.table)["saturated"] == ["true"]
        assert status(window, "calibration").startswith(
            "calibration 01234567, checked 3 h ago, -1.2"
        )
        assert (status(window, "dropped"), status(window, "saturated")) == (
            "3 dropped (busy)",
            "1,600 saturated",
        )
        assert not status(window, "dark")
        send(window, publisher, {})
        until(lambda: status(window, "calibration") == "uncalibrated")
        assert status(window, "dark") == "dark left out"
        assert not window.instrument.exposure.isEnabled()


def test_another_program_s_stream_is_shown_as_text_and_images(view, tmp_path):
    name = "=<b>phase</b>"
    planes = {
        "list": Plane((7,), np.float32),
        name: Plane((40, 60), np.float32, "rad", (5, 5), "no such map"),
        "mueller": Plane((40, 60), np.float32),
        "stack": Plane((99, 40, 60), np.float32),
        "small": Plane((4, 6), np.float32),
    }

    def refuse(_):
        raise InputError("control needs a key")

    about = {"source": "<img src=x>", "controls": ["statistics", "adjust"], "computable": 3}
    with Publisher(ANY_PORT, planes, description=about, commands={"statistics": refuse}) as sender:
        window = view(sender.endpoint, wait=False)
        send(window, sender, {name: 2}, settings={"rotate": "much", "min_signal": float("nan")})
        assert window.board.keys == [name]
        until(lambda: "needs a key" in window.instrument.toolTip())
        assert not window.instrument.exposure.isEnabled()
        assert window.status.fields["source"].textFormat() == Qt.PlainText
        assert "&lt;img" in window.status.fields["source"].toolTip()
        press(window, "N")
        until(lambda: rows(window.regions.table))
        window.regions.save(path := tmp_path / "trace.csv")
        window.close()
    row = next(csv.DictReader(path.read_text("utf-8").splitlines()))
    assert (row["output"], row["mean"]) == (f"'{name}", "2")


def test_only_the_named_outputs_are_received(view, tmp_path):
    with running(tmp_path) as (_, endpoint):
        window = view(endpoint, outputs=["dolp"])
        until(lambda: window.feed.controls)
        assert list(window.board.views) == ["dolp"]
        with pytest.raises(InputError, match="Did you mean 'dolp'"):
            view(endpoint, outputs=["dopl"])


def test_a_key_gives_control_until_it_is_revoked(view, tmp_path):
    key = make_keys(tmp_path / "keys", "laptop")
    with running(tmp_path, stream={"keys": "keys"}) as (_, endpoint):
        window = view(endpoint, key=key)
        until(window.instrument.rotation.isEnabled)
        press(window, "Ctrl+Left")
        until(lambda: window.board.shot.facts["rotate"] == 5)
        key.with_suffix(".public").unlink()
        until(lambda: not window.instrument.rotation.isEnabled())
        assert "key" in window.instrument.toolTip()


def test_frames_are_let_go_and_a_frozen_window_holds_nothing_up(view, tmp_path):
    with running(tmp_path) as (pipeline, endpoint):
        window, seen = view(endpoint), []
        window.feed.arrived.connect(lambda shot: seen.append(weakref.ref(shot)))
        press(window, "N")
        until(lambda: len(seen) > 15)
        assert sum(shot() is not None for shot in seen) <= 2
        number, deadline = window.board.shot.number, time.monotonic() + 30
        while pipeline.statistics().published < number + 20:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        count = len(seen)
        until(lambda: window.board.shot.number >= number + 19)
        assert len(seen) - count <= 3


def test_the_numbers_catch_up_with_the_last_picture_of_a_burst(view):
    with Publisher(ANY_PORT, PLANES) as publisher:
        window = view(publisher.endpoint, wait=False)
        send(window, publisher, {"s0": 10})
        press(window, "N")
        until(lambda: rows(window.regions.table))
        last = window.board.shot
    until(lambda: state(window) == "ENDED")
    for number, value in enumerate((20, 30, 400), last.number + 1):
        maps = {name: np.full((40, 60), value, np.float32) for name in PLANES}
        window.feed.arrived.emit(replace(last, maps=maps, number=number))
    until(lambda: rows(window.probe.table)["s0"] == ["400.0"], 5)
    until(lambda: rows(window.regions.table)["s0"][0] == "400.0", 5)
    assert window.board.panels[0].look.levels == (0, 400)


def test_a_region_stays_in_a_frame_that_shrinks(view):
    with Publisher(ANY_PORT, PLANES) as publisher:
        window = view(endpoint := publisher.endpoint, wait=False)
        send(window, publisher, {})
        window.regions.add(Box(45, 5, 10, 30))
    until(lambda: state(window) == "ENDED")
    with Publisher(endpoint, {"s0": Plane((20, 30), np.float32)}) as publisher:
        while window.board.shot.size != (20, 30):
            send(window, publisher, {"s0": 50})
        until(lambda: rows(window.regions.table) == {"s0": ["50.0", "0.0000", "200"]}, 5)
    assert window.regions.regions["A"].box == (20, 0, 10, 20)


def test_two_frames_make_no_drawn_rate_and_a_rotation_is_not_cut_short(view):
    with Publisher(ANY_PORT, PLANES) as publisher:
        window = view(publisher.endpoint, wait=False)
        send(window, publisher, {}, settings={"rotate": 450.0})
        until(lambda: window.instrument.rotation.value() == 90, 5)
        shot = window.board.shot
        for number in (1, 2):
            facts = {**shot.facts, "run": "another", "arrival_ns": number * 10**8}
            window.status.count(replace(shot, number=number, facts=facts))
        window.status.refresh(shot, paused=False)
        assert status(window, "rate") == "10.0 fps"
