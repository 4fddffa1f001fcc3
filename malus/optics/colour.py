"""Colour DoFP sensors: a Bayer pattern over the 2x2 cells, which repeats every 4x4 pixels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from malus.errors import InputError, unknown
from malus.kernels.maths import approximate, clip
from malus.kernels.values import COLUMN, ROW, Matrix, Value, sqrt, where
from malus.optics.mosaic import Layout, in_angle_order
from malus.optics.outputs import COLOURS
from malus.optics.pixels import any_of
from malus.optics.stokes import LinearLight, stokes

ORDERS = ("RGGB", "GRBG", "GBRG", "BGGR")
"""The colours of the top left four cells, by rows."""

_SRGB_KNEE = 0.0031308


def check_order(colour: Any) -> str:
    if not isinstance(colour, str) or colour not in ORDERS:
        raise InputError(unknown("colour", colour, (*ORDERS, "mono")))
    return colour


def order_at(order: str, row: int, column: int) -> str:
    """The order of a region that begins at this pixel of the sensor."""
    if row % 2 or column % 2:
        raise InputError(
            f"a colour sensor's region has to begin at an even x and y, not at {column}, {row}"
        )
    cells = np.reshape(list(order), (2, 2))
    return "".join(np.roll(cells, (row // 2, column // 2), (0, 1)).flat)


def own_cell(image: Value) -> list[list[Any]]:
    """As a `mosaic.Cell`, but from the pixel's own 2x2 cell, which has one colour."""

    def other(value: Any, position: Value, down: int, right: int) -> Any:
        return where((position & 1).equals(1), value.at(-down, -right), value.at(down, right))

    beside = other(image, COLUMN, 0, 1)
    return [[image, beside], [other(image, ROW, 1, 0), other(beside, ROW, 1, 0)]]


def cells_of(block: Matrix) -> list[Matrix]:
    return [block[row : row + 2, column : column + 2] for row in (0, 2) for column in (0, 2)]


def average_colours(cells: Sequence[Any], order: str) -> list[Any]:
    """Return red, green and blue from a block's four cells, with the mean of the two greens."""
    groups = ([cells[k] for k in range(4) if order[k] == colour] for colour in COLOURS)
    return [sum(group) * (1 / len(group)) for group in groups]


def srgb(share: Value) -> Any:
    """The sRGB transfer curve, good to 1e-5. It is nearly a polynomial in the fourth root."""
    share, start = clip(share, 0.0, 1.0), _SRGB_KNEE**0.25
    along = (sqrt(sqrt(share)) - start) * (1 / (1 - start))
    curve = approximate(lambda t: 1.055 * (start + t * (1 - start)) ** (4 / 2.4) - 0.055, along, 6)
    return where(share <= _SRGB_KNEE, 12.92 * share, clip(curve, 0.0, 1.0))


class ColourLight:
    """Every output of `LinearLight`, for red, green and blue, and their picture."""

    def __init__(
        self,
        cells: Sequence[Matrix],
        clipped: Matrix,
        order: str,
        layout: Layout,
        min_signal: Any,
        white: Sequence[Any],
    ) -> None:
        """`cells` are red, green and blue. `clipped` has a flag for each position of the block."""
        self._lights, self._white = [], white
        for colour, cell in zip(COLOURS, cells, strict=True):
            own = [k for k in range(4) if order[k] == colour]
            saturated = any_of(np.array([cells_of(clipped)[k] for k in own]))
            four = in_angle_order(cell, layout)
            self._lights.append(LinearLight(four, stokes(four), saturated, min_signal))

    def __getattr__(self, name: str) -> Matrix:
        return np.array([getattr(light, name) for light in self._lights], dtype=object)

    @property
    def rgb(self) -> Matrix:
        """The mean of the four channels, as a share of white, on the sRGB curve."""
        pairs = zip(self.s0, self._white, strict=True)
        return np.array([srgb(s0 * (0.5 / white)) for s0, white in pairs], dtype=object)
