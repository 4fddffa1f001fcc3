"""Host arrays for kernels to write into."""

import math
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np

_LINE = 64
_SMALLEST_RECYCLED = 4 << 20
"""The C library recycles smaller blocks well enough."""
MAX_SPARE_BYTES = 256 << 20
"""Enough for the maps of a 5 MP colour frame."""

# No lock: a finalizer may run in the middle of anything, and each step on a deque is atomic.
_spare: deque[Any] = deque()


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> Any:
    """Like `np.empty`, but starting on a cache line."""
    return _aligned(shape, dtype, np.empty(_nbytes(shape, dtype), np.uint8))


def recycled_empty(shape: tuple[int, ...], dtype: Any) -> Any:
    """The same, if possible in the memory of an earlier one of which no view is left.

    The system takes longer to hand over new pages than most kernels take to fill them.
    """
    if not _SMALLEST_RECYCLED <= (nbytes := _nbytes(shape, dtype)) <= MAX_SPARE_BYTES:
        return aligned_empty(shape, dtype)
    block = _take(nbytes)
    # NumPy would make views refer straight to the block, but can't see through a memoryview.
    lease = np.frombuffer(block.data, np.uint8)
    weakref.finalize(lease, _keep, block).atexit = False
    return _aligned(shape, dtype, lease)


def _nbytes(shape: tuple[int, ...], dtype: Any) -> int:
    return int(math.prod(shape) * np.dtype(dtype).itemsize) + _LINE


def _aligned(shape: tuple[int, ...], dtype: Any, memory: Any) -> Any:
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _LINE)


def _take(nbytes: int) -> Any:
    with suppress(IndexError):
        for _ in range(len(_spare)):
            if len(block := _spare.popleft()) == nbytes:
                return block
            _spare.append(block)
    return np.empty(nbytes, np.uint8)


def _keep(block: Any) -> None:
    _spare.append(block)
    with suppress(IndexError):
        while sum(map(len, _spare.copy())) > MAX_SPARE_BYTES:
            _spare.popleft()
