"""Demosaicking of colour DoFP sensors, whose pattern repeats in blocks of 4x4 pixels.

A block has four cells, each of one colour. Each of its 16 positions is interpolated by itself.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from malus.kernels.maths import SMALLEST_NORMAL, maximum, minimum
from malus.kernels.values import COLUMN, ROW, Matrix, Value, floor, mark_boundary, sqrt, where
from malus.optics.colour import average_colours, cells_of
from malus.optics.mosaic import compute_relative_residual

_CHANGE = {0: 2.0, 4: -1.0}
"""Compares like pixels, and so is blind to colour and polarization that are even."""
_DETAIL = {0: 8 / 128, 1: 3 / 128, 2: -3 / 128, 4: 2 / 128}
"""Of `difference`. Fitted by least squares to the Stokes vectors of the RGB training scenes."""


class RatioWeights(NamedTuple):
    """Weights of the second differences of the mosaic's root, in the guides of `ratio`."""

    detail_0: Any
    detail_1: Any
    detail_2: Any
    detail_3: Any
    detail_4: Any
    """In the guide of the pixel's own colour: at 0 to 4 pixels across the difference."""
    oriented_0: Any
    oriented_1: Any
    """The same, for the horizontal less the vertical difference, times the edge's direction."""
    red_blue_detail_1: Any
    red_blue_own: Any
    red_blue_all: Any
    """In red and blue elsewhere: at 1 pixel; interpolated from that colour; from all colours."""
    green_detail_1: Any
    green_own: Any
    green_all: Any
    """The same in green."""


RATIO_WEIGHTS = RatioWeights(
    detail_0=0.1236,
    detail_1=0.0105,
    detail_2=-0.0463,
    detail_3=0.0164,
    detail_4=0.0222,
    oriented_0=-0.0921,
    oriented_1=0.0399,
    red_blue_detail_1=0.0184,
    red_blue_own=0.0534,
    red_blue_all=-0.0084,
    green_detail_1=0.0339,
    green_own=0.065,
    green_all=-0.0127,
)
"""Fitted to the RGB training scenes by scripts/fit_colour_ratio.py."""


def _filter_across(image: Any, weights: dict[int, float]) -> Any:
    return sum(w * (image.at(0, -d) + image.at(0, d) if d else image) for d, w in weights.items())


def _filter_down(image: Any, weights: dict[int, float]) -> Any:
    return sum(w * (image.at(-d, 0) + image.at(d, 0) if d else image) for d, w in weights.items())


def _blur(image: Value) -> Any:
    """Return the 5x5 mean in which all 16 positions of the block count equally."""

    def sum_period(sample: Callable[[int], Any]) -> Any:
        # In this order, the rounding on an unpolarized uniform scene is the same at every pixel.
        return (sample(-1) + sample(1)) + (sample(0) + 0.5 * (sample(-2) + sample(2)))

    across = sum_period(partial(image.at, 0)) * (1 / 16)
    return sum_period(partial(across.at, right=0))


def _get_linear_weight(distance: float) -> float:
    return max(1 - distance, 0)


def _get_catmull_rom_weight(d: float) -> float:
    return 1 - d * d * (2.5 - 1.5 * d) if d < 1 else -0.5 * (d - 1) * (d - 2) ** 2


def _interpolate_line(
    sample: Callable[[int], Any], index: Value, weight: Callable[[float], float]
) -> list[Any]:
    """Return the four positions along one axis, given a sample's weight at a distance in blocks."""
    ahead = []
    for first in range(4):
        taps = [(w, sample(d)) for d in range(first - 8, 8, 4) if (w := weight(abs(d) / 4))]
        if len(taps) == 2:  # As many operations as the sum, and exact for equal samples.
            (_, before), (fraction, after) = taps
            ahead.append(before + fraction * (after - before))
        else:
            ahead.append(sum(w * value for w, value in taps))
    for bit in (1, 2):  # From offsets ahead of this pixel to positions in the block.
        ahead = [where((index & bit).equals(0), ahead[k], ahead[k - bit]) for k in range(4)]
    return ahead


def _interpolate_block(
    image: Value, weight: Callable[[float], float] = _get_linear_weight
) -> Matrix:
    """Return all 4x4 positions of the block at this pixel."""
    columns = _interpolate_line(partial(image.at, 0), COLUMN, weight)
    rows = [_interpolate_line(partial(column.at, right=0), ROW, weight) for column in columns]
    return np.array(rows, dtype=object).T


def _interpolate_cell_sums(image: Value) -> list[Any]:
    """Return the sum over each cell of `_interpolate_block`, in half the operations."""

    def sum_pairs(sample: Callable[[int], Any], index: Value) -> list[Any]:
        a, b, c, d = _interpolate_line(sample, index, _get_linear_weight)
        return [a + b, c + d]

    left, right = (
        sum_pairs(partial(column.at, right=0), ROW)
        for column in sum_pairs(partial(image.at, 0), COLUMN)
    )
    return [left[0], right[0], left[1], right[1]]


def interpolate_separately(
    mosaic: Value, order: str, weight: Callable[[float], float]
) -> list[Matrix]:
    """Interpolate each position from its own samples only."""
    return average_colours(cells_of(_interpolate_block(mosaic.repeated(), weight)), order)


def interpolate_difference(mosaic: Value, order: str) -> list[Matrix]:
    """Interpolate each position's difference from a sharp guide without a trace of the pattern."""
    mosaic = mosaic.repeated()
    guide = _blur(mosaic) + (
        _filter_down(_filter_across(mosaic, _CHANGE), _DETAIL)
        + _filter_down(_filter_across(mosaic, _DETAIL), _CHANGE)
    )
    residual = mosaic - guide
    return average_colours(cells_of(_interpolate_block(residual) + (mosaic - residual)), order)


def interpolate_ratio(
    mosaic: Value, order: str, weights: RatioWeights = RATIO_WEIGHTS
) -> list[Matrix]:
    """Interpolate each position's residual from a guide, as a ratio to the local level.

    This is `mosaic.interpolate_ratio` with two additions. Red and blue follow the green that lies
    along an edge. And where a colour was not sampled, its guide takes less detail from the other
    colours and more from its own samples, since lenses and scenes differ between colours.
    """
    mosaic, root = mosaic.repeated(), sqrt(abs(mosaic)).repeated()
    change_x, change_y = _filter_across(root, _CHANGE), _filter_down(root, _CHANGE)
    details_x = [change_x, *(_filter_down(change_x, {d: 1.0}) for d in range(1, 5))]
    details_y = [change_y, *(_filter_across(change_y, {d: 1.0}) for d in range(1, 5))]
    details = [x + y for x, y in zip(details_x, details_y, strict=True)]
    # Reading a value with `at` makes it a stage, which is computed once and in a loop of its own.
    blur, direction = _blur(root), _compute_direction(root).at(0, 0)
    sharp = sum((w * detail for w, detail in zip(weights[:5], details, strict=True)), blur)
    oriented = sum(w * (x - y) for w, x, y in zip(weights[5:7], details_x, details_y, strict=False))
    root_guide = maximum(sharp + direction * oriented, 0.0)
    blur, detail_1, root_guide = (value.at(0, 0) for value in (blur, details[1], root_guide))
    # The level's share of the guide bounds their ratio.
    guide, root_level = root_guide * root_guide, 4.0 * blur + root_guide
    residual = compute_relative_residual(mosaic, guide, root_level)

    residuals, half_detail = _follow_edges(cells_of(_interpolate_block(residual)), order, direction)
    level = root_level * root_level
    cell_details = _interpolate_cell_sums(details[0])
    total_detail = sum(cell_details)
    is_uniform = (abs(total_detail) + abs(detail_1) + abs(direction)).equals(0.0)
    offset = _choose_rounding_offset(is_uniform & floor(mosaic).equals(mosaic), level)
    cells = []
    for colour, own_detail, own_residual in zip(
        "RGB", average_colours(cell_details, order), residuals, strict=True
    ):
        near, own, every = weights[10:] if colour == "G" else weights[7:10]
        other = maximum(blur + near * detail_1 + every * total_detail + own * own_detail, 0.0)
        base = where(_is_colour(colour, order), guide, other * other)
        base += half_detail * (2.0 if colour == "G" else 1.0) * level
        cells.append((own_residual * level + base + offset) - offset)
    return cells


def _choose_rounding_offset(is_rounded: Value, level: Value) -> Any:
    """Return the number that, added and subtracted again, removes the rounding errors of `ratio`.

    That makes a uniform scene of whole numbers exact, so an absent colour has s0 = 0 and no DoLP.
    It rounds to a power of two: at most 1/8, and about 1e-4 of the guide. It is 0 elsewhere.
    """
    scale = where(is_rounded, 1024.0 * level, 0.0)
    # This clears the offset's last bits, which a sum in the next binade would lose.
    return minimum((scale + scale * (1 / 16)) - scale, 1.5 * 2**20)


def _is_colour(colour: str, order: str) -> Any:
    """Return whether this pixel lies in a cell of that colour."""
    row, column = divmod(order.index(colour), 2)
    if colour == "G":
        return ((ROW & 2) + (COLUMN & 2) & 2).equals(2 * (row ^ column))
    return ((ROW & 2) * 2 + (COLUMN & 2)).equals(4 * row + 2 * column)


def _compute_direction(image: Value) -> Any:
    """Return from 1 at a vertical edge to -1 at a horizontal one, and 0 in a uniform scene."""
    # Five differences each way between like pixels, centred on this pixel and 2 pixels from it.
    centres = (0, 0), (0, -2), (0, 2), (-2, 0), (2, 0)
    x = sum(abs(image.at(down, right + 2) - image.at(down, right - 2)) for down, right in centres)
    y = sum(abs(image.at(down + 2, right) - image.at(down - 2, right)) for down, right in centres)
    return (x - y) / (x + y + SMALLEST_NORMAL)


def _follow_edges(cells: list[Matrix], order: str, direction: Value) -> tuple[list[Matrix], Any]:
    """Return red, green and blue without the detail that makes the greens differ, and half of it.

    Red shares its rows with one green and its columns with the other, and so does blue. Detail
    across a vertical edge aliases alike into cells that share columns, so there it cancels
    between those. Samples keep their values if green gets all that detail back, and the rest half.
    """
    top_green, bottom_green = (cells[k] for k in range(4) if order[k] == "G")
    excess = bottom_green - top_green
    is_top, is_left = (ROW & 1).equals(0), (COLUMN & 1).equals(0)
    own_excess = where(is_left, *where(is_top, *excess))
    gain = where(_is_colour("G", order), 1.0, -direction) * where((ROW & 2).equals(0), -0.25, 0.25)
    result = []
    for colour in "RGB":
        if colour == "G":
            result.append(top_green + excess * 0.5)
        else:
            index = order.index(colour)
            along_edge = direction * (0.25 if index >= 2 else -0.25)
            result.append(cells[index] + excess * along_edge)
    return result, gain * own_excess


def _count_in_guide_reach(marks: Value) -> Matrix:
    """Through the guide, the 15x15 pixels in reach go into every colour."""
    near, far = {0: 1.0, 1: 1.0}, {0: 1.0, 3: 1.0, 6: 1.0}
    across = _filter_across(_filter_across(marks, near), far)
    return np.full((4, 4), _filter_down(_filter_down(across, near), far), dtype=object)


class Method(NamedTuple):
    interpolate: Callable[[Value, str], list[Matrix]]
    """From the mosaic and its Bayer order: a 2x2 cell each of red, green and blue."""
    reads: Callable[[Value], Matrix]
    """From an image of zeros and ones: positive at each position into which a one goes."""
    noise_gain: float = 1.0
    """The standard deviation that bounds the tail of s0 in the dark, for unit noise."""

    def touches(self, flag: Any) -> Matrix:
        """For each position of the block, whether a flagged pixel goes into it."""
        if not isinstance(flag, Value):
            return np.full((4, 4), flag, dtype=object)
        marks = where(flag, 1.0, 0.0).repeated()
        totals = self.reads(marks)
        flags = {total: mark_boundary(total) > 0 for total in totals.flat}
        return np.array([[flags[total] for total in row] for row in totals], dtype=object)


METHODS = {
    "ratio": Method(interpolate_ratio, _count_in_guide_reach, noise_gain=1.6),
    "difference": Method(interpolate_difference, _count_in_guide_reach),
    "bilinear": Method(
        partial(interpolate_separately, weight=_get_linear_weight), _interpolate_block
    ),
    "bicubic": Method(
        partial(interpolate_separately, weight=_get_catmull_rom_weight),
        partial(_interpolate_block, weight=lambda distance: abs(_get_catmull_rom_weight(distance))),
    ),
}
"""Those at full resolution. `superpixel` takes each block as it is."""
