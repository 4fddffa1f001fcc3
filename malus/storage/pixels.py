"""What stored pixel values mean: grey kept as colour, and the level at which they clip."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from malus.errors import FileError

ADVICE = "Save the sensor's raw frames (Mono8, Mono16 or Bayer) as PNG, TIFF, BMP or NPY."

_FULL_SCALES = {(2**bits - 1) << shift for bits in (10, 12, 14, 16) for shift in (0, 16 - bits)}
_RANGES = [2**bits for bits in range(8, 17, 2)]
_SHORT_OF_FULL = 1 / 128
_FEWEST_CLIPPED = 16
_HEAP = 4  # times as many pixels as have the next lower value
_LINES = 64
_ROUNDING = 1  # what it leaves in a second difference, in counts


def to_grey(path: Path, samples: NDArray[Any]) -> NDArray[Any]:
    """Drop the last axis (grey, grey and alpha, RGB or RGBA), provided that it holds no colour."""
    grey = samples[..., 0]
    if samples.shape[-1] > 2 and not all(np.array_equal(grey, samples[..., i]) for i in (1, 2)):
        raise FileError(f"{path}: is a colour picture, not raw data. {ADVICE}")
    return np.ascontiguousarray(grey)


def saturation_of(pixels: NDArray[Any]) -> float | None:
    """The value from which a file's pixels are clipped. Floats have none."""
    if pixels.dtype.kind == "f":
        return None
    brightest, largest = int(pixels.max()), int(np.iinfo(pixels.dtype).max)
    clipped = brightest in (*_FULL_SCALES, largest) or is_cut_off(pixels, brightest, _RANGES)
    return float(brightest if clipped else largest)


def is_cut_off(pixels: NDArray[Any], brightest: int, scales: Iterable[float]) -> bool:
    """Some cameras stop just short of full scale. Only that heaps noise up at its top."""
    if not any(0 < 1 - brightest / scale <= _SHORT_OF_FULL for scale in scales):
        return False
    at_top = pixels == brightest
    if (heap := np.count_nonzero(at_top)) < _FEWEST_CLIPPED:
        return False
    lines = np.flatnonzero(at_top.any(axis=-1))
    near = pixels[np.unravel_index(lines[:: len(lines) // _LINES + 1], pixels.shape[:-1])]
    below = near < brightest
    if heap <= _HEAP * np.count_nonzero(pixels == near.max(where=below, initial=0)):
        return False
    # A drawn scene may be flat at its brightest too, but it has no noise.
    return _is_noisy(np.where(below, near, np.nan))


def _is_noisy(lines: NDArray[Any]) -> bool:
    """Each further difference enlarges noise, and shrinks what is smooth."""
    sizes = []
    for _ in range(3):
        lines = lines[:, 4:] - lines[:, :-4]  # Pixels 4 apart lie under the same filters.
        sizes.append(np.abs(lines))
    if not (known := np.isfinite(lines)).any():
        return False
    return bool(np.median(sizes[2][known]) > np.median(sizes[1][:, 4:][known]) > _ROUNDING)
