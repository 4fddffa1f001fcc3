"""What `demosaic` needs for colour: the intensity that is white in the picture."""

from collections.abc import Iterable
from typing import Any

from malus.errors import InputError
from malus.processing.arrays import number


def white_levels(white: Any) -> list[float]:
    """For red, green and blue, from one level or three."""
    several = isinstance(white, Iterable) and getattr(white, "ndim", 1) > 0
    levels = [number(level, "white") for level in (white if several else [white] * 3)]
    if len(levels) != 3 or min(levels) <= 0:
        raise InputError(f"white must be a positive level, or three of them, not {white!r}")
    return levels


def full_scale(saturation: float | None, dark: Any) -> float:
    """The default white. Floats with no saturation level are taken to run from 0 to 1."""
    if not saturation:
        return 1.0
    return saturation - dark if isinstance(dark, float) and dark < saturation else saturation
