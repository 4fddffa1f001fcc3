"""A Mueller matrix from intensities, and what it says about a specimen."""

from functools import cached_property
from typing import Any

import numpy as np

from malus.kernels.maths import NAN, atan2, is_finite, is_nan, maximum
from malus.kernels.values import Matrix, sqrt, where
from malus.optics import cloude
from malus.optics.angles import orientation
from malus.optics.lu_chipman import Factors, squared_norm

_NO_AXIS = 1e-4
"""A smaller diattenuation, or sine of linear retardance, has no axis."""


def from_grid(analyser_inverse: Matrix, intensities: Matrix, generator_inverse: Matrix) -> Matrix:
    """Solve B = A M W."""
    m: Matrix = analyser_inverse @ intensities @ generator_inverse
    return m


def from_pairs(inverse: Matrix, intensities: Matrix) -> Matrix:
    """Solve B[k] = A[k] M W[:, k], given the pseudo-inverse of that system."""
    m: Matrix = (inverse @ intensities).reshape(-1, 4)
    return m


class Specimen:
    """Every Mueller output at one pixel. A linear analyser leaves the last row out, or NaN."""

    def __init__(self, matrix: Matrix, saturated: Any, min_signal: Any, tolerance: Any) -> None:
        self.intensity, self.saturated, self._tolerance = matrix[0, 0], saturated, tolerance
        unmeasured = saturated | ~is_finite(matrix[:3].sum())
        if len(matrix) == 4:
            absent = np.bitwise_and.reduce([is_nan(element) for element in matrix[3]])
            unmeasured |= ~(is_finite(matrix[3].sum()) | absent)
        matrix = np.vstack([matrix, np.full((4 - len(matrix), 4), NAN)])
        self.mueller = where(unmeasured, NAN, matrix)
        scale = where(unmeasured | (self.intensity <= min_signal), NAN, 1.0 / self.intensity)
        self._known = is_finite(scale)
        self._m = matrix * scale
        self._m[0, 0] = 1.0

    @property
    def mueller_normalized(self) -> Any:
        return where(self._known, self._m, NAN)

    @cached_property
    def diattenuation(self) -> Any:
        return sqrt(self._m[0, 1:] @ self._m[0, 1:])

    @property
    def diattenuation_axis(self) -> Any:
        d1, d2 = self._m[0, 1:3]
        return where(d1 * d1 + d2 * d2 >= _NO_AXIS**2, orientation(d1, d2), NAN)

    @property
    def polarizance(self) -> Any:
        return sqrt(self._m[1:, 0] @ self._m[1:, 0])

    @property
    def depolarization_index(self) -> Any:
        """Gil and Bernabeu's: 1 without depolarization, 0 for an ideal depolarizer."""
        rest = self._m[0, 1:] @ self._m[0, 1:] + squared_norm(self._m[1:])
        return sqrt(rest * (1 / 3))

    # Lu-Chipman

    @cached_property
    def _factors(self) -> Factors:
        return Factors(self._m)

    @property
    def diattenuator(self) -> Any:
        factor = self._factors.diattenuator
        return where(is_finite(factor[1, 1]), factor * self.intensity, NAN)

    @property
    def retarder(self) -> Any:
        return self._factors.retarder

    @property
    def depolarizer(self) -> Any:
        return self._factors.depolarizer

    @property
    def depolarization(self) -> Any:
        return self._factors.depolarization

    @property
    def negative_determinant(self) -> Any:
        return self._factors.negative_determinant

    @property
    def retardance(self) -> Any:
        r = self.retarder
        axis = np.array([r[2, 3] - r[3, 2], r[3, 1] - r[1, 3], r[1, 2] - r[2, 1]])
        return atan2(sqrt(axis @ axis), r[1, 1] + r[2, 2] + r[3, 3] - 1.0)

    @cached_property
    def _sin_linear(self) -> Any:
        return sqrt(self.retarder[1:3, 3] @ self.retarder[1:3, 3])

    @property
    def linear_retardance(self) -> Any:
        return atan2(self._sin_linear, self.retarder[3, 3])

    @property
    def circular_retardance(self) -> Any:
        r = self.retarder
        # Towards half a wave the first pair vanishes in rounding; the second has the same angle.
        first = np.array([r[1, 2] - r[2, 1], r[1, 1] + r[2, 2]])
        second = -np.array([r[1, 3] * r[3, 2] - r[2, 3] * r[3, 1], r[1:3, 3] @ r[3, 1:3]])
        sin, cos = where(r[3, 3] > 0, first, where(self._sin_linear >= _NO_AXIS, second, NAN))
        return atan2(sin, cos)

    @property
    def fast_axis(self) -> Any:
        r = self.retarder
        return where(self._sin_linear >= _NO_AXIS, orientation(r[2, 3], -r[1, 3]), NAN)

    @property
    def slow_axis(self) -> Any:
        r = self.retarder
        return where(self._sin_linear >= _NO_AXIS, orientation(-r[2, 3], r[1, 3]), NAN)

    # Cloude

    @cached_property
    def _coherency(self) -> Matrix:
        return cloude.coherency(self.mueller_normalized)

    @cached_property
    def _eigen(self) -> tuple[list[Any], Matrix]:
        return cloude.eigen(self._coherency)

    @property
    def admissible(self) -> Any:
        return cloude.is_admissible(self._coherency, self._tolerance)

    @cached_property
    def eigenvalues(self) -> Any:
        return cloude.descending(self._eigen[0])

    @property
    def min_eigenvalue(self) -> Any:
        return self.eigenvalues[3]

    @property
    def entropy(self) -> Any:
        return maximum(cloude.entropy(self._eigen[0]), 0.0)

    @property
    def mueller_filtered(self) -> Any:
        return cloude.filtered(self._m, *self._eigen) * self.intensity
