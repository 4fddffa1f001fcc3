"""Tells a faulty calibration from a noisy one, and names the likely cause."""

from itertools import combinations
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from malus.calibration.eigen import eigenvalues
from malus.calibration.frames import Frames
from malus.calibration.joint import GROSS_MISFIT, Fit, jacobian
from malus.calibration.references import ANGLE, TRANSMITTANCE, Floats, Model
from malus.errors import MalusError

if TYPE_CHECKING:
    from malus.calibration.report import EcmCalibration

SIGMAS = 5.3
"""A misfit counts only if noise would produce it about once in ten million calibrations."""
MAX_ANGLE_ERROR, MAX_RETARDANCE_ERROR = 15.0, 40.0
MIN_STRENGTH = 0.04
"""Of a set of references. The classic set has 0.2, and this with its retarder at 42 degrees."""
MAX_FLICKER = 0.15
"""Frames that are off by more than this have some other fault."""


class CalibrationError(MalusError):
    """Measurements that don't give a sound calibration.

    Attributes:
        cause: "signal", "saturation", "states", "degenerate", "swapped", "reference", "dark",
            "flicker" or "misfit".
        calibration: The faulty result, to look at its report; None if the fit didn't get so far.
    """

    def __init__(self, message: str, cause: str = "misfit") -> None:
        super().__init__(message)
        self.cause = cause
        self.calibration: EcmCalibration | None = None


def check_pixels(frames: Frames) -> None:
    if frames.bright_pixels:
        return
    if frames.saturated.any():
        raise CalibrationError("every lit pixel is saturated: shorten the exposure", "saturation")
    if frames.uncovered.any():
        raise CalibrationError(
            "no pixel lies inside the aperture of every reference: centre them", "signal"
        )
    raise CalibrationError(
        "no pixel has both light in air and finite values: check the lamp and the dark", "signal"
    )


def analyser_rank(model: Model, B: Floats) -> int:
    """How many rows of M the analyser sees. Refuses measurements that aren't what they claim."""
    B = B / B[:, :1].mean((2, 3), keepdims=True)
    for name, level in zip(model.names, np.median(B.mean((2, 3)), 0), strict=True):
        if level < 0.01:
            raise CalibrationError(f"{name} is dark: was the beam blocked?", "signal")
    mean = B.mean(0)
    _check_repeats(model, mean)
    spans = [np.linalg.svd(np.hstack(list(m)), compute_uv=False) for m in (mean, mean.mT)]
    rank, generator_rank = (int(np.sum(s[:4] > 0.025 * s[0])) for s in spans)
    own = np.linalg.svd(mean, compute_uv=False)
    spread = own[:, 1] / own[:, 0]
    if spread[0] < 0.25 * spread.max() and spread.max() > 0.05:
        like_air = [
            name
            for name, r, own_spread in zip(
                model.names[1:], model.references, spread[1:], strict=True
            )
            if r.kind == "polarizer" and own_spread > 0.5 * spread.max()
        ] or ["a reference"]
        raise CalibrationError(
            f"air looks like a polarizer: was it swapped with {' or '.join(like_air)}?",
            "swapped",
        )
    if rank < 3 or generator_rank < 4:
        check_design(model, model.nominal, 4)
        raise CalibrationError(
            f"the {'analyser' if rank < 3 else 'generator'}'s states are too alike to determine M: "
            "check that they switch, and that they span the Poincaré sphere",
            "states",
        )
    size = np.abs(eigenvalues(mean[None], rank)[0])
    retards = size[:, 1] > 0.5 * size[:, 0]
    if len(wrong := np.flatnonzero(retards != model.is_retarder)):
        looks = [
            f"{model.names[k + 1]} looks like a {'retarder or air' if retards[k] else 'polarizer'}"
            for k in wrong
        ]
        raise CalibrationError(f"{', and '.join(looks)}: were files swapped?", "swapped")
    return rank


def _check_repeats(model: Model, B: Floats) -> None:
    def distances(matrices: Floats) -> Floats:
        unit = matrices / np.linalg.norm(matrices, axis=(1, 2), keepdims=True)
        result: Floats = np.linalg.norm(unit[:, None] - unit, axis=(2, 3))
        return result

    same = (distances(B) < 0.03) & (distances(model.matrices(model.nominal)) > 0.4)
    for i, j in np.argwhere(same)[:1]:
        raise CalibrationError(
            f"{model.names[i]} and {model.names[j]} measure the same, which is degenerate: was a "
            "file repeated, a reference left out or not turned, or don't the states switch?",
            "reference",
        )


def strength(model: Model, values: Floats, rank: int) -> float:
    """How well these references pin down an ideal instrument and their own values; 0 if not."""
    values = values.copy()
    values[:-1, TRANSMITTANCE] = model.nominal[:-1, TRANSMITTANCE]
    # A polarizer's small error makes a solution sharp, but can't tell it from its mirror image.
    near = ~model.is_retarder & (np.cos(2 * (values - model.nominal)[:-1, ANGLE]) > 0.8)
    values[:-1][near] = model.nominal[:-1][near]
    by_states = jacobian(np.eye(rank)[None], model.matrices(values)[:, :rank], np.eye(4)[None])[0]
    by_values = model.derivatives(values)[:, :, :rank].reshape(-1, len(by_states)).T
    J = np.hstack([by_states, by_values])
    return float(np.sqrt(abs(np.linalg.eigvalsh(J.T @ J)[1])))  # The smallest is the free scale.


def check_design(model: Model, values: Floats, rank: int) -> None:
    if strength(model, values, rank) >= MIN_STRENGTH:
        return
    found = ", ".join(
        f"{r.kind} at {r.angle:.0f}" + f" of {r.retardance:.0f}" * (r.kind == "retarder")
        for r in model.describe(values)[0]
    )
    advice = "Use polarizers at 0 and 90 and a quarter-wave plate at 30, never near 0 or 45"
    if rank == 3:
        advice = (
            "The analyser sees only linear polarization, as a bare DoFP camera does: that takes "
            "polarizers at 0, 60 and 120 and a quarter-wave plate at 30 and at 75"
        )
    if any(reference.passes == 2 for reference in model.references):
        advice += ". In double pass, use an eighth-wave plate"
    source = "" if values is model.nominal else "as measured, "
    raise CalibrationError(
        f"{source}the references are degenerate: they don't determine A and W ({found} degrees). "
        f"{advice}",
        "degenerate",
    )


class Misfit(NamedTuple):
    """What noise doesn't explain, as shares of the mean of air. Zero if it isn't significant."""

    total: float
    dark: float
    """The uniform offset, if that explains most of it."""
    flicker: float
    """The scatter of the frames' brightness, if that explains most of it."""


def misfit(fit: Fit, noise_samples: int) -> Misfit:
    """Test the residual against the noise, and against what each fault would have left in it."""
    n, size = fit.residual.shape
    level = fit.B[:, :1].mean((2, 3), keepdims=True)
    cost, freedom = fit.costs.sum() + 1e-30, fit.freedom
    to_share = 1 / np.square(fit.weights * level).mean() / freedom
    offset = np.full((n, 1, size), np.median(level))
    frames = fit.predicted.reshape(n, 1, size) * np.eye(size)
    own = fit.by_values().reshape(n, -1, size)
    left = fit.split(np.concatenate([own, offset, frames], 1))[1].reshape(n * size, -1)
    normal, slope, p = left.T @ left, left.T @ fit.residual.ravel(), own.shape[1]
    through = normal[p:, :p] @ np.linalg.pinv(normal[:p, :p], hermitian=True)
    normal, slope = normal[p:, p:] - through @ normal[:p, p:], slope[p:] - through @ slope[:p]

    def beyond_chance(gain: float, terms: int) -> float:
        """The part of the cost that these terms really explain."""
        if terms >= freedom:
            return 0.0
        rest = max(cost - gain, 1e-9 * cost) / (freedom - terms)
        real = _significant(gain / terms / rest, terms, freedom - terms)
        # Least squares itself leaves a bias, of the order of the relative noise squared.
        visible = gain * to_share > (3 * rest * freedom * to_share) ** 2
        return gain - terms * rest if real and visible else 0.0

    by_dark = beyond_chance(slope[0] ** 2 / normal[0, 0], 1)
    values, vectors = np.linalg.eigh(normal[1:, 1:])
    seen = values > 1e-4 * values[-1]
    gain = np.sum((slope[1:] @ vectors[:, seen]) ** 2 / values[seen])
    by_flicker = beyond_chance(gain, int(seen.sum()))
    # The noise model is itself approximate, hence the half again.
    real = noise_samples and _significant(cost / freedom / 1.5, freedom, noise_samples)
    excess = max(cost - freedom if real else 0.0, by_dark, by_flicker)
    return Misfit(
        total=float(np.sqrt(excess * to_share)),
        dark=float(slope[0] / normal[0, 0]) if by_dark > 0.7 * excess else 0.0,
        flicker=float(np.sqrt(by_flicker / values.sum())) if by_flicker > 0.7 * excess else 0.0,
    )


def _significant(ratio: float, top: int, bottom: int) -> bool:
    """The F test of two variances with these degrees of freedom, in Paulson's normal form."""
    a, b, root = 2 / (9 * top), 2 / (9 * bottom), np.cbrt(ratio)
    return bool((1 - b) * root - (1 - a) > SIGMAS * np.sqrt(b * root**2 + a))


def check_identity(fit: Fit) -> None:
    """Refuse references that are far from their nominal values, or that fit only when swapped."""
    model, rank = fit.model, fit.A.shape[-1]
    stray, rough = _stray(fit), fit.roughness > GROSS_MISFIT
    if not rough:
        check_design(model, fit.values, rank)
    if (stray or rough) and (swap := _best_swap(fit, 1.5 if stray else 0.3)):
        first, second = (model.names[k] for k in swap)
        raise CalibrationError(
            f"{first} and {second} seem to be swapped: they fit the other way round", "swapped"
        )
    if stray:
        raise CalibrationError(
            f"{stray}: was it set wrongly, or were files swapped or repeated?", "reference"
        )
    check_design(model, fit.values, rank)


def _best_swap(fit: Fit, factor: float) -> tuple[int, int] | None:
    """Two measurements that, exchanged, fit near their nominal angles, and within `factor`."""
    model, B = fit.model, fit.B.mean(0, keepdims=True)

    def refit(order: Floats) -> Fit:
        return Fit.start(model, B[:, order], np.ones_like(B), fit.A.shape[-1]).refined()

    given, kinds = np.arange(len(model.names)), [True, *model.is_retarder]
    limit, found = min(factor * refit(given).roughness + 1e-6, GROSS_MISFIT), {}
    for i, j in combinations(range(min(len(kinds), 12)), 2):
        if kinds[i] == kinds[j]:
            order = given.copy()
            order[[i, j]] = j, i
            if (other := refit(order)).roughness < limit and not _stray(other):
                found[i, j] = np.square(np.sin(other.values - model.nominal)[:-1, ANGLE]).sum()
    return min(found, key=found.__getitem__, default=None)


def _stray(fit: Fit) -> str:
    for name, r in zip(fit.model.names[1:], fit.model.describe(fit.values)[0], strict=True):
        if abs(r.retardance - r.nominal_retardance) > MAX_RETARDANCE_ERROR:
            return f"{name} has a retardance of {r.retardance:.0f}, not {r.nominal_retardance:g}"
        if abs(r.angle - r.nominal_angle) > MAX_ANGLE_ERROR:
            return f"{name} is at {r.angle:.0f} degrees"
    return ""


def diagnose(found: Misfit, tolerance: float, sample: Floats) -> CalibrationError | None:
    """The fault, if any. `sample` holds the intensities of single pixels, along its last axis."""
    if max(found.total, abs(found.dark), found.flicker) <= tolerance:
        return None
    accept = f"To accept it, raise `tolerance` from {tolerance:g}"
    if sample.size and np.ptp(sample[0].mean((0, 1))) > 0:
        clipped = (sample == sample.max()).any((0, 1, 2))
        if clipped.sum() > 4 and clipped.mean() > 0.05:
            return CalibrationError(
                f"the frames seem saturated at {sample.max():g}: shorten the exposure, or give "
                "`saturation`",
                "saturation",
            )
    if found.dark:
        fault = "was not subtracted" if found.dark > 0 else "was subtracted twice or is too high"
        return CalibrationError(
            f"the frames have an offset of {found.dark:.2%} of the mean of air: the dark level "
            f"{fault}. Give `dark`, and keep stray light out. {accept}",
            "dark",
        )
    if 0 < found.flicker < MAX_FLICKER:
        return CalibrationError(
            f"brightness varies by {found.flicker:.2%} from frame to frame: the light source "
            "probably flickers. Otherwise the states drift or haven't settled, frames are out of "
            f"order, or a reference depolarizes. {accept}",
            "flicker",
        )
    return CalibrationError(
        f"the measurements miss the fit by {found.total:.2%} of the mean of air, beyond their "
        f"noise: a reference may be uneven or dirty, or the instrument changed. {accept}"
    )
