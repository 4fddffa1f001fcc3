"""Sound instruments are calibrated accurately, and never refused."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import malus
from malus.calibration.report import Pixel
from tests.calibration.bench import BARE, CLASSIC, SAMPLES, SIX, Bench, element, rms

EACH_ARM = CLASSIC + [(*entry, "analyser") for entry in CLASSIC]
MIRROR = element(3, 12, 0.95)
INSTRUMENTS = {
    "classic": ({}, {}),
    "wide variation": ({"variation": 0.3}, {}),
    "six references": ({}, {"design": SIX}),
    "retarder first": ({}, {"design": [("polarizer", 10), ("retarder", 130), ("polarizer", 100)]}),
    "5x6 states": ({"analyser": 5, "ng": 6}, {}),
    "bare DoFP": ({"analyser": "bare"}, {"design": BARE}),
    "switched DoFP": ({"analyser": "switched"}, {}),
    "each arm": ({}, {"design": EACH_ARM, "mirror": MIRROR}),
    "double pass": ({}, {"design": [(*entry, "both", 45) for entry in CLASSIC]}),
    "leaky, shot noise": ({}, {"leak": 0.01, "shot": True}),
}


@pytest.mark.parametrize("name", INSTRUMENTS)
@pytest.mark.parametrize(("snr", "size", "limit"), [(None, (20, 24), 1e-5), (100, (96, 112), 1e-3)])
def test_accuracy_on_other_samples(name, snr, size, limit):
    build, run = INSTRUMENTS[name]
    bench = Bench(1000 + list(INSTRUMENTS).index(name), size, **build)
    assert bench.error(malus.ecm(*bench.run(snr=snr, **run))) < limit


@pytest.mark.parametrize("seed", range(24))
def test_a_sound_calibration_is_never_refused(seed):
    rng = np.random.default_rng(2000 + seed)
    size = [(1, 1), (2, 3), (1, 30), (30, 1), (8, 8), (17, 23)][seed % 6]
    snr = [20, 100, 1000, 1e5][seed // 6]
    bench = Bench(rng, size, variation=rng.uniform(0, 0.3))
    calibration = malus.ecm(*bench.run(snr=snr, shot=seed % 5 < 2, leak=rng.uniform(0, 0.02)))
    assert bench.error(calibration) < 3 / snr


def test_pixels_that_share_nothing():
    bench = Bench(1, (12, 12))
    bench.W[1:] += bench.rng.normal(0, 0.12, bench.W[1:].shape)
    bench.A[:, 1:] += bench.rng.normal(0, 120, bench.A[:, 1:].shape)
    assert bench.error(malus.ecm(*bench.run())) < 1e-5


def test_a_polarizer_may_leak_incoherently():
    bench = Bench(2, (16, 16))
    air, references = bench.run(off=0)
    for k, angle in enumerate((0, 90)):
        leak = bench.measure(element(angle + 90, leak=0, transmittance=0.01))
        references[k] = replace(references[k], B=references[k].B + leak)
    assert bench.error(malus.ecm(air, references)) < 1e-5


def test_weights_help_under_shot_noise():
    """With the same mean variance, shot noise is the smaller where polarizers cross."""
    errors = []
    for shot in (False, True):
        bench = Bench(3, (32, 32))
        errors.append(bench.error(malus.ecm(*bench.run(snr=100, shot=shot), smooth=False)))
    assert errors[1] < 0.85 * errors[0] < 0.85 * 0.0094


def test_report_and_file(tmp_path):
    bench = Bench(4)
    calibration = malus.ecm(*bench.run(snr=100))
    report = calibration.report
    for found, (angle, retardance, transmittance) in zip(
        report.references, bench.truth, strict=True
    ):
        assert found.angle == pytest.approx(angle, abs=0.1)
        assert found.transmittance == pytest.approx(transmittance, abs=1e-3)
        if found.kind == "retarder":
            assert found.retardance == pytest.approx(retardance, abs=0.1)
    assert report.snr == pytest.approx(100, rel=0.1)
    assert report.eigenvalue_ratio == pytest.approx(report.expected_ratio, rel=0.3)
    assert report.misfit == 0
    assert np.median(report.residual) == pytest.approx(0.01, rel=0.1)
    for true, found, scalar in (
        (bench.A, report.condition_a_map, report.condition_a),
        (bench.W, report.condition_w_map, report.condition_w),
    ):
        expected = np.linalg.cond(np.moveaxis(true, (0, 1), (2, 3)))
        np.testing.assert_allclose(found, expected, rtol=0.03)
        assert scalar == pytest.approx(np.median(expected), rel=0.05)
    noisy = calibration.measure(bench.measure(np.eye(4), 100), "mueller")["mueller"]
    assert calibration.noise == pytest.approx(rms(noisy - np.eye(4)[..., None, None]), rel=0.15)

    calibration.save(tmp_path / "c.h5")
    loaded = malus.Calibration.load(tmp_path / "c.h5")
    assert loaded.hash == calibration.hash == pickle.loads(pickle.dumps(calibration)).hash
    assert loaded.metadata["reference_angle"] == [r.angle for r in report.references]
    assert loaded.metadata["reference_kind"] == ["polarizer", "polarizer", "retarder"]
    assert loaded.metadata["snr"] == report.snr
    M = loaded.measure(bench.measure(SAMPLES[0]), "mueller")["mueller"]
    assert rms(M - SAMPLES[0][..., None, None]) < 0.003


def test_the_mirror_is_reported():
    bench = Bench(5, (12, 12))
    report = malus.ecm(*bench.run(EACH_ARM, mirror=MIRROR)).report
    assert report.mirror == pytest.approx((0.05 / 1.95, 12), abs=1e-4)


@pytest.mark.parametrize("dtype", ["uint16", "int64", "float32", ">f8"])
def test_dtypes_and_dark_frames(dtype):
    bench = Bench(6, (12, 14))
    air, references = bench.run()
    dark = bench.rng.integers(50, 150, bench.size).astype(dtype)

    def raw(B):
        return np.asfortranarray(np.rint(10 * B + dark).astype(dtype))

    references = [replace(r, B=raw(r.B)) for r in references]
    assert bench.error(malus.ecm(raw(air), references, dark=dark)) < 5e-5


@pytest.mark.parametrize("scale", [1e-15, 1e15])
def test_units_do_not_matter(scale):
    bench = Bench(7, (32, 32))
    air, references = bench.run(snr=100)
    usual = malus.ecm(air, references)
    scaled = malus.ecm(air * scale, [replace(r, B=r.B * scale) for r in references])
    np.testing.assert_allclose(scaled.W, usual.W, atol=1e-3)


def test_one_matrix_of_intensities():
    bench = Bench(8, (1, 1))
    air, references = bench.run()
    calibration = malus.ecm(air[..., 0, 0], [replace(r, B=r.B[..., 0, 0]) for r in references])
    np.testing.assert_allclose(calibration.W, bench.W[..., 0, 0], atol=1e-5)
    np.testing.assert_allclose(calibration.A, bench.A[..., 0, 0], atol=1e-2)
    assert calibration.report.condition_a_map.shape == (1, 1)


def test_smoothing_keeps_dust_and_borders():
    bench = Bench(9, (128, 128))
    rows, columns = np.indices(bench.size)
    dust = np.zeros(bench.size, bool)
    for row, column, radius in (20, 30, 1), (90, 70, 3), (127, 100, 2):
        speck = np.hypot(rows - row, columns - column) < radius
        bench.W[1:] += bench.rng.normal(0, 0.08, (3, 4, 1, 1)) * speck
        dust |= speck
    data = bench.run(snr=100)
    calibration = malus.ecm(*data)
    errors, raw = bench.errors(calibration), bench.errors(malus.ecm(*data, smooth=False))
    assert rms(errors[dust]) < 1.1 * rms(raw[dust])
    assert rms(errors) < 1e-3
    assert rms(np.concatenate([errors[0], errors[:, 0], errors[:, -1]])) < 0.2 * rms(raw)
    assert calibration.report.detail[20, 30] > 0.8 > 100 * calibration.report.detail.mean()


def test_smoothing_follows_ripples_as_well_as_the_best_gaussian():
    bench = Bench(13, (96, 96), variation=0)
    ripples = gaussian_filter(bench.rng.normal(size=bench.W[1:].shape), (0, 0, 8, 8))
    bench.W[1:] += 0.03 * ripples / ripples.std()
    data = bench.run(snr=100)
    raw = malus.ecm(*data, smooth=False)
    maps = raw.A / raw.A[:, 0].mean(0), raw.W
    blurred = [
        bench.error(malus.Calibration(*(gaussian_filter(m, (0, 0, sigma, sigma)) for m in maps)))
        for sigma in (1, 1.5, 2, 3, 4)
    ]
    assert bench.error(malus.ecm(*data)) < min(blurred)


@pytest.mark.parametrize(("analyser", "design"), [("switched", CLASSIC), ("bare", BARE)])
def test_smoothing_keeps_micro_polarizer_scatter(analyser, design):
    bench = Bench(10, (48, 48), analyser, scatter=0.02)
    data = bench.run(design, snr=100)
    error = bench.error(malus.ecm(*data))
    assert error < 0.0025
    assert error < 0.5 * bench.error(malus.ecm(*data, smooth=False))


@pytest.mark.parametrize("snr", [None, 100])
@pytest.mark.parametrize("outside", [0, 1], ids=["blocked", "open"])
def test_what_was_not_measured_is_nan(snr, outside):
    bench = Bench(11, (96, 96))
    air, references = bench.run()
    cover = np.clip((0.7 - np.hypot(bench.x, bench.y)) / 0.05, 0, 1)
    frames = np.array([air, *(r.B * cover + outside * (1 - cover) * air for r in references)])
    frames[..., 40, 40] = 0  # dead
    frames[:, 1, :, 41, 50] = 0  # one dead pixel of a DoFP cell
    frames += bench.rng.normal(0, 1000 / snr, frames.shape) if snr else 0
    frames[2, 1, 1, 42, 60] = 5000
    frames[1, 0, 3, 43, 30] = np.nan
    frames[3, 2, 0, 44, 35] = -np.inf
    frames[..., 45, 45] = 900  # stuck
    frames[3, 3, 3, 46, 55] += 400  # a cosmic ray
    references = [replace(r, B=B) for r, B in zip(references, frames[1:], strict=True)]
    calibration = malus.ecm(frames[0], references, saturation=5000)

    status, errors = calibration.report.status, bench.errors(calibration)
    bad = np.arange(40, 47), np.array([40, 50, 60, 30, 35, 45, 55])
    assert status[bad].tolist() == [1, 1, 2, 1, 1, 3, 4]
    assert (status[cover == 0] == Pixel.OUTSIDE_APERTURE).all()
    good = cover == 1
    good[bad] = False
    assert rms(errors[good]) < (1e-3 if snr else 1e-5)
    assert np.nanmax(errors) < 0.01
    M = calibration.measure(air, "mueller")["mueller"]
    np.testing.assert_array_equal(np.isnan(M).any((0, 1)), status != Pixel.CALIBRATED)
    assert np.isnan(M[:, :, cover < 0.8]).all()


@pytest.mark.parametrize("full_scale", [4095, 65535])
def test_integer_frames_clip_at_their_full_scale(full_scale):
    bench = Bench(12, (24, 24))
    air, references = bench.run()
    frames = np.array([air, *(r.B for r in references)])
    frames = np.rint(frames * full_scale / np.quantile(frames.max((0, 1, 2)), 0.8))
    raw = np.minimum(frames, full_scale).astype(np.uint16)
    references = [replace(r, B=B) for r, B in zip(references, raw[1:], strict=True)]
    status = malus.ecm(raw[0], references).report.status
    np.testing.assert_array_equal(status, 2 * (frames >= full_scale).any((0, 1, 2)))


def test_smoothing_follows_several_waves_up_to_the_border():
    bench = Bench(14, (144, 192), variation=0)
    for row, state in np.ndindex(3, 4):
        kx, ky, phase = bench.rng.uniform(-15, 15, 3)
        bench.W[1 + row, state] += 0.1 * np.sin(kx * bench.x + ky * bench.y + phase)
    assert bench.error(malus.ecm(*bench.run(snr=100))) < 1e-3


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_noise_that_is_cut_off_at_zero_is_no_fault(dtype):
    """Some states of an ideal instrument are crossed with the polarizers."""
    bench = Bench(15, (96, 128), variation=0)
    bench.W[:] = np.array([[1, 1, 1, 1], [1, -1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])[
        ..., None, None
    ]
    bench.A[:] = 700 * bench.W.swapaxes(0, 1)
    air, references = bench.run(snr=50)
    whole = bench.error(malus.ecm(air, references))
    air, *cut = (B.round().clip(0).astype(dtype) for B in (air, *(r.B for r in references)))
    calibration = malus.ecm(air, [replace(r, B=B) for r, B in zip(references, cut, strict=True)])
    assert calibration.report.calibrated_fraction > 0.999
    assert bench.error(calibration) < 2 * whole


def test_fine_structure_is_no_fault():
    bench = Bench(16, (192, 192), variation=0)
    for state in range(4):
        ripple = 0.2 * np.sin(30 * bench.x + 20 * bench.y + state)
        bench.W[1 + state % 3, state] += ripple
        bench.A[state, 3 - state % 3] += ripple * bench.A[state, 0]
    calibration = malus.ecm(*bench.run(snr=100))
    assert calibration.report.calibrated_fraction > 0.999
    assert bench.error(calibration) < 0.003
