"""Maps as a MATLAB file, in constant memory.

SciPy writes only arrays that it holds whole, and MATLAB stores the first axis, the frames, fastest.
"""

import math
import struct
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from malus.storage.spool import Stack

MAX_VERSION_5_BYTES = 2**31 - 1024
"""Of one array. Larger ones need version 7.3, which SciPy can't read."""
BLOCK_BYTES = 32 << 20

_TYPES = {  # MATLAB's name, its array class with flags, and its type of data
    "float64": ("double", 6, 9),
    "float32": ("single", 7, 7),
    "int8": ("int8", 8, 1),
    "uint8": ("uint8", 9, 2),
    "int16": ("int16", 10, 3),
    "uint16": ("uint16", 11, 4),
    "int32": ("int32", 12, 5),
    "uint32": ("uint32", 13, 6),
    "int64": ("int64", 14, 12),
    "uint64": ("uint64", 15, 13),
    "bool": ("logical", 9 | 0x200, 2),
}
_INT8, _INT32, _UINT32, _MATRIX = 1, 5, 6, 14


def write_mat(path: Path, stacks: Mapping[str, Stack], note: bytes) -> None:
    """The note goes into the text that the file begins with."""
    if max(map(_nbytes, stacks.values())) > MAX_VERSION_5_BYTES:
        _write_hdf5(path, stacks, note)
        return
    with path.open("wb") as file:
        file.write(_header("5.0", 0x100, note))
        for name, stack in stacks.items():
            _write_array(file, name, stack, path.parent)


def _header(version: str, code: int, note: bytes) -> bytes:
    text = (f"MATLAB {version} MAT-file, written by Malus ".encode() + note).ljust(116)
    return text + bytes(8) + struct.pack("<H", code) + b"IM"


def _write_array(file: IO[bytes], name: str, stack: Stack, scratch: Path) -> None:
    def element(kind: int, data: bytes) -> bytes:
        return struct.pack("<II", kind, len(data)) + data + bytes(-len(data) % 8)

    (_, flags, kind), size = _TYPES[stack.dtype.name], _nbytes(stack)
    head = element(_UINT32, struct.pack("<II", flags, 0))
    head += element(_INT32, np.array(stack.shape, "<i4").tobytes()) + element(_INT8, name.encode())
    head += struct.pack("<II", kind, size)
    file.write(struct.pack("<II", _MATRIX, len(head) + size + -size % 8) + head)
    for block in _reversed_axes(stack, scratch):
        file.write(block.data)
    file.write(bytes(-size % 8))


def _write_hdf5(path: Path, stacks: Mapping[str, Stack], note: bytes) -> None:
    import h5py

    with h5py.File(path, "w", libver="earliest", userblock_size=512) as file:
        for name, stack in stacks.items():
            frame = stack.frame_shape[::-1]
            dtype = np.uint8 if stack.dtype == bool else stack.dtype
            chunks = (*frame, 1) if stack.frames else None
            data = file.create_dataset(name, stack.shape[::-1], dtype, chunks=chunks)
            data.attrs["MATLAB_class"] = np.bytes_(_TYPES[stack.dtype.name][0])
            if stack.dtype == bool:
                data.attrs["MATLAB_int_decode"] = np.int32(1)
            for index in range(stack.frames or 1):
                data[np.s_[..., index] if stack.frames else ...] = stack.read(index, 1)[0].T
    with path.open("r+b") as start:
        start.write(_header("7.3", 0x200, note))


def _reversed_axes(stack: Stack, scratch: Path) -> Iterator[NDArray[Any]]:
    """The stack in MATLAB's order: bundles of frames are turned, then merged a strip at a time."""
    frames, values, size = stack.frames or 1, math.prod(stack.frame_shape), stack.dtype.itemsize
    per_bundle = max(BLOCK_BYTES // (values * size), 1)
    bundles = [(at, min(per_bundle, frames - at)) for at in range(0, frames, per_bundle)]
    with tempfile.TemporaryFile(dir=scratch) as turned:
        for start, count in bundles:
            turned.write(np.ascontiguousarray(stack.read(start, count).T).data)
        per_strip = max(BLOCK_BYTES // (frames * size), 1)
        for first in range(0, values, per_strip):
            strip = np.empty((min(per_strip, values - first), frames), stack.dtype)
            for start, count in bundles:
                turned.seek((start * values + first * count) * size)
                piece = np.frombuffer(turned.read(len(strip) * count * size), stack.dtype)
                strip[:, start : start + count] = piece.reshape(-1, count)
            yield strip


def _nbytes(stack: Stack) -> int:
    return math.prod(stack.shape) * stack.dtype.itemsize
