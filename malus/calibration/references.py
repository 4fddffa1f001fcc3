"""The references of an eigenvalue calibration, and their Mueller matrices from a few numbers."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from malus.errors import InputError, unknown
from malus.optics.elements import diattenuator, product, retarder, turned
from malus.processing.arrays import Array, number

type Floats = NDArray[Any]
ARMS = ("generator", "analyser", "both")
MAX_REFERENCES = 32


@dataclass(frozen=True, eq=False)
class Reference:
    B: Array = field(repr=False)
    angle: float
    _: KW_ONLY
    arm: Literal["generator", "analyser", "both"] = "generator"

    def __post_init__(self) -> None:
        object.__setattr__(self, "angle", number(self.angle, "angle"))
        if self.arm not in ARMS:
            raise InputError(unknown("arm", self.arm, ARMS))

    @property
    def passes(self) -> int:
        return 2 if self.arm == "both" else 1

    @property
    def kind(self) -> str:
        return "retarder" if isinstance(self, Retarder) else "polarizer"


@dataclass(frozen=True, eq=False)
class Polarizer(Reference):
    """A measurement B of a linear polarizer whose transmission axis is near `angle` degrees.

    In reflection, `arm` says whether light crossed it before the mirror, after it, or both.
    """


@dataclass(frozen=True, eq=False)
class Retarder(Reference):
    """A measurement B of a wave plate whose fast axis is near `angle` degrees.

    `retardance` is its rough value for one pass, in degrees. `arm` is as for `Polarizer`.
    """

    retardance: float = 90.0

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "retardance", number(self.retardance, "retardance"))


class FittedReference(NamedTuple):
    """What a reference turned out to be. Angles are in degrees."""

    kind: str
    arm: str
    nominal_angle: float
    angle: float
    transmittance: float
    """Of unpolarized light, over all passes."""
    diattenuation: float
    """Over all passes."""
    nominal_retardance: float
    retardance: float
    """Of one pass. NaN for a polarizer."""


class Mirror(NamedTuple):
    diattenuation: float
    retardance: float


ANGLE, TRANSMITTANCE, DIATTENUATION, RETARDANCE = range(4)
"""The columns of a reference's row of values. Angles are in radians.

A polarizer's last two are M[2, 2] and M[2, 3] in its own frame: its leak may have any phase and
any coherence. A last row holds the mirror's linear diattenuation and retardance, as two pairs.
"""


class Model:
    """The matrices M of air and of each reference, as a function of a table of values."""

    def __init__(self, references: Sequence[Reference]) -> None:
        if not isinstance(references, Sequence) or not all(
            isinstance(reference, Polarizer | Retarder) for reference in references
        ):
            raise InputError("references must be a list of malus.Polarizer and malus.Retarder")
        if len(references) > MAX_REFERENCES:
            raise InputError(f"{len(references)} references: the limit is {MAX_REFERENCES}")
        self.references = tuple(references)
        self.names = ["air"] + [
            f"reference {k} (the {r.kind} at {r.angle:g} degrees)"
            for k, r in enumerate(references, 1)
        ]
        arms = {reference.arm for reference in references}
        self.fits_mirror = {"generator", "analyser"} <= arms
        if self.fits_mirror and "both" in arms:
            raise InputError("give references either in each arm or in double pass, not both ways")
        self.is_retarder = np.array([isinstance(r, Retarder) for r in references], bool)
        if self.is_retarder.all():
            raise InputError(
                "the references are degenerate: they must include a polarizer. The usual set is "
                "polarizers at 0 and 90 degrees and a quarter-wave plate at 30"
            )
        self.nominal = np.zeros((len(references) + 1, 5))
        for row, r in zip(self.nominal, references, strict=False):
            row[:4] = np.radians(r.angle), 0.5, 1, 0
            if isinstance(r, Retarder):
                row[1:4] = 1, 0, np.radians(r.retardance) * r.passes
        self.free = np.ones(self.nominal.shape, bool)
        self.free[:-1, 4] = ~self.is_retarder
        self.free[-1] = [self.fits_mirror] * 4 + [False]
        self.free[np.argmin(self.is_retarder), ANGLE] = False

    def matrices(self, values: Floats) -> Floats:
        """(..., 1 + references, 4, 4), for a table of values or a stack of them."""
        angle, transmittance, d, fourth, fifth = np.moveaxis(values[..., :-1, :], -1, 0)
        size = np.sqrt(np.maximum(1 - d**2, 0))
        c = np.where(self.is_retarder, size * np.cos(fourth), fourth)
        s = np.where(self.is_retarder, size * np.sin(fourth), fifth)
        o, i = np.zeros_like(d), np.ones_like(d)
        own = transmittance * np.array([[i, d, o, o], [d, i, o, o], [o, o, c, s], [o, o, -s, c]])
        elements = _stack(turned(own, np.degrees(angle)))
        mirror = np.broadcast_to(np.eye(4), elements[..., :1, :, :].shape)
        if self.fits_mirror:
            d1, d2, r1, r2, _ = np.moveaxis(values[..., -1:, :], -1, 0)
            axes = np.degrees([np.arctan2(r2, r1), np.arctan2(d2, d1)]) / 2
            retarding = retarder(np.degrees(np.hypot(r1, r2)), axes[0])
            mirror = _stack(product(retarding, diattenuator(np.tanh(np.hypot(d1, d2)), axes[1])))
        after = np.array([r.arm == "analyser" for r in self.references])[:, None, None]
        return np.concatenate([mirror, np.where(after, elements @ mirror, mirror @ elements)], -3)

    def moved(self, values: Floats, step: Floats) -> Floats:
        change = np.zeros((*step.shape[:-1], *values.shape))
        change[..., self.free] = step
        result: Floats = values + change
        return result

    def derivatives(self, values: Floats) -> Floats:
        """Of `matrices`, by each free value."""
        h, n = 1e-7, int(self.free.sum())
        M = self.matrices(self.moved(values, h * np.eye(n + 1, n)))
        result: Floats = (M[:-1] - M[-1]) / h
        return result

    def describe(self, values: Floats) -> tuple[tuple[FittedReference, ...], Mirror | None]:
        fitted = []
        for r, row in zip(self.references, values.tolist(), strict=False):
            nominal = retardance = float("nan")
            if isinstance(r, Retarder):
                nominal, retardance = r.retardance, float(np.degrees(row[RETARDANCE])) / r.passes
            angle = r.angle + (float(np.degrees(row[ANGLE])) - r.angle + 90) % 180 - 90
            levels = row[TRANSMITTANCE], row[DIATTENUATION]
            fitted.append(
                FittedReference(r.kind, r.arm, r.angle, angle, *levels, nominal, retardance)
            )
        d, delta = np.hypot(*values[-1, :4].reshape(2, 2).T)
        mirror = Mirror(float(np.tanh(d)), float(np.degrees(delta)))
        return tuple(fitted), mirror if self.fits_mirror else None


def _stack(matrices: Floats) -> Floats:
    return np.moveaxis(matrices, (0, 1), (-2, -1))
