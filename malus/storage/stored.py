"""An array in a file, known by its header until part of it is asked for, and the limits on size."""

import errno
import io
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from malus.errors import FileError, MalusError

MAX_PIXELS = 100_000_000
"""In one image."""
MAX_BYTES = 2 * 2**30
"""In anything that is decoded in one piece."""

_LONGEST_NPY_HEADER = 10_000

Key = tuple[int | slice, ...]


class DamagedFileError(FileError):
    """A file that its decoder gave up on."""


@dataclass(frozen=True)
class StoredArray:
    """Holds no open file, so there is nothing to close."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fetch: Callable[[Key], NDArray[Any]]
    variable: str | None = None
    """Its name, in a file that can hold several."""
    last_axes: str = ""
    """As many of the last axes as the format itself names, in the letters of `--axes`."""

    def __str__(self) -> str:
        return f"{self.path} ({self.variable})" if self.variable else str(self.path)

    def read(self, key: Key = ()) -> NDArray[Any]:
        """Decode `array[key]`, in the machine's byte order."""
        if self.dtype.kind not in "uif":
            raise FileError(f"{self}: holds {self.dtype} values. Give integers or floats.")
        if 0 in self.shape:
            raise FileError(f"{self}: is empty: its shape is {self.shape}.")
        with reading(self.path):
            _check_bytes(self, np.broadcast_to(False, self.shape)[key].shape, self.dtype)
            part = self.fetch(key)
        return part.astype(part.dtype.newbyteorder("="), copy=False)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file in whatever goes wrong. On a damaged one, decoders raise errors of any type."""
    try:
        check_not_empty(path)
        yield
    except MalusError:
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
            raise FileError(f"{path}: there is not enough memory to read it.") from error
        if isinstance(error, OSError) and error.filename:
            raise FileError(f"{path}: can't be read: {error.strerror}") from error
        raise DamagedFileError(
            f"{path}: is cut short, damaged or of another format ({error}). Save or copy it again."
        ) from error


def check_not_empty(path: Path) -> None:
    if path.is_file() and path.stat().st_size == 0:
        raise FileError(f"{path}: is empty (0 bytes). Save or copy it again.")


def check_pixels(where: object, height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise FileError(
            f"{where}: {height}x{width} pixels is over the limit of {MAX_PIXELS // 10**6} "
            "megapixels. Crop it."
        )


def _check_bytes(where: object, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if math.prod(shape) * dtype.itemsize > MAX_BYTES:
        raise FileError(
            f"{where}: {shape} values of {dtype} are over the limit of {MAX_BYTES // 2**30} GiB "
            "for one read. Crop it, or split it into several files."
        )


def mapped(
    path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any], fortran: bool = False
) -> Callable[[Key], NDArray[Any]]:
    """Fetch from uncompressed data, touching only the part that is asked for."""
    missing = offset + math.prod(shape) * dtype.itemsize - path.stat().st_size
    if missing > 0 and not dtype.hasobject:
        raise ValueError(f"{missing} bytes are missing")
    return lambda key: np.array(
        np.memmap(path, dtype, "r", offset, shape, "F" if fortran else "C")[key]
    )


def in_one_piece(
    path: Path, shape: tuple[int, ...], dtype: np.dtype[Any], load: Callable[[], NDArray[Any]]
) -> Callable[[Key], NDArray[Any]]:
    """Fetch from data that can only be decoded whole, and keep it if just a part is asked for."""
    kept = cache(load)

    def fetch(key: Key) -> NDArray[Any]:
        _check_bytes(path, shape, dtype)
        return np.array(kept()[key]) if key else load()

    return fetch


def npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether the order is Fortran's, and the type. Leaves `file` at the data."""
    # NumPy reads a header of up to 4 GiB before it finds that too long.
    start = io.BytesIO(file.read(_LONGEST_NPY_HEADER))
    old = np.lib.format.read_magic(start) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
    shape, fortran, dtype = read(start)
    if min(shape, default=0) < 0:
        raise ValueError(f"its shape is {shape}")
    file.seek(start.tell())
    return shape, fortran, dtype
