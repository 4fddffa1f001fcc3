"""The eigenvalue calibration, from measurements to a checked result."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from malus.calibration import faults
from malus.calibration.eigen import null_vectors
from malus.calibration.field import Field, Simulation
from malus.calibration.frames import Frames
from malus.calibration.joint import Fit
from malus.calibration.noise import Noise, floored
from malus.calibration.pixels import Solver
from malus.calibration.references import Floats, Model, Reference
from malus.calibration.report import EcmCalibration, Pixel, Report
from malus.processing.arrays import Array, number

PATCHES, MAX_SIDE, PATCH_SNR = 128, 16, 1500
"""The references are fitted on the means of patches. Within one, A and W vary, which biases the
mean: so patches are no larger than it takes to reach this signal-to-noise ratio.
"""
PAIRS, SIMULATED = 512, 2048


def ecm(
    air: Array,
    references: Sequence[Reference],
    *,
    dark: Array | float | None = None,
    saturation: float | None = None,
    smooth: bool = True,
    tolerance: float = 0.002,
) -> EcmCalibration:
    """Find A and W at every pixel by the eigenvalue calibration method.

    Args:
        air: Intensities (na, ng, H, W) or (na, ng) with no sample; in reflection, of a mirror.
        references: `Polarizer`s and `Retarder`s, measured likewise. The first polarizer defines
            its angle; all other values are fitted.
        dark: A level, one (H, W) frame, or a frame for each state, to subtract.
        saturation: The level at which the camera clips. By default that of the integer type,
            or the brightest value if that is a 10, 12 or 14-bit full scale.
        smooth: Take out as much noise as the data allow. Off, each pixel stands alone.
        tolerance: The largest offset, flicker or other misfit to accept, as a share of the mean
            of air. Noise doesn't count towards it.

    Returns:
        A `Calibration` with a `report`. Pixels that couldn't be calibrated measure NaN.

    Raises:
        CalibrationError: With the likely cause, if the measurements don't give a sound result.
    """
    tolerance = number(tolerance, "tolerance", at_least=0)
    model = Model(references)
    frames = Frames([air, *(r.B for r in references)], model.names, dark, saturation)
    faults.check_pixels(frames)
    # The products are small: BLAS threads gain nothing, and on a busy machine cost fivefold.
    with threadpool_limits(1, "blas"):
        return _calibrate(model, frames, smooth, tolerance)


def _calibrate(model: Model, frames: Frames, smooth: bool, tolerance: float) -> EcmCalibration:
    # Fine structure within the patches looks like a fault, but one that shrinks with them.
    limit = np.inf
    for split in 1, 2, 4:
        with np.errstate(all="ignore"):  # Wrong data can send a trial step anywhere.
            fit, noise = _fit_references(model, frames, split)
        misfit = faults.misfit(fit, noise.samples)
        pixels = frames.neighbours(PAIRS).reshape(*frames.shape, -1)
        fault = faults.diagnose(misfit, tolerance, pixels)
        if fault is None or fault.cause not in ("misfit", "flicker") or misfit.total > limit:
            break
        limit = 0.8 * misfit.total

    solver = Solver(fit)
    field = Field(frames, solver, noise, slack=max(tolerance, misfit.total))
    calibrated = field.status == Pixel.CALIBRATED
    if (
        2 * calibrated.sum() <= np.count_nonzero(field.status == Pixel.MISFIT)
        or not calibrated.any()
    ):
        raise fault or faults.CalibrationError(
            "most pixels are too noisy or don't fit: use more light, or average frames", "signal"
        )
    sample = np.moveaxis(frames.patches(1, PATCHES)[0], 0, -1).astype(np.float32, order="C")
    simulation, scalars, measurement_noise = _statistics(solver, noise, sample)
    if smooth:
        field.smooth(simulation)
    field.finish()

    A, W = (m if frames.per_pixel else m[..., 0, 0] for m in (field.A, field.W))
    fitted, mirror = model.describe(fit.values)
    report = Report(
        references=fitted, mirror=mirror, **scalars, misfit=misfit.total,
        calibrated_fraction=float(calibrated.mean()),
        status=field.status, residual=field.residual, detail=field.detail, A=A, W=W,
    )  # fmt: skip
    del field
    calibration = EcmCalibration.from_report(report, measurement_noise)
    if fault:
        fault.calibration = calibration
        raise fault
    return calibration


def _fit_references(model: Model, frames: Frames, split: int) -> tuple[Fit, Noise]:
    """First unweighted, which is enough to measure the noise; then weighted by that."""
    intensities = int(np.prod(frames.shape))
    most = max(4_000_000 // intensities**2, 4)
    count = min(most, PATCHES)
    side = int(np.clip(np.sqrt(frames.bright_pixels / count), 1, MAX_SIDE))
    B, pixels = frames.patches(side, min(count, 32))
    unit = float(B[:, 0].mean())
    rank = faults.analyser_rank(model, B)
    faults.check_design(model, model.nominal, rank)
    weights = np.broadcast_to(np.sqrt(pixels)[:, None, None, None] / unit, B.shape)
    fit = Fit.search(model, B, weights, rank)
    faults.check_identity(fit)
    deviation = unit * np.sqrt(fit.costs.sum() / fit.freedom)
    noise = _measure_noise(frames, Solver(fit)) or Noise.constant(deviation, len(fit.M), unit)

    def variance(B: Floats) -> Floats:
        level = B[:, 0].mean((1, 2))
        relative = floored(noise.relative_variance(np.moveaxis(B, 0, -1) / level, level))
        return np.asarray(np.moveaxis(relative * level**2, -1, 0))

    side = int(np.clip(PATCH_SNR * np.sqrt(variance(B).mean()) / unit, 1, side))
    B, pixels = frames.patches(-(-side // split), min(most, count * split**2))
    weights = np.sqrt(pixels[:, None, None, None] / variance(B))
    return Fit.start(model, B, weights, rank, fit.values).robust(), noise


def _measure_noise(frames: Frames, solver: Solver) -> Noise | None:
    noise = Noise.from_pairs(solver, frames.neighbours(PAIRS))
    if noise and frames.extend_below_zero(noise.at_zero):
        return Noise.from_pairs(solver, frames.neighbours(PAIRS))
    return noise


def _statistics(
    solver: Solver, noise: Noise, sample: Floats
) -> tuple[Simulation, dict[str, Any], float]:
    """From single pixels: their simulation, the report's scalars, and the noise of M."""
    level = sample[0].mean((0, 1))
    solution = solver.solve(sample / level)
    good = np.isfinite(solution.scatter)
    B = solver.predict(solution)[..., good]
    variance = noise.relative_variance(B, level[good])
    simulation = Simulation(*(np.tile(m, -(-SIMULATED // good.sum())) for m in (B, variance)))
    simulated = (simulation.B + simulation.noise())[..., :PATCHES]
    observed, expected = (
        float(np.median(null_vectors(np.moveaxis(m, -1, 0).astype(float), solver.M)[2]))
        for m in (sample[..., good], simulated)
    )
    A, W = (np.moveaxis(m[..., good], -1, 0) for m in (solution.A, solution.W))
    spread = np.linalg.pinv(A) ** 2 @ np.moveaxis(variance[0], -1, 0) @ np.linalg.pinv(W) ** 2
    scalars = {
        "snr": simulation.snr,
        "condition_a": float(np.median(np.linalg.cond(A))),
        "condition_w": float(np.median(np.linalg.cond(W))),
        "eigenvalue_ratio": observed,
        "expected_ratio": expected,
    }
    return simulation, scalars, float(np.sqrt(np.median(spread.mean((1, 2)))))
