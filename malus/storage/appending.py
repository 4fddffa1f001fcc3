"""Writes a recording, so that it is whole at every moment."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np
from numpy.typing import NDArray

from malus.errors import FileError
from malus.storage import hdf5, recording
from malus.storage.atomic import atomic_write
from malus.storage.ordered import PAGE, OrderedFile
from malus.storage.recording import ArraySpec, Header, Row

_NOTE = "S1024"
"""Text of a fixed length is changed in place, which needs no room on the disk."""
_ROWS_PER_CHUNK = 512
_SMALLEST_NODE = 2048
_RAW_AXES = {2: (), 3: ("state",), 4: ("analyser", "generator")}
_MAP_AXES = {2: (), 3: ("order",), 4: ("row", "column")}


def create_recording(path: Path, header: Header, overwrite: bool) -> None:
    """A recording with no frames yet."""
    if path.suffix.lower() not in hdf5.ENDINGS:
        raise FileError(f"{path}: a recording's name ends in .h5")
    with atomic_write(path, overwrite) as temporary:
        disk = OrderedFile(temporary)
        try:
            with h5py.File(disk, "w", libver="earliest") as file:
                _lay_out(file, header)
            disk.commit()
        finally:
            disk.close()


def _lay_out(file: Any, header: Header) -> None:
    file.attrs.update(format=recording.FORMAT, version=recording.VERSION)
    file.attrs.create("status", recording.OPEN.encode(), dtype=_NOTE)
    file.attrs.create("lost", b"{}", dtype=_NOTE)
    _table(file, "frame", recording.FRAME_COLUMNS, {"raw": header.raw}, _RAW_AXES)
    _table(file.create_group("processed"), "step", recording.STEP_COLUMNS, {}, {})
    _table(file.create_group("outputs"), "change", recording.OUTPUT_COLUMNS, {}, {})
    _table(file.create_group("maps"), "measurement", {"raw_index": "i8"}, header.maps, _MAP_AXES)
    file.attrs.update(header.attributes)
    source = file.create_group("source")
    for name, array in header.arrays.items():
        source.create_dataset(name, data=array, fletcher32=True)
    for name, image in header.files.items():
        hdf5.embed(file, name, image)


def _table(
    group: Any,
    axis: str,
    columns: Mapping[str, str],
    images: Mapping[str, ArraySpec],
    leading: Mapping[int, Sequence[str]],
) -> None:
    """Datasets that grow along `axis`, with the dimension scales that xarray looks for."""

    def growing(name: str, spec: ArraySpec) -> Any:
        chunks = (1 if spec.shape else _ROWS_PER_CHUNK, *spec.shape)
        shapes = {"shape": (0, *spec.shape), "maxshape": (None, *spec.shape), "chunks": chunks}
        return group.create_dataset(name, dtype=spec.dtype, **shapes)

    growing(axis, ArraySpec((), "i8")).make_scale(axis)
    for name, dtype in columns.items():
        growing(name, ArraySpec((), dtype)).dims[0].attach_scale(group[axis])
    for name, spec in images.items():
        data = growing(name, spec)
        if spec.unit:
            data.attrs["units"] = spec.unit
        for number, scale in enumerate((axis, *leading[len(spec.shape)], "y", "x")):
            if scale not in group:
                group[scale] = np.arange(data.shape[number], dtype="i4")
                group[scale].make_scale(scale)
            data.dims[number].attach_scale(group[scale])


class Appender:
    """What is added becomes part of the file at `commit`, all at once. That raises OSError."""

    def __init__(self, path: Path) -> None:
        self._disk = OrderedFile(path)
        aligned = {"alignment_threshold": _SMALLEST_NODE, "alignment_interval": PAGE}
        self._file = h5py.File(self._disk, "r+", libver="earliest", **aligned)
        self._datasets: dict[str, Any] = {}
        self._rows: defaultdict[str, list[Row]] = defaultdict(list)

    def add(self, table: str, row: Row, images: Mapping[str, NDArray[Any]]) -> None:
        """Add a row to the group `table`. Its images may be reused as soon as this returns."""
        for name, image in images.items():
            data = self._dataset(table, name).id
            rows, *shape = data.shape
            data.set_extent((rows + 1, *shape))
            data.write_direct_chunk((rows, *[0] * len(shape)), image.reshape(-1).view(np.uint8))
        self._rows[table].append(row)

    def commit(self, status: str, lost: Mapping[str, int]) -> None:
        for table, rows in self._rows.items():
            axis = self._dataset(table, next(iter(rows[0]))).dims[0][0]
            start = len(axis)
            _append(axis, range(start, start + len(rows)))
            for name in rows[0]:
                _append(self._dataset(table, name), [row[name] for row in rows])
        self._rows.clear()
        for name, text in (("status", status), ("lost", json.dumps(lost))):
            self._file.attrs.modify(name, np.array(text.encode(errors="replace"), _NOTE))
        self._file.flush()
        self._disk.commit()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()
        self._disk.close()

    def _dataset(self, table: str, name: str) -> Any:
        if (path := f"{table}/{name}") not in self._datasets:
            self._datasets[path] = self._file[path]
        return self._datasets[path]


def _append(column: Any, values: Sequence[Any]) -> None:
    if column.dtype.kind == "i":  # A camera's counters may use all 64 bits.
        values = [-1 if value is None else value % 2**63 for value in values]
    elif column.dtype.kind == "S":
        values = [str(value) for value in values]
    start = len(column)
    column.resize(start + len(values), 0)
    column[start:] = np.array(values, column.dtype)
