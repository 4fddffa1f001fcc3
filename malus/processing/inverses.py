"""The pseudo-inverse of a matrix at every pixel, computed in float64 and stored as float32."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from malus.kernels import program
from malus.kernels.cpu import for_each
from malus.kernels.launch import launch
from malus.kernels.memory import aligned_empty
from malus.optics.inversion import left_inverse, pair_system, trace_left_inverse

MIN_KERNEL_PIXELS = 1 << 17
"""NumPy inverts fewer pixels in less time than the kernel takes to compile."""
_MAX_KERNEL_STATES = 16
"""The kernel is unrolled, so its compile time grows with the number of rows."""
_BAND_ELEMENTS = 1 << 16
"""NumPy works on bands of this many matrix elements, whose temporaries stay in the cache."""
_PAGE_ELEMENTS, _PLANE_OFFSET_ELEMENTS = 1024, 80
"""Planes at equal offsets within a page would compete for the same cache sets."""


def invert_per_pixel(matrices: NDArray[Any]) -> NDArray[np.float32]:
    """Return the left inverses of (n, m, H, W) as (m, n, H, W), or of (n, m) as (m, n, 1, 1).

    A pixel whose matrix is ill-conditioned or not finite is NaN.
    """
    row_count, column_count, *size = matrices.shape
    if math.prod(size) < MIN_KERNEL_PIXELS or row_count > _MAX_KERNEL_STATES:
        return _invert_in_bands(left_inverse, matrices)
    inverse = _allocate_planes((column_count, row_count), *size)
    launch(_trace_inverse, (), {"matrix": matrices}, {"inverse": inverse})
    return inverse


def invert_pairs(A: NDArray[Any], W: NDArray[Any]) -> NDArray[np.float32]:
    """Return the map from n paired intensities to M's elements, as (rows * 4, n, H, W).

    `A` is (n, rows) and `W` is (4, n), each with or without the axes (H, W).
    """
    return _invert_in_bands(lambda a, w: left_inverse(pair_system(a, w)), A, W)


def _allocate_planes(planes: tuple[int, ...], height: int, width: int) -> NDArray[np.float32]:
    """Return an uninitialized (*planes, height, width) array. Large planes are padded."""
    stride = pixel_count = height * width
    if pixel_count >= MIN_KERNEL_PIXELS:
        stride += (_PLANE_OFFSET_ELEMENTS - pixel_count) % _PAGE_ELEMENTS
    padded: NDArray[np.float32] = aligned_empty((*planes, stride), np.float32)
    return padded[..., :pixel_count].reshape(*planes, height, width)


def _trace_inverse(matrix: program.Array) -> dict[str, Any]:
    inverse = trace_left_inverse(matrix.here("double"))
    return {"inverse": np.frompyfunc(lambda value: value.to("float"), 1, 1)(inverse)}


def _invert_in_bands(invert: Callable[..., Any], *matrices: NDArray[Any]) -> NDArray[np.float32]:
    """Apply `invert`, which takes stacks with the matrix axes last, to bands of rows."""
    stacks = [np.moveaxis(m, (0, 1), (2, 3)) if m.ndim == 4 else m[None, None] for m in matrices]
    height, width = np.broadcast_shapes(*(stack.shape[:2] for stack in stacks))
    row_elements = width * math.prod(stack[0, 0].size for stack in stacks)
    band_height = max(1, _BAND_ELEMENTS // row_elements)
    planes = invert(*(stack[:1, :1] for stack in stacks)).shape[2:]
    result = _allocate_planes(planes, height, width)

    def fill_band(top: int) -> None:
        rows = slice(top, top + band_height)
        inverse = invert(*(stack[rows] if len(stack) > 1 else stack for stack in stacks))
        result[:, :, rows] = np.moveaxis(inverse, (0, 1), (2, 3))

    # More threads would wait for the GIL.
    for_each(fill_band, range(0, height, band_height), most_threads=4)
    return result
