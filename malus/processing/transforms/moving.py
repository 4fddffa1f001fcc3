"""Moves images along a geometry, and turns their polarization."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from malus.errors import InputError
from malus.kernels import program
from malus.kernels.maths import NAN
from malus.kernels.values import Matrix, floor, where
from malus.optics import transforms
from malus.optics.outputs import Output
from malus.processing.arrays import Array, Place
from malus.processing.maps import Maps, compute
from malus.processing.transforms.geometry import Geometry, Mover, Sampling

Turn = Callable[[Matrix, Matrix], tuple[Any, Any]]
"""From the change of basis and a pixel's values: the turned values, and their identity."""

_PLANES_AT_ONCE = 8
"""More planes than a cache has ways can evict each other."""


@dataclass(frozen=True)
class Move:
    """One transform of images of one size, on one device."""

    place: Place
    geometry: Geometry
    interpolation: str
    outside: str
    nan_fill: float | None

    def run(
        self,
        physics: Callable[..., Any],
        options: tuple[Any, ...],
        inputs: Mapping[str, Any],
        wanted: Mapping[str, Output],
        out: Maps | None,
    ) -> Maps:
        """Compute maps with `physics(*options, mover, **inputs)`."""
        sampling, numbers = self.geometry.plan(self.interpolation, self.outside)
        if sampling.interpolation is None:
            view = self.geometry.view
            inputs = {k: view(v) if hasattr(v, "shape") else v for k, v in inputs.items()}
        return compute(
            self.place, _with_mover, (physics, options, sampling), {**inputs, **numbers},
            wanted, self.geometry.size, out, self.nan_fill,
        )  # fmt: skip

    def part(self, image: Any, turn: Turn, target: Any) -> None:
        wanted = {"image": Output(planes=image.shape[:-2])}
        self.run(_part, (turn,), {"image": image}, wanted, {"image": target})

    def stack(self, images: Any, turn: Turn, target: Any) -> None:
        """Move (n, H, W) or (n, 4, H, W) in parts."""
        step = _PLANES_AT_ONCE // (4 if images.ndim == 4 else 1)
        for start in range(0, len(images), step):
            self.part(images[start : start + step], turn, target[start : start + step])

    def sources(self) -> tuple[Any, Any, Any]:
        """For each pixel: the source's nearest row and column, and whether it was filled."""
        like = self.place.xp.broadcast_to(self.place.empty((1, 1)), self.geometry.source)
        if self.geometry.is_view:
            rows, columns = self.geometry.view(self.place.xp.indices(like.shape))
            return rows, columns, self.place.xp.zeros(self.geometry.size, bool)
        wanted = {name: Output(dtype="int32") for name in ("row", "column")}
        wanted["filled"] = Output(dtype="bool")
        out = {name: self.place.empty(self.geometry.size, o.dtype) for name, o in wanted.items()}
        self.run(_sources, (), {"like": like}, wanted, out)
        return out["row"], out["column"], out["filled"]


def _with_mover(
    physics: Callable[..., Any], options: tuple[Any, ...], sampling: Sampling, **inputs: Any
) -> Any:
    numbers = {name: inputs.pop(name) for name in list(inputs) if name.startswith("move")}
    reference = next(value for value in inputs.values() if isinstance(value, program.Array))
    return physics(*options, Mover(sampling, reference, numbers), **inputs)


def _part(turn: Turn, mover: Mover, image: program.Array) -> Any:
    return SimpleNamespace(image=mover.fill(*turn(mover.t, mover.take(image))))


def _unturned(t: Matrix, values: Matrix) -> tuple[Any, Any]:
    return values, NAN


def _stokes(t: Matrix, s: Matrix) -> tuple[Any, Any]:
    return transforms.vectors(t, s), np.eye(len(s))[0]


def _mueller_columns(columns: slice) -> Turn:
    return lambda t, m: (transforms.mueller(t, m, columns), np.eye(4)[:, columns])


_WHOLE = [(np.s_[:], _mueller_columns(np.s_[:]))]
_HALVES = [(columns, _mueller_columns(columns)) for columns in (np.s_[::3], np.s_[1:3])]


def _sources(mover: Mover, like: program.Array) -> Any:
    row, column = (floor(position + 0.5).to("int") for position in (mover.row, mover.column))
    row, column = (where(mover.fill(0.0, NAN) < 1, index, 0) for index in (row, column))
    return SimpleNamespace(row=row, column=column, filled=mover.filled)


def target_for(move: Move, planes: tuple[int, ...], out: Array | None, *sources: Any) -> Any:
    """A contiguous array for a result that is computed in parts: `out` itself if that will do."""
    place, shape = move.place, (*planes, *move.geometry.size)
    if out is not None:
        target = place.writable(out, shape, "float32", "out")
        if target.flags.c_contiguous and not place.overlaps(target, sources):
            return target
    return place.empty(shape)


def deliver(place: Place, result: Any, out: Array | None) -> Array:
    if out is None:
        return place.give(result)
    target = place.writable(out, result.shape, result.dtype, "out")
    if not place.overlaps(target, [result]):
        target[...] = result
    return out


def move_planes(move: Move, images: Any, target: Any) -> None:
    size = move.geometry.size
    move.stack(images.reshape(-1, *images.shape[-2:]), _unturned, target.reshape(-1, *size))


def move_image(move: Move, image: Any, kind: str, out: Array | None) -> Array:
    if kind == "plain" and move.outside == "identity":
        raise InputError("plain images have no identity: fill them with a number, nan or mirror")
    target = target_for(move, image.shape[:-2], out, image)
    if kind == "plain":
        move_planes(move, image, target)
    elif kind == "stokes":
        move.part(image, _stokes, target)
    else:
        for columns, turn in _WHOLE if move.geometry.keeps_rows else _HALVES:
            move.part(image[:, columns], turn, target[:, columns])
    return deliver(move.place, target, out)


def move_labels(move: Move, labels: Any, out: Array | None) -> Array:
    dtype, fill = labels.dtype, move.nan_fill
    if fill is None or (fill != fill and dtype.kind == "f"):
        fill = {"f": np.nan, "b": False, "i": -1}.get(dtype.kind, 256**dtype.itemsize - 1)
    elif dtype.kind != "f":
        limits = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not limits[0] <= fill <= limits[1] or fill % 1:
            raise InputError(f"fill={fill!r} doesn't fit labels of type {dtype}")
    outside = "mirror" if move.outside == "mirror" else "nan"
    rows, columns, filled = replace(move, outside=outside, nan_fill=None).sources()
    result = labels[..., rows, columns]
    if outside != "mirror":
        move.place.xp.copyto(result, dtype.type(fill), where=filled)
    return deliver(move.place, result, out)
