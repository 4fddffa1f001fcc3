"""Auto-exposure that follows the brightest of a mosaic's four channels.

A camera's own follows the mean, and so clips the channel that is parallel to polarized light.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

IGNORED = 0.001
"""The share of each channel that may clip: hot pixels and glints would keep any scene dark."""
TARGET = 0.75
ACCEPTED = (0.55, 0.9)
CLIPPED = 0.97
STEP_DOWN, STEP_UP = 0.3, 8.0
SAMPLED_PIXELS = 250_000


def sample_rows(frame: NDArray[Any]) -> NDArray[Any]:
    """Evenly spaced pairs of rows, so that all four channels are in the sample."""
    # With an even number of pairs in a step, a colour sensor's blue rows would never be seen.
    step = 2 * (frame.size // SAMPLED_PIXELS | 1)
    first = np.arange(0, len(frame) - 1, step)
    return frame[np.stack([first, first + 1], axis=1).ravel()]


def exposure_factor(mosaic: NDArray[Any], saturation: float, black_level: float = 0) -> float:
    """What to multiply the exposure by: exactly 1 while the mosaic is well exposed."""
    channels = (mosaic[row::2, column::2] for row in (0, 1) for column in (0, 1))
    peak = max(float(np.quantile(channel, 1 - IGNORED, method="higher")) for channel in channels)
    filled = (peak - black_level) / (saturation - black_level)
    if filled >= CLIPPED:  # How far over it is can't be seen.
        return STEP_DOWN
    if ACCEPTED[0] <= filled <= ACCEPTED[1]:
        return 1.0
    return TARGET / max(filled, TARGET / STEP_UP)
