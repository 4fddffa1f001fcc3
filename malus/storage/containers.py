"""The arrays in a file of any format, or in a run of images."""

import math
import struct
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from malus.errors import FileError
from malus.storage import hdf5
from malus.storage.images import open_image, read_image
from malus.storage.stored import Key, StoredArray, in_one_piece, mapped, npy_header, reading

_MATLAB_TYPES = {"double": "f8", "single": "f4", "logical": "?"} | {
    f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def open_arrays(path: Path) -> list[StoredArray]:
    """Everything that a file holds, from its headers."""
    with reading(path):
        match path.suffix.lower():
            case ".npz":
                return _open_npz(path)
            case ".mat":
                return _open_mat(path)
    return open_image(path)


def stack(files: Sequence[Path]) -> StoredArray:
    """Single images, one after another."""
    first = open_image(files[0])[0]
    for file in files[1:]:
        check_alike(first, open_image(file)[0])

    def fetch(key: Key) -> NDArray[Any]:
        wanted = np.arange(len(files))[key[:1]]
        planes = np.empty((wanted.size, *first.shape), first.dtype.newbyteorder("="))
        for plane, index in zip(planes, wanted.ravel().tolist(), strict=True):
            plane[...] = read_image(files[index]).pixels
        return planes.reshape(wanted.shape + first.shape)

    shape = (len(files), *first.shape)
    span = f"{files[0].name} to {files[-1].name}"
    return StoredArray(files[0].parent, shape, first.dtype, fetch, span, last_axes="yx")


def check_alike(first: StoredArray, other: StoredArray) -> None:
    if (first.shape, first.dtype.name) != (other.shape, other.dtype.name):
        raise FileError(
            f"{other}: is {other.shape} {other.dtype.name}, but {first} is "
            f"{first.shape} {first.dtype.name}. Give only files that are alike."
        )


def _open_npz(path: Path) -> list[StoredArray]:
    with zipfile.ZipFile(path) as archive:
        members = [info for info in archive.infolist() if info.filename.endswith(".npy")]
        return [_npz_member(path, archive, info) for info in members]


def _npz_member(path: Path, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> StoredArray:
    with archive.open(info) as member:
        shape, fortran, dtype = npy_header(member)
        header_bytes = member.tell()
    missing = header_bytes + math.prod(shape) * dtype.itemsize - info.file_size
    if missing > 0 and not dtype.hasobject:
        raise ValueError(f"{missing} bytes of {info.filename} are missing")

    def load() -> NDArray[Any]:
        with zipfile.ZipFile(path) as archive, archive.open(info.filename) as member:
            return np.lib.format.read_array(member, allow_pickle=False)

    whole = in_one_piece(path, shape, dtype, load)

    def fetch(key: Key) -> NDArray[Any]:
        if not key or info.compress_type != zipfile.ZIP_STORED:
            return whole(key)
        # zipfile reaches a frame only by reading all before it. A member's data follow its
        # 30-byte header, which ends with the lengths of two more fields.
        with path.open("rb") as file:
            file.seek(info.header_offset + 26)
            start = info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        return mapped(path, start + header_bytes, shape, dtype, fortran)(key)

    return StoredArray(path, shape, dtype, fetch, info.filename.removesuffix(".npy"))


def _open_mat(path: Path) -> list[StoredArray]:
    from scipy.io import matlab

    with path.open("rb") as file:
        if matlab.matfile_version(file)[0] == 2:
            return _open_mat73(path)
        variables = matlab.whosmat(file)

    def variable(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> StoredArray:
        def load() -> NDArray[Any]:
            with path.open("rb") as file:
                values: NDArray[Any] = matlab.loadmat(file, variable_names=[name])[name]
            if np.iscomplexobj(values):
                raise FileError(f"{path} ({name}): holds complex values. Give real ones.")
            return values.astype(dtype, copy=False)  # MATLAB stores whole doubles as integers

        return StoredArray(path, shape, dtype, in_one_piece(path, shape, dtype, load), name)

    return [
        variable(name, shape, np.dtype(_MATLAB_TYPES[kind]))
        for name, shape, kind in variables
        if kind in _MATLAB_TYPES
    ]


def _open_mat73(path: Path) -> list[StoredArray]:
    """Version 7.3 is HDF5, in which MATLAB's axes appear in reverse."""
    import h5py

    def variable(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> StoredArray:
        def fetch(key: Key) -> NDArray[Any]:
            with h5py.File(path, "r") as file:
                return np.asarray(file[name][(..., *key[::-1])]).T

        return StoredArray(path, shape, dtype, fetch, name)

    with h5py.File(path, "r") as file:
        # Links, external storage and virtual datasets lead to other files. MATLAB writes none.
        inside = {n: file[n] for n in file if isinstance(file.get(n, getlink=True), h5py.HardLink)}
        return [
            variable(name, hdf5.present(item).shape[::-1], item.dtype)
            for name, item in inside.items()
            if isinstance(item, h5py.Dataset)
            and not (item.external or item.is_virtual or "MATLAB_empty" in item.attrs)
            and np.bytes_(item.attrs.get("MATLAB_class", "double")).decode() in _MATLAB_TYPES
        ]
