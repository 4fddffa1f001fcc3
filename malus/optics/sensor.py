"""From a real DoFP sensor's pixels to those of an ideal one.

With its offset and gain taken out, a pixel reads (S0 + p . (S1, S2)) / 2, where p has the length of
its diattenuation and twice its angle. Two contrasts among its neighbours measure S1 and S2 and
ignore S0, so two weights for each pixel make up for whatever its p lacks.
"""

from typing import Any

from malus.optics.mosaic import Cell, Layout


def contrasts(cell: Cell, layout: Layout) -> tuple[Any, Any]:
    """The crossed channel less the pixel's own, and the difference of the other two."""
    others = [(0, 1), (1, 0), (1, 1)]
    others.sort(key=lambda place: abs(layout[place[0]][place[1]] - layout[0][0]) != 90)
    crossed, first, second = (cell[row][column] for row, column in others)
    return crossed - cell[0][0], first - second


def corrected(cell: Cell, layout: Layout, along: Any, across: Any) -> Any:
    x, y = contrasts(cell, layout)
    return cell[0][0] + along * x + across * y


def weights(p: Cell, ideal: Any, layout: Layout) -> tuple[Any, Any]:
    """Those for which `corrected` turns a cell of p, as complex numbers, into the ideal one."""
    (x, y), lack = contrasts(p, layout), ideal - p[0][0]
    area = (x.conjugate() * y).imag
    return (lack.conjugate() * y).imag / area, (x.conjugate() * lack).imag / area


def cell_of(superpixel: Any, row: int, column: int) -> Cell:
    """The cell as seen from one pixel of a superpixel, which is one cell or four."""
    return [[superpixel[row ^ r][column ^ c] for c in (0, 1)] for r in (0, 1)]
