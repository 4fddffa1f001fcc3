"""The least-squares inverses of a polarimeter's matrices, in float64."""

from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from malus.kernels.maths import NAN, maximum
from malus.kernels.values import Matrix, where

MAX_CONDITION = 1e4
"""Beyond this, float32 rounding alone would move M by a thousandth."""


def pair_system(analyser: NDArray[Any], generator: NDArray[Any]) -> NDArray[Any]:
    """Rows k with B[k] = row @ M.ravel(), from stacks (..., n, 4) and (..., 4, n)."""
    system: NDArray[Any] = np.einsum("...ki,...jk->...kij", analyser, generator)
    return system.reshape(*system.shape[:-2], -1)


def invert_planes(matrices: NDArray[Any]) -> NDArray[Any]:
    """The inverses of (m, m, ...), by Gauss-Jordan elimination on whole planes.

    It doesn't pivot: the matrices must be positive definite, or near the identity.
    """
    result = matrices.copy()
    for k in range(len(result)):
        column = result[:, k].copy()
        result[:, k], result[k, k] = 0, 1
        row = result[k] * (1 / column[k])
        result -= column[:, None] * row
        result[k] = row
    return result


def left_inverse(matrices: NDArray[Any]) -> NDArray[Any]:
    """The pseudo-inverses of a stack (..., n, m), NaN where one is singular or not finite."""
    # With the stack's axes last, each step is one long loop rather than many tiny ones.
    planes = np.moveaxis(matrices, (-2, -1), (0, 1)).astype(float, order="C")
    with np.errstate(all="ignore"):
        gram = np.einsum("ki...,kj...->ij...", planes, planes)
        inverse = invert_planes(gram)
        usable = np.abs(inverse).max((0, 1)) * np.trace(gram) < MAX_CONDITION**2
        inverse *= np.where(usable, 1, np.nan)
        result: NDArray[Any] = np.einsum("ij...,kj...->ik...", inverse, planes)
    return np.moveaxis(result, (0, 1), (-2, -1))


def trace_left_inverse(matrix: Matrix) -> Matrix:
    """Return `left_inverse` of one (n, m) matrix of traced doubles, as (m, n)."""
    gram = matrix.T @ matrix
    lower = np.tril_indices(len(gram), -1)
    gram[lower] = gram.T[lower]  # Symmetric entries then share their operations.
    inverse = invert_planes(gram)
    inverse[lower] = inverse.T[lower]
    largest = reduce(maximum, map(abs, inverse[np.triu_indices(len(gram))]))
    usable = largest * np.trace(gram) < MAX_CONDITION**2
    result: Matrix = inverse @ matrix.T
    return np.asarray(where(usable, result, NAN))
