"""Steady readings from an instrument of which nothing is known yet, not even how slow it is."""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from malus.acquisition.devices.base import State
from malus.calibration.faults import CalibrationError
from malus.calibration.lc.photometer import Photometer
from malus.calibration.lc.settling import LONGEST_S, settling_time
from malus.calibration.lc.sweep import Curve, Span, sweep

SIGMAS = 5
"""Of the noise, for a difference to count."""
_SURVEY, _SURVEY_S, _JUMPS = 12, 0.1, 8
_MAX_DRIFT, _DRIFT_EVERY = 0.05, 25


class Session:
    """A photometer, with the light's `swing` and `noise`, and a wait that suits any change."""

    def __init__(self, meter: Photometer, spans: Mapping[str, Span], guess_s: float) -> None:
        self.meter, self._spans, self._random = meter, spans, np.random.default_rng(0)
        self._values = {cell: span.coarse() for cell, span in spans.items()}
        self.wait_s = min(max(guess_s, _SURVEY_S), LONGEST_S)
        states = list(itertools.islice(self._any_states(), _SURVEY))
        survey = [self._read(state) for state in states]
        self._bright = states[np.argmax(survey)]
        self.swing, self.noise = float(np.ptp(survey)), self._noise()
        if self.swing <= max(40 * self.noise, 0.1 * max(survey)):
            raise CalibrationError(
                f"the cells change the light by {self.swing:.0f} counts of {max(survey):.0f}, and "
                f"its noise is {self.noise:.2g}. Check that the lamp is on and steady, that both "
                "polarizers are in, and that the cells are driven",
                "signal",
            )
        ends = [{cell: float(own[k]) for cell, own in self._values.items()} for k in (0, -1)]
        slowest, tolerance = 0.0, max(0.01 * self.swing, SIGMAS * self.noise)
        for start, end in zip(itertools.cycle(ends), states[:_JUMPS]):
            slowest = settling_time(
                meter, start, end, tolerance=tolerance, at_least_s=slowest,
                hold_s=max(self.wait_s, slowest),
            )  # fmt: skip
        self.wait_s = 1.25 * slowest
        self._at_first, self._readings = self._read(self._bright), itertools.count(1)

    def light(self, state: State) -> float:
        """Now and then it goes back to one state, so that drift isn't taken for optics."""
        if next(self._readings) % _DRIFT_EVERY == 0:
            drift = abs(self._read(self._bright) - self._at_first) / self.swing
            if drift > _MAX_DRIFT:
                raise CalibrationError(
                    f"the light has drifted by {drift:.0%}. Let the lamp and the cells warm up",
                    "flicker",
                )
        return self._read(state)

    def sweep(self, cell: str) -> Curve:
        curve = sweep(self.light, cell, self._spans[cell], self._any_states(), self.swing)
        self._values[cell] = curve.values
        return curve

    def _read(self, state: State) -> float:
        self.meter.set(state)
        return self.meter.read(self.wait_s).light

    def _noise(self) -> float:
        """From second differences, which a trend hardly moves; again while cells still settle."""
        self._read(self._bright)
        noise = np.inf
        while True:
            light = [self.meter.read(0).light for _ in range(48)]
            before, noise = noise, float(np.std(np.diff(light, 2)) / np.sqrt(6))
            if noise >= 0.6 * before:
                return noise

    def _any_states(self) -> Iterator[State]:
        while True:
            yield {cell: float(self._random.choice(own)) for cell, own in self._values.items()}
