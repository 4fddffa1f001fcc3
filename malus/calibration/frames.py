"""The measurements of a calibration: checked, read in pieces, and sampled."""

from collections.abc import Iterator, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from malus.calibration.references import Floats
from malus.errors import InputError
from malus.processing.arrays import Array, Place, to_host
from malus.processing.levels import raw_inputs
from malus.storage.pixels import saturation_of

MAX_FRAMES = 2048
"""Over all measurements. The joint fit grows with the cube of this."""
BAND_VALUES = 1 << 18
"""How many intensities are worked on at once: few enough to stay in the cache."""
DARK = 0.01
"""A pixel with less than this share of the bright pixels' light is not calibrated."""
BRIGHT = 0.25
"""The references are fitted on pixels with at least this share."""


def bands(size: Sequence[int], planes: int) -> Iterator[slice]:
    """The rows of an image, a few at a time."""
    rows = max(1, BAND_VALUES // (planes * size[1]))
    return (slice(top, top + rows) for top in range(0, size[0], rows))


class Frames:
    """Air and the references, each (na, ng, H, W). No copy of a whole one is made.

    Attributes:
        level: The mean of air over the states, (H, W).
        saturated, dark, uncovered: Pixels that can't be calibrated, by the reason.
        usable: All others.
    """

    def __init__(
        self,
        measurements: Sequence[Array],
        names: Sequence[str],
        dark: Array | float | None,
        saturation: float | None,
    ) -> None:
        arrays = [to_host(B, name) for B, name in zip(measurements, names, strict=True)]
        _check_shapes([B.shape for B in arrays], names)
        self.per_pixel = arrays[0].ndim == 4
        if dark is not None and np.ndim(dark):
            dark = to_host(dark, "dark")
            dark = dark if self.per_pixel else dark[..., None, None]
        self._arrays = arrays if self.per_pixel else [B[..., None, None] for B in arrays]
        self.shape = (len(arrays), *arrays[0].shape[:2])
        self.size = self._arrays[0].shape[2:]
        if saturation is None and all(B.dtype.kind in "ui" for B in arrays):
            saturation = saturation_of(max(arrays, key=np.max))
        levels = [
            raw_inputs(Place(B, name), None, dark, saturation)
            for B, name in zip(self._arrays, names, strict=True)
        ]
        self._dark = levels[0]["dark"]
        self._depths = [0.0] * len(arrays)
        self._survey([level["saturation"] for level in levels])

    def read(self, rows: Any, columns: Any = slice(None)) -> Floats:
        """Intensities less the dark level, as float32 (measurements, na, ng, ...)."""
        with np.errstate(over="ignore", invalid="ignore"):
            B = np.array([array[:, :, rows, columns] for array in self._arrays], np.float32)
            for measurement, depth in zip(B, self._depths, strict=True):
                if depth:
                    measurement[measurement == 0] = -depth
            if self._dark is not None:
                B -= self._dark[..., rows, columns] if np.ndim(self._dark) else self._dark
        return B

    def extend_below_zero(self, deviations: Floats) -> bool:
        """Make up for noise that was cut off at zero, and say whether any was.

        It is behind crossed polarizers, with no black level, and would pass for flicker. From now
        on, `read` gives a zero as the mean of what it stands for. `deviations` is each
        measurement's noise without light, which the cut makes seem up to three times too small.
        """
        rows, columns = self._pairs(4096)
        self._depths = [
            min(_depth(array[:, :, rows, columns]), 3 * deviation)
            for array, deviation in zip(self._arrays, deviations.tolist(), strict=True)
        ]
        return any(self._depths)

    def bands(self) -> Iterator[slice]:
        return bands(self.size, int(np.prod(self.shape)))

    def patches(self, side: int, count: int) -> tuple[Floats, Floats]:
        """The means of bright squares all over the field, (n, *shape), and their pixel counts."""
        height, width = self.size
        tall = min(side, height)
        wide = min(side * side // tall, width)
        cells = self._bright[: height // tall * tall, : width // wide * wide]
        if not cells.any():
            return self.patches(1, count)
        filled = cells.reshape(height // tall, tall, -1, wide).sum((1, 3), dtype=np.int32)
        down, across = _spread(2 * filled >= filled.max(), count)
        rows = (down * tall)[:, None] + np.repeat(np.arange(tall), wide)
        columns = (across * wide)[:, None] + np.tile(np.arange(wide), tall)
        B, counts = self.read(rows, columns), filled[down, across]
        np.copyto(B, 0, where=~self._bright[rows, columns])
        return np.moveaxis(B.sum(-1, dtype=float) / counts, -1, 0), counts

    def neighbours(self, count: int) -> Floats:
        """Pairs of adjacent bright pixels, (*shape, 2, n). There may be none."""
        return self.read(*self._pairs(count))

    def _pairs(self, count: int) -> tuple[Floats, Floats]:
        bright, upright = self._bright, self.size[0] > self.size[1]
        along = bright.T if upright else bright
        lines, first = _spread(along[:, :-1:2] & along[:, 1::2], count)
        places = np.array([lines, lines]), np.array([2 * first, 2 * first + 1])
        return places[::-1] if upright else places

    @property
    def bright_pixels(self) -> int:
        return int(np.count_nonzero(self._bright))

    def _survey(self, limits: Sequence[float | None]) -> None:
        self.level = np.empty(self.size, np.float32)
        self.saturated = np.zeros(self.size, bool)
        # Where a reference is blocked, or doesn't reach, it looks like air times a number.
        contrast = np.empty((self.shape[0] - 1, *self.size), np.float32)
        with np.errstate(all="ignore"):
            for rows in self.bands():
                for array, limit in zip(self._arrays, limits, strict=True):
                    if limit is not None:
                        self.saturated[rows] |= array[:, :, rows].max((0, 1)) >= limit
                B = self.read(rows)
                self.level[rows] = B[0].mean((0, 1))
                B *= 1 / self.level[rows]
                squares = np.einsum("kijyx,kijyx->kyx", B, B)
                overlap = np.einsum("kijyx,ijyx->kyx", B[1:], B[0]) / squares[0]
                contrast[:, rows] = np.sqrt(np.abs(squares[1:] / squares[0] - overlap**2))
        lit = np.isfinite(contrast).all(0) & (self.level > 0) & ~self.saturated
        top = _high(self.level, lit | self.saturated & (self.level > 0))
        lit &= self.level > DARK * top
        bright = lit & (self.level >= BRIGHT * _high(self.level, lit))
        self.usable = lit.copy()
        for plane in contrast:
            self.usable &= plane > 0.3 * _high(plane, bright) - 0.01
        self.dark, self.uncovered = ~lit & ~self.saturated, lit & ~self.usable
        self._bright = bright & self.usable


def _depth(pairs: Floats) -> float:
    """How far below zero the zeros among raw (..., 2, n) would lie, judged by their neighbours."""
    beside = pairs[..., ::-1, :][pairs == 0]
    if not beside.size or pairs.min() < 0:
        return 0.0
    # The light is z deviations above zero, and never below it.
    normal, share = NormalDist(), float(np.clip(np.mean(beside == 0), 0.02, 0.5))
    z = -normal.inv_cdf(share)
    deviation = float(beside.mean()) / (z * (1 - share) + normal.pdf(z))
    rounding = 0.3 * (pairs.dtype.kind in "ui")  # Some zeros were only rounded down.
    return max(deviation * (normal.pdf(z) / share - z) - rounding, 0.0)


def _high(values: Floats, where: Floats) -> float:
    """A value that only the top few exceed, so that hot pixels don't set it."""
    chosen = values[where]
    return float(np.quantile(chosen[:: 1 + chosen.size // 20_000], 0.99)) if chosen.size else 0.0


def _spread(candidates: Floats, count: int) -> tuple[Floats, ...]:
    """The places of up to `count` of the true elements, the same each time."""
    found = np.flatnonzero(candidates)
    if len(found) > count:
        found = np.sort(np.random.default_rng(0).choice(found, count, replace=False))
    return np.unravel_index(found, candidates.shape)


def _check_shapes(shapes: Sequence[tuple[int, ...]], names: Sequence[str]) -> None:
    air = shapes[0]
    if len(air) not in (2, 4) or 0 in air:
        raise InputError(f"air has shape {air}, not (na, ng, H, W) or (na, ng)")
    too_many = len(shapes) * air[0] * air[1] > MAX_FRAMES
    if len(air) == 4 and air[2:] < air[:2] and (too_many or (air[2:] == (4, 4) and air[0] > 8)):
        raise InputError(
            f"air has shape {air}, which is not (na, ng, H, W) with up to {MAX_FRAMES} frames in "
            "all. Matrix axes come first: pass np.moveaxis(B, (2, 3), (0, 1))"
        )
    if too_many:
        raise InputError(
            f"{len(shapes)} measurements of shape {air}: the limit is {MAX_FRAMES} frames in all"
        )
    if air[0] < 3 or air[1] < 4:
        raise InputError(
            f"air has shape {air}: it takes at least 3 analyser states and 4 generator states"
        )
    for shape, name in zip(shapes, names, strict=True):
        if shape != air:
            raise InputError(f"{name} has shape {shape}, but air has {air}")
