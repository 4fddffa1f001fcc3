"""Lu and Chipman's decomposition, M = depolarizer @ retarder @ diattenuator.

A diattenuator is divided out, which leaves a 3x3 block X. The retarder is the rotation nearest to
X, so where det X < 0 only the weakest direction is reversed and the retarder stays continuous.
"""

from typing import Any

import numpy as np

from malus.kernels.maths import NAN, approximate, clip, maximum, minimum
from malus.kernels.values import Matrix, sqrt, where

_TINY = 1e-30
"""Keeps 0 / 0 out of results that don't depend on the quotient."""
_ROUNDING = 1e-5
"""Anything smaller, beside M[0, 0], can't be told from zero after a few float32 steps."""

_EYE = np.eye(3, dtype=object)


def cofactors(x: Matrix) -> Matrix:
    """det(X) X^-T: it has the singular vectors of X, and the values s2 s3, s1 s3 and s1 s2."""
    after, before = [1, 2, 0], [2, 0, 1]
    below, above = x[after], x[before]
    result: Matrix = below[:, after] * above[:, before] - below[:, before] * above[:, after]
    return result


def squared_norm(x: Matrix) -> Any:
    return sum(row @ row for row in x)


def largest_eigenvalue(symmetric: Matrix) -> Any:
    """By the trigonometric solution of the characteristic cubic."""
    mean = np.trace(symmetric) * (1 / 3)
    deviation = symmetric - mean * _EYE
    spread = sqrt(squared_norm(deviation) * (1 / 6))
    determinant = deviation[0] @ cofactors(deviation)[0]
    cos_3t = clip(determinant / (2.0 * spread * spread * spread + _TINY), -1.0, 1.0)
    cos_t = approximate(lambda c: np.cos(np.arccos(c) * 2 / 3), sqrt(0.5 + 0.5 * cos_3t), 6)
    return mean + 2.0 * spread * cos_t


class NearestRotation:
    """The rotation nearest to X, and X's singular values s1 >= s2 >= |s3|, with no SVD.

    s3 has the sign of det X. Adding a multiple of the cofactors changes the singular values but
    not the nearest rotation: one such step makes the two small values equal, the next all three.
    """

    def __init__(self, x: Matrix) -> None:
        self.largest = sqrt(largest_eigenvalue(x.T @ x))
        x = x * (1.0 / (self.largest + _TINY))  # from here on, s1 = 1
        adjugate = cofactors(x)
        product = x[0] @ adjugate[0]  # s2 s3
        squares = maximum(squared_norm(adjugate) - product * product, 0.0)  # s2^2 + s3^2
        product = clip(product, -0.5 * squares, 0.5 * squares)
        small_sizes = sqrt(squares + 2.0 * abs(product))  # s2 + |s3|
        self.mean_singular_value = self.largest * (1.0 + small_sizes) * (1 / 3)
        self.reflects = (product < -2e-7) & (self.largest > _ROUNDING)

        x = x + adjugate  # Its singular values are a = 1 + s2 s3 and, twice, b = s2 + s3.
        adjugate, a_squared = cofactors(x), (1.0 + product) * (1.0 + product)
        norm = squared_norm(adjugate)  # b^2 (2 a^2 + b^2)
        b = sqrt(norm / (sqrt(a_squared * a_squared + norm) + a_squared + _TINY))
        self.unique = (b * self.largest > _ROUNDING) & (b > 1e-3 * small_sizes)

        x = x + adjugate * (1.0 / maximum(b, _ROUNDING))
        x = x * sqrt(squared_norm(x) * (1 / 3)) + cofactors(x)  # a Newton step, against rounding
        self.rotation = x * (1.0 / sqrt(squared_norm(x) * (1 / 3) + _TINY))


def _bordered(top: Matrix, left: Matrix, block: Matrix) -> Matrix:
    return np.block([[np.ones((1, 1), dtype=object), top[None, :]], [left[:, None], block]])


class Factors:
    """The three factors of a normalised Mueller matrix, each NaN where it is undefined."""

    def __init__(self, m: Matrix) -> None:
        d, p, block, zero = m[0, 1:], m[1:, 0], m[1:, 1:], np.zeros(3, dtype=object)
        a_squared = 1.0 - d @ d
        # A perfect polarizer hides the retarder, and leaves one number for the depolarizer.
        perfect = abs(a_squared) < _ROUNDING
        a = sqrt(where(perfect, 0.0, a_squared))
        per_a, per_sum, block_d = 1.0 / a, 1.0 / (1.0 + a), block @ d
        x = block * per_a + np.outer((block_d * per_sum - p) * (per_a * per_a), d)
        x = where(perfect, minimum(sqrt(p @ p), 1.0) * _EYE, x)
        nearest = NearestRotation(x)
        r = nearest.rotation

        self.diattenuator = _bordered(d, d, a * _EYE + np.outer(d * per_sum, d))
        self.retarder = where(nearest.unique & ~perfect, _bordered(zero, zero, r), NAN)
        polarizance = where(perfect, zero, (p - block_d) * (per_a * per_a))
        self.depolarizer = where(
            nearest.unique | (nearest.largest < _ROUNDING),
            _bordered(zero, polarizance, x @ r.T),
            NAN,
        )
        self.depolarization = 1.0 - nearest.mean_singular_value
        self.negative_determinant = nearest.reflects
