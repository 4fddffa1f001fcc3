"""The pixels of a frame that reach the screen. They are picked, never averaged."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from malus.viewer.shot import Shot
from malus.viewer.views import STRENGTHS

_SURVEY_SIDE = 127
_WITNESSES = ("dolp", "diattenuation", "polarizance")
"""Where there is light, these are NaN only at a clipped pixel."""


class Lattice(NamedTuple):
    """Points at the centres of equal cells, which cover a part of a frame."""

    left: float
    top: float
    right: float
    bottom: float
    columns: int
    rows: int


@lru_cache(maxsize=12)
def _indices(lattice: Lattice, size: tuple[int, int]) -> NDArray[np.intp]:
    def along(start: float, end: float, count: int, pixels: int) -> NDArray[np.intp]:
        centres = start + (np.arange(count) + 0.5) * ((end - start) / count)
        return np.clip(centres, 0, pixels - 1).astype(np.intp)

    rows = along(lattice.top, lattice.bottom, lattice.rows, size[0])
    return rows[:, None] * size[1] + along(lattice.left, lattice.right, lattice.columns, size[1])


class Sample:
    """Some pixels of a shot. Each map is read once, however many panels use it."""

    def __init__(self, shot: Shot, indices: NDArray[np.intp]) -> None:
        self.shot, self._indices = shot, indices
        self._taken: dict[str, NDArray[Any]] = {}

    @classmethod
    def on(cls, shot: Shot, lattice: Lattice) -> "Sample":
        return cls(shot, _indices(lattice, shot.size))

    @classmethod
    def survey(cls, shot: Shot) -> "Sample":
        """Of the whole frame, for histograms and levels."""
        height, width = shot.size
        counts = min(width, _SURVEY_SIDE), min(height, _SURVEY_SIDE)
        return cls.on(shot, Lattice(0, 0, width, height, *counts))

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self._taken:
            values = self.shot.shown(name)
            flat = values.reshape(*values.shape[:-2], -1)
            self._taken[name] = flat.take(self._indices, axis=-1, mode="wrap")
        return self._taken[name]

    def saturated(self) -> NDArray[np.bool_] | None:
        """From its own map, or else from the rules for NaN. None if there is none to be seen."""
        shot = self.shot
        if "saturated" in shot.maps:
            return self["saturated"]
        witness = next((name for name in _WITNESSES if name in shot.maps), None)
        floor = shot.fact("min_signal")
        if not (witness and shot.intensity and shot.fact("saturated")) or floor is None:
            return None
        return np.asarray(np.isnan(self[witness]) & (self[shot.intensity] > floor))

    def strength(self, angle: str) -> NDArray[Any] | None:
        """The share of the light that defines an orientation."""
        name = STRENGTHS[angle][0]
        return _share(name, self[name]) if name in self.shot.maps else None

    def confidence(self, angle: str, threshold: float) -> NDArray[Any] | None:
        """Under 1 where the strength is under `threshold`, or its light under `min_signal`."""
        if not threshold or (strength := self.strength(angle)) is None:
            return None
        scale = np.float32(1 / _share(STRENGTHS[angle][0], threshold))
        if (floor := self.shot.fact("min_signal")) and self.shot.intensity:
            scale = np.minimum(scale, self[self.shot.intensity] * np.float32(1 / floor))
        return np.asarray(strength * scale)


def _share(name: str, values: Any) -> Any:
    # A half-wave plate's axis is as undefined as that of no plate.
    return np.sin(values * np.float32(np.pi / 180)) if name == "linear_retardance" else values
