"""Maps of A and W over the whole image: solved, masked and smoothed."""

from typing import NamedTuple

import cv2
import numpy as np

from malus.calibration.frames import Frames
from malus.calibration.noise import Noise, floored
from malus.calibration.pixels import Solver
from malus.calibration.references import Floats
from malus.calibration.report import Pixel
from malus.calibration.smoothing import smooth

MIN_SNR = 4
HEAVY_TAILS = 0.004
"""From this scatter on, a pixel's errors are far from Gaussian, and it is trusted less."""
MAX_SNR = 1e5
"""Above this there is only rounding to smooth."""


class Simulation(NamedTuple):
    """Sampled pixels as the fit has them, to measure again with the camera's noise."""

    B: Floats
    """Scaled so that air averages 1."""
    variance: Floats

    def noise(self) -> Floats:
        unit = np.random.default_rng(0).standard_normal(self.B.shape, np.float32)
        result: Floats = unit * np.sqrt(self.variance)
        return result

    @property
    def snr(self) -> float:
        return float(np.median(self.variance[0].mean((0, 1))) ** -0.5)

    def errors(self, solver: Solver) -> tuple[Floats, Floats]:
        """The bias and covariance of a pixel's states, for a `Solution.scatter` of 1."""
        noise = self.noise()
        exact, up, down = (solver.solve(self.B + sign * noise) for sign in (0, 1, -1))
        good = np.isfinite(exact.scatter + up.scatter + down.scatter)
        x, x_up, x_down = (s.states[0][:, good] for s in (exact, up, down))
        # One pixel's scatter is itself noisy: the mean of its inverse is too large by this.
        weights = (1 - 2 / solver.freedom) * 2 / (up.scatter + down.scatter)[good].astype(float)
        odd, even = (x_up - x_down) / 2, (x_up + x_down) / 2 - x
        return (even * weights).mean(1), (odd * weights) @ odd.T / good.sum()


class Field:
    """Solves every usable pixel, and masks those that miss by more than noise and `slack`."""

    def __init__(self, frames: Frames, solver: Solver, noise: Noise, slack: float) -> None:
        _, na, ng = frames.shape
        rank, size = solver.M.shape[1], frames.size
        self._solver, self._states = solver, np.zeros((na * rank + 4 * ng, *size), np.float32)
        self.A = self._states[: na * rank].reshape(na, rank, *size)
        self.W = self._states[na * rank :].reshape(4, ng, *size)
        self.status = np.zeros(size, np.uint8)
        self.status[frames.dark] = Pixel.DARK
        self.status[frames.saturated] = Pixel.SATURATED
        self.status[frames.uncovered] = Pixel.OUTSIDE_APERTURE
        self.residual = np.full(size, np.nan, np.float32)
        self.detail = np.ones(size, np.float32)
        self._gain, self._scatter, self._variance = (np.ones(size, np.float32) for _ in range(3))
        with np.errstate(all="ignore"):
            for rows in frames.bands():
                if frames.usable[rows].any():
                    self._solve(frames, rows, noise, slack)

    def _solve(self, frames: Frames, rows: slice, noise: Noise, slack: float) -> None:
        solver, usable = self._solver, frames.usable[rows]
        B, level = frames.read(rows).reshape(*frames.shape, -1), frames.level[rows][usable]
        if not usable.all():
            B = B.compress(usable.ravel(), -1)
        B *= 1 / level
        solution = solver.solve(B)
        states, gain = solution.states
        variance = noise.relative_variance(B, level)
        typical = variance.mean((0, 1, 2))
        squares = np.square(B - solver.predict(solution))
        excess = (squares / (floored(variance) + slack**2)).sum((0, 1, 2)) / solver.freedom
        fits = (excess < 2 + 8 * np.sqrt(2 / solver.freedom)) & np.isfinite(solution.scatter)
        # One dead pixel of a DoFP cell takes a row of A with it.
        alive = B[0].mean(1).min(0) > 0.1 * solver.weakest_row
        lit = alive & (typical < MIN_SNR**-2)
        self.status[rows][usable] = np.where(lit, np.where(fits, 0, Pixel.MISFIT), Pixel.DARK)
        self.residual[rows][usable] = np.sqrt(squares.sum((0, 1, 2)) / solver.freedom)
        self._gain[rows][usable], self._variance[rows][usable] = gain * level, typical
        self._scatter[rows][usable] = solution.scatter
        np.copyto(states, 0, where=~(lit & fits))
        if usable.all():
            self._states[:, rows] = states.reshape(-1, *usable.shape)
        else:
            self._states[:, rows][:, usable] = states

    def smooth(self, simulation: Simulation) -> None:
        good = self.status == Pixel.CALIBRATED
        if simulation.snr > MAX_SNR or good.sum() < 4:
            return
        # Dust changes the noise from one pixel to the next, the instrument only slowly.
        excess = np.where(good, self._scatter / self._variance, np.float32(0))
        total, count = (cv2.blur(m, (7, 7)) for m in (excess, good.astype(np.float32)))
        variance = self._variance * np.maximum(total, 1e-4) / np.maximum(count, 1e-4)
        variance = np.maximum(variance, 0.7 * np.where(good, self._scatter, 0))
        with np.errstate(all="ignore"):
            bias, covariance = simulation.errors(self._solver)
        for plane, shift in zip(self._states, bias.tolist(), strict=True):
            plane -= shift * variance
        variance *= 1 + variance / HEAVY_TAILS
        self.detail = smooth(self._states, good / variance, covariance)

    def finish(self) -> None:
        """Give A its gain back, and make NaN of what wasn't measured."""
        self.A *= self._gain
        bad = self.status != Pixel.CALIBRATED
        self._states[:, bad] = self.detail[bad] = np.nan
