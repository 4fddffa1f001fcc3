"""`measure_stokes`: linear Stokes maps from whole frames taken through a turning polarizer."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from malus.errors import InputError
from malus.kernels import program
from malus.kernels.values import Value
from malus.optics import elements
from malus.optics.inversion import left_inverse
from malus.optics.mosaic import ANGLES
from malus.optics.pixels import any_of, intensities
from malus.optics.stokes import LinearLight, analysed
from malus.processing.arrays import Array, Place, check_matrix_axes, number, to_host
from malus.processing.calibration import MAX_FRAMES
from malus.processing.levels import raw_inputs
from malus.processing.maps import Maps, compute, dofp_outputs

_IDEAL = elements.polarizer(ANGLES)[0, :3].T


def measure_stokes(
    frames: Array,
    analyser: Array,
    outputs: str | Iterable[str] | None = None,
    out: Maps | None = None,
    *,
    dark: Array | float | None = None,
    saturation: float | None = None,
    min_signal: float = 0.0,
    fill: float | None = None,
    clipped: Array | None = None,
    count: Array | None = None,
) -> Maps:
    """Compute the maps of `demosaic`, with its keywords, from (n, H, W) frames.

    `analyser` holds the n angles of an ideal polarizer, or n rows of three with
    frames[k] = analyser[k] @ (s0, s1, s2). A channel such as i45 is the frame at that angle if
    there is one, and otherwise follows from the fit.
    """
    wanted, rows = dofp_outputs(outputs, out), to_host(analyser, "analyser")
    if rows.ndim == 1:
        rows = elements.polarizer(rows)[0, :3].T
    if rows.shape[1:] != (3,) or len(rows) > MAX_FRAMES:
        raise InputError(f"analyser must be up to {MAX_FRAMES} angles or rows of three")
    inverse = left_inverse(rows)
    if len(rows) < 3 or np.isnan(inverse).any():
        raise InputError("the analyser needs at least three different angles, modulo 180")
    place = Place(frames, "frames")
    check_matrix_axes(place.array.shape, (len(rows),), "frames")
    matches = np.abs(rows - _IDEAL[:, None]).max(axis=2) < 1e-6
    direct = tuple(int(match.argmax()) if match.any() else None for match in matches)
    with place.active():
        inputs = raw_inputs(place, None, dark, saturation, clipped)
        inputs["inverse"] = place.take(inverse.astype(np.float32)[..., None, None], "analyser")
        inputs["min_signal"] = number(min_signal, "min_signal", at_least=0)
        size = place.array.shape[1:]
        return compute(place, _light, (direct,), inputs, wanted, size, out, fill, count)


def _light(
    direct: tuple[int | None, ...],
    raw: program.Array,
    inverse: program.Array,
    min_signal: Value,
    **levels: Any,
) -> LinearLight:
    values, clipped = intensities(raw.here(), raw, **levels)
    vector = inverse.here() @ values
    four = [
        fit if k is None else values[k] for k, fit in zip(direct, analysed(*vector), strict=True)
    ]
    return LinearLight(four, vector, any_of(clipped), min_signal)
