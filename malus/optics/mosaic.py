"""Demosaicking: the four analyser channels at every pixel of a DoFP sensor."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from malus.errors import InputError
from malus.kernels.maths import SMALLEST_NORMAL, maximum
from malus.kernels.values import COLUMN, ROW, Value, mark_boundary, sqrt, where

Layout = tuple[tuple[int, int], tuple[int, int]]
"""The analysers' angles in the top left 2x2 cell."""

SONY: Layout = ((90, 45), (135, 0))
ANGLES = (0, 45, 90, 135)

DEFAULT_METHOD = "ratio"
"""The demosaicking method of mono and colour sensors, unless another is given."""
VERSION_1_DEFAULT_METHOD = "difference"
"""The default of the first release, which its recordings store even if they hold no mosaics."""

_SHARPENING = 5 / 16
"""Weight of the Laplacian in the guide of `ratio`, chosen on the training scenes."""

Cell = list[list[Any]]
"""At a pixel: [[its own channel, the one beside it], [the one below, the diagonal one]]."""


def check_layout(layout: Any) -> Layout:
    angles = np.array(layout, dtype=object)
    if angles.shape not in ((2, 2), (4,)) or any(a not in list(angles.flat) for a in ANGLES):
        raise InputError(
            f"layout must hold 0, 45, 90 and 135 once each, like [[90, 45], [135, 0]], not {layout}"
        )
    a, b, c, d = map(int, angles.flat)
    return (a, b), (c, d)


def parse_layout(value: Any) -> Layout:
    """From rows, a flat list or text, such as a flag's 90,45,135,0."""
    return check_layout([float(word) for word in re.findall(r"-?\d+\.?\d*", str(value))])


def crossed_place(layout: Layout) -> tuple[int, int]:
    """How far down and right each analyser's crossed partner lies."""
    return next((r, c) for r in (0, 1) for c in (0, 1) if abs(layout[r][c] - layout[0][0]) == 90)


def in_angle_order(cell: Any, layout: Layout) -> list[Any]:
    """The entries of the top left cell, as i0, i45, i90 and i135."""
    by_angle = {layout[r][c]: cell[r][c] for r in (0, 1) for c in (0, 1)}
    return [by_angle[angle] for angle in ANGLES]


def channels(cell: Cell, layout: Layout) -> list[Any]:
    """Sort a pixel's cell into i0, i45, i90 and i135, by the pixel's place in the pattern."""
    odd_row, odd_column = (ROW & 1).equals(1), (COLUMN & 1).equals(1)
    cell = [[where(odd_column, row[1 - c], row[c]) for c in (0, 1)] for row in cell]
    cell = [[where(odd_row, cell[1 - r][c], cell[r][c]) for c in (0, 1)] for r in (0, 1)]
    return in_angle_order(cell, layout)


def _interpolate(image: Value, weights: dict[int, float]) -> Cell:
    """Each channel from its own samples, given their weights at odd distances."""

    def between(sample: Callable[[int], Any]) -> Any:
        return sum(weight * (sample(-d) + sample(d)) for d, weight in weights.items())

    beside = between(lambda right: image.at(0, right))
    below = between(lambda down: image.at(down, 0))
    return [[image, beside], [below, between(lambda down: beside.at(down, 0))]]


def bilinear(mosaic: Value) -> Cell:
    return _interpolate(mosaic, {1: 1 / 2})


def bicubic(mosaic: Value) -> Cell:
    """Catmull-Rom."""
    return _interpolate(mosaic, {1: 9 / 16, 3: -1 / 16})


def _sum_binomial(image: Value) -> Any:
    """Return 16 times the 3x3 binomial blur, in which all four channels count equally."""
    across = image.at(0, -1) + image.at(0, 1) + 2.0 * image
    return across.at(-1, 0) + across.at(1, 0) + 2.0 * across


def difference(mosaic: Value) -> Cell:
    """Interpolate each channel's difference from a blur, in which all four count equally."""
    guide = _sum_binomial(mosaic) * (1 / 16)
    (_, beside), (below, diagonal) = bilinear(residual := mosaic - guide)
    guide = mosaic - residual.at(0, 0)
    return [[mosaic, guide + beside], [guide + below, guide + diagonal]]


def compute_relative_residual(mosaic: Value, guide: Value, root_level: Value) -> Any:
    """Return `(mosaic - guide) / root_level**2`, which is 0 where all three are 0."""
    return (mosaic - guide) / (root_level * root_level + SMALLEST_NORMAL)


def interpolate_ratio(mosaic: Value) -> Cell:
    """Interpolate each channel's residual from a guide, as a ratio to the local level.

    The guide and the level are filtered as square roots, so that the bright side of an edge does
    not dominate the dark side. The samples themselves enter linearly, so noise and negative
    values need no offset under the root, and the result is proportional to the input's unit.
    """
    root_level = _sum_binomial(sqrt(abs(mosaic)))
    neighbours = (root_level.at(0, -1) + root_level.at(0, 1)) + (
        root_level.at(-1, 0) + root_level.at(1, 0)
    )
    sharpened = (1 + 4 * _SHARPENING) / 16 * root_level - _SHARPENING / 16 * neighbours
    # Clamping at 0 keeps the guide below a multiple of the level, which bounds the ratio.
    root_guide = mark_boundary(maximum(sharpened, 0.0))
    guide, level = root_guide * root_guide, root_level * root_level
    (_, beside), (below, diagonal) = bilinear(compute_relative_residual(mosaic, guide, root_level))
    return [[mosaic, guide + level * beside], [guide + level * below, guide + level * diagonal]]


class Method(NamedTuple):
    interpolate: Callable[[Value], Cell]
    taps: tuple[int, ...]
    """The offsets, down and across alike, of the pixels that go into a result."""
    reads_corners: bool = True
    """False if the four corner pixels of a square of consecutive `taps` don't go into it."""
    noise_gain: float = 1.0
    """The standard deviation that bounds the tail of s0 in the dark, for unit noise."""

    def touches(self, flag: Any, further: int = 0) -> Any:
        """Whether a flagged pixel goes into the result, if each tap reaches `further` itself."""
        taps = sorted({tap + d for tap in self.taps for d in range(-further, further + 1)})
        if self.reads_corners or not isinstance(flag, Value):
            return any_at(flag, taps)
        # The square without its corners is the next smaller square, moved by a pixel each way.
        inner = _count_flags(flag, taps[1:-1])
        return (inner.at(0, -1) + inner.at(0, 1)) + (inner.at(-1, 0) + inner.at(1, 0)) > 0


def _count_flags(flag: Value, taps: Sequence[int]) -> Any:
    one = where(flag, 1.0, 0.0)
    across: Any = sum(one.at(0, right) for right in taps)
    return sum(across.at(down, 0) for down in taps)


def any_at(flag: Any, taps: Sequence[int]) -> Any:
    """Whether a pixel at these offsets, down and across alike, is flagged."""
    return _count_flags(flag, taps) > 0 if isinstance(flag, Value) else flag


METHODS = {
    "ratio": Method(interpolate_ratio, tuple(range(-3, 4)), reads_corners=False, noise_gain=1.4),
    "difference": Method(difference, (-2, -1, 0, 1, 2)),
    "bilinear": Method(bilinear, (-1, 0, 1)),
    "bicubic": Method(bicubic, (-3, -1, 0, 1, 3)),
}
"""Those at full resolution. `superpixel` takes each cell as it is."""
