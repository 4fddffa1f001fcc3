"""Raw images as cameras' programs save them. The format is told by content, not by ending."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from malus.errors import FileError
from malus.storage.listing import list_files
from malus.storage.pixels import ADVICE, saturation_of, to_grey
from malus.storage.stored import Key, StoredArray, check_pixels, mapped, npy_header, reading

__all__ = ["RawImage", "list_files", "open_image", "read_image"]

# libpng's remarks on colour profiles would otherwise reach stderr.
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class RawImage:
    pixels: NDArray[Any]
    """(H, W), in the machine's byte order."""
    saturation: float | None
    """The value from which a pixel is clipped."""


def read_image(path: str | Path) -> RawImage:
    """Read one grey image from a PNG, TIFF, BMP or NPY file."""
    stored = open_image(Path(path))[0]
    if len(stored.shape) != 2:
        raise FileError(f"{stored}: has the shape {stored.shape}, where one image is needed.")
    check_pixels(stored, *stored.shape)
    pixels = np.ascontiguousarray(stored.read())
    return RawImage(pixels, saturation_of(pixels))


def open_image(path: Path) -> list[StoredArray]:
    """What a PNG, TIFF, BMP or NPY file holds, from its header."""
    with reading(path):
        if path.exists() and not path.is_file():
            raise FileError(f"{path}: is a folder or a device, where a file is needed.")
        with path.open("rb") as file:
            start = file.read(32)
        if start.startswith(b"\x89PNG\r\n\x1a\n"):
            return [_open_png(path, start)]
        if start.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
            from malus.storage.tiff import open_tiff

            return open_tiff(path)
        if start.startswith(b"BM"):
            return [_open_bmp(path, start)]
        if start.startswith(b"\x93NUMPY"):
            return [_open_npy(path)]
    if start.startswith(b"\xff\xd8\xff"):
        raise FileError(f"{path}: is a JPEG, whose compression mixes the pixels. {ADVICE}")
    raise FileError(f"{path}: is not a PNG, TIFF, BMP or NPY file. {ADVICE}")


def _open_png(path: Path, start: bytes) -> StoredArray:
    # Pillow would cut 16-bit RGB to 8 bits, and OpenCV prints its errors.
    from imagecodecs import png_decode

    width, height = np.frombuffer(start, ">u4", count=2, offset=16).tolist()
    check_pixels(path, height, width)

    def fetch(key: Key) -> NDArray[Any]:
        content = path.read_bytes()
        if _is_animated(content):
            raise FileError(
                f"{path}: is an animation. Save a file for each frame, or a TIFF stack."
            )
        return to_grey(path, np.atleast_3d(png_decode(content)))[key]

    dtype = np.dtype(np.uint16 if start[24] == 16 else np.uint8)
    return StoredArray(path, (height, width), dtype, fetch, last_axes="yx")


def _is_animated(png: bytes) -> bool:
    """The decoder would give only the first frame."""
    at = 8
    while (kind := png[at + 4 : at + 8]) not in (b"acTL", b"IDAT", b""):
        at += 12 + int.from_bytes(png[at : at + 4])
    return kind == b"acTL"


def _open_bmp(path: Path, start: bytes) -> StoredArray:
    from PIL.BmpImagePlugin import BmpImageFile

    with BmpImageFile(path) as header:
        width, height = header.size
        if header.mode == "RGB" and start[28:30] == b"\x10\0":
            raise FileError(f"{path}: is a 16-bit colour BMP, which keeps 5 bits of grey. {ADVICE}")
    check_pixels(path, height, width)

    def fetch(key: Key) -> NDArray[Any]:
        with BmpImageFile(path) as image:
            samples = np.array(image if image.mode == "L" else image.convert("RGB"))
        return to_grey(path, np.atleast_3d(samples))[key]

    return StoredArray(path, (height, width), np.dtype(np.uint8), fetch, last_axes="yx")


def _open_npy(path: Path) -> StoredArray:
    with path.open("rb") as file:
        shape, fortran, dtype = npy_header(file)
        fetch = mapped(path, file.tell(), shape, dtype, fortran)
    stored = StoredArray(path, shape, dtype, fetch)
    if len(shape) == 3 and shape[2] in (3, 4) and min(shape[:2]) > 4 and dtype.kind == "u":
        return StoredArray(path, shape[:2], dtype, lambda key: to_grey(path, stored.read())[key])
    return stored
