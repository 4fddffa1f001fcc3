"""The calibration file: HDF5 with datasets A and W, and what is known about them as attributes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from malus.errors import InputError
from malus.storage.atomic import atomic_write
from malus.storage.hdf5 import create, opened, plain, whole, write_datasets

FORMAT, VERSION = "malus calibration", 1


class StoredCalibration(NamedTuple):
    A: NDArray[Any]
    W: NDArray[Any]
    paired: bool
    noise: float | None
    metadata: Mapping[str, Any]


def write_calibration(path: Path, stored: StoredCalibration, *, overwrite: bool) -> None:
    with atomic_write(path, overwrite) as temporary, create(temporary, FORMAT, VERSION) as file:
        file.attrs["paired"] = stored.paired
        if stored.noise is not None:
            file.attrs["noise"] = stored.noise
        write_datasets(file, {"A": stored.A, "W": stored.W})
        write_metadata(file, stored.metadata, path)


def write_metadata(file: Any, values: Mapping[str, Any], path: Path) -> None:
    metadata = file.create_group("metadata").attrs
    for key, value in values.items():
        try:
            metadata[key] = value
        except (TypeError, ValueError, OSError) as error:
            raise InputError(
                f"{path}: metadata {key!r} must be text, a number or a short list of either"
            ) from error


def read_calibration(path: Path) -> StoredCalibration:
    with opened(path, FORMAT, VERSION) as file:
        facts, metadata = plain(file.attrs), plain(file["metadata"].attrs)
        A, W = whole(file["A"]), whole(file["W"])
        return StoredCalibration(A, W, facts["paired"], facts.get("noise"), metadata)
