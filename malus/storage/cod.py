"""`.cod` files: little-endian float32 with 16 values a pixel, or one."""

import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from malus.errors import FileError
from malus.storage.stored import Key, StoredArray, mapped, reading

Size = tuple[int, int]

_USUAL_SIZES = ((388, 516), (600, 800), (768, 1024), (384, 512), (384, 1024), (128, 128))
_HEADER_BYTES = 560
_FLOAT = np.dtype("<f4")


def read_cod(path: str | Path, size: Size | None = None) -> NDArray[Any]:
    """Read (4, 4, H, W) matrices or an (H, W) map. `size` is (H, W), where it can't be told."""
    return np.ascontiguousarray(open_cod(Path(path), size).read())


def open_cod(path: Path, size: Size | None) -> StoredArray:
    with reading(path):
        length = path.stat().st_size
        stated = _size_in_header(path, length)
        if size and stated and tuple(size) != stated:
            raise FileError(
                f"{path}: its header says {stated[0]}x{stated[1]} pixels, not {size[0]}x{size[1]}. "
                "Check --size, and that the files belong together."
            )
        known = stated or size
        for height, width in [known] if known else _USUAL_SIZES:
            if length == 4 * height * width:
                fetch = mapped(path, 0, (height, width), _FLOAT)
                return StoredArray(path, (height, width), _FLOAT, fetch, last_axes="yx")
            if length - 64 * height * width in (0, _HEADER_BYTES):
                return _matrices(path, height, width, length - 64 * height * width)
    raise FileError(
        f"{path}: its {length} bytes fit "
        + (f"no .cod of {size[0]}x{size[1]} pixels" if size else "no usual size of image")
        + ". If the file is whole, give its --size as HEIGHTxWIDTH."
    )


def cod_saturation(intensities: NDArray[Any]) -> float:
    """The cameras that write these files clip at 65530, or at 14 bits."""
    return 16383.0 if np.fmax.reduce(intensities, axis=None) in (16383, 16384) else 65530.0


def _size_in_header(path: Path, length: int) -> Size | None:
    """The instrument's fifth and sixth words are the width and the height."""
    if length <= _HEADER_BYTES:
        return None
    with path.open("rb") as file:
        width, height = struct.unpack("<16xII", file.read(24))
    return (height, width) if length == _HEADER_BYTES + 64 * height * width else None


def _matrices(path: Path, height: int, width: int, header: int) -> StoredArray:
    # Matrices are stored a column at a time, and so are the instrument's images.
    stored, axes = ((width, height), (3, 2, 1, 0)) if header else ((height, width), (3, 2, 0, 1))
    whole = mapped(path, header, (*stored, 4, 4), _FLOAT)

    def fetch(key: Key) -> NDArray[Any]:
        return whole(()).transpose(axes)[key]

    return StoredArray(path, (4, 4, height, width), _FLOAT, fetch, last_axes="agyx")
