"""One frame as the viewer has it, from a stream or a file."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from malus.optics.outputs import COLOUR, DOFP, MUELLER, PICTURE, Output
from malus.storage.style import element_name

OUTPUTS = DOFP | MUELLER | {PICTURE: COLOUR[PICTURE]}
INTENSITIES = ("s0", "intensity")
COLOUR_NAMES = ("Red", "Green", "Blue")


@dataclass(frozen=True)
class Shot:
    maps: Mapping[str, NDArray[Any]]
    """C-contiguous, and all of one size."""
    outputs: Mapping[str, Output]
    number: int
    time_s: float | None
    """Since 1970, if it is known."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """The fields of a stream's header and its `settings`, or as many as a file has."""
    colour: int = 1
    """Which of a colour sensor's red, green and blue the panels show."""

    @property
    def size(self) -> tuple[int, int]:
        height, width = next(iter(self.maps.values())).shape[-2:]
        return height, width

    @property
    def intensity(self) -> str | None:
        return next((name for name in INTENSITIES if name in self.maps), None)

    @property
    def coloured(self) -> bool:
        return any(output.coloured for output in self.outputs.values())

    def shown(self, name: str) -> NDArray[Any]:
        """A map as panels show it: the picture whole, and any other in one colour."""
        values = self.maps[name]
        return values[self.colour] if self.outputs[name].coloured and name != PICTURE else values

    def fact(self, key: str) -> float | None:
        """A number, unless it is missing or another program sent something else."""
        value = self.facts.get(key)
        known = isinstance(value, int | float) and math.isfinite(value)
        return float(self.facts[key]) if known else None

    def images(self) -> Iterator[tuple[str, NDArray[Any], Output]]:
        """Each map, and each element of a matrix, with its name."""
        for name, values in self.maps.items():
            for index in np.ndindex(values.shape[:-2]):
                output = self.outputs[name]
                yield element_name(name, index, output.coloured), values[index], output


def output_of(name: str, coloured: bool) -> Output:
    return COLOUR[name] if coloured and name in COLOUR else OUTPUTS[name]


def period(output: Output) -> float | None:
    return output.limits[1] - output.limits[0] if output.cyclic and output.limits else None


def figure(value: float, unit: str = "") -> str:
    """A value for people to read."""
    if math.isnan(value):
        return "NaN"
    if abs(value) >= 1e7 or (unit not in ("", "deg") and 0 < abs(value) < 0.01):
        return f"{value:.4g}"  # Intensities may be on any scale.
    if unit == "deg":
        return f"{value:.2f}°"
    return f"{value:.1f}" if unit and abs(value) >= 10 else f"{value:.4f}"
