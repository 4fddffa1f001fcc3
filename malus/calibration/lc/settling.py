"""How long the light takes to become steady after a change of state."""

import numpy as np

from malus.acquisition.devices.base import State
from malus.calibration.faults import CalibrationError
from malus.calibration.lc.photometer import Photometer

LONGEST_S = 5.0
_SHORTEST_WATCH_S = 0.05
_RESOLUTION = 1.08
"""Of a time, as a factor."""
_RESOLUTION_S = 0.0005
_REPEATS = 8


def settling_time(
    meter: Photometer,
    start: State,
    end: State,
    *,
    tolerance: float,
    hold_s: float,
    at_least_s: float,
) -> float:
    """From when the light stays within `tolerance` counts of its last value, or `at_least_s`.

    `start` is held for `hold_s` before each change.
    """

    def change() -> None:
        meter.set(start)
        meter.read(hold_s)
        meter.set(end)

    change()
    early, late, steady = _watch(meter, tolerance, max(hold_s, _SHORTEST_WATCH_S))
    for _ in range(_REPEATS):  # A slow camera's frames are far apart: aim single ones between.
        if late <= max(at_least_s, early * _RESOLUTION + _RESOLUTION_S):
            break
        change()
        after_s, by_s, light = meter.read((early + late) / 2)
        if abs(light - steady) > tolerance:
            early = max(early, after_s)
        else:
            late = min(late, by_s)
    return max(late, early, at_least_s)


def _watch(meter: Photometer, tolerance: float, watch_s: float) -> tuple[float, float, float]:
    """The last time at which the light was off, the next, and its steady value.

    Light passes through that value on the way, so it has to stay for twice as long as it took.
    """
    readings = [meter.read(0) for _ in range(4)]
    while True:
        readings.append(meter.read(readings[-1].after_s * _RESOLUTION))
        times, latest, light = np.transpose(readings)
        steady = float(light[-3:].mean())
        off = np.flatnonzero(np.abs(light - steady) > tolerance)
        early, following = (times[off[-1]], off[-1] + 1) if off.size else (0.0, 0)
        if times[-1] >= max(watch_s, 3 * early) and following <= len(times) - 3:
            return float(early), float(latest[following]), steady
        if early > LONGEST_S:
            raise CalibrationError(
                f"the light is not steady {LONGEST_S:g} s after a change. Let the lamp and the "
                "cells warm up, or leave out the slow, low voltages with --range",
                "flicker",
            )
