import math

import numpy as np
import pytest
from scipy import ndimage, stats

import malus
from malus.processing import angle_sums, angle_windows
from tests.support import host_cuda
from tests.support.backends import activate


def test_differences_wrap(backend):
    a, b = np.array([179, 1, 45, 10, np.nan]), np.array([1, 179, 135, 10, 0.0])
    np.testing.assert_allclose(backend(malus.angle_difference, a, b), [-2, 2, -90, 0, np.nan])
    assert malus.angle_difference(170, -170, period=360) == -20
    assert malus.angle_difference(np.uint8(1), np.uint8(3)) == -2


def test_the_mean_is_scipys(backend):
    angles = np.random.default_rng(0).normal(178, 10, (7, 30)) % 180
    angles[2, 3] = np.nan
    for axis in (None, 0):
        expected = stats.circmean(angles, 180, axis=axis, nan_policy="omit")
        np.testing.assert_allclose(backend(malus.angle_mean, angles, axis), expected, atol=1e-4)
    assert malus.angle_mean([10, 50, 90], weights=[1, 1, 0]) == pytest.approx(30)
    assert np.isnan(malus.angle_mean([0, 90]))
    assert np.isnan(malus.angle_mean([np.nan]))


@pytest.mark.parametrize("sigma", [0.01, 20])
def test_the_local_spread_is_scipys(backend, sigma):
    angles = np.random.default_rng(1).normal(0, sigma, (9, 14)) % 180
    angles[4, 4] = np.nan

    def spread(values):
        return stats.circstd(values[~np.isnan(values)], 180)

    expected = ndimage.generic_filter(angles, spread, 5, mode="constant", cval=np.nan)
    expected[4, 4] = np.nan
    np.testing.assert_allclose(backend(malus.angle_spread, angles, 5), expected, rtol=1e-4)
    assert backend(malus.angle_spread, angles, None) == pytest.approx(spread(angles), rel=1e-4)


@pytest.mark.parametrize("window", [3, 11])
def test_float32_spread_and_mean_are_accurate(window):
    angles = np.random.default_rng(2).normal(70, 0.01, (90, 7)).astype(np.float32)
    exact, weights = angles.astype(float), np.arange(630).reshape(90, 7) % 2

    def spread(values):
        return stats.circstd(values[~np.isnan(values)], 180)

    expected = ndimage.generic_filter(exact, spread, window, mode="constant", cval=np.nan)
    np.testing.assert_allclose(malus.angle_spread(angles, window), expected, atol=2e-5)
    assert malus.angle_spread(angles, None) == pytest.approx(spread(exact), abs=2e-5)
    mean = stats.circmean(exact[weights > 0], 180)
    assert malus.angle_mean(angles, weights=weights) == pytest.approx(mean, abs=2e-5)


def test_mistakes_are_named():
    with pytest.raises(malus.MalusError, match="odd"):
        malus.angle_spread(np.zeros((5, 5)), 4)
    with pytest.raises(malus.MalusError, match="don't match"):
        malus.angle_difference(np.zeros(3), np.zeros(4))


@pytest.mark.parametrize("shapes", [((90, 7), (90, 7)), ((7,), (90, 1)), ((0, 3), ()), ((), ())])
def test_differences_broadcast(backend, shapes):
    rng = np.random.default_rng(3)
    a, b = (np.asarray(rng.uniform(0, 180, shape), np.float32) for shape in shapes)
    expected = np.degrees(np.angle(np.exp(2j * np.radians(a.astype(float) - b)))) / 2
    found = backend(malus.angle_difference, a, b)
    assert found.dtype == np.float32 and found.shape == expected.shape
    np.testing.assert_allclose(found, expected, atol=2e-5)


def compute_unit_vectors(angles, period):
    """Return complex128 unit vectors, with 0 for non-finite angles."""
    angles = np.asarray(angles, float)
    is_known = np.isfinite(angles)
    return is_known * np.exp(2j * np.pi * (np.where(is_known, angles, 0) % period) / period)


def compute_expected_spread(angles, window, period):
    """Return the spread by one pass per pixel, from float64 deviations about the mean."""
    vectors, radius = compute_unit_vectors(angles, period), window // 2
    expected = np.full(vectors.shape, np.nan)
    for y, x in np.argwhere(vectors):
        near = vectors[max(y - radius, 0) : y + radius + 1, max(x - radius, 0) : x + radius + 1]
        near = near[near != 0]
        expected[y, x] = np.sqrt(np.log1p(near.var() / abs(near.mean()) ** 2))
    return expected * period / (2 * np.pi)


def make_angles(rng, shape, sigma, dtype):
    """Return angles around the wrap at 180, of which a tenth are not finite."""
    angles = np.asarray(rng.normal(179.99, sigma, shape) % 180, dtype)
    is_missing = rng.random(shape) < 0.1
    angles[is_missing] = rng.choice([np.nan, np.inf, -np.inf], is_missing.sum())
    return angles


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("period", [180, 360])
def test_difference_is_exact_and_in_half_open_range(backend, dtype, period):
    limits = (np.arange(-9, 10) * period / 2).astype(dtype)
    neighbours = [np.nextafter(limits, direction) for direction in (-np.inf, np.inf)]
    random = np.random.default_rng(4).uniform(-1e5, 1e5, 200).astype(dtype)
    a = np.concatenate([limits, *neighbours, random])
    a = a[(abs(a) > 1e-30) | (a == 0)]  # A GPU flushes subnormal numbers to zero.
    actual = backend(malus.angle_difference, a, np.zeros_like(a), period=period)
    expected = np.array([math.remainder(angle, period) for angle in a.tolist()])
    expected[expected == period / 2] *= -1
    np.testing.assert_array_equal(actual, expected.astype(dtype), strict=True)


@pytest.mark.parametrize(
    ("a_dtype", "b_dtype", "expected_dtype"),
    [("u1", "bool", "f4"), ("f2", "i2", "f4"), ("f4", "f8", "f8"), ("i4", "f4", "f8")],
)
def test_difference_promotes_strided_operands(backend, a_dtype, b_dtype, expected_dtype):
    a = np.arange(240).reshape(2, 3, 40).astype(a_dtype)[:, ::-1, ::3]
    b = np.ones((3, 1), b_dtype)
    expected = ((a.astype(float) - 1 + 90) % 180 - 90).astype(expected_dtype)
    np.testing.assert_array_equal(backend(malus.angle_difference, a, b), expected, strict=True)


@pytest.mark.parametrize("min_grouped_angles", [4, 1 << 14])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((1003,), None),
        ((67, 21), 0),
        ((9, 83), -1),
        ((3, 5, 40), 0),
        ((5, 40, 3), 2),
        ((6, 5, 7), (2, 0)),
        ((4, 9), ()),
        ((), None),
    ],
)
def test_weighted_mean_matches_float64(backend, monkeypatch, min_grouped_angles, shape, axis):
    monkeypatch.setattr(angle_sums, "MIN_GROUPED_ANGLES", min_grouped_angles)
    rng = np.random.default_rng(5)
    angles, weights = (
        make_angles(rng, shape, 40, "float32"),
        np.asarray(abs(make_angles(rng, shape, 40, float))),
    )
    actual = backend(malus.angle_mean, angles, axis, weights=weights)
    total = np.sum(
        compute_unit_vectors(angles, 180) * np.nan_to_num(weights, posinf=0, neginf=0), axis
    )
    expected = np.where(total == 0, np.nan, np.degrees(np.angle(total)) / 2)
    assert actual.dtype == np.float32 and actual.shape == expected.shape
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    assert not ((actual < 0) | (actual >= 180)).any()
    assert not (abs((actual - expected + 90) % 180 - 90) > 8e-6).any()  # Half a float32 step.


def test_mean_of_nearly_opposite_angles_is_accurate(backend):
    first = np.linspace(0, 89, 50)
    angles = np.stack([first, first + 89.9999])
    np.testing.assert_allclose(backend(malus.angle_mean, angles, 0), angles.mean(0), atol=1e-5)


def test_empty_inputs_give_nan_or_empty_results(backend):
    assert np.isnan(backend(malus.angle_mean, np.zeros((0, 3)), 0)).tolist() == [True] * 3
    assert backend(malus.angle_mean, np.zeros((0, 3)), 1).shape == (0,)
    assert np.isnan(backend(malus.angle_spread, np.zeros(0), None))
    assert backend(malus.angle_spread, np.zeros((0, 3))).shape == (0, 3)


def test_global_spread_of_large_map_matches_float64(backend):
    angles = make_angles(np.random.default_rng(6), (301, 203), 0.001, "float32")
    vectors = compute_unit_vectors(angles, 180)[np.isfinite(angles)]
    expected = np.degrees(np.sqrt(-np.log1p(-vectors.var()))) / 2
    assert backend(malus.angle_spread, angles, None) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("dtype", "window", "period"),
    [
        ("float32", 3, 360),
        ("float32", 5, 180),
        ("float32", 9, 180),
        ("float32", 11, 180),
        ("float64", 3, 180),
        ("float64", 19, 360),
    ],
)
def test_local_spread_matches_float64(backend, monkeypatch, dtype, window, period):
    monkeypatch.setattr(angle_windows, "BAND_PIXELS", 1)
    rng = np.random.default_rng(7)
    for shape, sigma in [((97, 21), 0.01), ((12, 70), 15), ((2, 35), 0), ((11, 2), 3)]:
        angles = make_angles(rng, shape, sigma, dtype) * (period / 180)
        actual = backend(malus.angle_spread, angles, window, period=period)
        expected = compute_expected_spread(angles, window, period)
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=2e-5 * period / 180)


@pytest.mark.parametrize("shape", [(1, 1), (1, 20), (20, 1), (3, 150)])
@pytest.mark.parametrize("window", [5, 71, 10**9 + 1])
def test_local_spread_with_window_larger_than_map(shape, window):
    angles = make_angles(np.random.default_rng(8), shape, 5, "float32")
    expected = compute_expected_spread(angles, window, 180)
    np.testing.assert_allclose(malus.angle_spread(angles, window), expected, atol=2e-5)


def test_spread_of_cancelling_angles_is_capped(backend):
    angles, expected = np.array([[0, 90]], np.float32), np.degrees(np.sqrt(-2 * np.log(1e-6))) / 2
    for window in (None, 3, 11):
        np.testing.assert_allclose(backend(malus.angle_spread, angles, window), expected, rtol=1e-6)


def test_negative_weight_is_error_on_host_and_nan_on_gpu(backend):
    angles, weights = np.full((2, 2), 30.0), np.array([[1.0, 1], [1, -1]])
    with pytest.raises(malus.MalusError, match="none below zero"):
        malus.angle_mean(backend.send(angles), weights=weights)
    if backend.device == "cuda":
        actual = backend(malus.angle_mean, angles, 0, weights=weights)
        np.testing.assert_array_equal(actual, [30, np.nan])


@pytest.mark.parametrize("axis", [2, (0, 0), 0.5])
def test_invalid_axis_error_names_shape_and_axis(axis):
    with pytest.raises(malus.MalusError, match=r"shape \(2, 3\) have no axis"):
        malus.angle_mean(np.zeros((2, 3)), axis)


def test_gpu_calls_never_wait_for_device(monkeypatch):
    backend = activate("cuda-on-host", monkeypatch)
    angles = backend.send(np.full((4, 9), 30, np.float32))
    before = host_cuda.calls.copy()
    results = [
        malus.angle_difference(angles, 29),
        malus.angle_mean(angles, 0, weights=angles) / 30,
        *(malus.angle_spread(angles, window) + 1 for window in (None, 3, 11)),
    ]
    assert not {"download", "synchronize"} & set(host_cuda.calls - before)
    for result in results:
        np.testing.assert_allclose(backend.fetch(result), 1, atol=2e-5)
