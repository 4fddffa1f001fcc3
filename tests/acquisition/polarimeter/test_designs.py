"""The shipped configs on the real producer and simulated controllers, up to a subscriber."""

import json
import time
from contextlib import closing
from itertools import count

import numpy as np
import pytest
import yaml

import malus
from malus.acquisition.polarimeter.settings import PolarimeterSettings
from malus.errors import ConfigError, DeviceError
from malus.pipeline.config import load_config
from malus.pipeline.live import Pipeline
from tests.support.controllers import ElliptecBus, Lcc25, Microcontroller
from tests.support.gentl import SERIAL, read
from tests.support.gentl_description import Feature
from tests.support.polarimeters import CONFIGS, SAMPLE, polarizer, retarder, shipped

SONY = [[90, 45], [135, 0]]
LAMP = 30_000 * np.linspace(0.5, 1, 12)
"""Across the image, in counts."""
HORIZONTAL = np.array([1.0, 1, 0, 0])


def image(light, layout=None, origin=(0, 0)):
    """What an ordinary sensor, or a DoFP sensor of twice the size, makes of this Stokes vector."""
    if layout is None:
        return np.rint(np.tile(light[0] * LAMP, (8, 1)))
    cell = [[polarizer(angle)[0] @ light for angle in row] for row in layout]
    sensor = np.tile(cell, (20, 20))[origin[0] :, origin[1] :][:16, :24]
    return np.rint(sensor * np.repeat(LAMP, 2))


def cells(first, second, retardances):
    """The generator's light through two cells, each at one of two drive levels."""
    turned = retarder(retardances.get(second, 0), 72.4) @ retarder(retardances.get(first, 0), 27.4)
    return turned @ HORIZONTAL


def through_four_cells(volts):
    delay = {2.3: 135, 1.3: 315}
    analyser = retarder(delay.get(volts[3], 0), 27.4) @ retarder(delay.get(volts[2], 0), 72.4)
    return image(polarizer(0) @ analyser @ SAMPLE @ cells(*volts[:2], delay))


def behind_retarder(outputs):
    light = SAMPLE @ cells(*outputs[:2], {940: 135, 530: 315})
    return image(retarder(90 * (outputs[2] == 1200), 0) @ light, SONY)


def attach(config, rig, scene, *controllers, formats=("Mono16",), **camera):
    """Point a shipped config at the rig and the simulators, with no waiting."""
    rig.show(lambda _: scene(), formats[0], formats[1:])
    source = config["source"]
    source["camera"] = rig.config(**source["camera"] | camera)
    for device, controller in zip(source["devices"].values(), controllers, strict=False):
        device["port"] = controller.port
    for device in source["devices"].values():
        device |= {"settle_ms": 1} | ({"boot_ms": 0} if "boot_ms" in device else {})
    return source


def stepped(config):
    for section, key in ((config["source"], "sequencing"), (config["source"]["camera"], "trigger")):
        del section[key]
    return config


def received(config, folder, outputs=("mueller",)):
    config |= {"outputs": list(outputs), "device": "cpu"}
    config["stream"] = {"endpoint": "tcp://127.0.0.1:*", "wait_for_subscribers": 1}
    (path := folder / "polarimeter.yaml").write_text(yaml.safe_dump(config))
    with (
        Pipeline(load_config(path)) as pipeline,
        malus.Subscriber(pipeline.publisher.endpoint, timeout=20, every_frame=True) as frames,
    ):
        frame = next(iter(frames))
        return frame, {name: frame[name].copy() for name in outputs}


def assert_is_the_sample(frame, maps, rows=4):
    assert not frame.calibrated
    assert maps["mueller"].shape == (4, 4, 8, 12)
    expected = np.broadcast_to(SAMPLE[:, :, None, None], (4, 4, 8, 12))
    np.testing.assert_allclose(maps["mueller"][:rows] / LAMP, expected[:rows], atol=1e-3)
    assert np.isnan(maps["mueller"][rows:]).all()


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("polarimeter_*.yaml")), ids=lambda p: p.stem)
def test_every_shipped_config_loads_and_is_well_conditioned(path):
    for matrix in load_config(path).source.nominal():
        assert matrix is None or np.linalg.cond(matrix) < 4


def test_outputs_that_need_the_last_row_are_refused_when_the_config_loads(tmp_path):
    config = shipped("dofp_bare") | {"outputs": ["diattenuation", "depolarization"]}
    (path := tmp_path / "bare.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(ConfigError, match="depolarization can't be measured"):
        load_config(path)


def test_liquid_crystals_on_four_lcc25s_after_lost_frames(camera_rig, connect, tmp_path):
    config, lccs = shipped("lc_lcc25"), [connect(Lcc25) for _ in range(4)]
    attach(config, camera_rig, lambda: through_four_cells([c.volts for c in lccs]), *lccs)
    config["source"]["sequencing"] = {"type": "stepped", "frame_timeout_ms": 500}
    camera_rig.faults += ["good"] * 5 + ["incomplete", "good", "missing"]
    frame, maps = received(config, tmp_path)
    assert_is_the_sample(frame, maps)
    assert (frame.frame_id, dict(frame.dropped)) == (2, {"incomplete": 1, "timeout": 1})
    assert [lcc.values["enable"] for lcc in lccs] == [0] * 4


def test_liquid_crystals_stepped_by_a_daq_board(camera_rig, board, tmp_path):
    def scene():
        return through_four_cells([np.max(board.outputs.get(f"Dev1/ao{n}", 0)) for n in range(4)])

    attach(config := stepped(shipped("lc_nidaq")), camera_rig, scene)
    assert_is_the_sample(*received(config, tmp_path))
    assert {tuple(wave) for wave in board.outputs.values()} == {(0,)}


@pytest.mark.parametrize("name", ["rotating_grid", "rotating_pairs"])
def test_rotating_retarders(camera_rig, connect, tmp_path, name):
    def scene():
        first, second = retarder(90, bus.degrees("0")), retarder(90, 20 - bus.degrees("1"))
        return image(polarizer(0) @ second @ SAMPLE @ first @ HORIZONTAL)

    config, bus = shipped(name), connect(ElliptecBus)
    source = attach(config, camera_rig, scene, bus)
    source["devices"]["mounts"]["channels"]["second"] |= {"zero": 20, "reversed": True}
    assert_is_the_sample(*received(config, tmp_path))


@pytest.mark.parametrize("paired", [False, True])
def test_dofp_camera_behind_a_retarder(camera_rig, connect, tmp_path, paired):
    config, board = stepped(shipped("dofp_retarder")), connect(Microcontroller)
    source = attach(config, camera_rig, lambda: behind_retarder(board.outputs), board)
    if paired:  # The same eight frames, written out.
        source["paired"] = True
        for arm, spread in (("generator", np.repeat), ("analyser", lambda v, _: np.tile(v, 4))):
            for holder in (source[arm]["states"], *source[arm]["optics"]):
                holder |= {k: spread(v, 2).tolist() for k, v in holder.items() if type(v) is list}
    assert_is_the_sample(*received(config, tmp_path))


@pytest.mark.parametrize(
    ("layout", "x", "y"), [(None, 1, 0), (None, 2, 3), ([[0, 135], [45, 90]], 1, 1)]
)
def test_bare_dofp_camera_with_any_layout_and_origin(camera_rig, connect, tmp_path, layout, x, y):
    def scene():
        return image(SAMPLE @ retarder(90, bus.degrees("0")) @ HORIZONTAL, layout or SONY, (y, x))

    config, bus = shipped("dofp_bare"), connect(ElliptecBus)
    attach(config, camera_rig, scene, bus, region={"x": x, "y": y})["layout"] = layout
    assert_is_the_sample(*received(config, tmp_path), rows=3)


def test_a_polarizer_before_an_ordinary_camera(camera_rig, connect, tmp_path):
    light = 0.6 * polarizer(110)[0] * 2 + [0.4, 0, 0, 0]
    config, bus = shipped("polarizer"), connect(ElliptecBus)
    config["source"]["devices"] = {"m": {"type": "elliptec", "channels": {"axis": {"address": 0}}}}
    attach(config, camera_rig, lambda: image(polarizer(bus.degrees("0")) @ light), bus)
    _, maps = received(config, tmp_path, ["s0", "dolp", "aop", "i45"])
    np.testing.assert_allclose(maps["s0"] / LAMP, 1, atol=1e-3)
    np.testing.assert_allclose(maps["i45"] / LAMP, polarizer(45)[0] @ light, atol=1e-3)
    np.testing.assert_allclose(maps["dolp"], 0.6, atol=1e-3)
    np.testing.assert_allclose(maps["aop"], 110, atol=0.05)


def test_a_microcontrollers_clock_and_the_details_for_a_calibration(camera_rig, connect):
    """The producer has no input line. Its software trigger stands in for the clock's pulses."""
    config, board, triggers, shown = (
        shipped("dofp_retarder"),
        connect(Microcontroller),
        count(3),
        [],
    )
    source = attach(config, camera_rig, lambda: behind_retarder(shown or [0] * 3), board)
    camera_rig.fit(TriggerActivation=Feature("FallingEdge", ("RisingEdge", "FallingEdge")))
    settings = PolarimeterSettings(**source)
    with closing(settings.open()) as polarimeter:
        assert camera_rig.values["TriggerActivation"] == "RisingEdge"
        states, period_us, _, pause_us = board.running
        trigger = polarimeter._camera._connection.features.node("TriggerSoftware")
        B, given = np.empty(polarimeter.info.shape, np.uint16), []
        while len(given) < 2:
            if (n := next(triggers)) == 27:
                continue
            shown[:] = board.table[n % states]
            stamp = 1000 * (n * period_us + n // states * pause_us)
            camera_rig.faults.append({"TIMESTAMP_NS": stamp})
            trigger.execute()
            while camera_rig.faults:
                if capture := polarimeter.read(B, 0):
                    given.append((n, capture.frame_id))
        assert (given, polarimeter.lost) == ([(23, 0), (39, 2)], {"trigger": 1})
        details = polarimeter.info.details
    maps = malus.Calibration(*settings.nominal()).measure(B, "mueller")
    np.testing.assert_allclose(maps["mueller"][..., 0, 0] / LAMP[0], SAMPLE, atol=1e-3)
    assert (details["serial"], details["wavelength_nm"]) == (SERIAL, 550)
    assert (details["settle_ms.board"], details["temperature_c.board"]) == (1, 23.5)
    assert json.loads(details["analyser_states"]) == {"lc3": [4000, 1200]}
    assert json.loads(details["order"])[:3] == [[0, 0], [1, 0], [0, 1]]
    assert json.loads(details["drive.board"])["channels"]["lc1"] == "SET 0 $value"
    assert board.running is None


def test_an_unplugged_camera_comes_back_with_the_adjusted_exposure(camera_rig, connect):
    def scene():
        return np.full((8, 8), camera_rig.values["ExposureTime"] + round(bus.degrees("0")))

    config, bus = shipped("polarizer"), connect(ElliptecBus)
    config["source"]["devices"] = {"m": {"type": "elliptec", "channels": {"axis": {"address": 0}}}}
    source = attach(config, camera_rig, scene, bus)
    source["sequencing"] = {"type": "stepped", "frame_timeout_ms": 300}
    with closing(PolarimeterSettings(**source).open()) as polarimeter:
        assert polarimeter.adjust(exposure_us=2000)
        B = read(polarimeter)[0]
        camera_rig.unplug()
        assert polarimeter.read(B, 0.5) is None
        camera_rig.plug_in()
        B, capture = read(polarimeter, 20)
        assert (list(B[:, 0, 0]), capture.exposure_us) == ([2000, 2045, 2090, 2135], 2000)
        assert polarimeter.lost == {"disconnected": 1}


def test_stopping_in_a_long_wait_is_quick_and_switches_off(camera_rig, connect, tmp_path):
    config, lccs = shipped("lc_lcc25"), [connect(Lcc25) for _ in range(4)]
    source = attach(config, camera_rig, lambda: np.zeros((8, 8)), *lccs)
    source["devices"]["controller1"]["settle_ms"] = 60_000
    config |= {"device": "cpu", "stream": {"endpoint": "tcp://127.0.0.1:*"}}
    (path := tmp_path / "slow.yaml").write_text(yaml.safe_dump(config))
    with Pipeline(load_config(path)) as pipeline:
        while not all(lcc.volts for lcc in lccs):
            assert not pipeline.wait(0.01)
        start = time.monotonic()
    assert time.monotonic() - start < 2
    assert [lcc.values["enable"] for lcc in lccs] == [0] * 4


@pytest.mark.parametrize(
    ("formats", "outcome"),
    [
        (("Mono12p", "Mono12", "Mono16"), "Mono12"),
        (("Mono12Packed", "Mono16"), "Mono16"),
        (("Mono12p",), DeviceError("Mono12p is packed")),
        (("PolarizeMono8",), DeviceError("Set `sensor: dofp`")),
    ],
)
def test_the_pixel_format_is_unpacked_and_fits_the_sensor(camera_rig, connect, formats, outcome):
    config, bus = shipped("rotating_grid"), connect(ElliptecBus)
    source = attach(config, camera_rig, lambda: np.zeros((8, 8)), bus, formats=formats)
    if isinstance(outcome, DeviceError):
        with pytest.raises(DeviceError, match=str(outcome)):
            PolarimeterSettings(**source).open()
        assert not bus.heard
    else:
        with closing(PolarimeterSettings(**source).open()) as polarimeter:
            assert polarimeter.info.details["pixel_format"] == outcome
            assert (polarimeter.info.shape, polarimeter.info.dtype) == ((4, 4, 8, 8), np.uint16)


def test_a_colour_sensor_is_refused(camera_rig):
    source = attach(
        shipped("dofp_bare"), camera_rig, lambda: np.zeros((8, 8)), formats=["BayerRG8"]
    )
    source["devices"]["mount"]["port"] = "loop://"
    with pytest.raises(DeviceError, match="needs a mono sensor"):
        PolarimeterSettings(**source).open()


def test_a_device_that_fails_to_open_releases_the_camera(camera_rig, connect):
    config, bus = shipped("rotating_grid"), connect(ElliptecBus)
    settings = PolarimeterSettings(**attach(config, camera_rig, lambda: np.zeros((8, 8)), bus))
    bus.faults.append(b"0GS0A\r\n")
    with pytest.raises(DeviceError, match=r"device mounts: .*sensor error"):
        settings.open()
    with closing(settings.open()) as polarimeter:
        assert polarimeter.info.kind == "intensities"
