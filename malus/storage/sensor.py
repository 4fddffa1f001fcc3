"""The sensor calibration file: HDF5 with four maps of a DoFP sensor's pixels."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from malus.storage.atomic import atomic_write
from malus.storage.calibration import write_metadata
from malus.storage.hdf5 import create, opened, plain, whole, write_datasets

FORMAT, VERSION = "malus sensor calibration", 1
MAPS = ("offset", "gain", "diattenuation", "angle")


def write_sensor(
    path: Path,
    maps: Mapping[str, NDArray[Any]],
    layout: Any,
    metadata: Mapping[str, Any],
    *,
    overwrite: bool,
) -> None:
    with atomic_write(path, overwrite) as temporary, create(temporary, FORMAT, VERSION) as file:
        file.attrs["layout"] = layout
        write_datasets(file, {name: maps[name] for name in MAPS})
        write_metadata(file, metadata, path)


def read_sensor(path: Path) -> dict[str, Any]:
    """The maps, `layout` and `metadata`."""
    with opened(path, FORMAT, VERSION) as file:
        facts = {"layout": plain(file.attrs)["layout"], "metadata": plain(file["metadata"].attrs)}
        return {name: whole(file[name]) for name in MAPS} | facts
