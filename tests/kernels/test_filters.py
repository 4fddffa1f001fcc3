"""Filters give NumPy's results on every back end, whatever the tiling and the arrays' alignment."""

import numpy as np
import pytest

import malus
from malus.kernels.launch import launch
from malus.kernels.values import sqrt
from tests.support.backends import activate


def compute_arithmetic(a, b):
    numerator, denominator = a.here().at(0, 1), b.here()
    return {
        "quotient": numerator / denominator,
        "reciprocal": 1.0 / denominator,
        "root": sqrt(denominator),
    }


def test_division_and_root_are_correctly_rounded(backend):
    generator = np.random.default_rng(0)
    shape = (2, 4096 if backend.name == "gpu" else 64, 2048)
    signs = generator.choice([-1, 1], shape)
    a, b = (signs * 10 ** generator.uniform(-18, 18, shape)).astype(np.float32)
    specials = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 1, -3, 2e-30, 1e7])
    a[:9, 1:10], b[:9, :9] = np.meshgrid(specials, specials)
    a[9, 1:3], b[9, :2] = (3e30, 7e37), (1e-20, 7e37)
    out = backend.send({name: np.empty_like(a) for name in ("quotient", "reciprocal", "root")})
    launch(compute_arithmetic, (), backend.send({"a": a, "b": b}), out)
    with np.errstate(all="ignore"):
        numerators = np.column_stack([a[:, 1:], a[:, -2]])
        expected = {"quotient": numerators / b, "reciprocal": 1 / b, "root": np.sqrt(b)}
    for name, actual in backend.fetch(out).items():
        np.testing.assert_array_equal(actual, expected[name])
        is_number = ~np.isnan(actual)
        assert (np.signbit(actual) == np.signbit(expected[name]))[is_number].all()


@pytest.mark.parametrize("name", ["cuda-on-host", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("colour", ["mono", "RGGB"])
def test_clipped_pixel_reaches_across_tiles(name, colour, monkeypatch):
    """Tiles without a clipped pixel in reach run other code than those with one."""
    backend, generator = activate(name, monkeypatch), np.random.default_rng(1)
    mosaic = generator.integers(1, 200, (100, 200), np.uint8)
    for distance in range(-8, 8):
        clipped = mosaic.copy()
        clipped[32 + distance, 20] = clipped[80, 128 + distance] = 255
        counts = np.zeros(1, np.int32), backend.send(np.zeros(1, np.int32))
        arguments = clipped, ("s1", "saturated")
        np.testing.assert_equal(
            backend(malus.demosaic, *arguments, colour=colour, count=counts[1]),
            malus.demosaic(*arguments, colour=colour, count=counts[0]),
        )
        assert backend.fetch(counts[1]) == counts[0] > 0


def test_views_at_any_alignment_give_the_same_maps(backend):
    wide = np.random.default_rng(2).integers(1, 4000, (40, 88), np.uint16)
    device_wide, device_out = backend.send((wide, np.zeros(wide.shape, np.float32)))
    for start, out_start in ((4, 4), (2, 4), (4, 1)):
        out = {"s1": device_out[:, out_start : out_start + 76]}
        malus.demosaic(device_wide[:, start : start + 76], method="bilinear", out=out)
        expected = malus.demosaic(wide[:, start : start + 76].copy(), "s1", "bilinear")["s1"]
        np.testing.assert_array_equal(backend.fetch(device_out)[:, out_start:][:, :76], expected)


def test_image_taller_than_a_grid_is_covered(backend):
    column = np.arange(8 * 70_000, dtype=np.float32)[:, None]
    out = backend.send({"twice": np.zeros_like(column)})
    launch(double_values, (), backend.send({"values": column}), out)
    np.testing.assert_array_equal(backend.fetch(out)["twice"], 2 * column)


def double_values(values):
    return {"twice": 2.0 * values.here()}
