"""Runs a kernel into named maps, new or the caller's own."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from malus.errors import InputError, unknown
from malus.kernels import program
from malus.kernels.launch import launch
from malus.kernels.maths import NAN, is_nan
from malus.kernels.values import Value, constant, where
from malus.optics.outputs import (
    COLOUR,
    DEFAULT_COLOUR,
    DEFAULT_DOFP,
    DEFAULT_MUELLER,
    DOFP,
    MUELLER,
    PICTURE,
    THREE_ROWS,
    Output,
)
from malus.optics.pixels import any_of
from malus.processing.arrays import Array, Place

Maps = dict[str, Array]


class Result(Maps):
    """Maps that remember their thresholds and their fill, which a transform has to know."""

    settings: Mapping[str, float]


def choose(
    outputs: str | Iterable[str] | None,
    out: Maps | None,
    table: Mapping[str, Output],
    default: Iterable[str],
) -> dict[str, Output]:
    """The outputs asked for, else those of `out`, else the default ones."""
    if out is not None and not isinstance(out, Mapping):
        raise InputError("out must be a dict of arrays, such as an earlier call's result")
    if outputs is None:
        outputs = out or default
    one = isinstance(outputs, str) or not isinstance(outputs, Iterable)
    names: list[Any] = [outputs] if one else list(outputs)
    if not names:
        raise InputError(f"outputs is empty. Choose from: {', '.join(table)}")
    for name in names:
        if not isinstance(name, str) or name not in table:
            raise InputError(unknown("output", name, table))
    return {name: table[name] for name in names}


def dofp_outputs(
    names: str | Iterable[str] | None, out: Maps | None = None, colour: bool = False
) -> dict[str, Output]:
    if colour:
        return choose(names, out, COLOUR, DEFAULT_COLOUR)
    table = DOFP | {PICTURE: COLOUR[PICTURE]}
    if PICTURE in (wanted := choose(names, out, table, DEFAULT_DOFP)):
        raise InputError(f"{PICTURE} needs a colour sensor, and its Bayer order as `colour`")
    return wanted


def mueller_outputs(
    names: str | Iterable[str] | None, out: Maps | None = None, rows: int = 4
) -> dict[str, Output]:
    """The outputs asked for, if they follow from this many rows of M."""
    possible = MUELLER if rows == 4 else THREE_ROWS
    wanted = choose(names, out, MUELLER, [name for name in DEFAULT_MUELLER if name in possible])
    if impossible := [name for name in wanted if name not in possible]:
        raise InputError(
            f"{', '.join(impossible)} can't be measured with a linear analyser, which misses "
            f"M's last row. Choose from: {', '.join(possible)}"
        )
    return wanted


def compute(
    place: Place,
    physics: Callable[..., Any],
    options: tuple[Hashable, ...],
    inputs: Mapping[str, Any],
    wanted: Mapping[str, Output],
    size: tuple[int, ...],
    out: Maps | None = None,
    fill: float | None = None,
    count: Array | None = None,
) -> Maps:
    """Fill maps with the attributes of `physics(*options, **inputs)`, and `fill` for their NaN.

    An input named `refusal` is not passed on. It is a (1, 1) array: if positive, all maps are NaN.
    """
    if fill is not None and not isinstance(fill, Real):
        raise InputError(f"fill must be a number, not {fill!r}")
    targets, copies = {}, []
    for name, output in wanted.items():
        shape = (*output.planes, *size)
        if out is None:
            targets[name] = place.empty(shape, output.dtype)
            continue
        if name not in out:
            raise InputError(f"out has no array for {name!r}: it holds {', '.join(out)}")
        target = place.writable(out[name], shape, output.dtype, f"out[{name!r}]")
        if any(out[name] is out[other] for other in targets):
            raise InputError(f"out[{name!r}] is also given for another output")
        if target.strides[-1] != target.itemsize or place.overlaps(target, inputs.values()):
            copies.append((target, target := place.empty(shape, output.dtype)))
        targets[name] = target
    launch(
        _attributes,
        (physics, options, tuple(wanted), count is not None),
        {**inputs, "nan_fill": None if fill is None else float(fill)},
        targets,
        None if count is None else ("counted", place.writable(count, (1,), "int32", "count")),
    )
    for target, result in copies:
        target[...] = result
    given = {name: place.give(a) for name, a in targets.items()} if out is None else targets
    return handed_back(given, out, inputs, fill)


def handed_back(
    computed: Maps, out: Maps | None, inputs: Mapping[str, Any], fill: float | None
) -> Maps:
    """The caller's own arrays where there are any, with the thresholds among `inputs`."""
    maps: Maps = Result(computed)
    if out is not None:
        maps = out if len(out) == len(maps) else Result({name: out[name] for name in maps})
    if isinstance(maps, Result):
        limits = {key: inputs[key] for key in ("min_signal", "tolerance") if key in inputs}
        maps.settings = limits | ({} if fill is None or fill != fill else {"fill": float(fill)})
    return maps


def _attributes(
    physics: Callable[..., Any],
    options: tuple[Hashable, ...],
    names: tuple[str, ...],
    counting: bool,
    nan_fill: Value | None = None,
    refusal: program.Array | None = None,
    **inputs: Any,
) -> dict[str, Any]:
    def filled(number: Any) -> Value:
        value = constant(number)
        if refusal is not None and value.kind == "float":
            value = where(refusal.here() > 0, NAN, value)
        if nan_fill is None or value.kind != "float":
            return value
        replaced: Value = where(is_nan(value), nan_fill, value)
        return replaced

    found = physics(*options, **inputs)
    results = {name: np.frompyfunc(filled, 1, 1)(getattr(found, name)) for name in names}
    if counting:  # A pixel counts once, however many of its colours are saturated.
        results["counted"] = any_of(np.asarray(found.saturated, dtype=object))
    return results
