"""Functions that back ends lack in vector form, built from selects and polynomials."""

from collections.abc import Callable
from typing import Any

import numpy as np

from malus.kernels.values import Number, Value, floor, where

NAN = float("nan")
SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)
"""Added to a divisor that is not negative, it turns 0 / 0 into 0."""


def maximum(x: Number, limit: Number) -> Any:
    """The larger. A NaN in `x` stays."""
    return where(limit > x, limit, x)


def minimum(x: Number, limit: Number) -> Any:
    """The smaller. A NaN in `x` stays."""
    return where(limit < x, limit, x)


def clip(x: Number, low: Number, high: Number) -> Any:
    return minimum(maximum(x, low), high)


def is_nan(x: Value) -> Any:
    return ~x.equals(x)


def is_finite(x: Value) -> Any:
    return abs(x) < float("inf")


def approximate(function: Callable[[Any], Any], x: Value, degree: int) -> Any:
    """A smooth `function` on [0, 1], as the polynomial through its Chebyshev points."""
    fit = np.polynomial.Chebyshev.interpolate(function, degree, domain=[0, 1])
    result: Any = 0.0
    for coefficient in fit.convert(kind=np.polynomial.Polynomial).coef[::-1]:
        result = result * x + float(coefficient)
    return result


def approximate_atan(t: Value, scale: float = 1.0) -> Any:
    """Return `scale` times the arctangent in degrees, for t from -1 to 1. Good to 1e-6 rad."""
    return t * approximate(lambda u: scale * np.degrees(np.arctan(u**0.5)) / u**0.5, t * t, 6)


def atan2(y: Value, x: Value) -> Any:
    """The angle of (x, y) in degrees, from -180 to 180, good to 1e-6 rad. NaN at the origin."""
    steep = abs(y) > abs(x)
    t = where(steep, abs(x), abs(y)) / where(steep, abs(y), abs(x))
    angle = approximate_atan(t)
    angle = where(steep, 90.0 - angle, angle)
    angle = where(x < 0, 180.0 - angle, angle)
    return where(y < 0, -angle, angle)


def cos_sin(turns: Value) -> tuple[Any, Any]:
    """The cosine and sine of an angle in whole turns, good to 1e-6, or 1e-13 for a double."""
    degree = 9 if turns.kind == "double" else 6
    u = 2.0 * (turns - floor(turns + 0.5))
    cos = approximate(lambda v: np.cos(np.pi * v**0.5), u * u, degree)
    return cos, u * approximate(lambda v: np.pi * np.sinc(v**0.5), u * u, degree)


def log2(x: Value) -> Any:
    """Good to 1e-6 for positive numbers. Zero gives -127."""
    bits = Value("bits", "int", x)
    fraction = (bits & 0x7FFFFF).to("float") * 2.0**-23
    exponent = (((bits >> 23) & 0xFF) - 127).to("float")
    return exponent + fraction * approximate(lambda f: np.log2(1 + f) / f, fraction, 7)


def mirrored(index: Value, size: Value, reach: int) -> Any:
    """Reflect an index that lies up to `reach` outside [0, size) about the outermost pixels."""
    last, index = size - 1, abs(index)
    for _ in range((reach + 1) // 2):
        index = abs(last - abs(index - last))
    return minimum(index, last)


def repeating(index: Value, size: Value) -> Any:
    """The nearest index in [0, size) that is the same modulo 4."""
    last = size - 1
    index = where(index > last, last - ((last - index) & 3), where(index < 0, index & 3, index))
    return clip(index, 0, last)
