"""The guided calibration, from the first step to a calibrated stream."""

import json
import shutil
from contextlib import closing, nullcontext
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

import malus
from malus.calibration.identity import dark_facts
from malus.calibration.steps import Step
from malus.errors import ConfigError, DeviceError, FileError, InputError, MalusError
from malus.pipeline import drift
from malus.pipeline.calibrating import Job, run_ecm, run_sensor
from malus.pipeline.config import load_config
from malus.pipeline.live import Pipeline
from malus.storage.dark import Dark, write_dark
from tests.support import oracle
from tests.support.calibrating import DOFP, MUELLER, calibrate, run
from tests.support.controllers import ElliptecBus, connect  # noqa: F401
from tests.support.polarimeters import SAMPLE, polarizer, retarder, shipped
from tests.support.running import assert_refused, command, serving, streaming, write_config


@pytest.fixture(scope="module")
def _finished(tmp_path_factory):
    folders = {what: tmp_path_factory.mktemp(what) for what in ("ecm", "sensor")}
    calibrate("ecm", folders["ecm"], MUELLER)
    calibrate("sensor", folders["sensor"], DOFP, "--frames", 8)
    return folders


@pytest.fixture
def ecm(_finished, tmp_path):
    return shutil.copytree(_finished["ecm"], tmp_path / "ecm")


@pytest.fixture
def sensor(_finished, tmp_path):
    return shutil.copytree(_finished["sensor"], tmp_path / "sensor")


def first_frame(folder, source, outputs, **processing):
    sections = {"source": source, "processing": processing, "outputs": outputs}
    with streaming(folder, **sections) as (pipeline, frames):
        frame = next(iter(frames))
        return frame, {name: frame[name].copy() for name in outputs}, pipeline.source


def dates(folder):
    return {path.stem: path.stat().st_mtime_ns for path in (folder / "cal.steps").glob("*.h5")}


def test_a_polarimeter_is_calibrated_up_to_its_stream(ecm):
    def error(**processing):
        quiet = MUELLER | {"noise": False, "bits": 16}
        frame, maps, source = first_frame(ecm, quiet, ["mueller_normalized"], **processing)
        miss = maps["mueller_normalized"] - source.truth / source.truth[0, 0]
        return frame, np.sqrt(np.mean(miss**2))

    (before, nominal), (after, calibrated) = error(), error(calibration="cal.h5")
    assert nominal > 0.02
    assert calibrated < 0.001
    assert (before.calibrated, after.calibrated) == (False, True)
    assert after.calibration == malus.Calibration.load(ecm / "cal.h5").hash
    assert 0 <= after.settings["check_age_s"] < 600
    assert after.settings["temperature_change_c"] == 0
    assert not {"check_age_s", "temperature_change_c"} & set(before.settings)
    assert "known_retarder_110" in (ecm / "cal.html").read_text(encoding="utf-8")


def test_the_noise_in_the_file_is_that_of_a_single_measurement(ecm):
    calibration = malus.Calibration.load(ecm / "cal.h5")
    with closing(load_config(ecm / "config.yaml").source.open()) as source:
        source.insert(np.eye(4))
        capture = source.read(B := np.empty(source.info.shape, np.uint16), 5)
    M = calibration.measure(B, "mueller", dark=capture.black_level)["mueller"]
    assert calibration.noise == pytest.approx(np.std(M - np.eye(4)[..., None, None]), rel=0.2)


@pytest.mark.parametrize("average", [1, 2])
def test_a_sensor_is_calibrated_up_to_its_stream(sensor, average):
    def errors(**processing):
        sections = {"source": DOFP | {"noise": False}, "outputs": ["s0", "dolp", "aop"]}
        with streaming(sensor, processing=processing, **sections) as (pipeline, frames):
            pipeline.source.insert(polarizer(70) * 0.6 + np.eye(4) * 0.2)
            frame = next(f for f in frames if np.nanstd(f["s0"]) < 0.05 * np.nanmean(f["s0"]))
            misses = frame["dolp"] - 0.6, oracle.wrapped(frame["aop"] - 70)
            return frame, *(np.sqrt(np.mean(miss**2)) for miss in misses)

    assert errors(average=average)[1] > 0.01
    frame, dolp, aop = errors(sensor="cal.h5", average=average)
    assert dolp < 0.002
    assert aop < 0.1
    assert (frame.calibrated, frame.dark_applied) == (True, True)
    assert frame.calibration == malus.SensorCalibration.load(sensor / "cal.h5").hash
    assert "check_age_s" in frame.settings
    assert "temperature_change_c" not in frame.settings


def test_a_sensors_offsets_hold_for_one_exposure(sensor, caplog):
    frame, maps, _ = first_frame(sensor, DOFP | {"exposure_us": 2000}, ["dolp"], sensor="cal.h5")
    assert (frame.calibrated, frame.dark_applied) == (True, False)
    assert np.nanmedian(maps["dolp"][:, :8]) == pytest.approx(0.2, abs=0.02)
    assert "exposure_us was 5000.0, and is 2000.0" in caplog.text


def test_a_recording_keeps_the_sensor_calibration_and_files_take_it_by_flag(sensor):
    config = load_config(write_config(sensor, source=DOFP, processing={"sensor": "cal.h5"}))
    path = malus.capture(config, "plastic").path
    (sensor / "cal.h5").rename(moved := sensor / "moved.h5")
    run("process", path, "-o", sensor / "recorded.npz")
    np.save(sensor / "raw.npy", raw := malus.open_recording(path)[0].raw)
    run("process", sensor / "raw.npy", "--sensor", moved, "-o", sensor / "file.npz")
    expected = malus.demosaic(raw, sensor=malus.SensorCalibration.load(moved))["s0"]
    for name in ("recorded.npz", "file.npz"):
        with np.load(sensor / name) as maps:
            np.testing.assert_allclose(maps["s0"].squeeze(), expected, rtol=1e-6)
    assert "sensor calibration" in run("info", moved)
    assert "calibration step" in run("info", sensor / "cal.steps" / "dark.h5")


@pytest.mark.parametrize(("flag", "source"), [("--calibration", MUELLER), ("--sensor", DOFP)])
def test_a_run_takes_a_calibration_and_a_dark_by_flag(ecm, sensor, tmp_path, flag, source):
    folder = ecm if flag == "--calibration" else sensor
    config = write_config(tmp_path, source=source, processing={flag[2:]: "absent.h5"})
    with (
        serving("run", config, flag, "cal.h5", "--dark", 7, cwd=folder) as (_, endpoint),
        malus.Subscriber(endpoint, timeout=30) as frames,
    ):
        frame = next(frames)
    kind = malus.Calibration if flag == "--calibration" else malus.SensorCalibration
    assert (frame.calibration, frame.dark_applied) == (kind.load(folder / "cal.h5").hash, True)


def test_a_check_sees_drift_and_bars_the_calibration_until_one_passes(ecm):
    using = {"processing": {"calibration": "cal.h5"}}
    before = (ecm / "cal.h5").read_bytes()
    with pytest.raises(MalusError, match=r"failed its check.*known_polarizer_65: residual"):
        calibrate("check", ecm, MUELLER | {"temperature_c": 26}, **using)
    with pytest.raises(ConfigError, match=r"config.yaml:\d+: .*failed its check of"):
        Pipeline(load_config(ecm / "config.yaml"))
    assert "passed" in calibrate("check", ecm, MUELLER, **using)
    history = json.loads((ecm / "cal.checks.json").read_text())
    assert [entry["passed"] for entry in history] == [False, True]
    assert first_frame(ecm, MUELLER, ["intensity"], calibration="cal.h5")[0].calibrated
    assert (ecm / "cal.h5").read_bytes() == before


def test_a_sensors_check_sees_a_wrong_calibration(sensor):
    assert "passed" in calibrate("check", sensor, DOFP, processing={"sensor": "cal.h5"})
    with pytest.raises(MalusError, match="residual"):
        calibrate("check", sensor, DOFP | {"imperfect": False}, processing={"sensor": "cal.h5"})


def test_headers_follow_the_temperature_and_the_age_of_the_check(ecm, monkeypatch):
    calibration = malus.Calibration.load(ecm / "cal.h5")
    calibration.metadata["checked"] = (datetime.now(UTC) - timedelta(hours=5)).isoformat()
    calibration.save(ecm / "cal.h5", overwrite=True)
    monkeypatch.setattr(drift, "POLL_S", 0.01)
    sections = {"source": MUELLER, "processing": {"calibration": "cal.h5"}}
    with streaming(ecm, **sections) as (pipeline, frames):
        pipeline.source.temperatures_c = lambda: {"cells": 20.5}
        frame = next(f for f in frames if f.settings["temperature_change_c"])
        assert frame.settings["temperature_change_c"] == -1.5
        assert frame.settings["check_age_s"] == pytest.approx(5 * 3600, abs=60)
        words = drift.in_words(pipeline.statistics().drift)
        assert words == ["checked 5 h ago", "-1.5 C since calibration"]

        def broken():
            raise DeviceError("no answer")

        pipeline.source.temperatures_c = broken
        assert any("temperature_change_c" not in f.settings for f in frames)


def test_the_commands_themselves(ecm):
    config = write_config(ecm, source=MUELLER, processing={"calibration": "cal.h5"})
    shown = command("run", config, "--headless", "--seconds", 1.5).stderr
    assert "min ago | +0.0 C since calibration" in shown
    assert_refused(command("calibrate", "ecm", config, "-o", ecm / "cal.h5"), "--overwrite")


def test_an_unfinished_run_resumes_and_a_step_can_be_retaken(ecm):
    for name in ("cal.h5", "cal.html", "cal.steps/finished", "cal.steps/dark.h5"):
        (ecm / name).unlink()
    before = dates(ecm)
    assert "Keeping air" in calibrate("ecm", ecm, MUELLER, "--retake", "polarizer_90")
    assert {k for k, date in dates(ecm).items() if date != before.get(k)} == {
        "dark",
        "polarizer_90",
    }


def test_a_finished_run_is_measured_anew_but_its_fit_can_be_redone(ecm):
    before = dates(ecm)
    run("calibrate", "ecm", ecm / "cal.steps", "-o", ecm / "again.h5")
    first, again = (malus.Calibration.load(ecm / name) for name in ("cal.h5", "again.h5"))
    assert (again.hash, again.metadata["checked"]) == (first.hash, first.metadata["checked"])
    calibrate("ecm", ecm, MUELLER, "--overwrite")
    assert all(date != before[name] for name, date in dates(ecm).items())


def test_a_refit_takes_a_lower_saturation(ecm):
    with pytest.raises(MalusError, match=r"satur|clip"):
        run("calibrate", "ecm", ecm / "cal.steps", "-o", ecm / "again.h5", "--saturation", 500)


def test_a_refit_takes_a_recorded_dark_that_fits(ecm):
    step = Step.load(ecm / "cal.steps" / "dark.h5")
    for name, changed in (("same", {}), ("other", {"exposure_us": 700.0})):
        write_dark(ecm / f"{name}.h5", Dark(step.mean, 1.0, 8, dark_facts(step.facts) | changed))
    refit = ("calibrate", "ecm", ecm / "cal.steps", "-o", ecm / "again.h5", "--dark")
    with pytest.raises(MalusError, match="exposure_us"):
        run(*refit, ecm / "other.h5")
    run(*refit, ecm / "same.h5")
    first, again = (malus.Calibration.load(ecm / name) for name in ("cal.h5", "again.h5"))
    assert again.hash == first.hash


def test_a_recordings_calibration_can_be_checked_but_its_frames_need_exporting(ecm):
    config = write_config(ecm, source=MUELLER, processing={"calibration": "cal.h5"})
    check = ("calibrate", "check", ecm / "cal.steps", "--calibration")
    path = malus.capture(config, "a").path
    assert "retard" in run(*check, f"{path}/files/calibration.h5")
    with pytest.raises(FileError, match="export --raw"):
        run(*check, ecm / "cal.h5", "--dark", path)


def test_steps_of_another_setting_or_day_are_not_mixed(ecm):
    flags = "--overwrite", "--retake", "dark"
    with pytest.raises(InputError, match=r"exposure_us was 5000.0, and is 4000.0.*--retake all"):
        calibrate("ecm", ecm, MUELLER | {"exposure_us": 4000}, *flags)
    air = Step.load(path := ecm / "cal.steps" / "air.h5")
    replace(air, facts={**air.facts, "date": "2020-01-01T00:00:00+00:00"}).save(path)
    with pytest.raises(FileError, match="too old"):
        calibrate("ecm", ecm, MUELLER, *flags)


@pytest.mark.parametrize(
    ("what", "source", "flags", "words"),
    [
        ("ecm", MUELLER | {"exposure_us": 9000}, [], "air: 100% of the pixels are saturated"),
        ("ecm", MUELLER | {"exposure_us": 500}, [], "air: the peak is at only 9%"),
        ("ecm", DOFP, [], "use `calibrate sensor`"),
        ("sensor", MUELLER, [], "takes a DoFP camera"),
        ("ecm", MUELLER, ["--known", "retarder_20"], "and a known polarizer"),
        ("ecm", MUELLER, ["--known", "retarder_45", "--known", "polarizer_20"], "hide a wrong"),
        ("ecm", MUELLER, ["--known", "retarder_20_180", "--known", "polarizer_20"], "hide a wrong"),
        (
            "ecm",
            MUELLER,
            ["--known", "retarder_30", "--known", "polarizer_20"],
            "of the references",
        ),
        ("ecm", MUELLER, ["--reference", "polariser_0"], "names no sample"),
        ("ecm", MUELLER, ["--retake", "ari"], "Did you mean 'air'"),
        ("ecm", MUELLER, ["--angle-tolerance", "90"], "--angle-tolerance"),
        ("ecm", MUELLER, ["--dark", "3"], "is for a folder"),
        ("check", MUELLER, [], "no calibration to check"),
        ("ecm", MUELLER, ["--reference=polarizer_0", "--reference=retarder_45"], "degenerate"),
    ],
)
def test_mistakes_are_refused_before_a_step_is_saved(tmp_path, what, source, flags, words):
    with pytest.raises(MalusError, match=words):
        calibrate(what, tmp_path, source, *flags)
    assert not list(tmp_path.rglob("*.h5"))


class Hand:
    """Follows the instructions at a camera, with the slips that it is told to make."""

    def __init__(self, slips=()):
        self.sample, self.said, self.asked, self._slips = np.eye(4), [], [], dict(slips)

    def say(self, text):
        self.said.append(text)

    def progress(self, *_):
        return nullcontext(lambda: None)

    def ready(self, instruction):
        self.asked.append(instruction.split()[0])
        if "Insert" in instruction:
            angle = float(instruction.split()[-2])
            self.sample = retarder(88, angle) if "retarder" in instruction else polarizer(angle)
        else:
            self.sample = np.eye(4) * ("Block" not in instruction)
        slip = self._slips.get(len(self.asked), 1)
        self.sample = self.sample * (slip or 1)
        return slip is not None


def dofp_image(light, values, size, brightness):
    """A 16-bit sensor whose gains differ, read out in the region that is set."""
    cell = [[polarizer(angle)[0] @ light for angle in row] for row in oracle.SONY]
    gain = np.random.default_rng(1).normal(1, 0.02, (64, 64))
    whole = np.rint(np.tile(cell, (32, 32)) * gain * brightness + 100).clip(0, 65535)
    return whole[values["OffsetY"] :, values["OffsetX"] :][: size[0], : size[1]]


def test_a_person_at_a_camera_and_a_region_of_it_afterwards(camera_rig, tmp_path):
    hand, size = Hand({1: 3, 4: None}), (24, 32)
    camera_rig.show(np.zeros((24, 32)), "Mono16")
    source = camera_rig.config(exposure_us=1000, region={"x": 2, "y": 1})
    camera_rig.show(lambda values: dofp_image(hand.sample[:, 0], values, size, 90_000), "Mono16")
    config = load_config(write_config(tmp_path, source=source))
    run_sensor(Job(config, hand, frames=2), tmp_path / "cal.h5")
    assert hand.asked[:6] == ["[1/14]", "[1/14]", "[2/14]", "[3/14]", "[2/14]", "[3/14]"]
    assert "saturated" in hand.said[1]

    hand.sample, size = polarizer(33), (12, 16)
    source["region"] = {"x": 5, "y": 4, "width": 16, "height": 12}
    frame, maps, _ = first_frame(tmp_path, source, ["s0", "aop"], sensor="cal.h5")
    assert frame.dark_applied
    np.testing.assert_allclose(maps["aop"], np.full((12, 16), 33), atol=0.02)
    np.testing.assert_allclose(maps["s0"], maps["s0"].mean(), rtol=1e-3)
    source["region"]["x"] = 0
    with pytest.raises(ConfigError, match="covers 32x24 pixels at x=2, y=1"):
        Pipeline(
            load_config(write_config(tmp_path, source=source, processing={"sensor": "cal.h5"}))
        )


def test_a_person_at_a_bare_dofp_polarimeter(camera_rig, connect, tmp_path):  # noqa: F811
    def scene(values):
        light = retarder(84, bus.degrees("0") + 2) @ [1, 1, 0, 0]
        return dofp_image(hand.sample @ light, values, size, 50_000)

    hand, bus, source = Hand(), connect(ElliptecBus), shipped("dofp_bare")["source"]
    camera_rig.show(np.zeros(size := (24, 32)), "Mono16")
    source["camera"] = camera_rig.config(**source["camera"])
    source["devices"]["mount"] |= {"port": bus.port, "settle_ms": 1}
    source["sliding"] = True
    camera_rig.show(scene, "Mono16")
    config = load_config(write_config(tmp_path, source=source))
    checks = run_ecm(Job(config, hand, frames=2), tmp_path / "cal.h5", 0.002)
    assert [round(c.measured) for c in checks] == [110, 88, 0, 65, 0]
    metadata = malus.Calibration.load(tmp_path / "cal.h5").metadata
    assert metadata["reference_nominal_angle"] == [0, 60, 120, 30, 75]
    assert (metadata["wavelength_nm"], metadata["settle_ms.mount"]) == (633, 1)

    hand.sample, size = SAMPLE, (12, 16)
    source["camera"]["region"] = {"x": 4, "y": 6, "width": 16, "height": 12}
    _, maps, _ = first_frame(tmp_path, source, ["mueller"], calibration="cal.h5", dark=100)
    expected = np.broadcast_to(SAMPLE[:3, :, None, None], (3, 4, 6, 8))
    np.testing.assert_allclose(maps["mueller"][:3], expected, atol=1e-3)
    source["devices"]["mount"]["channels"]["plate"]["zero"] = 5
    with pytest.raises(ConfigError, match=r"drive\.mount\.channels was"):
        first_frame(tmp_path, source, ["mueller"], calibration="cal.h5")


def test_a_terminal_that_ends_leaves_the_steps_so_far(camera_rig, tmp_path):
    camera_rig.show(np.full((16, 24), 150))
    with pytest.raises(DeviceError, match="input has ended"):
        calibrate("sensor", tmp_path, camera_rig.config(), "--frames", 2, keys="\n\nb\n")
    assert sorted(dates(tmp_path)) == ["polarizer_0", "polarizer_15"]


@pytest.mark.parametrize(
    ("key", "source", "calibration_type"),
    [("calibration", MUELLER, malus.Calibration), ("sensor", DOFP, malus.SensorCalibration)],
)
def test_recording_embeds_calibration_as_loaded(ecm, sensor, key, source, calibration_type):
    directory = sensor if key == "sensor" else ecm
    expected = calibration_type.load(directory / "cal.h5")
    with streaming(directory, source=source, processing={key: "cal.h5"}) as (pipeline, frames):
        (directory / "cal.h5").write_bytes(b"overwritten")
        pipeline.start_recording(directory / "run.h5")
        next(iter(frames))
        pipeline.stop_recording()
    actual = calibration_type.load(directory / "run.h5" / "files" / f"{key}.h5")
    assert actual.hash == expected.hash
    np.testing.assert_equal(actual.metadata, expected.metadata)
