"""What each frame must hold, worked out from its number alone and with nothing from Malus.

The camera sees even light that changes with every frame, so any pixel of another frame stands
out. It sends a frame's number as its timestamp.
"""

import math
import random

import numpy as np

_CHUNK = 1 << 17
"""Pixels, so that the passes over them stay in the cache."""


def channels(number, exposure_us):
    """i0, i45, i90 and i135."""
    draw = random.Random(int(number))
    level = draw.randint(40, 100) + round(exposure_us / 100)
    along, across = (draw.choice((-1, 1)) * draw.randint(5, 30) for _ in range(2))
    return np.array([level + along, level + across, level - along, level - across])


def two_rows(number, exposure_us, width):
    i0, i45, i90, i135 = channels(number, exposure_us)
    return np.tile(np.array([[i90, i45], [i135, i0]], np.uint8), width // 2)


def check_raw(raw, number, exposure_us):
    expected = two_rows(number, exposure_us, raw.shape[1])
    assert (raw.reshape(-1, *expected.shape) == expected).all(), f"raw frame {number} is torn"


def check_maps(maps, numbers, exposure_us, rotate):
    """Check every pixel of the maps of these frames' average, turned by `rotate` degrees."""
    i0, i45, i90, i135 = np.mean([channels(number, exposure_us) for number in numbers], axis=0)
    s0 = (i0 + i45 + i90 + i135) / 2
    linear = complex(i0 - i90, i45 - i135) * np.exp(2j * math.radians(rotate))
    expected = {
        "s0": s0,
        "s1": linear.real,
        "s2": linear.imag,
        "dolp": abs(linear) / s0,
        "aop": math.degrees(np.angle(linear)) / 2,
    }
    for name, plane in maps.items():
        if name == "aop" and abs(linear) < 1:  # An average may happen to be unpolarized.
            continue
        where = f"{name} of frame {numbers[0]}, turned by {rotate:g}, is torn"
        low, high, absent = _extremes(plane)
        errors = np.array([low, high]) - expected[name]
        if name == "aop":  # The light of a frame is never at the wrap, but an average's may be.
            errors = (errors + 90) % 180 - 90
        tolerance = {"dolp": 1e-5, "aop": 1e-2}.get(name, 1e-3)
        assert abs(errors).max() < tolerance, f"{where}: {low} to {high}, not {expected[name]}"
        outside, rim = _outside(*plane.shape, rotate), 2 * sum(plane.shape) if rotate else 0
        assert abs(absent - outside) <= rim, f"{where}: {absent} NaNs, not {outside}"


def _extremes(plane):
    flat = plane.reshape(-1)
    low, high, absent = np.nan, np.nan, 0
    for start in range(0, len(flat), _CHUNK):
        chunk = flat[start : start + _CHUNK]
        low, high = np.fmin.reduce(chunk, initial=low), np.fmax.reduce(chunk, initial=high)
        absent += np.count_nonzero(np.isnan(chunk))
    return float(low), float(high), absent


def _outside(height, width, rotate):
    """How many pixels of the turned frame come from beyond its edges."""
    if not rotate:
        return 0
    cos, sin = math.cos(math.radians(rotate)), math.sin(math.radians(rotate))
    y = np.arange(height) - (height - 1) / 2
    # Each pair of edges leaves one stretch of every row.
    first = (np.array([[-width], [width]]) / 2 + y * sin) / cos
    second = (np.array([[-height], [height]]) / 2 - y * cos) / sin
    left = np.maximum(np.maximum(first.min(0), second.min(0)), -width / 2)
    right = np.minimum(np.minimum(first.max(0), second.max(0)), width / 2)
    return round(height * width - np.maximum(right - left, 0).sum())
