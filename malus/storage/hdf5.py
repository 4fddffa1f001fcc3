"""What Malus's own HDF5 files share: root attributes that name their format and its version."""

import io
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from malus.errors import FileError, MalusError
from malus.storage.hdf5_chunks import read_chunks_in_parallel
from malus.storage.stored import check_not_empty

ENDINGS = (".h5", ".hdf5")
MAX_BYTES = 16 << 30
"""Of an array that is read whole."""
_MOST_COMPRESSION = 1100  # Deflate reaches 1032.
EMBEDDED = "files"


def _file(where: Path | io.BytesIO, mode: str, **options: Any) -> Any:
    import h5py  # Most jobs never need it, and it is slow to load.

    return h5py.File(where, mode, **options)


def create(path: Path, format_name: str, version: int) -> Any:
    file = _file(path, "w")
    file.attrs.update(format=format_name, version=version)
    return file


def outer_file(path: Path) -> Path:
    """A file that a recording holds has a path such as run.h5/files/dark.h5."""
    inside = path.parent.name == EMBEDDED and path.parent.parent.is_file()
    return path.parent.parent if inside else path


def _open(path: Path) -> Any:
    try:
        return _file(path, "r")
    except OSError as error:
        if sys.platform != "win32" or "unable to lock" not in str(error):
            raise
    # It is being recorded. Only now, as HDF5 won't open a file both ways in one process.
    return _file(path, "r", locking=False)


@contextmanager
def _reading(path: Path) -> Iterator[Any]:
    outer = outer_file(path)
    if not outer.is_file():
        raise FileError(f"{path}: no such file.")
    check_not_empty(outer)
    try:
        with _open(outer) as file:
            yield file if outer is path else file[EMBEDDED][path.name]
    except MalusError:
        raise
    except MemoryError as error:
        raise FileError(f"{path}: there is not enough memory to read it.") from error
    except (OSError, LookupError, RuntimeError, TypeError, ValueError, AttributeError) as error:
        raise FileError(f"{path}: is damaged, or not a file of Malus's ({error}).") from error


def format_of(path: Path) -> str:
    with _reading(path) as file:
        return str(file.attrs.get("format", ""))


@contextmanager
def opened(path: Path, format_name: str, version: int) -> Iterator[Any]:
    """The file, if it is of this format and no newer. Damage met while reading it is reported."""
    with _reading(path) as file:
        if (found := file.attrs["format"]) != format_name:
            raise FileError(f"{path}: is a {found}, not a {format_name}.")
        if (found := file.attrs["version"]) > version:
            raise FileError(f"{path}: has format version {found}, which needs a newer Malus.")
        yield file


def snapshot(path: Path, omitted: Collection[str] = ()) -> bytes:
    """The file as it is now, for `embed`, without the top-level datasets named in `omitted`."""
    image = io.BytesIO()
    with _reading(path) as file, _file(image, "w") as copy:
        group = copy.create_group(EMBEDDED)
        group.attrs.update(file.attrs)
        for name in file.keys() - omitted:
            group.copy(file[name], name)
    return image.getvalue()


def complete_snapshot(partial_image: bytes, datasets: Mapping[str, Any]) -> bytes:
    """Return a `snapshot` with the datasets that it omitted, from arrays in memory."""
    image = io.BytesIO(partial_image)
    with _file(image, "r+") as file:
        write_datasets(file[EMBEDDED], datasets)
    return image.getvalue()


def write_datasets(group: Any, datasets: Mapping[str, Any]) -> None:
    """Store each array under its name, with checksums."""
    for name, array in datasets.items():
        group.create_dataset(name, data=array, fletcher32=True)


def snapshot_of(format_name: str, version: int, **arrays: Any) -> bytes:
    """For `embed`, what is no HDF5 file itself."""
    image = io.BytesIO()
    with _file(image, "w") as file:
        file.create_group(EMBEDDED).attrs.update(format=format_name, version=version)
        file[EMBEDDED].update(arrays)
    return image.getvalue()


def embed(file: Any, name: str, image: bytes) -> None:
    with _file(io.BytesIO(image), "r") as source:
        file.require_group(EMBEDDED).copy(source[EMBEDDED], name)


def whole(dataset: Any) -> Any:
    """Matrices, or an image of them or of intensities."""
    if dataset.nbytes > MAX_BYTES:
        raise FileError(f"{dataset.file.filename}: {dataset.name} is over {MAX_BYTES >> 30} GiB.")
    array = read_chunks_in_parallel(checked(dataset, (2, 3, 4), "uif"))
    return dataset[()] if array is None else array


def checked(dataset: Any, axes: Collection[int], kinds: str) -> Any:
    """The dataset, if it has one of these numbers of axes and of NumPy's kinds of type."""
    if dataset.ndim not in axes or dataset.dtype.kind not in kinds or 0 in dataset.shape[1:]:
        raise ValueError(f"{dataset.name} is {dataset.shape} {dataset.dtype}")
    return present(dataset)


def present(dataset: Any) -> Any:
    """HDF5 makes up zeros for all that a file declares but lacks, and follows it to other files."""
    file = dataset.file
    if dataset.external or dataset.is_virtual:
        raise FileError(f"{file.filename}: keeps {dataset.name} in another file. Save it whole.")
    if dataset.nbytes > _MOST_COMPRESSION * file.id.get_filesize():
        raise FileError(
            f"{file.filename}: is too short for {dataset.name}, which is {dataset.shape}. "
            "Save or copy it again."
        )
    return dataset


def plain(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Attributes as Python's own numbers, text and lists."""
    return {key: np.asarray(value).tolist() for key, value in attributes.items()}
