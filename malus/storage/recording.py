"""The recording's format, and its reader. docs/recording.md describes the file."""

import json
import math
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from malus.errors import FileError
from malus.storage import hdf5

FORMAT, VERSION = "malus recording", 1
OPEN, COMPLETE = "interrupted, or still being written", "complete"

FRAME_COLUMNS = {
    "frame_id": "i8",
    "arrival_ns": "i8",
    "camera_timestamp_ns": "i8",
    "exposure_us": "f8",
    "gain_db": "f8",
    "saturation": "f8",
    "black_level": "f8",
    "dark_noise": "f8",
    "trigger_count": "i8",
    "line_status": "i8",
}
"""A row for each raw frame. What is not known is NaN or -1."""
STEP_COLUMNS = {
    "raw_index": "i8",
    "number": "i8",
    "averaged": "i8",
    "sequence": "i8",
    "rotate": "f8",
    "flip": "S24",
}
"""A row for each raw frame that the live pipeline processed."""
OUTPUT_COLUMNS = {"raw_index": "i8", "names": "S512"}
"""A row for each change of the live outputs."""

MAX_FRAME_BYTES = 2 << 30
MAX_ROWS = 100_000_000

Row = Mapping[str, Any]


@dataclass(frozen=True)
class ArraySpec:
    shape: tuple[int, ...]
    dtype: str
    unit: str = ""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Header:
    """All that is known before the first frame."""

    raw: ArraySpec
    attributes: Mapping[str, str]
    files: Mapping[str, bytes] = field(default_factory=dict)
    """HDF5 files by name, each from `hdf5.snapshot`."""
    arrays: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    maps: Mapping[str, ArraySpec] = field(default_factory=dict)


class StoredRecording:
    """Holds the tables. The file is open only during a read, so any process or thread may read."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        with self._opened() as file:
            self.attributes = {key: _text(value) for key, value in file.attrs.items()}
            try:
                self.status = self.attributes["status"]
                lost = json.loads(self.attributes["lost"]).items()
                self.lost = {cause: int(count) for cause, count in lost}
                self.meta = dict(json.loads(self.attributes.get("meta", "{}")))
            except (ValueError, TypeError, AttributeError) as error:
                raise FileError(f"{path}: its attributes are damaged ({error}).") from error
            raw = file["raw"]
            self.raw = ArraySpec(raw.shape[1:], raw.dtype.name)
            if self.raw.nbytes > MAX_FRAME_BYTES:
                raise FileError(f"{path}: its frames are over {MAX_FRAME_BYTES >> 30} GiB each.")
            if hdf5.checked(raw, (3, 4, 5), "uif").shape[-2:] != (len(file["y"]), len(file["x"])):
                raise ValueError(f"raw is {raw.shape}, which doesn't fit y and x")
            self.frames = self._table(file, FRAME_COLUMNS, len(raw))
            self.steps = self._table(file["processed"], STEP_COLUMNS)
            # A kill may have come between the writes that lengthen the two tables.
            known = np.searchsorted(self.steps["raw_index"], len(self))
            self.steps = {name: column[:known] for name, column in self.steps.items()}
            changes = self._table(file["outputs"], OUTPUT_COLUMNS).values()
            self.outputs = {int(i): _text(names).split() for i, names in zip(*changes, strict=True)}
            maps = {name: data for name, data in file["maps"].items() if data.ndim > 2}
            self.map_names = list(maps)
            most = min(map(len, maps.values()), default=0)
            self.mapped = self._table(file["maps"], {"raw_index": "i8"}, most)["raw_index"]

    def __len__(self) -> int:
        return len(self.frames["frame_id"])

    @property
    def flaws(self) -> str:
        """In words, why it is not all that was to be recorded, if so."""
        status = self.status
        return "; ".join([status] * (status != COMPLETE) + [losses(self.lost)] * bool(self.lost))

    @property
    def fps(self) -> float | None:
        """The usual rate of its frames, by the camera's clock if there is one."""
        for clock in ("camera_timestamp_ns", "arrival_ns"):
            if len(self) > 1 and (step := np.median(np.diff(self.frames[clock]))) > 0:
                return float(1e9 / step)
        return None

    def row(self, index: int) -> dict[str, Any]:
        values = {name: column[index].item() for name, column in self.frames.items()}
        return {
            name: None if value != value or (isinstance(value, int) and value == -1) else value
            for name, value in values.items()
        }

    def read(self, index: int, into: NDArray[Any] | None = None) -> NDArray[Any]:
        into = np.empty(self.raw.shape, self.raw.dtype) if into is None else into
        with self._opened() as file:
            raw = file["raw"]
            # HDF5 would give zeros for a frame that is missing.
            if raw.chunks == (1, *self.raw.shape) and not raw.id.get_create_plist().get_nfilters():
                corner = (index, *[0] * into.ndim)
                raw.id.read_direct_chunk(corner, out=into.reshape(-1).view(np.uint8))
            else:
                raw.read_direct(into, index)
        return into

    def read_map(self, name: str, row: int) -> NDArray[Any]:
        with self._opened() as file:
            return np.asarray(hdf5.present(file["maps"][name])[row])

    def read_arrays(self) -> dict[str, NDArray[Any]]:
        with self._opened() as file:
            return {name: hdf5.whole(data) for name, data in file["source"].items()}

    def _opened(self) -> AbstractContextManager[Any]:
        return hdf5.opened(self.path, FORMAT, VERSION)

    def _table(
        self, group: Any, columns: Mapping[str, str], most: int | None = None
    ) -> dict[str, NDArray[Any]]:
        rows = min(len(group[name]) for name in columns)
        if rows > MAX_ROWS:
            raise FileError(f"{self.path}: has over {MAX_ROWS:,} frames.")
        rows = rows if most is None else min(rows, most)
        return {
            name: hdf5.checked(group[name], (1,), np.dtype(dtype).kind)[:rows]
            for name, dtype in columns.items()
        }


def losses(lost: Mapping[str, int]) -> str:
    causes = ", ".join(f"{count} {cause}" for cause, count in lost.items())
    return f"{sum(lost.values())} lost" + (f" ({causes})" if causes else "")


def _text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
