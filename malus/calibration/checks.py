"""What a calibrated instrument read on samples that are known, and whether that will do."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from malus.calibration.samples import MARGIN_DEG, Sample
from malus.calibration.steps import Step
from malus.optics import elements
from malus.processing.averaging import blocks
from malus.processing.calibration import Calibration
from malus.processing.dofp import demosaic
from malus.processing.sensor import SensorCalibration
from malus.settings import Settings

_TILES = 32
"""Along the image's shorter side. Their means show faults that vary, without a pixel's noise."""
_MOST_LOST = 0.5
_MOST_LEAKED = 0.2
"""M[2, 2] of a polarizer at 0 whose extinction ratio is 100. At 1,000 it is still 0.06."""


@dataclass(frozen=True)
class Check:
    """One quantity of one known sample, as expected and as measured."""

    sample: str
    quantity: str
    expected: float
    measured: float
    tolerance: float
    unit: str
    passed: bool

    def __str__(self) -> str:
        digits = 1 if self.unit else 3
        return (
            f"{self.sample}: {self.quantity} is {self.measured:.{digits}f}, expected "
            f"{self.expected:g} +- {self.tolerance:g} {self.unit}"
        ).rstrip()


class Tolerances(Settings):
    angle_tolerance: Annotated[float, Field(gt=0, le=MARGIN_DEG)] = 3.0
    retardance_tolerance: Annotated[float, Field(gt=0, le=2 * MARGIN_DEG)] = 5.0
    residual_tolerance: Annotated[float, Field(gt=0, le=0.2)] = 0.02


def run_checks(
    calibration: Calibration | SensorCalibration, sample: Sample, step: Step, allowed: Tolerances
) -> list[Check]:
    """Values are medians, so the sample has to cover over half of what was calibrated."""
    with np.errstate(all="ignore"):
        if isinstance(calibration, SensorCalibration):
            tiles, lost = _polarization(calibration, step)
        else:
            tiles, lost = _matrices(calibration, step)

    def check(quantity: str, expected: float, measured: float, limit: float, unit: str) -> Check:
        passed = bool(abs(measured - expected) <= limit)
        return Check(sample.name, quantity, expected, float(measured), limit, unit, passed)

    if not (coverage := check("share of pixels lost", 0, lost, _MOST_LOST, "")).passed:
        return [coverage]
    m, checks = np.median(tiles, -1), []
    if sample.kind == "polarizer":
        axis = np.degrees(np.arctan2(m[2, 0], m[1, 0])) / 2
        ideal = _polarizer(m, axis)
    else:
        # From the first three rows alone, which a linear analyser measures too.
        axis = np.degrees(np.arctan2(-m[1, 3], m[2, 3])) / 2
        measured = np.degrees(np.arctan2(np.hypot(m[1, 3], m[2, 3]), m[1, 1] + m[2, 2] - 1))
        ideal, expected = elements.retarder(measured, axis), sample.total_retardance % 360
        if expected > 180:  # Which is less than a half wave about the other axis.
            axis, measured = axis + 90, 360 - measured
        checks.append(check("retardance", expected, measured, allowed.retardance_tolerance, "deg"))
    nearest = sample.angle + (axis - sample.angle + 90) % 180 - 90
    name = "fast axis" if sample.kind == "retarder" else "axis"
    misses = tiles - ideal[: m.shape[0], : m.shape[1], None]
    residual = np.median(np.sqrt(np.square(misses).sum((0, 1)) / (m.size - 1)))
    return [
        check(name, sample.angle, nearest, allowed.angle_tolerance, "deg"),
        *checks,
        check("residual", 0, residual, allowed.residual_tolerance, ""),
    ]


def _polarizer(m: NDArray[Any], axis: float) -> NDArray[Any]:
    """An ideal one with the leak of m, of any phase. No error in A or W looks like a leak."""
    own = np.zeros((4, 4, 2))
    own[2:, 2:] = np.dstack([np.eye(2), [[0, 1], [-1, 0]]])
    leaks, ideal = elements.turned(own, axis), elements.diattenuator(1, axis)
    seen = np.s_[: m.shape[0], : m.shape[1]]
    deviation: NDArray[Any] = m - ideal[seen]
    deviation = np.nan_to_num(deviation).ravel()
    found = np.linalg.lstsq(leaks[seen].reshape(-1, 2), deviation)[0]
    result: NDArray[Any] = ideal + leaks @ found / max(1, np.hypot(*found) / _MOST_LEAKED)
    return result


def _matrices(calibration: Calibration, step: Step) -> tuple[NDArray[Any], float]:
    """Normalised M of each tile, (rows, 4, n), and the share of calibrated pixels not measured."""
    maps = calibration.measure(step.mean, "mueller", dark=step.dark, saturation=step.saturation)
    M = maps["mueller"][: calibration.rows]
    good = np.isfinite(M[0, 0])
    calibrated = np.broadcast_to(np.isfinite(calibration.A[0, 0] + calibration.W[0, 0]), good.shape)
    side = max(1, min(good.shape) // _TILES)
    sums = blocks(M, side).sum((2, 3), float, where=blocks(good, side))
    return _normalised(sums, 1 - good.sum() / calibrated.sum())


def _polarization(sensor: SensorCalibration, step: Step) -> tuple[NDArray[Any], float]:
    """As M's first column at every cell, since a sensor's faults change from pixel to pixel."""
    maps = demosaic(
        step.mean, ("s0", "s1", "s2", "dolp"), "superpixel",
        sensor=sensor, dark=step.dark, saturation=step.saturation,
        colour="mono",  # Each cell of a colour sensor has one colour.
    )  # fmt: skip
    good = np.isfinite(maps["dolp"])
    stokes = np.array([[maps[name] * good] for name in ("s0", "s1", "s2")])
    return _normalised(stokes, 1 - good.mean())


def _normalised(images: NDArray[Any], lost: float) -> tuple[NDArray[Any], float]:
    lit = images[..., images[0, 0] > 0]
    return lit / lit[0, 0], lost if lit.size else 1.0
