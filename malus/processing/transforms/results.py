"""Transforms dicts of maps, by moving what is linear in the light and deriving the rest anew."""

from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from malus.errors import InputError
from malus.kernels import program
from malus.kernels.maths import NAN, clip, cos_sin, is_nan
from malus.kernels.values import Value, mark_boundary, where
from malus.optics import transforms
from malus.optics.mueller import Specimen
from malus.optics.outputs import COLOUR, DOFP, MUELLER, PICTURE, Output
from malus.optics.stokes import LinearLight, analysed, stokes
from malus.processing.arrays import Array
from malus.processing.maps import Maps, choose, compute, handed_back
from malus.processing.mueller import TOLERANCE, specimen, thresholds
from malus.processing.transforms.geometry import Mover
from malus.processing.transforms.moving import Move

_CHANNELS = ("i0", "i45", "i90", "i135")
_STOKES = ("s0", "s1", "s2")
_POLARIZATION = ("s1", "s2", "dolp", "aop")


def linear_maps(wanted: Mapping[str, Any], *, mueller: bool) -> tuple[str, ...]:
    """The fewest maps from which a transform gives the wanted ones in full."""
    if mueller:
        return ("mueller", *(name for name in ("intensity", "saturated") if name in wanted))
    channels = _CHANNELS if set(wanted) & set(_CHANNELS) else ()
    return (*_STOKES, *channels, *(name for name in ("saturated", PICTURE) if name in wanted))


def move_maps(
    move: Move,
    maps: Mapping[str, Array],
    out: Maps | None,
    outputs: str | Iterable[str] | None = None,
    min_signal: float | None = None,
    tolerance: float | None = None,
    cloude_filter: bool = False,
) -> Maps:
    table = MUELLER
    if set(maps) <= set(COLOUR):
        table = COLOUR if PICTURE in maps or move.place.array.shape[:-2] == (3,) else DOFP
    if table is MUELLER and "mueller" not in maps:
        raise InputError(
            f"maps of {', '.join(map(str, maps))} can't be interpolated. "
            "Include mueller among the outputs, and they are computed anew from it"
        )
    taken = {name: move.place.take(maps[name], name) for name in choose(maps, None, table, ())}
    for name, array in taken.items():
        shape = (*table[name].planes, *move.geometry.source)
        if array.shape != shape or (array.dtype == bool) != (table[name].dtype == "bool"):
            raise InputError(
                f"{name} is {array.dtype} {array.shape}, not {table[name].dtype} {shape}"
            )
    wanted, earlier = choose(outputs, out, table, maps), getattr(maps, "settings", {})
    if "fill" in earlier:
        raise InputError(
            f"these maps hold {earlier['fill']:g} in place of NaN, which would pass for a "
            "measurement. Compute them without `fill`, and give it to the last transform"
        )
    limits = thresholds(
        earlier.get("min_signal", 0.0) if min_signal is None else min_signal,
        earlier.get("tolerance", TOLERANCE) if tolerance is None else tolerance,
    )
    if table is DOFP:
        return _dofp(move, taken, wanted, out, limits["min_signal"])
    if table is COLOUR:
        return _colours(move, taken, wanted, out, limits["min_signal"])
    inputs = {name: taken.get(name) for name in ("mueller", "intensity", "saturated")}
    return move.run(_specimen, (bool(cloude_filter),), inputs | limits, wanted, out)


def _colours(
    move: Move, maps: Maps, wanted: Mapping[str, Output], out: Maps | None, min_signal: float
) -> Maps:
    """Each colour in turn, as mono maps. The picture has no direction, and only moves."""
    place, picture = move.place, maps.pop(PICTURE, None)
    if PICTURE in wanted and picture is None:
        raise InputError(f"{PICTURE} is moved, not computed anew: include it among the maps")
    targets = {}
    for name, output in wanted.items():
        if out is not None and name not in out:
            raise InputError(f"out has no array for {name!r}: it holds {', '.join(out)}")
        shape = (3, *move.geometry.size)
        targets[name] = (
            place.empty(shape, output.dtype)
            if out is None
            else place.writable(out[name], shape, output.dtype, f"out[{name!r}]")
        )
    mono = {name: DOFP[name] for name in wanted if name != PICTURE}
    for k in range(3 if mono else 0):
        planes, parts = ({n: array[k] for n, array in each.items()} for each in (maps, targets))
        _dofp(move, planes, mono, parts, min_signal)
    if PICTURE in wanted:
        move.run(_picture, (), {PICTURE: picture}, {PICTURE: COLOUR[PICTURE]}, targets)
    given = {name: place.give(target) for name, target in targets.items()}
    return handed_back(given, out, {"min_signal": min_signal}, move.nan_fill)


def _picture(mover: Mover, rgb: program.Array) -> Any:
    moved = np.array([clip(value, 0.0, 1.0) for value in mover.take(rgb)])
    return SimpleNamespace(rgb=mover.fill(moved, 0.0))


def _dofp(
    move: Move, maps: Maps, wanted: Mapping[str, Output], out: Maps | None, min_signal: float
) -> Maps:
    def have(*names: str) -> bool:
        return all(name in maps for name in names)

    inputs = {"saturated": maps.get("saturated"), "min_signal": min_signal}
    if have(*_CHANNELS):
        inputs |= {name: maps[name] for name in _CHANNELS}
    if have(*_STOKES):
        inputs |= {name: maps[name] for name in _STOKES}
    elif have(*_CHANNELS):
        if "saturated" not in maps:  # Channels keep their values where they were clipped.
            inputs["witness"] = next((maps[n] for n in _POLARIZATION if n in maps), None)
            if inputs["witness"] is None and set(wanted) & set(_POLARIZATION):
                raise InputError(
                    "the channels don't show where they were clipped: include saturated"
                )
    elif have("s0", "dolp", "aop"):  # Angles are never interpolated.
        given = {name: maps[name] for name in ("s0", "dolp", "aop")}
        linear = {name: move.place.empty(move.geometry.source) for name in ("s1", "s2")}
        outputs = dict.fromkeys(linear, Output())
        inputs |= compute(move.place, _linear, (), given, outputs, move.geometry.source, linear)
        inputs["s0"] = maps["s0"]
    else:
        raise InputError(
            f"maps of {', '.join(maps)} don't say enough to be transformed. Include "
            "s0, dolp and aop; or s0, s1 and s2; or i0, i45, i90 and i135; or mueller"
        )
    return move.run(_light, (), inputs, wanted, out)


def _linear(s0: program.Array, dolp: program.Array, aop: program.Array) -> Any:
    # Unpolarized light has no angle, and needs none.
    angle = where(is_nan(aop.here()) & (dolp.here() < 1e-5), 0.0, aop.here())
    cos, sin = cos_sin(angle * (1 / 180))
    polarized = s0.here() * dolp.here()
    return SimpleNamespace(s1=polarized * cos, s2=polarized * sin)


def _light(
    mover: Mover,
    min_signal: Value,
    saturated: program.Array | None = None,
    witness: program.Array | None = None,
    **planes: program.Array,
) -> LinearLight:
    vector: Any = None
    four: Any = None
    if "s0" in planes:
        values = np.array([mover.take(planes[name]) for name in _STOKES])
        vector = mover.fill(transforms.vectors(mover.t, values), np.array([1.0, 0.0, 0.0]))
    if "i0" in planes:
        turned = transforms.channels(mover.t, [mover.take(planes[name]) for name in _CHANNELS])
        four = mover.fill(np.array(turned), 0.5)
    vector = stokes(four) if vector is None else vector
    four = analysed(*vector) if four is None else four
    if witness is not None:
        unknown = is_nan(mover.fill(mover.take(witness), 0.0))
        vector = [vector[0], *where(unknown, NAN, np.array(vector[1:]))]
    return LinearLight(four, vector, mover.flag(saturated), min_signal)


def _specimen(
    cloude_filter: bool,
    mover: Mover,
    mueller: program.Array,
    intensity: program.Array | None = None,
    saturated: program.Array | None = None,
    **limits: Value,
) -> Specimen:
    matrix = transforms.mueller(mover.t, mover.take(mueller))
    matrix = mover.fill(matrix, np.eye(4))
    if mover.interpolates:
        matrix = np.frompyfunc(mark_boundary, 1, 1)(matrix)
    found = specimen(matrix, mover.flag(saturated), cloude_filter, **limits)
    if intensity is not None:
        found.intensity = mover.fill(mover.take(intensity), 1.0)
    return found
