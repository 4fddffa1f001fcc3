"""Which axis of a stored array is which, and its frames with the matrix axes first."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from malus.errors import FileError
from malus.storage.options import AXIS_LETTERS, Order
from malus.storage.stored import StoredArray, check_pixels

States = tuple[int, ...]
"""(na, ng) for a grid or a matrix, (n,) for pairs, and () for a plain image."""

# The orders that programs use. Any other has to be named.
_USUAL_AXES = (
    *("yx", "tyx", "yxt"),
    *("agyx", "yxag", "tagyx", "tyxag", "yxagt"),
    *("nyx", "yxn", "tnyx", "tyxn", "yxnt"),
)
_SHORTEST_SIDE = 16
"""Beside a longer axis, one shorter than this is not taken for a side of the image."""


@dataclass(frozen=True)
class Frames:
    stored: StoredArray
    axes: str
    states: States
    order: Order | None

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.states, self._length("y"), self._length("x"))

    def __len__(self) -> int:
        return math.prod(self.stored.shape) // math.prod(self.shape)

    def name(self, index: int) -> str:
        return f"{self.stored}, frame {index}" if len(self) > 1 else str(self.stored)

    def read(self, index: int) -> NDArray[Any]:
        count = math.prod(self.states)
        if "t" in self.axes:
            part = self.stored.read((*[slice(None)] * self.axes.index("t"), index))
        elif len(self) > 1:
            run = slice(index * count, (index + 1) * count)
            part = self.stored.read((*[slice(None)] * self.axes.index("n"), run))
        else:
            part = self.stored.read()
        axes = self.axes.replace("t", "")
        part = part.transpose([axes.index(axis) for axis in "agnyx" if axis in axes])
        if "n" in axes and len(self.states) == 2 and self.order == "analyser":
            part = part.reshape(*self.states[::-1], *self.shape[2:]).swapaxes(0, 1)
        return np.ascontiguousarray(part.reshape(self.shape))

    def _length(self, axis: str) -> int:
        return self.stored.shape[self.axes.index(axis)]


def arrange(
    stored: StoredArray,
    choices: Sequence[States],
    axes: str | None = None,
    order: Order | None = None,
    *,
    repeats: bool = False,
) -> Frames:
    """Read `stored` as the first of the `choices` that fits its shape.

    With `repeats`, a flat stack may hold one measurement after another.
    """
    if 0 in stored.shape:
        raise FileError(f"{stored}: is empty: its shape is {stored.shape}.")
    for states in choices:
        if fitting := _fitting_axes(stored, states, axes, repeats):
            frames = Frames(stored, _only_one(stored, fitting), states, order)
            break
    else:
        wanted = f"{'x'.join(map(str, choices[0]))} states" if choices[0] else "images"
        raise FileError(
            f"{stored}: its shape {stored.shape} doesn't fit {wanted}"
            + (f" with the axes {axes}" if axes else "")
            + ". Check that nothing is missing, or correct --kind, --states or --axes."
        )
    if "n" in frames.axes and len(states) == 2 and order is None:
        raise FileError(
            f"{stored}: its {math.prod(states)} images could be in either order. Give --order "
            "analyser if the analyser state (the matrix's row) changes fastest, else --order "
            "generator. For state pairs, give their number as --states."
        )
    check_pixels(stored, *frames.shape[-2:])
    return frames


def _fitting_axes(
    stored: StoredArray, states: States, given: str | None, repeats: bool
) -> list[str]:
    def fits(axes: str) -> bool:
        if len(axes) != len(stored.shape):
            return False
        lengths = dict(zip(axes, stored.shape, strict=True))
        if "n" not in axes:
            return states == tuple(lengths[axis] for axis in "ag" if axis in axes)
        if repeats and "t" not in axes and (given or stored.last_axes):
            return bool(states) and lengths["n"] % math.prod(states) == 0
        return bool(states) and lengths["n"] == math.prod(states)

    usual = [axes for axes in _USUAL_AXES if axes.endswith(stored.last_axes)]
    return [axes for axes in ([given] if given else usual) if fits(axes)]


def _only_one(stored: StoredArray, fitting: list[str]) -> str:
    def side(axes: str) -> int:
        return min(stored.shape[axes.index(axis)] for axis in "yx")

    best, *others = sorted(fitting, key=side, reverse=True)
    if others and side(others[0]) >= min(side(best), _SHORTEST_SIDE):
        raise FileError(
            f"{stored}: its shape {stored.shape} leaves the order of the axes open. "
            f"Give --axes {' or '.join(fitting)} ({AXIS_LETTERS})."
        )
    return best
