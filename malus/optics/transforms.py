"""What turning or mirroring a specimen does to its polarization, given T (turn) or T F (mirror)."""

from typing import Any

import numpy as np

from malus.kernels.values import Matrix
from malus.optics.stokes import analysed, stokes


def basis_change(cos_twice: Any, sin_twice: Any, handedness: Any) -> Matrix:
    """T(t), or T(t) F with F = diag(1, 1, -1, -1) if `handedness` is -1."""
    c, s, h = cos_twice, sin_twice, handedness
    return np.array([[1, 0, 0, 0], [0, c, -s * h, 0], [0, s, c * h, 0], [0, 0, 0, h]], dtype=object)


def mueller(t: Matrix, m: Matrix, columns: slice = slice(None)) -> Any:
    """T M T^-1. Columns 1 and 2 mix only with each other, so `m` may hold just some."""
    return t @ m @ t[columns, columns].T


def vectors(t: Matrix, s: Matrix) -> Any:
    """Stokes vectors of three or four elements, or such columns."""
    return t[: len(s), : len(s)] @ s


def states(t: Matrix, a: Matrix) -> Any:
    """The rows of A, or of W transposed: A' = A T^-1 and W' = T W."""
    return vectors(t, a.T).T


def channels(t: Matrix, four: list[Any]) -> list[Any]:
    """i0, i45, i90 and i135. What they hold beyond a Stokes vector turns at four times the rate."""
    i0, i45, i90, i135 = four
    excess = 0.25 * ((i0 + i90) - (i45 + i135)) * (2.0 * t[1, 1] * t[1, 1] - 1.0)
    ideal = analysed(*vectors(t, np.array(stokes(four))))
    return [value + sign * excess for value, sign in zip(ideal, (1, -1, 1, -1), strict=True)]
