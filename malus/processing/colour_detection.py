"""Tells a colour sensor's mosaic from a mono one, on the host or without waiting for a GPU."""

from collections.abc import Iterator
from functools import cache, reduce
from operator import and_
from typing import Any

import numpy as np

from malus.errors import InputError
from malus.kernels import program
from malus.kernels.launch import launch
from malus.kernels.values import COLUMN, ROW, Value
from malus.processing.arrays import Place
from malus.processing.averaging import Averager, unpacked

_PATCH_SIZE, _PATCH_COUNT = 8, 8
"""The side of a patch in pixels, and how many patches are sampled down and across."""
_MIN_SIZE = _PATCH_SIZE * _PATCH_COUNT // 2
_MAX_MONO_PATCHES = 3
"""A mosaic with more patches that show colour filters is a colour one."""
_MIN_RATIO = 4.0
"""Of the squared differences at 2 and at 4 pixels. Noise gives 1, and a scene less."""
_MIN_CONTRAST = 0.02
"""Of a patch's level. Any weaker pattern could be a mono sensor's own."""
_CACHED_RESULT_COUNT = 4093


def looks_coloured(frame: Any, packing: str | None = None) -> bool:
    """Return whether pixels are much more like those 4 away than those 2 away, down and across.

    Both have the same polarizer, so only colour filters do that in many patches of a frame.
    For a frame on a GPU, this waits for the device.
    """
    if not isinstance(frame, np.ndarray):
        with (place := Place(frame, "mosaic")).active():
            excess = _count_excess_patches(place, place.array, packing)
            return excess is not None and bool(excess.get()[0] > 0)
    if len(frame) < _MIN_SIZE:
        return False
    if packing:
        tops = np.arange(_PATCH_COUNT) * _get_patch_step(len(frame))
        frame = unpacked(np.concatenate([frame[top : top + _PATCH_SIZE] for top in tops]), packing)
    if frame.shape[1] < _MIN_SIZE:
        return False
    down, across = map(_get_patch_step, frame.shape)
    row, column = frame.strides
    shape = _PATCH_SIZE, _PATCH_SIZE, _PATCH_COUNT, _PATCH_COUNT
    patches = np.lib.stride_tricks.as_strided(
        frame, shape, (row, column, down * row, across * column)
    )
    is_coloured: Any = True
    with np.errstate(all="ignore"):
        for condition in _evaluate_conditions(patches.astype(np.float32, "C")):
            if np.count_nonzero(is_coloured := is_coloured & condition) <= _MAX_MONO_PATCHES:
                return False
    return True


def refuse_colour_mosaic(place: Place, frame: Any, packing: str | None) -> Any:
    """Raise InputError for a mosaic that is evidently colour.

    A GPU is waited for only at the first mosaic of a shape and type, and after a colour one. So
    the result, unless None, is a (1, 1) device array that is positive for a colour mosaic. It is
    the `refusal` of `maps.compute`, which makes the maps NaN.
    """
    if place.gpu is None:
        excess, is_colour = None, looks_coloured(frame, packing)
    elif (excess := _count_excess_patches(place, frame, packing)) is None:
        return None
    elif place.xp.cuda.get_current_stream().is_capturing():  # CuPy refuses downloads then.
        is_colour = False
    else:
        index = hash((frame.shape, frame.dtype, packing)) % _CACHED_RESULT_COUNT
        latest = _get_latest_results()[index : index + 1]
        is_colour = latest[0] > 0 and excess.get()[0] > 0
        excess.get(out=latest, blocking=False)
    if is_colour:
        raise InputError(
            "the mosaic looks like a colour sensor's: it repeats every 4 pixels. Pass its "
            'Bayer order, such as colour="RGGB", or colour="mono" if it is not'
        )
    return None if excess is None else excess.reshape(1, 1)


@cache
def _get_latest_results() -> Any:
    """Return the pinned table into which GPUs copy their results. A positive one means: wait."""
    import cupyx

    results = cupyx.empty_pinned((_CACHED_RESULT_COUNT,), np.int32)
    results.fill(1)
    return results


def _count_excess_patches(place: Place, frame: Any, packing: str | None) -> Any:
    """Return the colour patches beyond `_MAX_MONO_PATCHES` as a device array, or None if tiny."""
    if packing:
        (single := Averager()).add(frame, packing=packing)
        frame = single.mean
    if min(frame.shape) < _MIN_SIZE:
        return None
    down, across = (float(_get_patch_step(length)) for length in frame.shape)
    inputs = {"mosaic": frame, "down": down, "across": across}
    flags = place.empty((_PATCH_COUNT, _PATCH_COUNT), bool)
    (excess := place.empty((1,), np.int32)).fill(-_MAX_MONO_PATCHES)
    launch(_flag_patch, (), inputs, {"coloured": flags}, ("coloured", excess))
    return excess


def _flag_patch(mosaic: program.Array, down: Value, across: Value) -> dict[str, Any]:
    corner = ROW * down.to("int"), COLUMN * across.to("int")
    patch = np.array(mosaic.gather(*corner, (_PATCH_SIZE, _PATCH_SIZE)), dtype=object)
    return {"coloured": reduce(and_, _evaluate_conditions(patch))}


def _evaluate_conditions(patches: Any) -> Iterator[Any]:
    """Yield the conditions that a patch with colour filters meets. Its two axes come first."""
    for lines in (patches, patches.swapaxes(0, 1)):
        near, far = (np.square(lines[k : k + 4] - lines[:4]).sum((0, 1)) for k in (2, 4))
        yield near > _MIN_RATIO * far
        yield near > np.square(_MIN_CONTRAST * lines[:4]).sum((0, 1))


def _get_patch_step(length: int) -> int:
    return (length - _PATCH_SIZE) // (_PATCH_COUNT - 1)
