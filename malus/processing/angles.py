"""Statistics of angle maps, in which 179 and 1 degrees are 2 apart.

On a GPU these functions only queue work: none of them reads a value back.
"""

import math
from numbers import Integral
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from malus.errors import InputError
from malus.kernels import program
from malus.kernels.launch import launch
from malus.kernels.values import Kind
from malus.optics import circular
from malus.processing.angle_sums import reduce_angles
from malus.processing.angle_windows import compute_local_spread
from malus.processing.arrays import Array, Place, native, number

_MIN_ROW_LENGTH = 32
"""Shorter rows waste vector lanes, so such arrays are flattened."""


def angle_difference(a: Array, b: Array, *, period: float = 180.0) -> Array:
    """Return a - b in degrees, wrapped to [-period / 2, period / 2).

    Args:
        a, b: Angles in degrees, of shapes that broadcast. The result is on the device of `a`. It
            is float64 if either is float64 or a 32-bit integer, and otherwise float32.
        period: The degrees after which an angle repeats.
    """
    context, period = Place(a, "a"), _require_period(period)
    with context.active():
        a, b = context.array, context.take(b, "b")
        try:
            shape = a.shape if a.shape == b.shape else np.broadcast_shapes(a.shape, b.shape)
        except ValueError as error:
            raise InputError(f"angles of shapes {a.shape} and {b.shape} don't match") from error
        result = context.empty(shape, np.result_type(a.dtype, b.dtype, np.float32))
        if result.size:
            width = shape[-1] if shape and shape[-1] >= _MIN_ROW_LENGTH else result.size
            kind = "float" if result.dtype == np.float32 else "double"
            inputs = {
                name: _broadcast_to_rows(context, array, shape, width)
                for name, array in (("a", a), ("b", b))
            }
            outputs = {"difference": result.reshape(-1, width)}
            launch(_trace_difference, (kind, period), inputs, outputs)
        return context.give(result)[()]


def angle_mean(
    angles: Array,
    axis: int | tuple[int, ...] | None = None,
    *,
    weights: Array | None = None,
    period: float = 180.0,
) -> Array:
    """Return the float32 mean direction in [0, period), or NaN where the angles cancel.

    Args:
        angles: In degrees, of any shape. NaN is left out.
        axis: The axis or axes to average over; by default all.
        weights: Of the shape of `angles`. A negative weight is an error, except in a GPU array,
            where it makes its mean NaN, because checking would wait for the device.
        period: The degrees after which an angle repeats.
    """
    context, period = Place(angles, "angles"), _require_period(period)
    shape = context.array.shape
    try:
        axes = normalize_axis_tuple(range(len(shape)) if axis is None else axis, len(shape))
    except (ValueError, TypeError) as error:
        raise InputError(f"angles of shape {shape} have no axis {axis}: {error}") from error
    with context.active():
        if weights is not None:
            context.order_with(weights)
            weights = native(weights, "weights")
            if weights.shape != shape or (isinstance(weights, np.ndarray) and (weights < 0).any()):
                raise InputError(f"weights must have shape {shape} and none below zero")
            weights = context.take(weights, "weights")
        return context.give(reduce_angles(context, "mean", axes, weights, period))[()]


def angle_spread(angles: Array, window: int | None = 5, *, period: float = 180.0) -> Array:
    """Return the circular standard deviation, sqrt(-2 ln R), as float32 degrees.

    R is the length of the mean unit vector.

    Args:
        angles: In degrees. NaN is left out of its neighbours' spread, and has none of its own.
        window: The odd side, in pixels, of a square around each pixel of an (H, W) map. Pixels
            outside the map are left out. None gives one spread of all angles, of any shape.
        period: The degrees after which an angle repeats.
    """
    context, period = Place(angles, "angles"), _require_period(period)
    shape = context.array.shape
    if window is not None:
        if not isinstance(window, Integral) or window < 3 or window % 2 == 0:
            raise InputError(f"window must be an odd number from 3 up, not {window!r}")
        if len(shape) != 2:
            raise InputError(f"a local spread needs an (H, W) map, not {shape}")
    with context.active():
        if window is None:
            spread = reduce_angles(context, "spread", tuple(range(len(shape))), None, period)
        else:
            spread = compute_local_spread(context, int(window) // 2, period)
        return context.give(spread)[()]


def _require_period(period: float) -> float:
    return number(period, "period", at_least=1e-3)


def _broadcast_to_rows(context: Place, array: Any, shape: tuple[int, ...], width: int) -> Any:
    """Return `array`, broadcast to `shape`, as rows of `width`; or as (1, 1) if it is one angle."""
    if array.size == 1:
        return array.reshape(1, 1)
    if array.size != math.prod(shape):
        array = context.xp.broadcast_to(array, shape)
    return array.reshape(-1, width)


def _trace_difference(
    kind: Kind, period: float, a: program.Array, b: program.Array
) -> dict[str, Any]:
    difference = a.here("double").to(kind) - b.here("double").to(kind)
    return {"difference": circular.wrap_difference(difference, period)}
