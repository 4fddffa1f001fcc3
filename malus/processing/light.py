"""The kernels of `demosaic`: from raw pixels to the light that fell on them."""

from typing import Any

import numpy as np

from malus.kernels import program
from malus.kernels.maths import NAN, is_finite
from malus.kernels.values import Matrix, Value, constant, where
from malus.optics import colour as bayer
from malus.optics import colour_filters
from malus.optics.mosaic import (
    METHODS,
    Layout,
    any_at,
    bilinear,
    channels,
    in_angle_order,
)
from malus.optics.pixels import Packing, any_of, intensities
from malus.optics.sensor import cell_of, corrected
from malus.optics.stokes import LinearLight, stokes
from malus.processing.sensor import UNIT


def _intensities(
    packing: Packing | None, raw: program.Array, levels: dict[str, Any]
) -> tuple[Matrix, Matrix]:
    """Of one pixel, or of a superpixel."""
    values: Any
    if packing is None:
        values = raw.here()
    elif raw.planes:
        places = range(n := raw.planes[0])
        values = [[packing.unpack(raw, (r,), slice(c, None, n)) for c in places] for r in places]
    else:
        values = packing.unpack(raw)
    return intensities(values, raw, **levels)


def mono_light(
    method: str,
    layout: Layout,
    packing: Packing | None,
    raw: program.Array,
    min_signal: Value,
    correction: program.Array | None = None,
    **levels: Any,
) -> LinearLight:
    values, clipped = _intensities(packing, raw, levels)
    if correction is not None:
        values = _idealised(values, correction.here(), layout)
    if method == "superpixel":
        four, saturated = in_angle_order(values, layout), any_of(clipped)
    else:
        four = channels(METHODS[method].interpolate(values.item()), layout)
        saturated = METHODS[method].touches(clipped[()], further=int(correction is not None))
    return LinearLight(four, stokes(four), saturated, min_signal)


def network_input(
    layout: Layout,
    packing: Packing | None,
    raw: program.Array,
    correction: program.Array | None = None,
    **levels: Any,
) -> dict[str, Any]:
    """An ideal sensor's mosaic, with 0 at the pixels that weren't measured, and where those are."""
    values, clipped = _intensities(packing, raw, levels)
    if correction is not None:
        values = _idealised(values, correction.here(), layout)
    unmeasured = ~is_finite(values.item()) | any_at(clipped[()], (-1, 0, 1) if correction else (0,))
    return {"mosaic": where(unmeasured, 0.0, values.item()), "unmeasured": unmeasured}


def network_light(
    places: tuple[int, ...],
    layout: Layout,
    packing: Packing | None,
    images: program.Array,
    misled: program.Array,
    min_signal: Value,
    **inputs: Any,
) -> LinearLight:
    """Where the network saw an unmeasured pixel, `difference` stands in, which reaches less far."""
    plain = mono_light("difference", layout, packing, min_signal=min_signal, **inputs)
    found = images.here()[list(places)]
    stand_ins = plain.i0, plain.i45, plain.i90, plain.i135
    # So it does in the dark, where light that a network spreads would pass for a measurement.
    unfit = misled.here() | (abs(plain.s0) <= min_signal)
    four = [where(unfit, *pair) for pair in zip(stand_ins, found, strict=True)]
    return LinearLight(four, stokes(four), plain.saturated, min_signal)


def colour_input(
    layout: Layout,
    packing: Packing | None,
    raw: program.Array,
    correction: program.Array,
    **levels: Any,
) -> dict[str, Any]:
    """An ideal colour sensor's mosaic, and the cells into which a clipped pixel went."""
    values, clipped = _intensities(packing, raw, levels)
    marks = constant(where(clipped[()], 1.0, 0.0))
    return {
        "raw": _idealised(values, correction.here(), layout, coloured=True),
        "clipped": np.sum(bayer.own_cell(marks)) > 0,
    }


def colour_light(
    method: str,
    layout: Layout,
    packing: Packing | None,
    order: str,
    raw: program.Array,
    min_signal: Value,
    red: Value,
    green: Value,
    blue: Value,
    correction: program.Array | None = None,
    **levels: Any,
) -> bayer.ColourLight:
    """Only `superpixel` takes a correction. The other methods get theirs from `colour_input`."""
    values, clipped = _intensities(packing, raw, levels)
    if correction is not None:
        values = _idealised(values, correction.here(), layout)
    if method == "superpixel":
        cells = bayer.average_colours(bayer.cells_of(values), order)
    else:
        cells = colour_filters.METHODS[method].interpolate(values.item(), order)
        clipped = colour_filters.METHODS[method].touches(clipped[()])
    return bayer.ColourLight(cells, clipped, order, layout, min_signal, (red, green, blue))


def _idealised(values: Matrix, planes: Matrix, layout: Layout, coloured: bool = False) -> Matrix:
    """What an ideal sensor would read at one pixel, or in one superpixel."""
    per_gain, along, across = (planes[k, ...] for k in range(3))
    even, result = np.empty_like(values), np.empty_like(values)
    for at in np.ndindex(values.shape):
        even[at] = values[at] * where(per_gain[at] > 0, per_gain[at] * (1 / UNIT), NAN)
    for at in np.ndindex(values.shape):
        weights: list[Any] = [along[at] * (1 / UNIT), across[at] * (1 / UNIT)]
        if at:
            cell = cell_of(even, *at)
        elif coloured:
            cell = bayer.own_cell(even.item())
        else:
            cell = bilinear(even.item())
        result[at] = corrected(cell, layout, *weights)
    return result
