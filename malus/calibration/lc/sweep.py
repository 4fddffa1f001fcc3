"""One cell's retardance against its drive, whatever its axis and the other optics.

In any one state of the other cells, the light is a sinusoid of this cell's retardance. Taken in
several such states, it runs round an ellipse, and the angle round that is the retardance.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.interpolate import PchipInterpolator

from malus.acquisition.devices.base import State
from malus.calibration.faults import CalibrationError
from malus.calibration.lc.geometry import onto_sphere
from malus.calibration.references import Floats

_WIDE, _NARROW = 0.12, 0.02
"""The RMS width of an ellipse that is ample, and that is too little, over the light's swing."""
_MIN_VIEWS, _MAX_VIEWS = 3, 10
_MAX_POINTS = 64
_MAX_STEP, _FINE_STEP, _MIN_REACH = np.radians([35, 5, 90])
_MAX_OFF_CIRCLE = 0.15


class Span(NamedTuple):
    """The values that a cell may be given."""

    low: float
    high: float

    def rounded(self, values: Floats) -> Floats:
        """To millivolts, or to a converter's whole counts. Distinct, and from the highest down."""
        scale = 1 if self.high - self.low >= 100 else 1000
        ends = np.ceil(self.low * scale), np.floor(self.high * scale)
        return np.asarray(np.unique(np.rint(values * scale).clip(*ends) / scale)[::-1])

    def coarse(self) -> Floats:
        """Closer together at low voltages, where retardance changes fastest."""
        shares = np.append(np.geomspace(1, 1 / 25, 15), 0)
        return self.rounded(self.low + (self.high - self.low) * shares)


class Curve(NamedTuple):
    """From the highest value down through at most one wave: there a cell is fastest."""

    values: Floats
    retardance: Floats
    """In radians, above that at the highest value."""


def sweep(
    light: Callable[[State], float], cell: str, span: Span, others: Iterator[State], swing: float
) -> Curve:
    """`others` gives states of the other cells. `swing` is about the range of the light."""
    views: list[State] = []
    values = span.coarse()

    @cache
    def seen(view: int, value: float) -> float:
        return light({**views[view], cell: value})

    def ellipse() -> tuple[Floats, Floats]:
        table = np.array([[seen(k, float(v)) for v in values] for k in range(len(views))]).T
        points, widths, _ = np.linalg.svd(table - table.mean(axis=0), full_matrices=False)
        return points[:, :2], widths / np.sqrt(len(values)) / swing

    while len(views) < _MIN_VIEWS or (len(views) < _MAX_VIEWS and ellipse()[1][1] < _WIDE):
        views.append(next(others))
    if (widths := ellipse()[1])[0] < _NARROW:
        raise CalibrationError(
            f"{cell} doesn't change the light. Check its cable, that its output is on, and that "
            "its axis is not along or across the polarizer beside it. Then check the other cells, "
            "as a dead one can hide its neighbours",
            "states",
        )
    while True:
        circle = onto_sphere(ellipse()[0]) if widths[1] >= _NARROW else None
        if circle is None or np.std(np.hypot(*circle.T)) > _MAX_OFF_CIRCLE:
            raise _no_curve(cell, span)
        turned = np.unwrap(np.arctan2(*circle.T))
        turned -= turned[0]
        count = 1 + np.count_nonzero(np.maximum.accumulate(np.abs(turned))[:-1] < 2 * np.pi)
        wide = np.flatnonzero(np.abs(np.diff(turned[:count])) > _MAX_STEP)
        finer = span.rounded(np.append(values, (values[wide] + values[wide + 1]) / 2))
        if len(finer) == len(values):
            break
        if len(values := finer) > _MAX_POINTS:
            raise _no_curve(cell, span)
    if abs(turned[count - 1]) < _MIN_REACH:
        raise _no_curve(cell, span)
    retardance = turned[:count] * np.sign(turned[count - 1])
    fine = span.rounded(np.linspace(values[: count - 1], values[1:count], 17))
    between = PchipInterpolator(-values[:count], retardance)(-fine)
    _, first = np.unique(np.rint(between.clip(0, 2 * np.pi) / _FINE_STEP), return_index=True)
    return Curve(fine[first], between[first])


def _no_curve(cell: str, span: Span) -> CalibrationError:
    return CalibrationError(
        f"between {span.low:g} and {span.high:g}, {cell} doesn't show as a retarder that changes "
        "by a quarter of a wave or more. Widen the range, take any sample out of the beam, and "
        "check that the other cells work and that the light is of one colour",
        "states",
    )
