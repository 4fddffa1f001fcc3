"""Reduces angles over axes, by summing their unit vectors in float64.

A kernel sums each group of a few angles, and NumPy or CuPy adds up those partial sums.
"""

import math
from typing import Any, Literal

import numpy as np

from malus.kernels import program
from malus.kernels.launch import launch
from malus.optics import circular
from malus.processing.arrays import Place

type Statistic = Literal["mean", "spread"]

GROUP_SIZE = 8
"""Angles per partial sum. The kernel is unrolled over them."""
MIN_GROUPED_ANGLES = 1 << 14
"""Fewer angles are not grouped, so that small inputs of all shapes share one kernel."""
_MIN_ROW_LENGTH = 8
_FINISH = {"mean": circular.compute_mean_direction, "spread": circular.compute_spread_from_sums}


def reduce_angles(
    context: Place, statistic: Statistic, axes: tuple[int, ...], weights: Any, period: float
) -> Any:
    """Return the float32 `statistic` of `context.array` over `axes`, which are non-negative.

    `weights` is None, or an array of the same shape on the same device.
    """
    shape = context.array.shape
    kept_axes = [axis for axis in range(len(shape)) if axis not in axes]
    result = context.empty(tuple(shape[axis] for axis in kept_axes))
    if not context.array.size:
        result.fill(np.nan)
        return result
    order = (*sorted(axes), *kept_axes)
    matrices = {
        name: array.transpose(order).reshape(-1, result.size)
        for name, array in (("angles", context.array), ("weights", weights))
        if array is not None
    }
    if len(matrices["angles"]) <= GROUP_SIZE and result.size >= MIN_GROUPED_ANGLES:
        inputs = {name: matrix[:, None] for name, matrix in matrices.items()}
    else:
        inputs = {"sums": _sum_columns(context, matrices, period)[:, None]}
    launch(_trace_statistic, (statistic, period), inputs, {statistic: result.reshape(1, -1)})
    return result


def trace_vector_sums(
    period: float, angles: program.Array, weights: program.Array | None = None
) -> dict[str, Any]:
    """Sum the weighted unit vectors of the planes of `angles`, as `sums`: (cos, sin, weight)."""
    plane_weights = [None] * math.prod(angles.planes) if weights is None else weights.here("double")
    vectors = [
        circular.compute_weighted_vector(angle, weight, period)
        for angle, weight in zip(angles.here("double"), plane_weights, strict=True)
    ]
    return {"sums": [sum(components) for components in zip(*vectors, strict=True)]}


def _trace_statistic(
    statistic: Statistic, period: float, sums: program.Array | None = None, **arrays: program.Array
) -> dict[str, Any]:
    totals = trace_vector_sums(period, **arrays)["sums"] if sums is None else sums.here("double")
    return {statistic: _FINISH[statistic](totals, period)}


def _sum_columns(context: Place, matrices: dict[str, Any], period: float) -> Any:
    """Return the (3, M) vector sums of the columns of (N, M) `angles` and `weights`."""
    row_count, column_count = matrices["angles"].shape
    if row_count * column_count < MIN_GROUPED_ANGLES:
        return _sum_groups(context, matrices, 1, period)
    group_size = min(GROUP_SIZE, row_count)
    split = row_count - row_count % group_size
    sums = _sum_groups(context, {k: m[:split] for k, m in matrices.items()}, group_size, period)
    if split == row_count:
        return sums
    remainder = {name: matrix[split:] for name, matrix in matrices.items()}
    return sums + _sum_columns(context, remainder, period)


def _sum_groups(context: Place, matrices: dict[str, Any], group_size: int, period: float) -> Any:
    """Return `_sum_columns` for a row count that `group_size` divides."""
    angles = matrices["angles"]
    group_count, column_count = len(angles) // group_size, angles.shape[1]
    inputs = {k: m.reshape(group_size, group_count, column_count) for k, m in matrices.items()}
    # The kernel's rows should be long, and if both axes are, contiguous.
    if min(group_count, column_count) < _MIN_ROW_LENGTH:
        is_transposed = group_count > column_count
    else:
        is_transposed = abs(angles.strides[0]) < abs(angles.strides[1])
    if is_transposed:
        inputs = {name: array.swapaxes(1, 2) for name, array in inputs.items()}
    partial_sums = context.empty((3, *inputs["angles"].shape[1:]), "float64")
    launch(trace_vector_sums, (period,), inputs, {"sums": partial_sums})
    return partial_sums.sum(2 if is_transposed else 1)
