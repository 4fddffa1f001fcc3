"""The statistics of a region, and their course over time."""

import csv
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from malus.optics.outputs import Output
from malus.processing.angles import angle_mean, angle_spread
from malus.storage.atomic import atomic_write
from malus.viewer.shot import Shot, period

CAPACITY = 8192
"""Of a trace. A full one gives up every other reading, and from then on takes half as many."""
_COLUMNS = ("region", "frame", "time_s", "x", "y", "width", "height", "output", "unit")


class Box(NamedTuple):
    x: int
    y: int
    width: int
    height: int


class Statistic(NamedTuple):
    mean: float
    sd: float
    pixels: int
    """Those that went into it: NaN is left out."""


class Reading(NamedTuple):
    frame: int
    time_s: float | None
    box: Box
    units: Mapping[str, str]
    table: NDArray[np.float64]
    """A `Statistic` for each of `units`."""

    @property
    def statistics(self) -> dict[str, Statistic]:
        rows = zip(self.units, self.table.tolist(), strict=True)
        return {name: Statistic(mean, sd, int(pixels)) for name, (mean, sd, pixels) in rows}


def measure(shot: Shot, box: Box) -> Reading:
    """Over every pixel of the box that lies in the frame."""
    part = np.s_[box.y : box.y + box.height, box.x : box.x + box.width]
    images = list(shot.images())
    table = np.array([_statistic(image[part], output) for _, image, output in images])
    units = {name: output.unit for name, _, output in images}
    return Reading(shot.number, shot.time_s, box, units, table)


def _statistic(values: NDArray[Any], output: Output) -> Statistic:
    values = values[np.isfinite(values)]
    if not values.size:
        return Statistic(math.nan, math.nan, 0)
    if (turn := period(output)) and output.limits:
        mean, low = float(angle_mean(values, period=turn)), output.limits[0]
        spread = float(angle_spread(values, None, period=turn))
        return Statistic(low + (mean - low) % turn, spread, values.size)
    return Statistic(values.mean(dtype=float), values.std(dtype=float), values.size)


class Trace:
    """Readings by their place in time, in bounded memory."""

    def __init__(self) -> None:
        self._readings: dict[float, Reading] = {}
        self._stride, self._offered = 1, 0
        self.latest: Reading | None = None

    def add(self, at: float, reading: Reading) -> None:
        """A second reading at the same place replaces the first."""
        if self.latest and self.latest.units == reading.units:
            reading = reading._replace(units=self.latest.units)  # Shared, to save memory.
        self.latest = reading
        if at in self._readings or self._offered % self._stride == 0:
            self._readings[at] = reading
        self._offered += 1
        if len(self._readings) > CAPACITY:
            self._readings = dict(sorted(self._readings.items())[::2])
            self._stride *= 2

    def readings(self) -> list[Reading]:
        return [self._readings[at] for at in sorted(self._readings)]

    def course(self, name: str, most: int) -> tuple[list[float], list[float]]:
        """Up to about `most` places, and the mean of an output at each."""
        places = sorted(self._readings)
        places = places[:: len(places) // most + 1]
        means = []
        for reading in map(self._readings.__getitem__, places):
            names = list(reading.units)
            means.append(reading.table[names.index(name), 0] if name in names else math.nan)
        return places, means


def write_csv(path: Path, regions: Mapping[str, list[Reading]]) -> Path:
    """Replaces the file: the dialog that named it has asked."""
    with (
        atomic_write(path, overwrite=True) as temporary,
        temporary.open("w", newline="", encoding="utf-8") as file,
    ):
        writer = csv.writer(file)
        writer.writerow((*_COLUMNS, *Statistic._fields))
        for region, readings in regions.items():
            for reading in readings:
                start = (region, reading.frame, reading.time_s, *reading.box)
                for name, (mean, sd, pixels) in reading.statistics.items():
                    texts = map(_inert, (name, reading.units[name]))
                    writer.writerow((*start, *texts, f"{mean:.7g}", f"{sd:.7g}", pixels))
    return path


def _inert(text: str) -> str:
    """A publisher's text must not become a spreadsheet's formula."""
    return f"'{text}" if text and not text[0].isalnum() else text
