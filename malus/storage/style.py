"""What the writers of maps share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from malus.optics.outputs import COLOURS

AddFrame = Callable[[Mapping[str, NDArray[Any]]], None]


@dataclass(frozen=True)
class MapStyle:
    """How a map is labelled and coloured."""

    unit: str
    limits: tuple[float, float] | None
    """The ends of the colour bar. None takes them from the data."""
    colormap: str
    """A name for the `cmap` package."""
    cyclic: bool = False
    coloured: bool = False
    """Whether its planes are red, green and blue."""
    picture: bool = False
    """Whether those are shown together, as they are."""


def element_name(name: str, index: tuple[int, ...], coloured: bool = False) -> str:
    """Such as `mueller[2,3]` or `dolp[G]`, or just the name for a map with no planes."""
    if coloured:
        return f"{name}[{COLOURS[index[0]]}]"
    return f"{name}[{','.join(map(str, index))}]" if index else name
