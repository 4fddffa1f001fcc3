"""Dual-rotating-retarder instruments, whose A and W follow from five numbers.

Light meets a fixed polarizer, which defines 0 degrees, a turning retarder, the sample, a second
turning retarder and a second polarizer. Each angle is its stage's reading less that stage's zero.
"""

from dataclasses import dataclass
from itertools import product as combinations
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import least_squares

from malus.calibration.faults import CalibrationError
from malus.calibration.references import Floats
from malus.errors import InputError
from malus.optics import elements
from malus.processing.arrays import Array, number, to_host
from malus.processing.calibration import MAX_FRAMES, Calibration

MAX_CHANNELS = 64
MAX_RESIDUAL = 0.1


@dataclass(frozen=True, eq=False)
class RotatingRetarders:
    """A fitted instrument. Angles are in degrees; arrays have a value for each channel."""

    generator_zero: float
    """The reading at which the first retarder's fast axis lies at 0."""
    analyser_zero: float
    polarizer_zero: float
    generator_retardance: Floats
    analyser_retardance: Floats
    gain: Floats
    residual: float
    """The RMS misfit, as a share of the mean intensity."""
    mirror: bool

    def calibration(
        self,
        generator: ArrayLike,
        analyser: ArrayLike,
        polarizer: ArrayLike = 0.0,
        *,
        channel: int = 0,
        paired: bool = False,
    ) -> Calibration:
        """For these readings: every analyser state with every generator state, or in pairs."""
        if channel not in range(len(self.gain)):
            raise InputError(f"channel must be from 0 to {len(self.gain) - 1}, not {channel!r}")
        (g,), (a, p) = _readings(generator), _readings(analyser, polarizer)
        zeros = self.generator_zero, self.analyser_zero, self.polarizer_zero
        retardances = self.generator_retardance[channel], self.analyser_retardance[channel]
        A, W = _states((g.ravel(), a.ravel(), p.ravel()), zeros, retardances, self.mirror)
        make = Calibration.paired if paired else Calibration
        metadata = {"method": "rotating retarders", "residual": self.residual}
        return make(self.gain[channel] * A.T, W, metadata=metadata)


def fit_rotating_retarders(
    B: Array,
    generator: ArrayLike,
    analyser: ArrayLike,
    polarizer: ArrayLike = 0.0,
    *,
    mirror: bool = False,
    generator_zero: float = 0.0,
) -> RotatingRetarders:
    """Fit the three stages' zeros, and each channel's retardances and gain, to one run of air.

    Args:
        B: Intensities less the dark level, one for each frame, such as an image's median.
            A further first axis holds channels (wavelengths) that share the zeros.
        generator, analyser, polarizer: The stages' readings in degrees, which broadcast together
            to the shape of one channel.
        mirror: The run is of a mirror, and the analyser's stages count the other way round, as
            they do when each arm counts about its own beam.
        generator_zero: Its value to within 45 degrees. Air can't tell both fast axes from both
            slow ones, so this decides the sign of circular polarization.
    """
    readings = _readings(generator, analyser, polarizer)
    nominal = number(generator_zero, "generator_zero")
    B, shape = to_host(B, "B"), readings[0].shape
    if shape not in (B.shape, B.shape[1:]) or not 0 < B.size <= MAX_CHANNELS * readings[0].size:
        raise InputError(
            f"B has shape {B.shape}: it must be {shape} as the angles are, or that for each of "
            f"up to {MAX_CHANNELS} channels"
        )
    B, readings = B.reshape(-1, readings[0].size).astype(float), [r.ravel() for r in readings]
    if not np.isfinite(B).all() or (B.mean(1) <= 0).any():
        raise InputError("B must be finite, with light in every channel")
    unit, channels = B.mean(), len(B)

    def residual(x: Floats, measured: Floats) -> Floats:
        model = _air(readings, x[:3], x[3:].reshape(2, -1, 1), mirror)
        result: Floats = _gain(model, measured)[:, None] * model - measured
        return result.ravel()

    # The misfit has many minima: try a coarse grid of zeros on the mean channel first.
    mean = B.mean(0, keepdims=True) / unit
    grid = combinations(np.arange(0, 90, 15), np.arange(0, 180, 15), np.arange(0, 180, 30))
    starts = [np.array([*zeros, 100.0, 100.0]) for zeros in grid]
    starts.sort(key=lambda x: float(np.square(residual(x, mean)).sum()))
    best = min((least_squares(residual, x, args=(mean,)) for x in starts[:8]), key=lambda f: f.cost)
    start = np.concatenate([best.x[:3], np.repeat(best.x[3:], channels)])
    fit = least_squares(residual, start, args=(B / unit,), xtol=1e-12, ftol=1e-12, gtol=1e-12)
    spread = np.linalg.svd(fit.jac, compute_uv=False)
    if B.size <= len(start) + channels or spread[-1] < 1e-4 * spread[0]:
        raise CalibrationError(
            "the angles are degenerate: turn each retarder through more, and different, angles",
            "degenerate",
        )
    misfit = float(np.sqrt(np.mean(fit.fun**2)))
    if misfit > MAX_RESIDUAL:
        raise CalibrationError(
            f"the run misses the model by {misfit:.0%}: check the order of the frames, the stages' "
            "directions, the dark level and `mirror`"
        )
    zeros, retardances = fit.x[:3], (fit.x[3:].reshape(2, -1) + 180) % 360 - 180
    gain = _gain(_air(readings, zeros, retardances[..., None], mirror), B)
    # A negative retardance is a positive one about the other axis.
    backwards = retardances[:, 0] < 0
    zeros[:2] += 90 * backwards
    retardances = np.where(backwards[:, None], -retardances, retardances) % 360
    zeros[:2] -= 90 * np.round((zeros[0] - nominal) / 90)
    first, second, third = zeros.tolist()
    return RotatingRetarders(
        first, second % 180, third % 180, retardances[0], retardances[1], gain, misfit, bool(mirror)
    )


def _readings(*angles: ArrayLike) -> list[Floats]:
    arrays = [to_host(angle, "an angle").astype(float) for angle in angles]
    try:
        arrays = list(np.broadcast_arrays(*arrays))
    except ValueError as error:
        raise InputError(f"the angles' shapes don't fit together: {error}") from error
    if not 0 < arrays[0].size <= 4 * MAX_FRAMES or not np.isfinite(arrays).all():
        raise InputError(f"give finite angles for 1 to {4 * MAX_FRAMES} frames")
    return arrays


def _states(readings: Any, zeros: Any, retardances: Any, mirror: bool) -> tuple[Floats, Floats]:
    """The analyser's and the generator's Stokes vectors, each (4, ...)."""
    g, a, p = (reading - zero for reading, zero in zip(readings, zeros, strict=True))
    sense = -1 if mirror else 1
    first = elements.product(elements.retarder(retardances[0], g), elements.polarizer(0))
    second = elements.product(
        elements.polarizer(sense * p), elements.retarder(retardances[1], sense * a)
    )
    return 2 * second[0], 2 * first[:, 0]


def _air(readings: Any, zeros: Any, retardances: Any, mirror: bool) -> Floats:
    A, W = _states(readings, zeros, retardances, mirror)
    result: Floats = (A * W).sum(0)
    return result


def _gain(model: Floats, measured: Floats) -> Floats:
    result: Floats = (model * measured).sum(1) / (np.square(model).sum(1) + 1e-30)
    return result
