"""Array operations that both kinds of calibration apply to their per-pixel maps."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from malus.processing.arrays import Array, to_host


def freeze_array(array: Array, name: str, dtype: Any = None) -> NDArray[Any]:
    """Return a read-only, C-contiguous copy of `array`, or `array` if it is one that owns its data.

    `dtype` defaults to float32 for a float32 array, and to float64 for any other.
    """
    host_array = to_host(array, name)
    dtype = dtype or (np.float32 if host_array.dtype == np.float32 else np.float64)
    is_frozen = host_array.flags.owndata and not host_array.flags.writeable
    frozen = np.array(host_array, dtype, order="C", copy=None if is_frozen else True)
    frozen.flags.writeable = False
    return frozen


def compute_finite_median(values: NDArray[Any]) -> float:
    """Return the median of the finite values, or NaN if there is none.

    It partitions about one index, which NumPy vectorizes. `np.median` partitions about several.
    """
    finite = values[np.isfinite(values)]
    if not finite.size:
        return math.nan
    middle = finite.size // 2
    finite.partition(middle)
    lower = finite[middle] if finite.size % 2 else finite[:middle].max()
    return (float(lower) + float(finite[middle])) / 2
