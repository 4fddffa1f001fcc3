"""Averaging over frames and binning, both done on intensities."""

from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from malus.errors import InputError
from malus.kernels import program
from malus.kernels.launch import launch
from malus.kernels.values import Value
from malus.optics.pixels import Packing, any_of, intensities
from malus.processing.arrays import Array, Place
from malus.processing.levels import find_packing, raw_inputs, unpacked_shape

MAX_BINNING = 16


def check_binning(binning: int, size: tuple[int, ...]) -> int:
    limit = min(MAX_BINNING, *size)
    if not isinstance(binning, Integral) or not 1 <= binning <= limit:
        raise InputError(f"binning must be a whole number from 1 to {limit}, not {binning!r}")
    return int(binning)


def blocks(array: Any, binning: int) -> Any:
    """A view of (..., H, W) as (..., b, b, H // b, W // b). Rows and columns left over are cut."""
    *planes, height, width = array.shape
    height, width, n = height // binning, width // binning, len(planes)
    cut = array[..., : height * binning, : width * binning]
    split = cut.reshape(*planes, height, binning, width, binning)
    return split.transpose(*range(n), n + 1, n + 3, n, n + 2)


class Averager:
    """The running mean of raw frames less their dark level, and where any of them was clipped.

    Pass `mean` on with `clipped=clipped`. Both are overwritten by later frames.
    Binning destroys a DoFP mosaic: it is for polarimeters.
    """

    def __init__(self, binning: int = 1) -> None:
        self.frames = 0
        self.mean: Array = None
        self.clipped: Array = None
        self._binning = binning
        self._buffers: list[dict[str, Any]] = []
        self._holds: tuple[Any, ...] = ()

    def reset(self) -> None:
        self.frames = 0

    def add(
        self,
        raw: Array,
        *,
        dark: Array | float | None = None,
        saturation: float | None = None,
        packing: str | None = None,
        clipped: Array | None = None,
    ) -> None:
        """Add a frame of shape (..., H, W). The keywords are those of `demosaic`."""
        place, packed = Place(raw, "raw"), find_packing(packing)
        if place.array.ndim < 2 or place.array.size == 0:
            raise InputError(f"a frame has shape (..., H, W), not {place.array.shape}")
        full = unpacked_shape(place.array.shape, place.array.dtype, packed)
        binning = check_binning(self._binning, full[-2:])
        if packed and binning > 1:
            raise InputError("packed frames can't be binned: use an unpacked pixel format")
        shape = (*full[:-2], full[-2] // binning, full[-1] // binning)
        with place.active():
            if self._holds != (full, place.gpu):
                if self.frames:
                    raise InputError(
                        f"a frame of shape {full} can't join those of {self._holds[0]}"
                    )
                self._holds = full, place.gpu
                self._buffers = [
                    {"mean": place.empty(shape), "any_clipped": place.empty(shape, "bool")}
                    for _ in range(2)
                ]
            inputs = raw_inputs(place, packed, dark, saturation, clipped)
            old, new = self._buffers
            arrays = {name: v for name, v in inputs.items() if getattr(v, "ndim", 0)}
            if full[-2] % binning == 0 and all(
                v.ndim == len(full) and v.flags.c_contiguous for v in arrays.values()
            ):  # As one tall image, all planes take a single launch.
                tall, old, new = (
                    {name: v.reshape(-1, v.shape[-1]) for name, v in each.items()}
                    for each in (arrays, old, new)
                )
                inputs, shape = inputs | tall, new["mean"].shape
            if binning > 1:
                inputs |= {
                    k: blocks(v, binning) for k, v in inputs.items() if getattr(v, "ndim", 0)
                }
            if self.frames:
                inputs |= old | {"weight": 1 / (self.frames + 1)}
            depth = len(shape) + 2 * (binning > 1)
            for plane in np.ndindex(shape[:-2]):
                # A dark frame of shape (H, W) serves every plane.
                given = {
                    name: v[plane] if name in old or getattr(v, "ndim", 0) == depth else v
                    for name, v in inputs.items()
                }
                launch(_step, (packed,), given, {name: v[plane] for name, v in new.items()})
            self._buffers.reverse()
            self.frames += 1
            self.mean, self.clipped = map(place.give, self._buffers[0].values())


def unpacked(raw: NDArray[Any], packing: str | None) -> NDArray[Any]:
    """The pixels of a frame on the host, as integers."""
    if packing is None:
        return raw
    (single := Averager()).add(raw, packing=packing)
    return np.asarray(single.mean).astype(np.uint16)


def _step(
    packing: Packing | None,
    raw: program.Array,
    mean: program.Array | None = None,
    any_clipped: program.Array | None = None,
    weight: Value | None = None,
    **levels: Any,
) -> dict[str, Any]:
    values, clipped = intensities(packing.unpack(raw) if packing else raw.here(), raw, **levels)
    value, flag = values.sum() * (1 / values.size), any_of(clipped)
    if mean is None or any_clipped is None:
        return {"mean": value, "any_clipped": flag}
    return {
        "mean": mean.here() + (value - mean.here()) * weight,
        "any_clipped": flag | any_clipped.here(),
    }
