"""What is in the beam at each step of a calibration. A sample's name is also that of its file."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from malus.calibration.references import Polarizer, Reference, Retarder
from malus.errors import InputError

MARGIN_DEG = 10.0
"""How far a known sample keeps from the angles at which a wrong sign would not show."""

_NUMBER = r"-?[0-9]{1,4}(?:\.[0-9]{1,6})?"
_NAME = re.compile(
    rf"(?P<known>known_)?(?:polarizer|(?P<retarder>retarder))_(?P<angle>{_NUMBER})"
    rf"(?(retarder)(?:_(?P<retardance>{_NUMBER}))?)(?:_(?P<arm>generator|analyser|both))?"
)
_PLACES = {"generator": "", "analyser": " after the mirror", "both": ", where light passes twice"}


@dataclass(frozen=True)
class Sample:
    kind: Literal["dark", "air", "polarizer", "retarder"]
    angle: float = 0.0
    retardance: float = 90.0
    """Of one pass through a retarder."""
    arm: Literal["generator", "analyser", "both"] = "generator"
    known: bool = False
    """It validates the calibration, and takes no part in the fit."""

    @property
    def name(self) -> str:
        if self.kind in ("dark", "air"):
            return self.kind
        retardance = f"_{self.retardance:g}" * (self.retardance != 90)
        arm = f"_{self.arm}" * (self.arm != "generator")
        return f"{'known_' * self.known}{self.kind}_{self.angle:g}{retardance}{arm}"

    @property
    def total_retardance(self) -> float:
        return self.retardance * (2 if self.arm == "both" else 1)

    @property
    def instruction(self) -> str:
        if self.kind == "dark":
            return "Block the light"
        if self.kind == "air":
            return "Let the light through, with no sample (in reflection, only the mirror)"
        what, axis = "polarizer", "transmission"
        if self.kind == "retarder":
            what, axis = f"{self.retardance:g}-degree retarder", "fast"
        return (
            f"Insert only the {'known' if self.known else 'reference'} {what}{_PLACES[self.arm]}, "
            f"with its {axis} axis at {self.angle:g} degrees"
        )

    def reference(self, B: Any) -> Reference:
        if self.kind == "retarder":
            return Retarder(B, self.angle, self.retardance, arm=self.arm)
        return Polarizer(B, self.angle, arm=self.arm)


DARK, AIR = Sample("dark"), Sample("air")


def parse(name: str) -> Sample:
    if name in ("dark", "air"):
        return DARK if name == "dark" else AIR
    if not (match := _NAME.fullmatch(name)):
        raise InputError(
            f"{name[:80]!r} names no sample. Write polarizer_ANGLE, retarder_ANGLE for a "
            "quarter-wave plate, or retarder_ANGLE_RETARDANCE; in reflection add _analyser or _both"
        )
    parts: Any = match
    return Sample(
        "retarder" if match["retarder"] else "polarizer",
        float(match["angle"]) % 180,
        float(match["retardance"] or 90),
        parts["arm"] or "generator",
        bool(match["known"]),
    )


CLASSIC = tuple(map(parse, ("polarizer_0", "polarizer_90", "retarder_30")))
LINEAR_ANALYSER = tuple(
    map(parse, ("polarizer_0", "polarizer_60", "polarizer_120", "retarder_30", "retarder_75"))
)
SWEEP = tuple(Sample("polarizer", angle) for angle in range(0, 180, 15))


def usual_known(references: Iterable[Sample]) -> list[Sample]:
    """A polarizer and, where there is one among the references, a retarder like it.

    They are 45 degrees apart, since each is blind to a retardance that drifts along its own axes.
    """
    plates = [replace(r, angle=110, known=True) for r in references if r.kind == "retarder"][:1]
    return [*plates, Sample("polarizer", 65, known=True, arm=plates[0].arm if plates else DARK.arm)]


def check_telling(known: Sequence[Sample], references: Sequence[Sample], mueller: bool) -> None:
    """Refuse a validation that a calibration with a wrong sign would pass."""
    kinds = {"polarizer", "retarder"} if mueller else {"polarizer"}
    if {sample.kind for sample in known} != kinds:
        raise InputError(
            "validation takes a known retarder and a known polarizer, such as known_retarder_110 "
            "and known_polarizer_65: each shows a mistake that the other misses"
            if mueller
            else "a sensor is validated with known polarizers only, such as known_polarizer_65"
        )
    for sample in known:
        if _distance(sample.angle, 45) < MARGIN_DEG:
            raise InputError(
                f"{sample.name} would hide a wrong sign: turn it at least {MARGIN_DEG:g} degrees "
                "from 0, 45, 90 and 135"
            )
        if sample.kind == "retarder" and _distance(sample.total_retardance, 180) < 2 * MARGIN_DEG:
            raise InputError(
                f"{sample.name} would hide a wrong sign: its retardance over all passes must be "
                f"at least {2 * MARGIN_DEG:g} degrees from 0 and 180"
            )
        if replace(sample, known=False) in references:
            raise InputError(f"{sample.name} is one of the references. Turn it to another angle")


def _distance(value: float, period: float) -> float:
    return abs((value + period / 2) % period - period / 2)
