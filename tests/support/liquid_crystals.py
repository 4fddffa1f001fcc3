"""A liquid-crystal polarimeter from Jones calculus, with cells that differ and relax slowly."""

import numpy as np

from malus.calibration.lc.photometer import Reading
from tests.support.polarimeters import polarizer, retarder

CELLS = ("lc1", "lc2", "lc3", "lc4")
LAYOUTS = [(27.4, 72.4, 72.4, 27.4, 0), (45, 0, 0, 45, 90), (45, 90, 22, 67, 22)]
"""The cells' axes and the last polarizer's, as the light meets them."""


class Cell:
    """A nematic cell: flat below a threshold, and slower to relax than to be driven."""

    def __init__(self, rng, axis, waves, slowest_s, ripple):
        self.axis, self.ripple = axis, ripple
        self.full, self.rest = 360 * rng.uniform(*waves), rng.uniform(5, 40)
        self.threshold, self.knee, self.power = rng.uniform([0.7, 0.6, 1.1], [1.4, 1.5, 2.0])
        self.relax_s, self.phase = slowest_s * rng.uniform(0.5, 1), rng.uniform(0, 6)
        self.volts, self._from, self._since = 0, self.steady(0), -1e9

    def steady(self, volts):
        drive = max(abs(volts) - self.threshold, 0) / self.knee
        return self.rest + self.full / (1 + drive**self.power)

    def _time_constant(self, start, volts):
        falling = self.steady(volts) < start
        return self.relax_s / (1 + (volts / 4) ** 2) / (4 if falling else 1)

    def drive(self, volts, now):
        if volts != self.volts:
            self._from, self._since, self.volts = self.retardance(now), now, volts

    def retardance(self, now):
        end, tau = self.steady(self.volts), self._time_constant(self._from, self.volts)
        return end + (self._from - end) * np.exp(-max(now - self._since, 0) / tau)

    def matrix(self, retardance):
        passed = 1 + self.ripple * np.sin(retardance / 45 + self.phase)
        return passed * retarder(retardance, self.axis)

    def settling_s(self, values, degrees):
        return max(
            self._time_constant(self.steady(start), end) * np.log(max(change / degrees, 1))
            for start in values
            for end in values
            for change in [abs(self.steady(start) - self.steady(end))]
        )


class Instrument:
    def __init__(self, seed, layout=None, waves=(1.1, 3), slowest_s=0.04, ripple=0.0, between=None):
        self.rng = rng = np.random.default_rng(seed)
        *axes, last = (layout or LAYOUTS[seed % 3]) + rng.uniform(-5, 5, 5) * (layout is None)
        self.cells = {
            name: Cell(rng, axis, waves, slowest_s, ripple)
            for name, axis in zip(CELLS, axes, strict=True)
        }
        self.between = np.eye(4) if between is None else between
        self._first = (polarizer(0) + 0.002 * polarizer(90))[:, 0] * 2
        self._last = (polarizer(last) + 0.002 * polarizer(last + 90))[0]

    def _arms(self, retardances):
        a, b, c, d = map(Cell.matrix, self.cells.values(), retardances)
        return self._last @ d @ c, b @ a @ self._first

    def light(self, now):
        """From 0 to 1."""
        a, w = self._arms([cell.retardance(now) for cell in self.cells.values()])
        return a @ self.between @ w

    def conditions(self, states):
        """Of W and of A."""
        steady = [[cell.steady(states[n][k]) for n, cell in self.cells.items()] for k in range(4)]
        return np.linalg.cond(np.swapaxes([self._arms(row) for row in steady], 0, 1))[::-1]


class Meter:
    """A photometer on a clock of its own, so that minutes take no time."""

    def __init__(self, instrument, frame_s=0.02, flicker=3e-4, lamp=lambda now: 3000, jitter_s=0):
        self.instrument, self.frame_s = instrument, frame_s
        self.flicker, self.lamp, self.jitter_s = flicker, lamp, jitter_s
        self.now = self._set_at = 0.0
        self.sent = []

    def set(self, state):
        self.now = self._set_at = self.now + 0.002
        self.sent += state.values()
        for name, volts in state.items():
            self.instrument.cells[name].drive(volts, self.now)

    def read(self, after_s):
        at, normal = max(self.now, self._set_at + after_s), self.instrument.rng.normal
        taken = at + self.jitter_s * self.instrument.rng.random()
        self.now = taken + self.frame_s
        light = self.lamp(taken) * self.instrument.light(taken) * normal(1, self.flicker)
        return Reading(at - self._set_at, taken - self._set_at, light + normal(0, 0.3))
