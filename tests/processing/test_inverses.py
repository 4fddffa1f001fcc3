"""The per-pixel inversion kernel, and the other work of loading a large calibration."""

import numpy as np
import pytest

import malus
from malus.optics.mosaic import SONY
from malus.processing import inverses, sensor
from malus.processing.arrays import Place
from malus.processing.calibration_arrays import compute_finite_median


@pytest.fixture(params=["kernel", "numpy"])
def _inversion_method(request, monkeypatch):
    if request.param == "kernel":
        monkeypatch.setattr(inverses, "MIN_KERNEL_PIXELS", 2)


def make_matrices(rng, planes, conditions):
    """Return a (*planes, H, W) array whose pixels have these condition numbers."""
    u, s, vt = np.linalg.svd(rng.normal(size=(*conditions.shape, *planes)), full_matrices=False)
    s = conditions[..., None] ** -np.linspace(0, 1, planes[1])
    return np.moveaxis(u * s[..., None, :] @ vt, (2, 3), (0, 1)).copy()


def compute_pseudo_inverses(matrices):
    stack = np.moveaxis(matrices.astype(float), (0, 1), (2, 3))
    return np.moveaxis(np.linalg.pinv(stack), (2, 3), (0, 1))


@pytest.mark.usefixtures("_inversion_method")
@pytest.mark.parametrize(("planes", "dtype"), [((4, 4), "f4"), ((4, 4), "f8"), ((6, 3), "f4")])
def test_inverse_matches_lapack_to_float32_rounding(planes, dtype):
    rng = np.random.default_rng(0)
    matrices = make_matrices(rng, planes, 10 ** rng.uniform(0, 3.5, (9, 21))).astype(dtype)
    matrices *= 10 ** rng.uniform(-6, 6, (9, 21))
    expected = compute_pseudo_inverses(matrices)
    errors = abs(inverses.invert_per_pixel(matrices) - expected) / abs(expected).max((0, 1))
    assert errors.max() < 7e-8


@pytest.mark.usefixtures("_inversion_method")
def test_ill_conditioned_and_non_finite_pixels_are_nan():
    conditions = np.ones((2, 17))
    conditions[0, :5] = 3e4, 1e6, 1e8, 1e12, 1e17
    matrices = make_matrices(np.random.default_rng(1), (4, 4), conditions)
    matrices[:, :, 0, 5], matrices[:, :, 0, 6], matrices[:, :, 0, 7] = 0, 1, np.nan
    for index, (row, column) in enumerate(np.ndindex(4, 4)):
        matrices[row, column, 1, index] = (np.nan, np.inf, -np.inf)[index % 3]
    expected = np.zeros((4, 4, 2, 17), bool)
    expected[..., 0, :8] = expected[..., 1, :16] = True
    np.testing.assert_array_equal(np.isnan(inverses.invert_per_pixel(matrices)), expected)


@pytest.mark.usefixtures("_inversion_method")
def test_calibration_recovers_matrix_and_noise_gain(backend):
    rng = np.random.default_rng(2)
    A, W = (make_matrices(rng, (n, 4), np.full((5, 18), 2.0)) for n in (4, 5))
    W, M = W.swapaxes(0, 1), np.diag([9.0, 3, 2, 1]) + rng.uniform(0, 0.2, (4, 4))
    calibration = malus.Calibration(A, W)
    B = np.einsum("ai...,ij,jg...->ag...", A, M, W)
    actual = backend(calibration.measure, B, "mueller")["mueller"]
    np.testing.assert_allclose(actual, np.broadcast_to(M[..., None, None], actual.shape), atol=1e-5)
    rows = compute_pseudo_inverses(A)[0], compute_pseudo_inverses(W)[:, 0]
    expected_gain = np.prod([np.median(np.linalg.norm(row, axis=0)) for row in rows])
    assert calibration.noise_gain == pytest.approx(expected_gain, rel=1e-6)
    with pytest.raises(malus.MalusError, match="W can't be inverted"):
        malus.Calibration(A, np.ones_like(W))


@pytest.mark.parametrize("count", [1, 2, 7, 1000])
def test_finite_median_matches_numpy(count):
    values = np.random.default_rng(count).normal(size=count)
    assert compute_finite_median(np.r_[np.nan, values, np.inf]) == np.median(values)
    assert np.isnan(compute_finite_median(np.array([np.nan])))


@pytest.mark.parametrize("by_cell", [False, True])
@pytest.mark.parametrize("height", [2, 9, 16, 17, 18, 43])
def test_sensor_correction_is_independent_of_band_height(monkeypatch, by_cell, height):
    rng = np.random.default_rng(height)
    offset, gain, diattenuation, angle = rng.normal(0, 0.02, (4, height, 13))
    gain[rng.random(gain.shape) < 0.05] = np.nan
    maps = offset, 1 + gain, 0.9 + diattenuation, sensor.ideal_angles(SONY, gain.shape) + 50 * angle
    corrections = []
    for band_pixels in (1, 1 << 16):
        monkeypatch.setattr(sensor, "_BAND_PIXELS", band_pixels)
        planes = malus.SensorCalibration(*maps).planes(Place(gain, "gain"), by_cell=by_cell)
        corrections.append(planes["correction"])
    np.testing.assert_array_equal(*corrections)
