"""Orientations: angles in degrees that repeat every half turn."""

from typing import Any

from malus.kernels.maths import approximate_atan
from malus.kernels.values import Value, where


def orientation(cos_twice: Value, sin_twice: Value) -> Any:
    """The angle in [0, 180) whose double points along (cos_twice, sin_twice)."""
    # The nearest multiple of 45 degrees does not depend on the polynomial, so both overlap in time.
    steep, below = abs(sin_twice) > abs(cos_twice), sin_twice < 0
    tangent = where(steep, -cos_twice, sin_twice) / where(steep, sin_twice, cos_twice)
    horizontal = where(cos_twice < 0, 90.0, where(below, 180.0, 0.0))
    nearest = where(steep, where(below, 135.0, 45.0), horizontal)
    angle = nearest + approximate_atan(tangent, scale=0.5)
    return where(angle >= 180, 0.0, angle)  # a tiny negative angle rounds up to 180
