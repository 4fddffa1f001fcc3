"""How one view is drawn: its levels, and its pixels."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from malus.optics.outputs import PICTURE
from malus.viewer import colours
from malus.viewer.colours import Pixels, Range
from malus.viewer.sampling import Sample
from malus.viewer.views import STRENGTHS, View

_ROUND = (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10)
_SHORTEST_TICK = 0.35
_LARGEST = 1e30
"""A level whose arithmetic stays well inside float32."""


class Look:
    """Kept for as long as the window is open, so that levels outlast a change of layout."""

    def __init__(self, view: View) -> None:
        self.view, output = view, view.output
        self.levels: Range = output.limits or (0, 1)
        self.adjustable = not (output.cyclic or output.dtype == "bool")
        self.automatic = self.adjustable and not (output.limits and output.limits[0] < 0)
        self.fade = STRENGTHS[view.angle][1] if view.angle else 0.0
        self.white = 1.0
        """The intensity at which a composite is brightest."""
        self.values: NDArray[Any] = np.empty(0)
        """A sample of the whole frame, without NaN."""
        self.undefined = 0.0
        """The share of that sample which was NaN."""
        self._surveyed = False

    @property
    def signed(self) -> bool:
        output = self.view.output
        return output.limits[0] < 0 if output.limits else output.colormap != "gray"

    def set_levels(self, low: float, high: float) -> None:
        """A diverging scale keeps zero at its centre."""
        if self.signed:
            high = abs(low) if high == self.levels[1] else abs(high)
            low = -high
        if high - low > 1e-12:
            self.levels, self.automatic = (low, high), False

    def set_automatic(self, automatic: bool) -> None:
        self.automatic, self._surveyed = automatic, False

    def survey(self, sample: Sample) -> None:
        view = self.view
        values = np.concatenate([sample[name].ravel() for name in view.maps], dtype=np.float32)
        self.values = colours.wrapped(values[np.isfinite(values)], view.output)
        self.undefined = 1 - self.values.size / values.size
        if self.automatic:
            top = _top(self.values, self.levels[1] if self._surveyed else 0)
            top = min(top, view.output.limits[1]) if view.output.limits else top
            self.levels = (-top if self.signed else 0, top) if top > 0 else self.levels
        if view.brightness:
            self.white = _top(sample[view.brightness], self.white if self._surveyed else 0)
        self._surveyed = True

    def pixels(self, sample: Sample, name: str, index: tuple[int, ...]) -> Pixels:
        view, values = self.view, sample[name][index]
        if view.key == PICTURE:  # It is for looking at, so clipped pixels are not marked.
            pixels = colours.picture(values, self.levels)
            colours.mark(pixels, ~np.isfinite(values).all(0), colours.UNDEFINED)
            return pixels
        if view.angle and view.brightness:
            light = sample[view.brightness]
            pixels = colours.composite(sample[view.angle], values, self.levels, light, self.white)
        elif view.angle:
            pixels = colours.faded(values, sample.confidence(name, self.fade))
        else:
            pixels = colours.scaled(values, view.output, self.levels)
        colours.mark(pixels, ~np.isfinite(values), colours.UNDEFINED)
        if name != "saturated":
            colours.mark(pixels, sample.saturated(), colours.SATURATED)
        return pixels


def tick_lengths(sample: Sample, angle: str, fade: float) -> NDArray[Any]:
    """From 0 to 1. They grow with the strength, and there are none where the angle fades."""
    strength, confidence = sample.strength(angle), sample.confidence(angle, fade)
    assert strength is not None
    lengths = _SHORTEST_TICK + (1 - _SHORTEST_TICK) * np.sqrt(np.clip(strength, 0, 1))
    return np.asarray(lengths if confidence is None else lengths * (confidence >= 1))


def _top(values: NDArray[Any], now: float) -> float:
    """A round number above all but a few hot pixels. It stays as it is while that nearly fits."""
    finite = np.abs(values[np.isfinite(values)])
    most = min(float(np.percentile(finite, 99.5)), _LARGEST) if finite.size else 0
    if most < 1e-12 or 0.7 * now < most <= 1.02 * now:
        return now or 1.0
    decade = 10.0 ** math.floor(math.log10(most))
    return next(step * decade for step in _ROUND if step * decade >= most * (1 - 1e-6))
