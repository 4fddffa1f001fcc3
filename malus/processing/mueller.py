"""`decompose`: from Mueller images to maps."""

from collections.abc import Iterable
from typing import Any

from malus.kernels import program
from malus.kernels.values import Matrix, Value
from malus.optics.mueller import Specimen
from malus.processing.arrays import Array, Place, check_matrix_axes, check_numbers, number
from malus.processing.maps import Maps, compute, mueller_outputs

TOLERANCE = 1e-5
"""Enough for rounding, and no more."""


def decompose(
    M: Array,
    outputs: str | Iterable[str] | None = None,
    out: Maps | None = None,
    *,
    min_signal: float = 0.0,
    tolerance: float = TOLERANCE,
    cloude_filter: bool = False,
    fill: float | None = None,
) -> Maps:
    """Compute float32 maps from a (4, 4, H, W) Mueller image. What is undefined is NaN.

    Args:
        outputs: Names from docs/outputs.md. By default those in `out`, else intensity,
            diattenuation, depolarization, linear_retardance and fast_axis.
        out: An earlier result, whose arrays are reused.
        min_signal: Normalised quantities are NaN unless M[0, 0] exceeds this.
        tolerance: How far below zero an eigenvalue of an admissible matrix may lie.
        cloude_filter: Compute the maps from mueller_filtered, which is admissible.
        fill: A number to use in place of NaN.
    """
    wanted = mueller_outputs(outputs, out)
    place = Place(M, "M")
    check_matrix_axes(place.array.shape, (4, 4), "M")
    check_numbers(place.array, "M")
    inputs = {"matrix": place.array, **thresholds(min_signal, tolerance)}
    with place.active():
        size = place.array.shape[2:]
        return compute(place, given_matrix, (bool(cloude_filter),), inputs, wanted, size, out, fill)


def thresholds(min_signal: float, tolerance: float) -> dict[str, float]:
    return {
        "min_signal": number(min_signal, "min_signal", at_least=0),
        "tolerance": number(tolerance, "tolerance", at_least=0),
    }


def specimen(
    matrix: Matrix, saturated: Any, cloude_filter: bool, min_signal: Value, tolerance: Value
) -> Specimen:
    found = Specimen(matrix, saturated, min_signal, tolerance)
    if not cloude_filter:
        return found
    filtered = Specimen(found.mueller_filtered, saturated, min_signal, tolerance)
    filtered.intensity = found.intensity
    return filtered


def given_matrix(
    cloude_filter: bool, matrix: program.Array, flag: Any = None, **limits: Value
) -> Specimen:
    return specimen(matrix.here(), flag is not None and flag.here(), cloude_filter, **limits)
