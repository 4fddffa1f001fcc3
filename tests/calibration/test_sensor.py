import numpy as np
import pytest

import malus
from tests.support import oracle

SIZE, ANGLES = (60, 81), np.arange(0, 180, 15.0)


class Sensor:
    """2% of gain scatter, 1 degree of angle scatter, and extinction ratios of 100 to 400."""

    def __init__(self, seed=0, layout=oracle.SONY):
        self.random = random = np.random.default_rng(seed)
        self.offset, self.gain = random.normal(60, 3, SIZE), random.normal(1, 0.02, SIZE)
        ratio = random.uniform(100, 400, SIZE)
        self.diattenuation = (ratio - 1) / (ratio + 1)
        nominal = oracle.sample_mosaic(
            {a: np.full(SIZE, float(a)) for a in (0, 45, 90, 135)}, layout
        )
        self.angle = nominal + random.normal(0, 1, SIZE)
        self.analysers = oracle.diattenuator(self.diattenuation, self.angle)[..., 0, :] / 2

    def sees(self, s0, dolp, aop, frames=None):
        twice = np.radians(2 * aop)
        light = s0 * (
            self.analysers[..., 0]
            + dolp
            * (self.analysers[..., 1] * np.cos(twice) + self.analysers[..., 2] * np.sin(twice))
        )
        signal = self.gain * light
        if frames:  # 2.5 electrons a count
            signal = self.random.poisson(2.5 * frames * signal) / (2.5 * frames)
        return self.offset + signal

    def sweep(self, angles=ANGLES, frames=None):
        lamp = (
            3500
            * (1 + 0.05 * np.cos(np.radians(2 * angles - 40)))
            * self.random.normal(1, 0.01, len(angles))
        )
        return np.array(
            [self.sees(s0, 1, angle, frames) for s0, angle in zip(lamp, angles, strict=True)]
        )


def test_the_fit_finds_every_pixel_despite_the_lamp_and_the_mounts_zero():
    sensor = Sensor()
    found = malus.calibrate_sensor(sensor.sweep(), ANGLES + 17, sensor.offset)
    np.testing.assert_allclose(found.gain, sensor.gain / sensor.gain.mean(), atol=1e-5)
    np.testing.assert_allclose(found.diattenuation, sensor.diattenuation, atol=1e-5)
    assert oracle.wrapped(found.angle - sensor.angle).max() < 0.05
    assert found.metadata["polarizer_zero_deg"] == pytest.approx(17, abs=0.05)
    absolute = malus.calibrate_sensor(sensor.sweep(), ANGLES + 17, sensor.offset, absolute=True)
    assert oracle.wrapped(absolute.angle - sensor.angle - 17).max() < 1e-3


@pytest.mark.parametrize("layout", [oracle.SONY, ((0, 90), (135, 45))])
@pytest.mark.parametrize("method", ["difference", "bilinear", "bicubic", "superpixel"])
def test_errors_fall_under_the_targets(backend, method, layout):
    sensor = Sensor(1, layout)
    darks = sensor.offset + sensor.random.normal(0, 1, (32, *SIZE))
    found = malus.calibrate_sensor(sensor.sweep(frames=32), ANGLES, darks, layout=layout)
    for dolp, aop in [(0.3, 11.0), (0.6, 77), (0.95, 140)]:
        mosaic = sensor.sees(3000, dolp, aop).astype(np.float32)
        before = malus.demosaic(mosaic, method=method, layout=layout, dark=sensor.offset)
        after = backend(malus.demosaic, mosaic, method=method, sensor=found)
        for name, truth, target in (("dolp", dolp, 0.002), ("aop", aop, 0.1)):
            assert np.sqrt(np.mean((after[name] - truth) ** 2)) < target < np.std(before[name])


def test_a_detailed_scene_comes_out_as_on_an_ideal_sensor():
    sensor, (y, x) = Sensor(2), np.indices(SIZE)
    scene = 2000 + 800 * np.sin(x / 3), 0.5 + 0.3 * np.cos(y / 4), 3.0 * x + y
    found = malus.calibrate_sensor(sensor.sweep(), ANGLES, sensor.offset)
    maps, ideal = (
        malus.demosaic(sensor.sees(*scene), sensor=found),
        oracle.demosaic(oracle.sample_mosaic(oracle.malus_law(*scene))),
    )
    assert np.std(maps["dolp"] - ideal["dolp"]) < 0.002
    assert np.sqrt(np.mean(oracle.wrapped(maps["aop"] - ideal["aop"]) ** 2)) < 0.1


def test_bad_and_clipped_pixels_are_not_measured(backend):
    sensor = Sensor(3)
    sensor.gain[10, 10], sensor.offset[10, 30], sensor.analysers[10, 50, 1:] = 0, 1500, 0
    sweep = sensor.sweep(frames=32)
    sweep[4, 30, 10] += 400
    sweep[:, 30, 30] = 4095
    found = malus.calibrate_sensor(sweep, ANGLES, sensor.offset, saturation=4095)
    assert np.argwhere(found.bad).tolist() == [[10, 10], [10, 30], [10, 50], [30, 10], [30, 30]]
    mosaic = sensor.sees(2000, 0.5, 30)
    mosaic[45, 60] = 4095
    maps = backend(malus.demosaic, mosaic, ("dolp", "saturated"), sensor=found, saturation=4095)
    assert (np.isnan(maps["dolp"]).sum(), maps["saturated"].sum()) == (6 * 77, 77)
    assert np.nanmax(np.abs(maps["dolp"] - 0.5)) < 0.005


def test_saving_cropping_and_another_dark(tmp_path):
    sensor = Sensor(4)
    malus.calibrate_sensor(sensor.sweep(), ANGLES, sensor.offset, metadata={"serial": "7"}).save(
        tmp_path / "s.h5"
    )
    found = malus.SensorCalibration.load(tmp_path / "s.h5")
    part = found.cropped(3, 6, 20, 31)
    assert (part.metadata["serial"], part.metadata["origin"]) == ("7", [3, 6])
    mosaic = sensor.sees(2000, 0.5, 30)[3:23, 6:37]
    for maps in (
        malus.demosaic(mosaic, sensor=part),
        malus.demosaic(mosaic + 9, sensor=part, dark=part.offset + 9),
    ):
        oracle.assert_maps_close(
            {n: maps[n] for n in ("dolp", "aop")}, {"dolp": 0.5, "aop": 30}, fraction=3e-4
        )
    with pytest.raises(malus.MalusError, match="relative"):
        malus.SensorCalibration(found.offset, 1000 * found.gain, found.diattenuation, found.angle)
    with pytest.raises(malus.MalusError, match="cropped"):
        malus.demosaic(mosaic, sensor=found)
    with pytest.raises(malus.MalusError, match="not a malus calibration"):
        malus.Calibration.load(tmp_path / "s.h5")


def test_faulty_sweeps_name_their_cause():
    sensor = Sensor(5)
    sweep, dark = sensor.sweep(frames=8), sensor.offset
    half_lit = np.where(np.arange(SIZE[1]) < 40, sweep, dark)
    for arguments, keywords, message in [
        ((sweep, -ANGLES, dark), {}, "clockwise"),
        ((sweep, ANGLES, dark), {"layout": ((0, 90), (45, 135))}, "Set the layout"),
        ((sweep[[0, 1, 3, 2, *range(4, 12)]], ANGLES, dark), {}, "their order"),
        ((3000 * (sweep / 3000) ** 0.7, ANGLES, 3000 * (dark / 3000) ** 0.7), {}, "gamma"),
        ((sweep, ANGLES, dark + 30), {}, "darker than the dark"),
        ((sweep, ANGLES, dark), {"saturation": 3000}, "saturated"),
        ((sweep[:4], ANGLES[:4], dark), {}, "at least 6"),
        ((sweep[[0] * 12], ANGLES, dark), {}, "hardly change"),
        ((half_lit, ANGLES, dark), {}, "fills the frame"),
    ]:
        with pytest.raises(malus.MalusError, match=message):
            malus.calibrate_sensor(*arguments, **keywords)
