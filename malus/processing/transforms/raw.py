"""Transforms raw (B, A, W): B keeps its values, and the calibration takes the turn."""

from dataclasses import replace
from functools import reduce
from operator import add
from typing import Any

from malus.errors import InputError
from malus.kernels.maths import NAN
from malus.kernels.values import Matrix
from malus.optics import transforms
from malus.processing.arrays import Array, check_matrix_axes
from malus.processing.averaging import Averager
from malus.processing.calibration import check_state_shapes
from malus.processing.transforms.moving import Move, deliver, move_planes, target_for


def move_raw(
    move: Move,
    triple: tuple[Array, ...],
    out: tuple[Array, ...] | None,
    dark: Array | float | None = None,
    saturation: float | None = None,
) -> tuple[Array, ...]:
    place, xp, size = move.place, move.place.xp, move.geometry.source
    B, A, W = place.array, place.take(triple[1], "A"), place.take(triple[2], "W")
    check_state_shapes(A.shape, W.shape, paired=B.ndim == 3)
    check_matrix_axes(B.shape, (len(A), W.shape[1])[: max(B.ndim - 2, 1)], "B")
    if {A.shape[2:], W.shape[2:]} - {(), size}:
        raise InputError(f"B has {size} pixels, but A has shape {A.shape} and W {W.shape}")
    if out is not None and not (isinstance(out, tuple) and len(out) == 3):
        raise InputError("out must be a tuple of three arrays, such as an earlier call's result")
    if dark is not None or saturation is not None or place.dtype.kind != "f":
        # Once blended, a clipped value could no longer be recognised.
        (single := Averager()).add(B, dark=dark, saturation=saturation)
        B = xp.where(single.clipped, xp.float32("nan"), single.mean)
    outs = out or (None, None, None)
    outside = "mirror" if move.outside == "mirror" else "edge"
    results = [target_for(move, B.shape[:-2], outs[0], B, A, W)]
    move_planes(move, B, results[0])
    for matrix, axis, given in ((A, 0, outs[1]), (W, 1, outs[2])):
        states = matrix.swapaxes(0, axis)
        if matrix.ndim == 2 and outside == "edge":
            t = xp.asarray(move.geometry.basis_change[: states.shape[1], : states.shape[1]])
            results.append((states @ t.T).swapaxes(0, axis))
            continue
        if matrix.ndim == 2:  # A mirrored border has the other handedness.
            states = xp.broadcast_to(states[..., None, None], (*states.shape, *size))
        results.append(target_for(move, matrix.shape[:2], given, B, A, W))
        replace(move, outside=outside, nan_fill=None).stack(
            states, _states, results[-1].swapaxes(0, axis)
        )
    if move.outside == "identity":
        fill_with_air(xp, replace(move, outside="nan").sources()[2], *results)
    return tuple(deliver(place, result, given) for result, given in zip(results, outs, strict=True))


def _states(t: Matrix, states: Matrix) -> tuple[Any, Any]:
    return transforms.states(t, states), NAN


def fill_with_air(xp: Any, filled: Any, B: Any, A: Any, W: Any) -> None:
    """Set B to A W where `filled`. Indexing by that mask would wait for a GPU."""
    A, W = (m if m.ndim == 4 else m[..., None, None] for m in (A, W))
    A = A if B.ndim == 3 else A[:, None]
    products = (A[..., k, :, :] * W[k] for k in range(A.shape[-3]))
    xp.copyto(B, reduce(add, products), where=filled)
