"""Values of kind double are float64 on every back end."""

import numpy as np
import pytest

from malus.kernels.launch import launch
from malus.kernels.maths import NAN
from malus.kernels.values import floor, sqrt, where


def compute_in_double(x):
    value = x.here("double")
    return {
        "root": sqrt(abs(-value)) / 3.0,
        "fraction": where(value < 0, NAN, value * 0.1 - floor(value * 0.1)),
        "rounding_error": (value - value.to("float").to("double")).to("float"),
    }


@pytest.mark.parametrize("dtype", ["float64", "float32", "int32", "uint32", "bool"])
def test_double_arithmetic_matches_numpy_float64(backend, dtype):
    x = np.random.default_rng(0).uniform(0, 2**30, (5, 37))
    x[0] *= -1 if dtype in ("float64", "float32", "int32") else 0
    x = x.astype(dtype)
    dtypes = {"root": "float64", "fraction": "float64", "rounding_error": "float32"}
    out = backend.send({name: np.empty(x.shape, dtype) for name, dtype in dtypes.items()})
    launch(compute_in_double, (), backend.send({"x": x}), out)
    actual, x = backend.fetch(out), x.astype(float)
    np.testing.assert_array_equal(actual["root"], np.sqrt(abs(x)) / 3)
    np.testing.assert_array_equal(actual["rounding_error"], np.float32(x - np.float32(x)))
    # The kernel's fused product has no rounding error, so compare on the unit circle.
    expected = np.where(x < 0, np.nan, x * 0.1 % 1)
    np.testing.assert_allclose(
        *np.sin(2 * np.pi * np.array([actual["fraction"], expected])), atol=1e-7
    )
