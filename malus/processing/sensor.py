"""A DoFP sensor's calibration, and the planes from which the kernel applies it."""

import hashlib
from collections.abc import Mapping
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from malus.errors import FileError, InputError
from malus.kernels.cpu import for_each
from malus.kernels.memory import aligned_empty
from malus.optics import sensor
from malus.optics.mosaic import SONY, Layout, check_layout
from malus.processing.arrays import Array, Place
from malus.processing.calibration_arrays import compute_finite_median, freeze_array

UNIT = 8192
"""The kernel reads int16 multiples of 1 / UNIT, as its time goes with the bytes that it reads."""
_BAND_PIXELS = 1 << 16
"""The correction is computed in bands of rows of this size, whose temporaries stay in the cache."""
_HALO_ROWS = 2
"""The stencil reaches one row. Two keep a band aligned with the 2x2 cells."""


class SensorCalibration:
    """Each pixel reads offset + gain (S0 + diattenuation (S1 cos 2 angle + S2 sin 2 angle)) / 2.

    The four are (H, W) maps, with NaN at bad pixels; `gain` is near 1, and `angle` is in degrees.
    Pass it to `demosaic`
    as `sensor`. `calibrate_sensor` measures one.
    """

    def __init__(
        self,
        offset: Array,
        gain: Array,
        diattenuation: Array,
        angle: Array,
        *,
        layout: Any = SONY,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        given = {"offset": offset, "gain": gain, "diattenuation": diattenuation, "angle": angle}
        self._maps = {name: freeze_array(m, name, np.float32) for name, m in given.items()}
        self.offset, self.gain, self.diattenuation, self.angle = self._maps.values()
        self.shape: tuple[int, ...] = self.gain.shape
        for name, values in self._maps.items():
            if values.ndim != 2 or values.shape != self.shape or min(self.shape) < 2:
                raise InputError(f"{name} has shape {values.shape}: all four maps must be (H, W)")
        if not 0.5 < compute_finite_median(self.gain) < 2:
            raise InputError(
                "gain must be relative, and so near 1 at most pixels. Divide it by its mean"
            )
        self.layout, self.metadata = check_layout(layout), dict(metadata or {})
        self._planes: dict[tuple[bool, int | None], dict[str, Any]] = {}

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "SensorCalibration":
        from malus.storage.sensor import MAPS, read_sensor

        stored = read_sensor(Path(path))
        for name in MAPS:
            stored[name].flags.writeable = False  # Saves a copy.
        try:
            return cls(**stored)
        except InputError as error:
            raise FileError(f"{path}: {error}") from error

    def save(self, path: str | PathLike[str], *, overwrite: bool = False) -> None:
        from malus.storage.sensor import write_sensor

        write_sensor(Path(path), self._maps, self.layout, self.metadata, overwrite=overwrite)

    @property
    def datasets(self) -> dict[str, NDArray[Any]]:
        """Its arrays, by their names in a saved file."""
        return dict(self._maps)

    @cached_property
    def bad(self) -> NDArray[np.bool_]:
        """Pixels without a calibration, or with too little gain to make up for."""
        return self._find_bad_pixels(slice(None))

    @cached_property
    def hash(self) -> str:
        digest = hashlib.sha256(repr((self.shape, self.layout)).encode())
        for values in self._maps.values():
            digest.update(values.data)
        return digest.hexdigest()[:16]

    def cropped(self, top: int, left: int, height: int, width: int) -> "SensorCalibration":
        if min(top, left) < 0 or top + height > self.shape[0] or left + width > self.shape[1]:
            raise InputError(
                f"{width}x{height} pixels at x={left}, y={top} don't lie inside the "
                f"{self.shape[1]}x{self.shape[0]} that were calibrated"
            )
        maps = (values[top : top + height, left : left + width] for values in self._maps.values())
        row, column = self.metadata.get("origin", (0, 0))
        metadata = self.metadata | {"origin": [row + top, column + left]}
        return SensorCalibration(
            *maps, layout=np.roll(self.layout, (top, left), (0, 1)), metadata=metadata
        )

    def planes(self, place: Place, *, by_cell: bool) -> dict[str, Any]:
        """`dark`, and `correction`: 1 / gain, which is 0 at bad pixels, and the two weights.

        The weights are for a pixel's own cell if `by_cell`, else for all its neighbours.
        """
        if (key := (by_cell, place.gpu)) not in self._planes:
            host = {"dark": self.offset, "correction": self._compute_correction(by_cell)}
            self._planes[key] = place.keep(host)
        return self._planes[key]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_planes": {}}

    def _find_bad_pixels(self, rows: slice) -> NDArray[np.bool_]:
        known = np.isfinite(sum(values[rows] for values in self._maps.values()))
        return np.asarray(~(known & (self.gain[rows] > UNIT / 32767)))

    def _compute_correction(self, by_cell: bool) -> NDArray[np.int16]:
        height, width = self.shape
        band_height = 2 * max(_BAND_PIXELS // (2 * width), 4 * _HALO_ROWS)
        result: NDArray[np.int16] = aligned_empty((3, height, width), np.int16)
        ideal = _doubled(ideal_angles(self.layout, (band_height + 2 * _HALO_ROWS, width)))

        def fill_band(top: int) -> None:
            start, stop = max(top - _HALO_ROWS, 0), min(top + band_height + _HALO_ROWS, height)
            planes = self._compute_band(slice(start, stop), ideal[: stop - start], by_cell)
            inner = planes[:, top - start : top - start + band_height]
            result[:, top : top + band_height] = np.rint(inner * UNIT)

        for_each(fill_band, range(0, height, band_height), most_threads=4)
        return result

    def _compute_band(
        self, rows: slice, ideal: NDArray[np.complex64], by_cell: bool
    ) -> NDArray[np.float32]:
        """Return the three planes of `correction`, unscaled, as if `rows` were the whole sensor."""
        bad = self._find_bad_pixels(rows)
        p = np.where(bad, ideal, self.diattenuation[rows] * _doubled(self.angle[rows]))
        planes = np.zeros((3, *p.shape), np.float32)
        np.divide(1, self.gain[rows], out=planes[0], where=~bad)
        with np.errstate(all="ignore"):
            if by_cell:
                down, across = ((np.arange(n) ^ 1).clip(max=n - 1) for n in p.shape)
                cell = [[p, p[:, across]], [p[down], p[down][:, across]]]
            else:
                wide = np.pad(p, 1, mode="reflect")
                beside, below = (
                    (wide[:, :-2] + wide[:, 2:]) / 2,
                    (wide[:-2] + wide[2:])[:, 1:-1] / 2,
                )
                cell = [[p, beside[1:-1]], [below, (beside[:-2] + beside[2:]) / 2]]
            planes[1:] = sensor.weights(cell, ideal, self.layout)
        planes[:, ~(np.abs(planes[1:]) < 2).all(axis=0)] = 0  # Its neighbours see no polarization.
        return planes


def _doubled(degrees: NDArray[np.float32]) -> NDArray[np.complex64]:
    """exp(2i angle), from the real functions, which NumPy computes many times faster."""
    twice, result = degrees * np.float32(np.pi / 90), np.empty(degrees.shape, np.complex64)
    result.real, result.imag = np.cos(twice), np.sin(twice)
    return result


def ideal_angles(layout: Layout, shape: tuple[int, ...]) -> NDArray[np.float32]:
    tiles = (shape[0] + 1) // 2, (shape[1] + 1) // 2
    return np.tile(np.array(layout, np.float32), tiles)[: shape[0], : shape[1]]
