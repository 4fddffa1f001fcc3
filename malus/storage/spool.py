"""Frames of maps that wait on disk until the last is there, and that outlive an interruption."""

import errno
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from malus.errors import FileError, InputError, MalusError


class Stack(NamedTuple):
    """One map of every frame, in C order in a file."""

    file: IO[bytes]
    frames: int | None
    """None is one frame, with no axis for it."""
    frame_shape: tuple[int, ...]
    dtype: np.dtype[Any]
    step: Callable[[], None] = lambda: None
    """Called for each frame that is read."""
    held: NDArray[Any] | None = None
    """A lone frame, in place of the file."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.frame_shape if self.frames is None else (self.frames, *self.frame_shape)

    def read(self, start: int, count: int) -> NDArray[Any]:
        if self.held is not None:
            self.step()
            return self.held[None]
        frames = np.zeros((count, *self.frame_shape), self.dtype)
        self.file.seek(start * frames[0].nbytes)
        self.file.readinto(frames.reshape(-1).view(np.uint8))  # type: ignore[attr-defined]
        for _ in range(count):
            self.step()
        return frames


class Spool:
    """A file for each map, and a journal with each frame's checksum and saturated pixels."""

    def __init__(self, folder: Path, stacks: Mapping[str, Stack], journal: IO[bytes]) -> None:
        self.folder, self.stacks, self._journal = folder, stacks, journal
        self.done = self.saturated = 0
        # After a power cut, the journal may tell of frames that never reached the disk.
        while len(entry := journal.read(16)) == 16:
            checksum, saturated = np.frombuffer(entry, np.uint64).tolist()
            if checksum != _checksum(self.read(self.done)):
                break
            self.done, self.saturated = self.done + 1, self.saturated + saturated

    def read(self, index: int) -> dict[str, NDArray[Any]]:
        return {name: stack.read(index, 1)[0] for name, stack in self.stacks.items()}

    def add(self, maps: Mapping[str, NDArray[Any]], saturated: int) -> None:
        """A lone frame's arrays are kept as they are: computing them again beats any disk."""
        maps = {name: np.ascontiguousarray(maps[name]) for name in self.stacks}
        for name, stack in self.stacks.items():
            if (shape := maps[name].shape) != stack.frame_shape:
                raise InputError(
                    f"{name} is {shape} in frame {self.done}, but {stack.frame_shape} in frame 0. "
                    "Give only files that are alike."
                )
        if all(stack.frames is None for stack in self.stacks.values()):
            self.stacks = {n: stack._replace(held=maps[n]) for n, stack in self.stacks.items()}
        else:
            self._write(maps, saturated)
        self.done, self.saturated = self.done + 1, self.saturated + saturated

    def _write(self, maps: Mapping[str, NDArray[Any]], saturated: int) -> None:
        for name, stack in self.stacks.items():
            stack.file.seek(self.done * maps[name].nbytes)
            stack.file.write(maps[name].data)
            stack.file.flush()
        self._journal.seek(16 * self.done)
        self._journal.write(np.array([_checksum(maps), saturated], np.uint64).data)
        self._journal.flush()


@contextmanager
def open_spool(
    beside: Path, job: str, like: Mapping[str, NDArray[Any]], frames: int | None
) -> Iterator[Spool]:
    """The spool of the job with this hexadecimal hash, in a hidden folder beside its result.

    It is removed once the block ends well, or by a mistake of the user's that needs a new job.
    """
    folder, finished = beside.with_name(f".{beside.name}.{job}.resume"), False
    spool = None
    try:
        for other in beside.parent.iterdir():
            ours = re.fullmatch(rf"\.{re.escape(beside.name)}\.[0-9a-f]+\.resume", other.name)
            if ours and other.name != folder.name:
                shutil.rmtree(other, ignore_errors=True)
        folder.mkdir(exist_ok=True)
        with ExitStack() as files:

            def part(name: str) -> IO[bytes]:
                (folder / name).touch()
                return files.enter_context((folder / name).open("r+b"))

            stacks = {n: Stack(part(n), frames, a.shape, a.dtype) for n, a in like.items()}
            spool = Spool(folder, stacks, part("journal"))
            needed = ((frames or 1) - spool.done) * sum(array.nbytes for array in like.values())
            if needed > (free := shutil.disk_usage(folder).free):
                raise OSError(
                    f"its maps need {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free. "
                    "Make room, or choose fewer --outputs or --frames"
                )
            yield spool
        finished = True
    except MalusError as error:
        finished = isinstance(error, FileError | InputError) and not _is_full(error.__cause__)
        raise
    except OSError as error:
        raise FileError(f"{beside}: can't be written: {error.strerror or error}") from error
    finally:
        if finished or frames is None or (spool and not spool.done):
            shutil.rmtree(folder, ignore_errors=True)


def _is_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno == errno.ENOSPC


def _checksum(maps: Mapping[str, NDArray[Any]]) -> int:
    """A plain sum, which is as fast as memory and notices blocks that were never written."""
    total = 1
    for array in maps.values():
        words = array.reshape(-1).view(f"u{min(array.itemsize, 4)}")
        total += int(words.sum(dtype=np.uint64))
    return total % 2**64
