"""Checks what a caller says about raw values: their packing, dark level and saturation."""

from numbers import Real
from typing import Any

import numpy as np

from malus.errors import InputError, unknown
from malus.optics.pixels import PACKINGS, Packing
from malus.processing.arrays import Array, Place, check_numbers, number


def find_packing(name: str | None) -> Packing | None:
    if name is not None and name not in PACKINGS:
        raise InputError(unknown("packing", name, PACKINGS))
    return None if name is None else PACKINGS[name]


def unpacked_shape(shape: tuple[int, ...], dtype: Any, packing: Packing | None) -> tuple[int, ...]:
    if packing is None:
        return shape
    if dtype != np.uint8 or shape[-1] % packing.nbytes:
        raise InputError(
            f"packed data must be uint8 with a multiple of {packing.nbytes} bytes in a row, "
            f"not {dtype} with {shape[-1]}"
        )
    return (*shape[:-1], shape[-1] // packing.nbytes * packing.pixels)


def largest_value(dtype: Any, packing: Packing | None) -> int | None:
    if dtype.kind not in "ui":
        return None
    return 2**packing.bits - 1 if packing else int(np.iinfo(dtype).max)


def raw_inputs(
    place: Place,
    packing: Packing | None,
    dark: Array | float | None,
    saturation: float | None,
    clipped: Array | None = None,
) -> dict[str, Any]:
    """The arguments of `optics.pixels.intensities` for the place's main input."""
    raw = place.array
    check_numbers(raw, "a raw frame")
    shape = unpacked_shape(raw.shape, raw.dtype, packing)
    if saturation is None:
        saturation = largest_value(place.dtype, packing)
    if isinstance(saturation, float) and saturation == np.inf:
        saturation = None
    elif saturation is not None:
        saturation = number(saturation, "saturation", at_least=0)
    if isinstance(dark, Real) or getattr(dark, "ndim", None) == 0:
        dark = number(dark, "dark")
    elif dark is not None:
        dark = place.take(dark, "dark")
        if dark.shape not in (shape, shape[-2:]) or dark.dtype == bool:
            raise InputError(
                f"dark is {dark.dtype} of shape {dark.shape}: "
                f"it must be one number, or intensities of shape {shape}"
            )
    if clipped is not None:
        clipped = place.take(clipped, "clipped")
        if clipped.shape != shape or clipped.dtype != bool:
            raise InputError(f"clipped must be booleans of shape {shape}")
    if packing:
        raw = place.xp.ascontiguousarray(raw)
    return {"raw": raw, "dark": dark, "saturation": saturation, "clipped": clipped}
