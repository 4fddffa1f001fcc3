"""Runs a demosaicking network over a frame in tiles, so that its layers' memory is bounded."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from itertools import product
from typing import Any

import numpy as np

from malus.kernels import program
from malus.kernels.cpu import for_each
from malus.kernels.launch import launch
from malus.kernels.maths import mirrored
from malus.kernels.replay import prevent_replay
from malus.kernels.values import COLUMN, ROW, Value, where
from malus.optics.mosaic import Layout, crossed_place, in_angle_order
from malus.optics.pixels import Packing
from malus.processing.arrays import Place
from malus.processing.inference.elementwise import apply_operation
from malus.processing.light import network_input
from malus.processing.models import Model

_CPU_TILE = 360
"""The longest side. Larger tiles leave a CPU's cache, and smaller ones are mostly margin."""

GPU_WORKSPACE_BYTES = 1 << 30
"""The limit on a network's live tensors. A frame that would exceed it is split into tiles."""

still_wanted: ContextVar[Callable[[], bool]] = ContextVar("still_wanted", default=lambda: True)
"""Asked between tiles: a frame can take seconds, and a pipeline must stop sooner."""


class AbandonedError(Exception):
    """The frame was no longer wanted, and its maps are not filled."""


def run_network(
    place: Place,
    model: Model,
    layout: Layout,
    packing: Packing | None,
    inputs: dict[str, Any],
    size: tuple[int, int],
) -> tuple[tuple[int, ...], dict[str, Any]]:
    """What `network_light` needs: the images' order, and its further inputs."""
    prevent_replay()  # A replay would keep every layer's tensors allocated.
    mosaic, flags, spread = place.empty(size), place.empty(size, bool), place.empty(size, bool)
    launch(network_input, (layout, packing), inputs, {"mosaic": mosaic, "unmeasured": flags})
    # In two passes, as a GPU would compute every term of a square anew at each pixel.
    launch(_spread, (model.reach, 0, 1), {"flags": flags}, {"near": spread})
    launch(_spread, (model.reach, 1, 0), {"flags": spread}, {"near": flags})
    images = place.empty((4, *(side + side % 2 for side in size)))
    by_place = np.array(model.layout) // 45
    if crossed_place(layout) == (1, 0):
        _fill(place, model, mosaic.T, images.transpose(0, 2, 1))
        by_place = by_place.T
    else:
        _fill(place, model, mosaic, images)
    order = tuple(in_angle_order(by_place.tolist(), layout))
    return order, {"images": images[:, : size[0], : size[1]], "misled": flags}


def _spread(reach: int, down: int, right: int, flags: program.Array) -> dict[str, Any]:
    one = where(flags.here(), 1.0, 0.0)
    return {"near": sum(one.at(d * down, d * right) for d in range(-reach, reach + 1)) > 0}


def _fill(place: Place, model: Model, mosaic: Any, images: Any) -> None:
    """`images` is (4, H, W), rounded up to whole cells. The mosaic's border is mirrored."""
    reach, side = model.reach, _choose_tile_side(place, model, images.shape[1:])
    tiles = list(product(*(_spans(size, side) for size in images.shape[1:])))
    wanted = still_wanted.get()

    def fill(tile: Any) -> None:
        if not wanted():
            raise AbandonedError
        (top, bottom), (left, right) = tile
        # One more than `reach`: an odd size is made even by a further mirrored row or column.
        first_row, first_column = max(top - reach - 1, 0), max(left - reach - 1, 0)
        inputs = {
            "source": mosaic[first_row : bottom + reach, first_column : right + reach],
            "top": float(top - reach - first_row),
            "left": float(left - reach - first_column),
        }
        padded = place.empty((bottom - top + 2 * reach, right - left + 2 * reach))
        launch(_pad_tile, (reach + 1,), inputs, {"padded": padded})
        inner = model.cells(padded)[..., reach // 2 : -reach // 2, reach // 2 : -reach // 2]
        _interleave_cells(inner, images[:, top:bottom, left:right])

    for_each(fill, tiles, len(tiles) if place.gpu is None else 1)


def _choose_tile_side(place: Place, model: Model, size: tuple[int, ...]) -> int:
    """Return a tile's longest side, without its margin. A GPU takes a whole frame that fits."""
    if place.gpu is None:
        return _CPU_TILE
    pixel_limit = int(GPU_WORKSPACE_BYTES / model.load_on_gpu(place.gpu).bytes_per_pixel)
    if math.prod(side + 2 * model.reach for side in size) <= pixel_limit:
        return max(size)
    return max(math.isqrt(pixel_limit) // 2 * 2 - 2 * model.reach, model.reach)


def _pad_tile(margin: int, source: program.Array, top: Value, left: Value) -> dict[str, Any]:
    """`source` from (`top`, `left`) on, mirrored up to `margin` pixels outside it."""
    height, width = source.size
    row = mirrored(ROW + top.to("int"), height, margin)
    column = mirrored(COLUMN + left.to("int"), width, margin)
    return {"padded": source.gather(row, column, (1, 1))[0][0]}


def _interleave_cells(cells: Any, images: Any) -> None:
    """Copy `cells` (4, 2, 2, H / 2, W / 2) into the view `images` (4, H, W)."""
    if isinstance(cells, np.ndarray):
        for row, column in np.ndindex(2, 2):
            images[:, row::2, column::2] = cells[:, row, column]
    else:  # Splitting axes never copies.
        blocks = images.reshape(4, cells.shape[3], 2, cells.shape[4], 2)
        apply_operation("Identity", cells.transpose(0, 3, 1, 4, 2), out=blocks)


def _spans(size: int, longest: int) -> list[tuple[int, int]]:
    """Even, and of one length but for the last, so that tiles reuse the same allocations."""
    length = 2 * -(-size // (2 * -(-size // longest)))
    return [(start, min(start + length, size)) for start in range(0, size, length)]
