"""What one file or run of images holds, and the dark and calibration that go with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from malus.errors import FileError, unknown
from malus.storage import lab
from malus.storage.cod import cod_saturation, open_cod, read_cod
from malus.storage.containers import open_arrays, stack
from malus.storage.frames import Frames, States, arrange
from malus.storage.listing import list_files
from malus.storage.matrices import Matrices, from_arrays, json_in, read_matrices
from malus.storage.options import Kind, ReadOptions
from malus.storage.pixels import saturation_of
from malus.storage.stored import StoredArray

RAW = "raw"
"""A recording's frames in an export. They need its settings, so this implies no kind."""
_OWN_MATRICES = ("mueller", "mueller_normalized", "mueller_filtered")
"""Where a file has several, the first is read."""
_KIND_OF_VARIABLE: dict[str | None, Kind] = {
    **dict.fromkeys((*_OWN_MATRICES, "M", "MM", "nM"), "mueller"),
    **dict.fromkeys(("B", "intensities", "INTENSITE"), "intensities"),
    "mosaic": "mosaic",
}
_FEWEST_STATES = 16


@dataclass(frozen=True)
class Measurements:
    kind: Kind
    frames: Frames
    saturation: Callable[[NDArray[Any]], float | None] = saturation_of
    dark: Callable[[], NDArray[Any]] | None = None
    matrices: Callable[[], Matrices] | None = None
    matrices_from: Path | None = None
    wavelength: int | None = None


def open_file(path: Path, options: ReadOptions) -> Measurements:
    if path.suffix.lower() == ".cod":
        return _open_cod(path, options)
    arrays = open_arrays(path)
    by_name = {array.variable: array for array in arrays}
    stored = _choose(path, arrays, options)
    kind = _kind_of(stored, options)
    matrices = None
    if kind == "intensities" and {"A", "W"} <= by_name.keys():
        matrices = cache(lambda: from_arrays(path, arrays, options))
    frames = _frames(stored, kind, options, matrices)
    darks = [array for array in arrays if _is_dark(array) and array is not stored]
    dark = None
    if kind != "mueller" and darks:
        dark = cache(lambda: _mean(darks[0], frames.states, options))
    return Measurements(kind, frames, saturation_of, dark, matrices, path if matrices else None)


def open_run(files: Sequence[Path], options: ReadOptions) -> Measurements:
    """Images that are the states of a measurement, or the elements of a Mueller matrix."""
    stored = stack(files)
    kind = _kind_of(stored, options)
    return Measurements(kind, _frames(stored, kind, options, None))


def read_dark(path: str | Path, options: ReadOptions) -> NDArray[Any]:
    """The mean of the dark frames at `path`, as float32: (H, W), or an image for each state."""
    path = Path(path)
    noise = lab.find(path, "Bruit", options.wavelength) if path.is_dir() else None
    files = list_files([noise or path])
    if files[0].suffix.lower() == ".cod" and len(files) == 1:
        return read_cod(files[0], options.size)
    if len(files) > 1:
        stored = stack(files)
    else:
        arrays = open_arrays(files[0])
        named = [*filter(_is_dark, arrays), *(a for a in arrays if a.variable == options.variable)]
        if not named and len(arrays) != 1:
            raise FileError(f"{files[0]}: has no array named dark. Rename it, or save it alone.")
        stored = (named or arrays)[0]
    grid = options.kind == "intensities" or len(stored.shape) > 3
    return _mean(stored, options.states or ((4, 4) if grid else ()), options)


def _is_dark(array: StoredArray) -> bool:
    return (array.variable or "").lower() in ("dark", "bruit")


def _mean(dark: StoredArray, states: States, options: ReadOptions) -> NDArray[Any]:
    # The dark is stored like the measurement, perhaps less its axes of frames and states.
    shorter = [(options.axes or "").translate(str.maketrans("", "", x)) for x in ("", "t", "tagn")]
    axes = next((a for a in shorter if len(a) == len(dark.shape) and not dark.last_axes), None)
    frames = arrange(dark, [states, ()], axes, options.order, repeats=True)
    total = np.zeros(frames.shape)
    for index in range(len(frames)):
        total += frames.read(index)
    return (total / len(frames)).astype(np.float32)


def _open_cod(path: Path, options: ReadOptions) -> Measurements:
    stored = open_cod(path, options.size)
    wavelength, role = lab.parse_name(path)
    if len(stored.shape) == 2 and options.kind != "mosaic":
        raise FileError(f"{path}: is a single map, not a measurement. Give an _Intensite.cod.")
    if role in ("bruit", "a", "w") and not options.stated_kind:
        raise FileError(f"{path}: is a dark or a calibration. Give the scan's folder instead.")
    scan = role in lab.INTENSITY_ROLES
    if role:  # A lab's name such as 550_MM.cod speaks against assuming intensities.
        options = options.model_copy(update={"kind": options.stated_kind})
    kind = options.kind or ("intensities" if scan else _kind_of(stored, options))
    frames = _frames(stored, kind, options, None)
    if kind != "intensities" or not scan:
        return Measurements(kind, frames, cod_saturation)
    own = options.model_copy(update={"size": stored.shape[-2:], "wavelength": wavelength})
    noise = lab.beside(path, "Bruit")
    source = lab.calibration_of(path) or json_in(path.parent, wavelength)
    dark = cache(lambda: read_cod(noise, own.size)) if noise else None
    matrices = cache(lambda: read_matrices(source, own)) if source else None
    return Measurements(kind, frames, cod_saturation, dark, matrices, source, wavelength)


def _choose(path: Path, arrays: list[StoredArray], options: ReadOptions) -> StoredArray:
    by_name = {array.variable: array for array in arrays}
    names = [name for name in by_name if name]
    if None in by_name:
        return by_name[None]
    if options.variable:
        if options.variable not in by_name:
            raise FileError(f"{path}: {unknown('variable', options.variable, names)}")
        return by_name[options.variable]
    for name in [name for name in _OWN_MATRICES if name in by_name][1:]:
        del by_name[name]
    images = [
        array
        for name, array in by_name.items()
        if name not in ("A", "W") and not _is_dark(array)
        if sum(length > 1 for length in array.shape) > 1
    ]
    kinds = [options.kind] if options.kind else _KIND_OF_VARIABLE.values()
    known = [array for array in images if _KIND_OF_VARIABLE.get(array.variable) in kinds]
    if len(known or images) != 1:
        raise FileError(
            f"{path}: holds {', '.join(names) or 'no plain array of numbers'}. "
            "Name the mosaic, intensities or Mueller matrices with --variable."
        )
    return (known or images)[0]


def _kind_of(stored: StoredArray, options: ReadOptions) -> Kind:
    if kind := options.stated_kind or _KIND_OF_VARIABLE.get(stored.variable):
        return kind
    if stored.variable == RAW:
        raise FileError(
            f"{stored}: raw frames lack the dark level, layout and calibration of their recording. "
            "Give the recording itself; or give --kind, with --dark and the other settings."
        )
    if options.kind or options.states:
        return options.kind or "intensities"
    axes = options.axes or stored.last_axes
    few_pages = axes == "yx" and len(stored.shape) == 3 and stored.shape[0] < _FEWEST_STATES
    if not stored.variable and (len(stored.shape) == 2 or set(axes) == set("tyx") or few_pages):
        return "mosaic"
    raise FileError(
        f"{stored}: its shape {stored.shape} doesn't tell what it holds. Give --kind mosaic (a "
        "polarization camera's frames), --kind intensities (B) or --kind mueller (M)."
    )


def _frames(
    stored: StoredArray, kind: Kind, options: ReadOptions, matrices: Callable[[], Matrices] | None
) -> Frames:
    choices: list[States] = [options.states or (4, 4)]
    if kind != "intensities":
        choices = [(4, 4) if kind == "mueller" else ()]
    elif not options.states and matrices:
        a, w = matrices()
        choices = [(len(a), w.shape[1])] + [(len(a),)] * (len(a) == w.shape[1])
    elif not options.states and options.axes and "a" in options.axes:
        lengths = dict(zip(options.axes, stored.shape, strict=False))
        choices = [(lengths.get("a", 4), lengths.get("g", 4))]
    # Without the number of states, 64 images could be one measurement or four.
    repeats = kind == "mueller" or bool(options.states)
    return arrange(stored, choices, options.axes, options.order, repeats=repeats)
