"""Mueller matrices of ideal elements, as arrays of shape (4, 4, ...). Angles are in degrees."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def _matrix(rows: list[list[Any]]) -> NDArray[np.float64]:
    entries = np.broadcast_arrays(*(entry for row in rows for entry in row))
    return np.array(entries, dtype=float).reshape(4, 4, *entries[0].shape)


def _cos_sin(degrees: ArrayLike, times: int = 1) -> tuple[Any, Any]:
    radians = times * np.radians(np.asarray(degrees, float))
    return np.cos(radians), np.sin(radians)


def product(*matrices: NDArray[Any]) -> NDArray[Any]:
    """The matrix product over the first two axes. Light meets the last element first."""
    result, *rest = matrices
    for matrix in rest:
        result = np.einsum("ij...,jk...->ik...", result, matrix)
    return result


def rotator(angle: ArrayLike) -> NDArray[np.float64]:
    """T: turns the plane of polarization counter-clockwise."""
    c, s = _cos_sin(angle, 2)
    return _matrix([[1, 0, 0, 0], [0, c, -s, 0], [0, s, c, 0], [0, 0, 0, 1]])


def turned(element: NDArray[Any], angle: ArrayLike) -> NDArray[Any]:
    t = rotator(angle)
    return product(t, element, t.swapaxes(0, 1))


def retarder(retardance: ArrayLike, fast_axis: ArrayLike) -> NDArray[Any]:
    c, s = _cos_sin(retardance)
    return turned(_matrix([[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, c, s], [0, 0, -s, c]]), fast_axis)


def diattenuator(diattenuation: ArrayLike, axis: ArrayLike) -> NDArray[Any]:
    """Scaled to pass all of unpolarized light."""
    d, a = diattenuation, np.sqrt(1 - np.asarray(diattenuation) ** 2)
    return turned(_matrix([[1, d, 0, 0], [d, 1, 0, 0], [0, 0, a, 0], [0, 0, 0, a]]), axis)


def polarizer(axis: ArrayLike) -> NDArray[Any]:
    return np.asarray(0.5 * diattenuator(1.0, axis))


def depolarizer(linear: ArrayLike, circular: ArrayLike) -> NDArray[np.float64]:
    """Keeps these fractions of linear and of circular polarization."""
    return _matrix([[1, 0, 0, 0], [0, linear, 0, 0], [0, 0, linear, 0], [0, 0, 0, circular]])
