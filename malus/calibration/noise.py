"""The camera's noise, measured so that a fault of the calibration doesn't pass for it."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from malus.calibration.pixels import Solver
from malus.calibration.references import Floats

MIN_PAIRS = 8
ROUNDING = 1e-7
"""Of float32 work, relative to the mean of air."""


@dataclass(frozen=True)
class Noise:
    """The variance of an intensity I: a constant for each measurement, plus terms in I and I^2,
    and in the square of the pixel's mean of air.
    """

    coefficients: Floats
    unit: float
    """The intensity in which they are expressed."""
    samples: int
    """The degrees of freedom behind them. Zero where noise can't be told from a fault."""

    @classmethod
    def constant(cls, deviation: float, measurements: int, unit: float) -> Self:
        return cls(np.array([(deviation / unit) ** 2] * measurements + [0, 0, 0]), unit, 0)

    @classmethod
    def from_pairs(cls, solver: Solver, pairs: Floats) -> Self | None:
        """From how the residuals of neighbours (measurements, na, ng, 2, n) differ.

        Flicker, a missing dark and a wrong reference leave the same residual in both.
        """
        if pairs.shape[-1] < MIN_PAIRS:
            return None
        level = pairs[0].mean((0, 1))
        unit = float(np.median(level))
        scaled = (pairs / level).reshape(*pairs.shape[:3], -1)
        solution = solver.solve(scaled)
        predicted = solver.predict(solution).reshape(pairs.shape)
        good = np.isfinite(solution.scatter.reshape(2, -1)).all(0)
        if good.sum() < MIN_PAIRS:
            return None
        residual = (scaled.reshape(pairs.shape) - predicted)[..., good].astype(float)
        level = level[:, good].astype(float) / unit
        squares = np.square(residual[..., 0, :] - residual[..., 1, :]).reshape(-1, good.sum())
        # What each coefficient alone would make of those squares.
        terms = [
            (_variance(one, predicted[..., good] * level) / level**2).sum(-2)
            for one in np.eye(len(pairs) + 3)
        ]
        design = np.square(solver.leftover) @ np.reshape(terms, (len(terms), *squares.shape))
        expected = np.full(squares.shape, np.median(squares.mean(0)) + ROUNDING**2)
        for _ in range(3):
            excess = (squares / expected).mean(0)
            keep = excess <= 6 * np.median(excess)
            weights = keep / expected
            rows = (design * weights).reshape(len(design), -1)
            coefficients = _non_negative(rows @ rows.T, rows @ (squares * weights).ravel())
            expected = np.tensordot(coefficients, design, 1)
            expected += 0.1 * expected.mean(0) + ROUNDING**2
        return cls(coefficients, unit, int(keep.sum()) * solver.freedom)

    @property
    def at_zero(self) -> Floats:
        """Each measurement's deviation where a typical pixel gets no light."""
        result: Floats = self.unit * np.sqrt(self.coefficients[:-3] + self.coefficients[-1])
        return result

    def relative_variance(self, scaled: Floats, level: Floats) -> Floats:
        """Of intensities (measurements, na, ng, n) that were divided by their pixel's `level`."""
        level = level / self.unit
        coefficients = self.coefficients.astype(scaled.dtype)
        result: Floats = _variance(coefficients, scaled * level) / level**2 + ROUNDING**2
        return result


def floored(variance: Floats) -> Floats:
    """For use in weights: behind crossed polarizers, shot noise alone would be near zero."""
    result: Floats = np.maximum(variance, 0.2 * variance.mean((0, 1, 2)))
    return result


def _non_negative(normal: Floats, target: Floats) -> Floats:
    """Least squares, dropping the terms that come out negative, worst first.

    Importing SciPy for this would take half as long as a whole calibration.
    """
    used, scale = np.ones(len(target)), np.sqrt(np.diag(normal))
    while True:
        system = normal * np.outer(used / scale, used / scale) + 1e-9 * np.eye(len(used))
        found: Floats = np.linalg.solve(system, target * used / scale)
        if not found.min() < 0:
            return np.asarray(found / scale)
        used[found.argmin()] = 0


def _variance(coefficients: Floats, B: Floats) -> Floats:
    *constants, shot, proportional, by_level = coefficients
    B = np.maximum(B, 0)
    floor = np.reshape(constants, (-1,) + (1,) * (B.ndim - 1)) + by_level * B[0].mean((0, 1)) ** 2
    result: Floats = B * (shot + proportional * B) + floor
    return result
