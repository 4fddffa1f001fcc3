"""The circular standard deviation in a square window around each pixel."""

from typing import Any

from malus.kernels import program
from malus.kernels.launch import launch
from malus.kernels.maths import NAN, is_finite
from malus.kernels.program import HEIGHT, WIDTH
from malus.kernels.values import COLUMN, ROW, Value, where
from malus.optics import circular
from malus.optics.circular import Moments
from malus.processing.angle_sums import trace_vector_sums
from malus.processing.arrays import Place

MAX_STENCIL_RADIUS = 4
"""Up to this, one float32 kernel does all the work on a CPU. NVRTC takes many seconds over it."""
BAND_PIXELS = 1 << 17
"""On a CPU, float64 sums are computed in bands of this size, so that they stay in the cache."""
_MAX_DIRECT_TERMS, _RADIX = 15, 4
"""A longer window is summed from sums of 4, 16, 64... neighbours."""


def compute_local_spread(context: Place, radius: int, period: float) -> Any:
    """Return the float32 spread of the (H, W) `context.array`, in windows of 2 * radius + 1."""
    angles = context.array
    spread = context.empty(angles.shape)
    if not angles.size:
        return spread
    if context.gpu is None and radius <= MAX_STENCIL_RADIUS and angles.dtype != "float64":
        launch(_trace_stencil, (radius, period), {"angles": angles}, {"spread": spread})
        return spread
    height, width = angles.shape
    band_height = max(BAND_PIXELS // width, 8 * radius) if context.gpu is None else height
    for top in range(0, height, band_height):
        rows = slice(top, min(top + band_height, height))
        inputs = {"sums": _sum_windows(context, rows, radius, period), "angles": angles[rows]}
        launch(_trace_spread, (period,), inputs, {"spread": spread[rows]})
    return spread


def _trace_stencil(radius: int, period: float, angles: program.Array) -> dict[str, Any]:
    angle, offsets = angles.here("double"), range(-radius, radius + 1)
    pixel = circular.compute_moments(angle, period)
    row = circular.pool_moments([_shift_moments(pixel, 0, right) for right in offsets])
    square = circular.pool_moments([_shift_moments(row, down, 0) for down in offsets])
    spread = circular.compute_spread_from_moments(square, period)
    return {"spread": where(pixel.weight > 0, spread, NAN)}


def _shift_moments(moments: Moments, down: int, right: int) -> Moments:
    """Return a neighbour's moments, with weight 0 outside the image. One offset must be 0."""
    if down == right == 0:
        return moments
    index, length = (ROW + down, HEIGHT) if down else (COLUMN + right, WIDTH)
    is_inside = index >= 0 if down + right < 0 else index < length
    weight, *rest = (v.at(down, right) if isinstance(v, Value) else v for v in moments)
    return Moments(where(is_inside, weight, 0.0), *rest)


def _trace_spread(period: float, sums: program.Array, angles: program.Array) -> dict[str, Any]:
    spread = circular.compute_spread_from_sums(sums.here("double"), period)
    return {"spread": where(is_finite(angles.here("double")), spread, NAN)}


def _sum_windows(context: Place, rows: slice, radius: int, period: float) -> Any:
    """Return the (3, rows, W) sums of the unit vectors in each pixel's window."""
    height, width = context.array.shape
    row_radius, column_radius = min(radius, height - 1), min(radius, width - 1)
    start, stop = max(rows.start - row_radius, 0), min(rows.stop + row_radius, height)

    vectors = context.empty((3, stop - start, width + 2 * column_radius), "float64")
    interior = _clear_margins(vectors, 2, column_radius, width)
    inputs = {"angles": context.array[None, start:stop]}
    launch(trace_vector_sums, (period,), inputs, {"sums": interior})

    row_count = rows.stop - rows.start
    row_sums = context.empty((3, row_count + 2 * row_radius, width), "float64")
    interior = _clear_margins(row_sums, 1, start - (rows.start - row_radius), stop - start)
    _sum_sliding(context, vectors, 2, interior)

    sums = context.empty((3, row_count, width), "float64")
    _sum_sliding(context, row_sums, 1, sums)
    return sums


def _slice_axis(array: Any, axis: int, start: int, length: int) -> Any:
    return array[(*[slice(None)] * axis, slice(start, start + length))]


def _clear_margins(array: Any, axis: int, start: int, length: int) -> Any:
    """Zero `array` outside [start, start + length) along `axis`, and return the part inside."""
    _slice_axis(array, axis, 0, start).fill(0)
    _slice_axis(array, axis, start + length, array.shape[axis]).fill(0)
    return _slice_axis(array, axis, start, length)


def _sum_sliding(context: Place, array: Any, axis: int, out: Any) -> None:
    """Fill `out` with the sums of `array` over the window that shortens `axis` to that of `out`.

    Unlike a running sum, this has no cancellation, and it is parallel along both axes.
    """
    length = out.shape[axis]
    term_count, span, offset, terms = array.shape[axis] - length + 1, 1, 0, []
    while term_count > _MAX_DIRECT_TERMS:
        term_count, remainder = divmod(term_count, _RADIX)
        terms += [_slice_axis(array, axis, offset + i * span, length) for i in range(remainder)]
        offset += remainder * span
        coarse_length = array.shape[axis] - (_RADIX - 1) * span
        parts = [_slice_axis(array, axis, i * span, coarse_length) for i in range(_RADIX)]
        array, span = context.empty(parts[0].shape, "float64"), span * _RADIX
        _add_arrays(parts, array)
    terms += [_slice_axis(array, axis, offset + i * span, length) for i in range(term_count)]
    _add_arrays(terms, out)


def _add_arrays(terms: list[Any], out: Any) -> None:
    launch(_trace_sum, (), {f"term{i}": term for i, term in enumerate(terms)}, {"total": out})


def _trace_sum(**terms: program.Array) -> dict[str, Any]:
    return {"total": sum(term.here("double") for term in terms.values())}
