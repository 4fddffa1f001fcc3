"""`malus calibrate lc` on the real producer, and on controllers that drive simulated cells."""

import _thread
import re
import signal
import time

import numpy as np
import pytest
import yaml
from typer.testing import CliRunner

from malus.calibration.faults import CalibrationError
from malus.cli import app
from malus.errors import InputError
from tests.support.calibrating import calibrate
from tests.support.controllers import Lcc25
from tests.support.liquid_crystals import CELLS, Instrument
from tests.support.polarimeters import SAMPLE, polarizer, retarder, shipped
from tests.support.running import streaming


def run(folder, config, *flags):
    (path := folder / "lc.yaml").write_text(yaml.safe_dump(config))
    return CliRunner().invoke(app, ["calibrate", "lc", str(path), *flags])


class DrivingLcc25(Lcc25):
    cell = None
    interrupt_at = None

    def answer(self, command):
        answer = super().answer(command)
        self.cell.drive(self.volts, time.perf_counter())
        if len(self.heard) == self.interrupt_at:
            _thread.interrupt_main()
        return answer


@pytest.fixture
def lab(camera_rig, connect):
    def lab(instrument, brightest=50_000):
        config, lccs = shipped("lc_lcc25"), [connect(DrivingLcc25) for _ in CELLS]
        for device, lcc, cell in zip(
            config["source"]["devices"].values(), lccs, instrument.cells.values(), strict=True
        ):
            device |= {"port": lcc.port, "settle_ms": 1}
            lcc.cell = cell

        def scene(_):
            counts = brightest * instrument.light(time.perf_counter())
            return instrument.rng.poisson(counts, (16, 24)).clip(0, 65_535)

        camera_rig.show(scene, "Mono16")
        config["source"]["camera"] = camera_rig.config(exposure_us=500)
        return config, lccs

    return lab


def test_the_proposal_is_true_and_leads_to_a_calibrated_run(lab, camera_rig, tmp_path, monkeypatch):
    config, lccs = lab(instrument := Instrument(2001, slowest_s=0.003))
    camera_rig.faults += ["good"] * 20 + ["incomplete", "good", "missing"]
    result = run(tmp_path, config, "--range", "0.5", "12")
    assert result.exit_code == 0, result.exception

    proposal, source = yaml.safe_load(result.stdout)["source"], config["source"]
    states = proposal["generator"]["states"] | proposal["analyser"]["states"]
    truth = instrument.conditions(states)
    predicted = re.search(r"generator ([\d.]+), analyser ([\d.]+)\.", result.stdout).groups()
    np.testing.assert_allclose(np.float64(predicted), truth, rtol=0.03)
    assert truth.max() < 1.9
    for (name, device), lcc, cell in zip(source["devices"].items(), lccs, CELLS, strict=True):
        needed_ms = 1000 * lcc.cell.settling_s(states[cell], 0.5)
        device |= proposal["devices"][name]
        # A busy machine lets frames come late, which hides a little of the time.
        assert needed_ms - 2 < device["settle_ms"] < 1.6 * needed_ms + 15
        sent = [float(text[6:]) for text in lcc.heard if text.startswith("volt1=")]
        assert (min(sent), max(sent), lcc.volts) == (0.5, 12, 0)

    source |= {arm: proposal[arm] for arm in ("generator", "analyser")}
    # The references are set by eye, and take a little light.
    inserted = [np.eye(4), polarizer(0), 0.9 * polarizer(91.5), 0.95 * retarder(87, 31)]
    inserted += [retarder(90, 110), polarizer(65), np.zeros((4, 4))]

    def insert(_):
        instrument.between = inserted.pop(0)
        return ""

    monkeypatch.setattr("builtins.input", insert)
    assert "cal.h5: validated" in calibrate("ecm", tmp_path, source, "--frames", 2)

    instrument.between, processing = SAMPLE, {"calibration": "cal.h5"}
    with streaming(tmp_path, source=source, processing=processing, outputs=["mueller"]) as live:
        frame = next(iter(live[1]))
    M = frame["mueller"].mean((2, 3))
    assert frame.calibrated
    np.testing.assert_allclose(M / M[0, 0], SAMPLE / SAMPLE[0, 0], atol=0.01)


def test_ctrl_c_switches_every_controller_off(lab, tmp_path):
    config, lccs = lab(Instrument(2002, slowest_s=0.001))
    lccs[2].interrupt_at = 8
    # As the command's entry point does. A background job inherits a Ctrl-C that is ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        result = run(tmp_path, config)
    finally:
        signal.signal(signal.SIGINT, inherited)
    assert (result.exit_code, result.stdout) == (130, "")
    assert [(lcc.heard[-1], lcc.volts) for lcc in lccs] == [("enable=0", 0)] * 4


def test_saturation_is_refused_and_leaves_them_off(lab, tmp_path):
    config, lccs = lab(Instrument(2003, slowest_s=0.001), brightest=300_000)
    error = run(tmp_path, config).exception
    assert isinstance(error, CalibrationError)
    assert error.cause == "saturation"
    assert [lcc.volts for lcc in lccs] == [0] * 4


def test_a_clocked_board_is_stepped_within_its_limit_and_without_dc(camera_rig, board, tmp_path):
    config, amplitudes = shipped("lc_nidaq"), []

    def unlit(_):
        amplitudes.extend(wave.max() for wave in board.outputs.values())
        return np.zeros((16, 24))

    camera_rig.show(unlit, "Mono16")
    config["source"]["camera"] = camera_rig.config(**config["source"]["camera"])
    assert "Check that the lamp is on" in str(run(tmp_path, config).exception)
    assert (max(amplitudes), set(board.held)) == (8, {0})
    assert not np.concatenate(list(board.outputs.values())).any()


@pytest.mark.parametrize(
    ("design", "flags", "message"),
    [
        ("lc_lcc25", ["0", "26"], "controller1's limits, 0 and 25"),
        ("lc_lcc25", ["5", "2"], "has to rise"),
        ("lc_lcc25", ["0", "nan"], "has to rise"),
        ("lc_lcc25", ["2", "2.002"], "too narrow"),
        ("rotating_grid", ["0", "5"], "two driven cells in each arm"),
        ("dofp_retarder", ["0", "5"], "two driven cells in each arm"),
    ],
)
def test_what_cannot_be_swept_is_refused_before_anything_is_opened(
    tmp_path, design, flags, message
):
    error = run(tmp_path, shipped(design), "--range", *flags).exception
    assert isinstance(error, InputError)
    assert re.search(f"lc.yaml: .*{message}", str(error))


def test_a_device_without_limits_needs_a_range(stages, tmp_path):
    config, channels = shipped("lc_lcc25"), dict.fromkeys(CELLS, 0)
    device = {"type": "plugin", "name": "stage", "channels": channels, "settle_ms": 1}
    config["source"]["devices"] = {"own": device}
    assert "device own states no limits" in str(run(tmp_path, config).exception)
    assert not stages
