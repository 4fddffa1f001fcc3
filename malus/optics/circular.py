"""Circular statistics on traced values. An angle is in degrees, and repeats every `period`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from malus.kernels.maths import NAN, approximate, atan2, clip, cos_sin, is_finite, log2, maximum
from malus.kernels.values import Value, floor, sqrt, where

MIN_RESULTANT_LENGTH = 1e-6
"""Angles whose mean unit vector is shorter have no mean direction."""


class Moments(NamedTuple):
    """A set of unit vectors: their count, their mean, and their mean squared distance from it."""

    weight: Any
    cos: Any
    sin: Any
    variance: Any


def wrap_difference(difference: Value, period: float) -> Any:
    """Return the equivalent of `difference` in [-period / 2, period / 2)."""
    wrapped = difference - period * floor(difference * (1 / period) + 0.5)
    # The quotient is rounded, so it may be off by one next to either limit.
    wrapped = where(wrapped < -period / 2, wrapped + period, wrapped)
    return where(wrapped >= period / 2, wrapped - period, wrapped)


def compute_weighted_vector(angle: Value, weight: Value | None, period: float) -> list[Any]:
    """Return weight * (cos, sin, 1), from and as doubles. `weight` defaults to 1.

    A non-finite angle or weight gives zeros, and a negative weight gives NaN.
    """
    is_known = is_finite(angle)
    if weight is None:
        weight = where(is_known, 1.0, 0.0).to("double")
    else:
        weight = where(weight < 0, NAN, where(is_known & is_finite(weight), weight, 0.0))
    cos, sin = cos_sin(where(is_known, angle, 0.0) * (1 / period))
    return [weight * cos, weight * sin, weight]


def compute_mean_direction(sums: Sequence[Value], period: float) -> Any:
    """Return the float mean in [0, period), from sums of `compute_weighted_vector`."""
    scale = 1.0 / sums[2]
    x, y = sums[0] * scale, sums[1] * scale
    # atan2 is good to 1e-6 rad. The tangent of its residual corrects it.
    estimate = atan2(y, x) * (1 / 360)
    cos, sin = cos_sin(estimate)
    turns = estimate + (y * cos - x * sin) / (x * cos + y * sin) * (1 / math.tau)
    mean = (where(turns < 0, turns + 1.0, turns) * period).to("float")
    mean = where(mean >= period, 0.0, mean)  # A tiny negative angle rounds up to the period.
    return where(x * x + y * y > MIN_RESULTANT_LENGTH**2, mean, NAN)


def compute_spread_from_sums(sums: Sequence[Value], period: float) -> Any:
    """Return sqrt(-2 ln R) as a float in degrees, from sums of `compute_weighted_vector`."""
    cos, sin, weight = sums
    return _compute_spread((weight * weight / (cos * cos + sin * sin) - 1.0).to("float"), period)


def compute_moments(angle: Value, period: float) -> Moments:
    """Return the float moments of one angle, a double. Its weight is 0 unless it is finite."""
    is_known = is_finite(angle)
    turns = where(is_known, angle, 0.0) * (1 / period)
    cos, sin = cos_sin((turns - floor(turns + 0.5)).to("float"))
    return Moments(where(is_known, 1.0, 0.0), cos, sin, 0.0)


def pool_moments(sets: Sequence[Moments]) -> Moments:
    """Return the moments of the union of `sets`.

    The variance equals 1 - R^2. Summing it from deviations keeps it accurate in float32, in which
    that subtraction would cancel.
    """
    weight = sum(s.weight for s in sets)
    scale = 1.0 / maximum(weight, 1.0)
    cos = sum(s.weight * s.cos for s in sets) * scale
    sin = sum(s.weight * s.sin for s in sets) * scale
    deviations = [(s, s.cos - cos, s.sin - sin) for s in sets]
    variance = sum(s.weight * (s.variance + x * x + y * y) for s, x, y in deviations) * scale
    return Moments(weight, cos, sin, variance)


def compute_spread_from_moments(moments: Moments, period: float) -> Any:
    """Return sqrt(-2 ln R) in degrees."""
    _, cos, sin, variance = moments
    return _compute_spread(variance / (cos * cos + sin * sin), period)


def _compute_spread(ratio: Value, period: float) -> Any:
    """`ratio` is (1 - R^2) / R^2, so that -2 ln R is log1p(ratio)."""
    ratio = clip(ratio, 0.0, MIN_RESULTANT_LENGTH**-2)
    near_zero = ratio * approximate(lambda x: np.log1p(x) / x, ratio, 8)
    logarithm = where(ratio >= 1, log2(ratio + 1.0) * math.log(2), near_zero)
    return sqrt(logarithm) * (period / math.tau)
