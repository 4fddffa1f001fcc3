"""What an eigenvalue calibration found, beside A and W."""

from dataclasses import dataclass, field, fields
from enum import IntEnum
from functools import cached_property
from typing import Any, Self

import numpy as np

from malus.calibration.frames import bands
from malus.calibration.references import FittedReference, Floats, Mirror
from malus.processing.calibration import Calibration


class Pixel(IntEnum):
    """The values of `Report.status`."""

    CALIBRATED = 0
    DARK = 1
    """Also dead, or not finite."""
    SATURATED = 2
    OUTSIDE_APERTURE = 3
    MISFIT = 4


@dataclass(frozen=True, eq=False)
class Report:
    """Shares are of the mean of air over the states. Scalars are medians over the bright field."""

    references: tuple[FittedReference, ...]
    mirror: Mirror | None
    """Fitted only with references in each arm."""
    snr: float
    """The mean of air over its noise, at one pixel."""
    condition_a: float
    condition_w: float
    eigenvalue_ratio: float
    """The smallest eigenvalue of one pixel's 16x16 problem over the next."""
    expected_ratio: float
    """What noise alone makes of that."""
    misfit: float
    """The share that neither the fit nor the noise explains; 0 if not significant."""
    calibrated_fraction: float
    status: Floats = field(repr=False)
    """uint8 (H, W): a `Pixel` for each."""
    residual: Floats = field(repr=False)
    """(H, W): the RMS share by which a pixel's own fit misses. Noise alone gives about 1 / snr."""
    detail: Floats = field(repr=False)
    """(H, W): from 0 where A and W were smoothed fully, to 1 where a pixel kept its own."""
    A: Floats = field(repr=False)
    W: Floats = field(repr=False)

    @cached_property
    def condition_a_map(self) -> Floats:
        return _condition_map(self.A)

    @cached_property
    def condition_w_map(self) -> Floats:
        return _condition_map(self.W)

    def scalars(self) -> dict[str, Any]:
        """As flat names with numbers, text or lists of them, which a file can hold."""
        values = {f.name: getattr(self, f.name) for f in fields(self)}
        result: dict[str, Any] = {
            name: value for name, value in values.items() if isinstance(value, float)
        }
        for name in FittedReference._fields:
            result[f"reference_{name}"] = [getattr(r, name) for r in self.references]
        if self.mirror:
            result |= {f"mirror_{name}": value for name, value in self.mirror._asdict().items()}
        return {"method": "ecm", **result}


def _condition_map(matrices: Floats) -> Floats:
    planes = matrices if matrices.ndim == 4 else matrices[..., None, None]
    stack = np.moveaxis(planes, (0, 1), (2, 3))
    result = np.full(stack.shape[:2], np.nan, np.float32)
    for rows in bands(result.shape, stack[0, 0].size):
        known = np.isfinite(stack[rows, :, 0, 0])
        result[rows][known] = np.linalg.cond(stack[rows][known])
    return result


class EcmCalibration(Calibration):
    """The result of `ecm`. A saved file keeps the report's scalars, in `metadata`, not its maps."""

    report: Report

    @classmethod
    def from_report(cls, report: Report, noise: float) -> Self:
        if report.A.ndim == 2:
            self = cls(report.A, report.W, noise=noise, metadata=report.scalars())
        else:
            # Made for one pixel, then given the rest: a copy would be a third of the peak memory.
            row, column = np.unravel_index(np.argmin(report.status), report.status.shape)
            A, W = (m[:, :, row, column] for m in (report.A, report.W))
            self = cls(A, W, noise=noise, metadata=report.scalars())
            self.A, self.W = report.A, report.W
            self.A.flags.writeable = self.W.flags.writeable = False
            self._inverses = {None: self._invert()}
        self.report = report
        return self
