"""Linearly polarized light, as seen through analysers at 0, 45, 90 and 135 degrees."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from malus.kernels.maths import NAN, minimum
from malus.kernels.values import mark_boundary, sqrt, where
from malus.optics.angles import orientation

_UNPOLARIZED = 1e-6
"""A smaller DoLP is rounding, and has no angle."""


def stokes(channels: Sequence[Any]) -> list[Any]:
    i0, i45, i90, i135 = channels
    return [0.5 * ((i0 + i90) + (i45 + i135)), i0 - i90, i45 - i135]


def analysed(s0: Any, s1: Any, s2: Any) -> list[Any]:
    """What ideal analysers pass."""
    return [0.5 * (s0 + s1), 0.5 * (s0 + s2), 0.5 * (s0 - s1), 0.5 * (s0 - s2)]


class LinearLight:
    """Every DoFP output at one pixel. Only plain intensities keep their values when clipped."""

    def __init__(
        self, channels: Sequence[Any], vector: Sequence[Any], saturated: Any, min_signal: Any
    ) -> None:
        self.i0, self.i45, self.i90, self.i135 = channels
        self.s0, self._s1, self._s2 = map(mark_boundary, vector)
        self.s1, self.s2 = where(saturated, NAN, self._s1), where(saturated, NAN, self._s2)
        self.saturated = saturated
        self._per_s0 = where(saturated | (self.s0 <= min_signal), NAN, 1.0 / self.s0)

    @cached_property
    def dolp(self) -> Any:
        q, u = self._s1 * self._per_s0, self._s2 * self._per_s0
        return minimum(sqrt(q * q + u * u), 1.0)

    @property
    def aop(self) -> Any:
        return where(self.dolp > _UNPOLARIZED, orientation(self._s1, self._s2), NAN)
