"""One reader for whatever `malus process` and the file source are given."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from malus.errors import FileError, InputError
from malus.storage import lab
from malus.storage.cod import open_cod, read_cod
from malus.storage.containers import check_alike, open_arrays
from malus.storage.listing import expand, list_files
from malus.storage.matrices import Matrices, read_matrices
from malus.storage.measurements import Measurements, open_file, open_run, read_dark
from malus.storage.mosaic import check_raw
from malus.storage.options import Kind, ReadOptions
from malus.storage.stored import DamagedFileError, StoredArray

__all__ = [
    "Inputs",
    "Item",
    "ReadOptions",
    "describe_file",
    "open_inputs",
    "read_cod",
    "read_dark",
    "read_matrices",
]


@dataclass(frozen=True)
class Item:
    """One frame. Its arrays may be shared with other items: don't change them."""

    name: str
    data: NDArray[Any]
    """C-contiguous, in the stored type, with the dark level still in it."""
    saturation: float | None
    dark: NDArray[Any] | None = None
    matrices: Matrices | None = None
    matrices_from: str | None = None

    def corrected_like(self, other: "Item") -> bool:
        """Whether the two came with the same dark and the same calibration."""
        ours, theirs = ((item.dark, *(item.matrices or (None, None))) for item in (self, other))
        return all(
            a is b or (a is not None and b is not None and np.array_equal(a, b, equal_nan=True))
            for a, b in zip(ours, theirs, strict=True)
        )


class Inputs:
    """Frames, decoded when asked for, by one thread at a time. There is nothing to close."""

    def __init__(
        self, files: list[Path], openers: Sequence[Callable[[], Measurements]], options: ReadOptions
    ) -> None:
        self.files = files
        # Only the file in use stays opened, since it may keep what it has decoded.
        self._openers = openers
        first = openers[0]()
        self._opened = 0, first
        self.kind: Kind = first.kind
        self.shape = first.frames.shape
        self.dtype: np.dtype[Any] = first.frames.stored.dtype.newbyteorder("=")
        self._model = _one_frame(first)
        parts = map(self._open, range(len(openers)))
        counts, used = zip(*((len(p.frames), p.matrices_from) for p in parts), strict=True)
        self._starts = [0, *accumulate(counts)]
        self.calibrations = [path for path in dict.fromkeys(used) if path]
        self._check_raw = self.kind == "mosaic" and options.kind is None
        self.options = options.model_copy(
            update={
                "size": self.shape[-2:],
                "states": self.shape[:-2] if self.kind == "intensities" else None,
                "wavelength": first.wavelength or options.wavelength,
            }
        )
        """With what the files settled, for `read_matrices` and `read_dark`."""

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Item]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Item:
        index = range(len(self))[index]
        return self._read(index) if index else self._first

    @cached_property
    def _first(self) -> Item:
        """Every job reads it twice, as it also tells how to process the others."""
        return self._read(0)

    def _read(self, index: int) -> Item:
        number = bisect_right(self._starts, index) - 1
        part, within = self._open(number), index - self._starts[number]
        name, data = part.frames.name(within), part.frames.read(within)
        if self._check_raw and within == 0:
            check_raw(name, data, first=index == 0)
        dark = part.dark() if part.dark else None
        if dark is not None and dark.shape not in (self.shape, self.shape[-2:]):
            raise FileError(f"{name}: is {self.shape}, but its dark is {dark.shape}. Replace that.")
        return Item(
            name,
            data,
            None if self.kind == "mueller" else part.saturation(data),
            dark,
            part.matrices() if part.matrices else None,
            str(part.matrices_from) if part.matrices_from else None,
        )

    def _open(self, number: int) -> Measurements:
        if self._opened[0] != number:
            part = self._openers[number]()
            if part.kind != self.kind:
                raise FileError(
                    f"{part.frames.stored}: is of the kind {part.kind}, but {self._model} is of "
                    f"the kind {self.kind}. Give only files that are alike."
                )
            check_alike(self._model, _one_frame(part))
            self._opened = number, part
        return self._opened[1]


def _one_frame(part: Measurements) -> StoredArray:
    return replace(part.frames.stored, shape=part.frames.shape)


def open_inputs(inputs: Sequence[str | Path], options: ReadOptions) -> Inputs:
    """Open files, folders and patterns. Every header is checked now, and pixels are read later."""
    files: list[Path] = []
    for path in expand(inputs):
        scan = lab.find(path, "Intensite", options.wavelength) if path.is_dir() else None
        files += [scan] if scan else list_files([path])
    if not files:
        raise InputError("there are no inputs. Give a file, a folder or a pattern.")
    mosaics = options.kind == "mosaic" or not (options.kind or options.states or options.order)
    if mosaics and not options.kind and _named_by_angles(files):
        raise FileError(
            f"{files[0].parent}: the files are named by angles, like one measurement's frames. "
            "If they are, give --kind intensities and --states; if each is a mosaic, --kind mosaic."
        )
    if mosaics or not _is_image(files[0]):
        return Inputs(files, [partial(open_file, file, options) for file in files], options)
    # Counting each folder by itself keeps a missing image from shifting the next measurement.
    runs = [list(run) for _, run in groupby(files, lambda file: file.parent)]
    if len(runs) == len(files):
        runs = [files]
    return Inputs(files, [partial(open_run, run, options) for run in runs], options)


def _named_by_angles(files: list[Path]) -> bool:
    """Such as 0, 45, 90 and 135, or a whole grid of <generator>_<analyser>."""
    stems = [file.stem for file in files]
    if sorted(stems) == ["0", "135", "45", "90"]:
        return True
    pairs = [re.fullmatch(r"(-?[\d.]+)_(-?[\d.]+)", stem) for stem in stems]
    counts = [len({pair[arm] for pair in pairs if pair}) for arm in (1, 2)]
    return all(pairs) and min(counts) >= 4 and counts[0] * counts[1] == len(stems)


def _is_image(path: Path) -> bool:
    container = path.suffix.lower() in (".cod", ".npz", ".mat")
    return not container and len(open_arrays(path)[0].shape) == 2


def describe_file(path: str | Path, options: ReadOptions | None = None) -> dict[str, str]:
    """What a file or folder holds, and how it would be read or why it wouldn't."""
    path, options = Path(path), options or ReadOptions()
    ending = path.suffix.lower()
    find = partial(lab.find, path, wavelength=options.wavelength)
    if ending == ".json" or (path.is_dir() and find("A") and not find("Intensite")):
        a, w = read_matrices(path, options)
        return {"kind": "calibration", "A": str(a.shape), "W": str(w.shape)}
    facts = {}
    if not path.is_dir():
        arrays = [open_cod(path, options.size)] if ending == ".cod" else open_arrays(path)
        for array in arrays:
            facts[f"array {array.variable or ''}".strip()] = f"{array.shape} {array.dtype.name}"
    try:
        inputs = open_inputs([path], options)
        first = inputs[0]
    except DamagedFileError:
        raise
    except FileError as error:
        return facts | {"as an input": str(error).removeprefix(f"{path}: ")}
    found = {
        "kind": inputs.kind,
        "frames": len(inputs),
        "frame": f"{inputs.shape} {inputs.dtype.name}",
        "saturation": first.saturation and f"{first.saturation:.0f}",
        "dark": first.dark is not None and first.dark.shape,
        "calibration": first.matrices_from,
    }
    return facts | {key: str(value) for key, value in found.items() if value}
