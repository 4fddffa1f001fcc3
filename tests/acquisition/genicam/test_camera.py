import gc
import signal
import threading
import time
import weakref
from contextlib import closing

import numpy as np
import pytest

from malus.acquisition.genicam import camera as camera_module
from malus.acquisition.genicam.library import harvesters
from malus.acquisition.genicam.settings import CameraSettings
from malus.acquisition.genicam.stream import BUFFERS
from malus.errors import DeviceError, InputError
from tests.support.gentl import NOT_AVAILABLE, VIKY, pack, read
from tests.support.gentl_description import Feature

NOISE = np.random.default_rng(0).integers(0, 4096, (12, 16))


def viky():
    region = {"width": 200, "height": 120}
    return closing(CameraSettings(producer=VIKY, serial="2", fps=100, region=region).open())


def nothing_within(camera, timeout_s):
    return camera.read(np.empty(camera.info.shape, camera.info.dtype), timeout_s) is None


def step(camera):
    assert camera.trigger()
    return read(camera)


def test_reads_a_producer_that_is_not_ours():
    with viky() as camera:
        assert (camera.info.shape, camera.info.dtype, camera.info.live) == ((120, 200), "u1", True)
        assert camera.info.details["pixel_format"] == "Mono8"  # It starts in RGBa8.
        assert camera.info.details["producer"] == str(VIKY.resolve())
        frames, captures = zip(*(read(camera) for _ in range(5)), strict=True)
        assert captures[0].frame_id == 0
        assert captures[-1].frame_id == 4 + sum(camera.lost.values())
        assert (captures[0].saturation, captures[0].camera_timestamp_ns) == (255, None)
        assert not np.array_equal(frames[0], frames[-1])  # A ball moves.
        with pytest.raises(InputError, match=r"frames are uint8 \(120, 200\)"):
            camera.read(np.empty((120, 200), np.uint16), 1)
        with pytest.raises(DeviceError, match="trigger: software"):
            camera.trigger()


def test_frames_that_found_no_buffer_are_counted():
    with viky() as camera:
        time.sleep(0.4)
        last = [read(camera)[1] for _ in range(BUFFERS + 3)][-1]
        assert camera.lost["missing"] == last.frame_id - BUFFERS - 2 > 0


def test_a_frame_outlives_its_buffer_and_the_camera():
    with viky() as camera:
        frame = read(camera)[0]
        kept = frame.copy()
        for _ in range(2 * BUFFERS):
            read(camera)
    np.testing.assert_array_equal(frame, kept)
    with pytest.raises(EOFError):
        read(camera)


def test_ctrl_c_still_reaches_the_program():
    before = signal.getsignal(signal.SIGINT)
    with viky():
        assert signal.getsignal(signal.SIGINT) is before


@pytest.mark.parametrize("stream_info", [{}, {"NUM_AWAIT_DELIVERY": NOT_AVAILABLE}])
def test_a_software_trigger_gives_one_frame_and_waiting_ends(camera_rig, stream_info):
    camera_rig.stream_info = stream_info
    camera = camera_rig.open(trigger="software")
    assert nothing_within(camera, 0)
    assert [step(camera)[1].frame_id for _ in range(3)] == [0, 1, 2]
    start = time.monotonic()
    assert nothing_within(camera, 0.1)
    assert 0.1 <= time.monotonic() - start < 2


def test_waiting_leaves_the_interpreter_to_other_threads(camera_rig, monkeypatch):
    camera = camera_rig.open(trigger="software")
    waits = []  # In these, harvesters holds the GIL.
    fetch = harvesters.ImageAcquirer.try_fetch
    monkeypatch.setattr(
        harvesters.ImageAcquirer, "try_fetch", lambda *a, **k: waits.append(1) or fetch(*a, **k)
    )
    timer = threading.Timer(0.2, camera.trigger)
    timer.start()
    read(camera)
    timer.join()
    assert len(waits) == 1


def test_bad_frames_are_counted_by_cause_and_their_buffers_come_back(camera_rig):
    camera_rig.show(NOISE, "Mono12p")
    camera_rig.padding = 3
    camera = camera_rig.open(trigger="software")
    step(camera)
    faults = ["incomplete", "short", "missing", {"DELIVERED_IMAGEHEIGHT": 11}] * (BUFFERS + 1)
    camera_rig.faults += faults
    for left in reversed(range(len(faults))):
        camera.trigger()
        while len(camera_rig.faults) > left:
            assert nothing_within(camera, 0)
    frame, capture = step(camera)
    np.testing.assert_array_equal(frame, pack(NOISE, "Mono12p"))
    assert camera.lost == {"incomplete": 9, "short": 18, "missing": 9}
    assert capture.frame_id == 37


def test_endless_incomplete_frames_do_not_hold_up_the_time_out(camera_rig):
    camera_rig.buffer_info["IS_INCOMPLETE"] = True
    camera = camera_rig.open()
    assert nothing_within(camera, 0.2)
    assert set(camera.lost) == {"incomplete"}


def test_frames_that_are_not_what_was_asked_for_are_errors_that_leak_no_buffer(camera_rig):
    camera = camera_rig.open(trigger="software")
    for fault, message in BUFFERS * [
        ({"PIXELFORMAT": 0x8220020F}, "sends pixel format 0x8220020f"),
        ({"WIDTH": 20}, "set to 24x16 pixels but sends 20x16"),
        ({"PAYLOADTYPE": 10}, "payload type 10"),
    ]:
        camera_rig.faults.append(fault)
        with pytest.raises(DeviceError, match=message):
            step(camera)
    assert step(camera)[0][0, 5] == 5


def test_honours_offset_and_byte_order_and_needs_nothing_optional(camera_rig):
    camera_rig.show(NOISE.astype(np.uint16).byteswap(), "Mono12")
    unknown = ["FRAMEID", "TIMESTAMP_NS", "TIMESTAMP", "WIDTH", "XPADDING", "SIZE_FILLED"]
    camera_rig.buffer_info = {"IMAGEOFFSET": 13, "PIXEL_ENDIANNESS": 2}
    camera_rig.buffer_info |= dict.fromkeys(unknown, NOT_AVAILABLE)
    frame, capture = read(camera_rig.open())
    np.testing.assert_array_equal(frame, NOISE)
    assert capture.camera_timestamp_ns is None


def test_ids_and_timestamps_come_from_the_buffers(camera_rig):
    camera = camera_rig.open(trigger="software")
    camera_rig.faults += [{"FRAMEID": n, "TIMESTAMP_NS": 10 * n} for n in (65534, 65535, 1, 3)]
    captures = [step(camera)[1] for _ in range(4)]
    assert [capture.frame_id for capture in captures] == [0, 1, 2, 4]
    assert captures[-1].camera_timestamp_ns == 30
    assert camera.lost == {"missing": 1}


def test_chunks_give_the_trigger_count_and_the_lines(camera_rig):
    camera_rig.fit(
        ChunkModeActive=Feature(False),
        ChunkSelector=Feature("Image", ("Image", "CounterValue", "LineStatusAll")),
        ChunkEnable=Feature(False, selector="ChunkSelector"),
        CounterSelector=Feature("Counter0", ("Counter0", "Counter1")),
        CounterEventSource=Feature("Off", ("Off", "FrameTrigger"), selector="CounterSelector"),
    )
    camera_rig.chunk = iter([(41, 0b01), (43, 0b10), None]).__next__
    camera = camera_rig.open(trigger="software")
    captures = [step(camera)[1] for _ in range(3)]
    assert [(c.trigger_count, c.line_status) for c in captures] == [(41, 1), (43, 2), (None, None)]
    assert camera_rig.values["ChunkEnable"] == [False, True, True]
    assert camera_rig.values["CounterEventSource"] == ["FrameTrigger", "Off"]


def test_each_frame_reports_the_settings_it_was_taken_with(camera_rig):
    camera_rig.show(lambda now: np.full((8, 8), now["ExposureTime"] + now["Gain"]), "Mono16")
    camera = camera_rig.open(exposure_us=1000)
    taken = [read(camera)]
    time.sleep(0.1)  # Frames with the old settings pile up.
    assert camera.adjust(exposure_us=np.float32(3000), gain_db=np.int64(6))
    taken += [read(camera) for _ in range(BUFFERS + 2)]
    with pytest.raises(DeviceError, match="Gain must be from 0 to 48"):
        camera.adjust(exposure_us=2000, gain_db=99)
    taken.append(read(camera))
    assert [frame[0, 0] for frame, _ in taken] == [c.exposure_us + c.gain_db for _, c in taken]
    assert taken[1][1].exposure_us == 3000
    assert camera.lost["adjusting"] > 0
    assert taken[-1][1].frame_id + 1 == len(taken) + sum(camera.lost.values())


def test_a_closed_camera_leaves_no_node_map_in_memory(camera_rig):
    camera = camera_rig.open()
    node_map = weakref.ref(camera._connection._acquirer.remote_device.node_map)
    camera.close()
    gc.collect()
    assert node_map() is None


def test_frames_that_come_while_the_camera_is_stopping_are_counted(camera_rig):
    camera = camera_rig.open()
    read(camera)
    acquirer = camera._connection._acquirer

    def stop_slowly(stop=acquirer.stop):
        while acquirer.data_streams[0].module.num_awaiting_delivery < BUFFERS:
            time.sleep(0.01)
        acquirer.stop = stop
        stop()

    acquirer.stop = stop_slowly
    camera.adjust(exposure_us=3000)
    assert camera.lost["adjusting"] == camera_rig.flushed == BUFFERS


def test_auto_exposure_unclips_the_brightest_channel(camera_rig):
    per_us = np.tile([[0.02, 0.5], [0.5, 1.0]], (4, 4))
    camera_rig.show(lambda now: np.minimum(per_us * now["ExposureTime"], 4095), "Mono12p")
    camera = camera_rig.open(exposure_us="auto")
    assert read(camera)[1].exposure_us == 5000
    deadline = time.monotonic() + 10
    while not 0.55 < read(camera)[1].exposure_us / 4095 < 0.9:
        assert time.monotonic() < deadline
    assert len({read(camera)[1].exposure_us for _ in range(50)}) == 1


def test_auto_exposure_in_the_dark_keeps_the_frame_rate(camera_rig):
    camera_rig.show(np.zeros((8, 8)))
    asked = []
    camera_rig.fit(ExposureTime=Feature(5000.0, takes=lambda us: asked.append(us) or 8000.0))
    camera = camera_rig.open(exposure_us="auto", fps=100)
    assert [read(camera)[1].exposure_us for _ in range(80)] == [5000] + 79 * [8000]
    assert asked == [10_000]


@pytest.mark.parametrize("silently", [False, True])
def test_comes_back_after_an_unplug_with_its_settings(camera_rig, silently, caplog, capfd):
    camera_rig.show(NOISE, "Mono12p", ["Mono8"])
    camera_rig.fit(ReverseX=Feature(True), Fan=Feature(False))
    camera = camera_rig.open(gain_db=3, fps=50, region={"x": 5}, features={"Fan": "on"})
    camera.adjust(exposure_us=777)
    before = [read(camera)[1] for _ in range(3)][-1]
    settings = dict(camera_rig.values)
    camera_rig.unplug(silently)
    assert camera_rig.values != settings
    while "disconnected" not in camera.lost:
        assert nothing_within(camera, 0.05)
    assert not camera.adjust(exposure_us=100)
    assert nothing_within(camera, 0.05)
    camera_rig.plug_in()
    frame, after = read(camera)
    np.testing.assert_array_equal(frame, pack(NOISE, "Mono12p"))
    assert camera_rig.values == settings
    assert (after.exposure_us, after.gain_db) == (777, 3)
    assert after.frame_id - before.frame_id - 1 == camera.lost["disconnected"] > 1
    assert "is lost" in caplog.text
    assert "is back" in caplog.text
    assert "Traceback" not in capfd.readouterr().err


def test_a_trigger_that_cannot_be_sent_says_so(camera_rig):
    camera = camera_rig.open(trigger="software")
    step(camera)
    camera_rig.unplug()
    assert not camera.trigger()
    camera_rig.plug_in()
    assert nothing_within(camera, 0)
    assert step(camera)[1].frame_id == 2


def test_a_camera_that_was_reset_between_triggers_is_set_up_again(camera_rig):
    camera_rig.show(NOISE, "Mono12", ["Mono16"])
    camera = camera_rig.open(trigger="software", pixel_format="Mono16", exposure_us=300)
    camera_rig.unplug()
    camera_rig.plug_in()
    while camera_rig.values["PixelFormat"] != "Mono16":
        assert nothing_within(camera, 0.05)
    assert camera_rig.values["ExposureTime"] == step(camera)[1].exposure_us == 300
    assert camera.lost == {"disconnected": 1}


def test_adjusting_does_not_adopt_the_settings_that_a_reset_left(camera_rig):
    camera_rig.show(NOISE, "Mono12", ["Mono16"])
    camera = camera_rig.open(trigger="software", pixel_format="Mono16", exposure_us=300)
    camera_rig.unplug()
    camera_rig.plug_in()
    while not camera.adjust():
        assert nothing_within(camera, 0.05)
    assert (camera_rig.values["PixelFormat"], step(camera)[1].exposure_us) == ("Mono16", 300)


def test_a_camera_that_answers_but_sends_nothing_is_reopened(camera_rig, monkeypatch, caplog):
    monkeypatch.setattr(camera_module, "STALL_S", 0.1)
    camera = camera_rig.open()
    read(camera)
    camera_rig.stall()
    while "disconnected" not in camera.lost:
        assert nothing_within(camera, 0.05)
    camera_rig.plug_in()
    read(camera)
    assert "sends no frames" in caplog.text


def test_an_unplugged_camera_closes_and_frees_its_producer(camera_rig):
    camera = camera_rig.open()
    read(camera)
    camera_rig.unplug()
    camera.close()
    camera_rig.plug_in()
    assert read(camera_rig.open())[1].frame_id == 0
