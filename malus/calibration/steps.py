"""One averaged measurement of a sample, and the file that keeps it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from malus.processing.averaging import Averager
from malus.storage import hdf5
from malus.storage.atomic import atomic_write
from malus.storage.calibration import write_metadata

FORMAT, VERSION = "malus calibration step", 1


@dataclass(frozen=True)
class Step:
    mean: NDArray[Any]
    """With the dark level in it, and at `saturation` where any frame was clipped."""
    frames: int
    saturation: float | None
    facts: Mapping[str, Any] = field(default_factory=dict)
    """The instrument, its settings and the date, as far as they are known."""
    dark: NDArray[Any] | float | None = None

    @classmethod
    def of(cls, averager: Averager, saturation: float | None, facts: Mapping[str, Any]) -> Self:
        mean = np.where(averager.clipped, np.float32(saturation or 0), averager.mean)
        return cls(mean, averager.frames, saturation, facts)

    @classmethod
    def load(cls, path: Path) -> Self:
        with hdf5.opened(path, FORMAT, VERSION) as file:
            own, facts = hdf5.plain(file.attrs), hdf5.plain(file["metadata"].attrs)
            return cls(hdf5.whole(file["mean"]), own["frames"], own.get("saturation"), facts)

    def save(self, path: Path) -> None:
        with atomic_write(path, True) as temporary, hdf5.create(temporary, FORMAT, VERSION) as file:
            file.attrs["frames"] = self.frames
            if self.saturation:
                file.attrs["saturation"] = self.saturation
            file.create_dataset("mean", data=self.mean, fletcher32=True)
            write_metadata(file, self.facts, path)

    @property
    def date(self) -> datetime | None:
        return datetime.fromisoformat(self.facts["date"]) if "date" in self.facts else None
