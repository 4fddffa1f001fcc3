"""Writing maps, in the format that the file's ending names."""

import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from malus.errors import FileError, InputError, unknown
from malus.storage import atomic
from malus.storage.atomic import atomic_write
from malus.storage.mat import write_mat
from malus.storage.spool import Spool, Stack
from malus.storage.style import AddFrame, MapStyle

__all__ = ["MapStyle", "MapWriter", "check_destination", "copy_maps", "says_colour", "write_maps"]

FILM_FPS = 10.0
"""For frames that came with no rate."""

_COLOUR_NOTE = b"(red, green and blue planes)"
"""In a .npz or .mat, since one colour frame has the shape of three mono ones."""

Maps = Mapping[str, NDArray[Any]]
Styles = Mapping[str, MapStyle]
_Format = Callable[[Path, Styles, Maps, int | None], AbstractContextManager[AddFrame]]


class MapWriter:
    """Takes frames of maps, one after another."""

    def __init__(
        self, path: Path, styles: Styles, frames: int, start: Callable[[Maps], AddFrame]
    ) -> None:
        self._path, self._styles, self._frames, self._start = path, styles, frames, start
        self._layout: dict[str, str] = {}
        self.added = 0

    def add(self, maps: Maps) -> None:
        """Write one frame. Its arrays may be reused as soon as this returns."""
        if missing := [name for name in self._styles if name not in maps]:
            raise InputError(f"{self._path}: frame {self.added} has no {', '.join(missing)}.")
        if self.added == self._frames:
            raise InputError(f"{self._path}: was opened for only {self._frames} frame(s).")
        maps = {name: np.ascontiguousarray(maps[name]) for name in self._styles}
        layout = {name: f"{array.shape} {array.dtype}" for name, array in maps.items()}
        if not self.added:
            self._layout, self._write = layout, self._start(maps)
        for name, first in self._layout.items():
            if layout[name] != first:
                raise InputError(
                    f"{self._path}: {name} is {layout[name]} in frame {self.added}, "
                    f"but {first} in frame 0."
                )
        self._write(maps)
        self.added += 1


@contextmanager
def write_maps(
    path: str | Path,
    names_to_style: Styles,
    *,
    frames: int | None,
    overwrite: bool = False,
    fps: float | None = None,
) -> Iterator[MapWriter]:
    """Write the named maps of `frames` frames. None is one frame, stored with no frame axis.

    The file appears only once the block has ended well, with every frame added.
    """
    path = Path(path)
    form = _format_of(path, frames, fps)
    count = 1 if frames is None else frames
    if count < 1 or not names_to_style:
        raise InputError(f"{path}: there are no maps to write.")
    with atomic_write(path, overwrite) as temporary, ExitStack() as stack:

        def start(first: Maps) -> AddFrame:
            return stack.enter_context(form(temporary, names_to_style, first, frames))

        writer = MapWriter(path, names_to_style, count, start)
        yield writer
        if writer.added != count:
            raise InputError(f"{path}: not written, as {writer.added} of {count} frames came.")


def check_destination(path: Path, frames: int | None, overwrite: bool) -> None:
    _format_of(path, frames)
    atomic.check_destination(path, overwrite)


def copy_maps(
    paths: Sequence[Path],
    styles: Styles,
    spool: Spool,
    *,
    overwrite: bool,
    fps: float | None,
    step: Callable[[], None],
) -> None:
    """Write a spool's frames to each path. The files appear once all are written.

    `step` is called for each map of each frame of each file.
    """
    stacks = {name: stack._replace(step=step) for name, stack in spool.stacks.items()}
    frames = next(iter(stacks.values())).frames
    with ExitStack() as stack:
        for path in paths:
            # In the spool's folder, what a kill leaves half written is cleared up with it.
            scratch = spool.folder if path.parent == spool.folder.parent else None
            temporary = stack.enter_context(atomic_write(path, overwrite, scratch))
            if save := _WHOLE_ARRAYS.get(path.suffix.lower()):
                save(temporary, stacks, _note(styles))
                continue
            with _format_of(path, frames, fps)(temporary, styles, spool.read(0), frames) as add:
                for index in range(frames or 1):
                    add({name: each.read(index, 1)[0] for name, each in stacks.items()})


def _format_of(path: Path, frames: int | None, fps: float | None = None) -> _Format:
    match path.suffix.lower():
        case ".npz" | ".mat":
            return _write_whole_arrays
        case ".tif" | ".tiff":
            from malus.storage.ome import write_ome

            return write_ome
        case ".mp4":
            from malus.storage.movie import write_movie

            return lambda path, styles, first, _: write_movie(path, styles, first, fps or FILM_FPS)
        case ".png" if frames and frames > 1:
            raise FileError(
                f"{path}: a picture shows one frame, and there are {frames}. "
                "Choose one with --frames, or write .npz, .mat, .ome.tif or .mp4."
            )
        case ".png":
            return _write_png
    endings = (".npz", ".mat", ".ome.tif", ".mp4", ".png")
    raise FileError(f"{path}: {unknown('ending', path.suffix, endings)}")


def _note(styles: Styles) -> bytes:
    return _COLOUR_NOTE if any(style.coloured for style in styles.values()) else b""


def says_colour(path: Path) -> bool:
    """Whether Malus wrote this .npz or .mat from a colour sensor."""
    if path.suffix.lower() == ".npz":
        with zipfile.ZipFile(path) as archive:
            return archive.comment == _COLOUR_NOTE
    with path.open("rb") as file:
        return _COLOUR_NOTE in file.read(116)


def _write_npz(path: Path, stacks: Mapping[str, Stack], note: bytes) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = note
        for name, stack in stacks.items():
            header = {"descr": stack.dtype.str, "fortran_order": False, "shape": stack.shape}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                for index in range(stack.frames or 1):
                    member.write(stack.read(index, 1).reshape(-1).view(np.uint8).data)


_WHOLE_ARRAYS = {".npz": _write_npz, ".mat": write_mat}
"""Formats that take one map after another, so that frames have to wait on disk for the last."""


@contextmanager
def _write_whole_arrays(
    path: Path, styles: Styles, first: Maps, frames: int | None
) -> Iterator[AddFrame]:
    with ExitStack() as files:
        stacks = {}
        for name, array in first.items():
            file = files.enter_context(tempfile.TemporaryFile(dir=path.parent))
            stacks[name] = Stack(file, frames, array.shape, array.dtype)

        def add(maps: Maps) -> None:
            for name, array in maps.items():
                stacks[name].file.write(array.data)

        yield add
        _WHOLE_ARRAYS[path.suffix.lower()](path, stacks, _note(styles))


@contextmanager
def _write_png(path: Path, styles: Styles, first: Maps, frames: int | None) -> Iterator[AddFrame]:
    from malus.storage.sheet import draw_sheet

    yield lambda maps: draw_sheet(maps, styles).savefig(path, format="png")
