"""Telling a JPEG that was saved again in a lossless format from a raw frame.

JPEG stores the cosine transform of each 8x8 block as whole multiples of whole steps. Rounding the
decoded pixels blurs those by 0.29, which leaves the mean of cos(2 pi coefficient) at 0.19. In a
frame that was never compressed it is 0.
"""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

_SHORTEST_SIDE = 32
_PATCHES, _BLOCKS = 96, 8192  # to find the grid, and to test it
_STANDS_OUT = 0.045
_MOST_PER_VALUE, _CERTAIN = 2, 7  # standard deviations
_COARSE = np.arange(6, 256)[:, None]
_FEWEST, _ON_STEPS = 12, 0.9

_COSINES = np.cos(np.outer(range(8), np.arange(8) + 0.5) * np.pi / 8) / 2
_COSINES[0] /= np.sqrt(2)
# The four that are left out are multiples of 1/8 for any whole pixel values.
_BASIS = np.delete(np.kron(_COSINES, _COSINES), [0, 4, 32, 36], axis=0).T
_BLIND_TO_POLARIZERS = np.flatnonzero(
    np.abs(np.tile([[1, 2], [4, 8]], (4, 4)).flat @ _BASIS) < 1e-9
)


def was_jpeg(pixels: NDArray[Any], *, cropped: bool) -> bool:
    """Allowing for a frame that was `cropped` or flipped afterwards takes several times as long."""
    if min(pixels.shape) < _SHORTEST_SIDE or (grid := _likeliest_grid(pixels, cropped)) is None:
        return False
    # What the polarizers or a regular scene cause shows between the grid's lines too.
    on, between = (
        _coefficients(pixels[(grid[0] + shift) % 8 :, (grid[1] + shift) % 8 :]) for shift in (0, 4)
    )
    if _wholeness(*on) > _CERTAIN + max(_wholeness(*between), 0):
        return True
    sparse = len(on[0]) < len(between[0])
    return sparse and _coarse_frequencies(*on) >= 2 and not _coarse_frequencies(*between)


def _likeliest_grid(pixels: NDArray[Any], cropped: bool) -> tuple[int, int] | None:
    """Where the first whole block starts, if any place stands out."""
    side, stride = (15, 1) if cropped else (12, 4)
    patches = _sample(pixels, side, _PATCHES).astype(np.float32)
    blocks = sliding_window_view(patches, (8, 8), (1, 2))[:, ::stride, ::stride]
    turns = blocks.reshape(-1, 64) @ (2 * np.pi * _BASIS).astype(np.float32)
    scores = np.cos(turns).reshape(*blocks.shape[:3], -1).mean(axis=(0, 3))
    top, left = divmod(int(scores.argmax()), len(scores))
    return (top * stride, left * stride) if scores.max() > scores.mean() + _STANDS_OUT else None


def _coefficients(pixels: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Sizes and frequencies, less those near 0, as in any smooth frame, and exact repeats."""
    sizes = np.abs(_sample(pixels, 8, _BLOCKS).reshape(-1, 64) @ _BASIS)
    blocks, frequencies = np.nonzero(sizes > 1.5)
    sizes, first = np.unique(sizes[blocks, frequencies].round(6), return_index=True)
    return sizes, frequencies[first]


def _wholeness(sizes: NDArray[Any], frequencies: NDArray[Any]) -> float:
    """By how many standard deviations the coefficients are nearer to whole numbers than chance."""
    _, value = np.unique(np.maximum(sizes // 2, 1) * 64 + frequencies, return_inverse=True)
    scores = np.bincount(value, np.cos(2 * np.pi * sizes)) / np.sqrt(np.bincount(value) / 2)
    # A steady pattern heaps coefficients on a few values, which may be whole by chance.
    return float(scores.clip(-_MOST_PER_VALUE, _MOST_PER_VALUE).sum() / np.sqrt(len(scores) + 1))


def _coarse_frequencies(sizes: NDArray[Any], frequencies: NDArray[Any]) -> int:
    """How many keep to multiples of a large step: the few that low quality leaves."""
    count = 0
    for frequency in _BLIND_TO_POLARIZERS:
        some = sizes[frequencies == frequency]
        if len(some) >= _FEWEST:
            some = some[:: len(some) // 200 + 1]
            multiples = (some / _COARSE).round()
            near = np.abs(some - multiples * _COARSE) < 1
            several = (near & (multiples == 1)).any(axis=1) & (near & (multiples > 1)).any(axis=1)
            count += (several & (near.mean(axis=1) >= _ON_STEPS)).any()
    return count


def _sample(pixels: NDArray[Any], side: int, most: int) -> NDArray[np.float64]:
    """Squares from all over the grid, in steps of grey: 8 bits may have been scaled to 16."""
    squares = sliding_window_view(pixels, (side, side))[::8, ::8]
    count = squares.shape[0] * squares.shape[1]
    chosen = np.linspace(0, count - 1, min(count, most)).astype(int)
    values = squares[np.divmod(chosen, squares.shape[1])]
    ordered = np.sort(values, axis=None, kind="stable")
    levels = ordered[np.append(True, ordered[1:] != ordered[:-1])].astype(float)
    if not (1 < len(levels) <= 256 and np.abs(levels).max() < 2**32):
        return np.zeros((1, side, side))
    step = max(np.diff(levels).min(), (levels[-1] - levels[0]) / 1000)
    # Clipping moves a block's coefficients.
    unclipped = ((values > levels[0]) & (values < levels[-1])).all(axis=(1, 2))
    return np.asarray(((values[unclipped] if unclipped.any() else values) - levels[0]) / step)
