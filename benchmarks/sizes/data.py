"""The inputs of one size, as arrays and as files. Each is made when it is first needed."""

from functools import cache, cached_property
from pathlib import Path

import cv2
import numpy as np

import malus
from benchmarks import inputs
from malus.acquisition.source import SourceInfo
from malus.optics import elements
from malus.pipeline.config import Config
from malus.pipeline.setup import Setup, Snapshot
from malus.storage import recording
from malus.storage.appending import Appender, create_recording

FRAMES = 4
"""In a recording."""
DARK = 1000
_MUELLER_PIXELS = 2048 * 2448
_TILE = 388, 516

_mono, _colour, _triple = map(cache, (inputs.mosaic, inputs.colour_mosaic, inputs.triple))


class NotApplicableError(Exception):
    """A feature has no figure at this size."""


def _sized(image, size):
    """Cut or tiled, which keeps a mosaic's pattern."""
    more = [(0, max(wanted - has, 0)) for wanted, has in zip(size, image.shape[-2:], strict=True)]
    tiled = np.pad(image, [(0, 0)] * (image.ndim - 2) + more, "wrap")
    return np.ascontiguousarray(tiled[..., : size[0], : size[1]])


@cache
def _references():
    """The intensities of each sample, without noise."""
    _, A, W = _triple(_TILE)
    samples = {"air": np.eye(4), "retarder_30": elements.retarder(90, 30)}
    samples |= {f"polarizer_{angle}": elements.polarizer(angle) for angle in (0, 90)}
    return {name: elements.product(A, M.astype("f4"), W) for name, M in samples.items()}


class Data:
    def __init__(self, size: tuple[int, int], folder: Path) -> None:
        self.size, self.folder = size, folder

    @cached_property
    def mosaic(self):
        return _sized(_mono(), self.size)

    @cached_property
    def colour(self):
        return _sized(_colour(), self.size)

    @cached_property
    def words(self):
        return self.mosaic.astype(np.uint16) * 16

    @cached_property
    def packed(self):
        return inputs.packed(self.words)

    @cached_property
    def sensor(self):
        return inputs.sensor(self.size)

    @cached_property
    def maps(self):
        return malus.demosaic(self.mosaic, ("s0", "s1", "s2", "dolp", "aop"))

    @cached_property
    def triple(self):
        """B in counts, and per-pixel A and W."""
        self._check_mueller_size()
        B, A, W = _triple(_TILE)
        return tuple(_sized(m, self.size) for m in (B.clip(0).astype(np.uint16), A, W))

    @cached_property
    def calibration(self):
        return malus.Calibration(*self.triple[1:])

    @cached_property
    def mueller(self):
        return self.calibration.measure(self.triple[0], "mueller")["mueller"]

    @cached_property
    def references(self):
        """Air and the classic three samples, in noisy counts. The field is stretched, not tiled."""
        self._check_mueller_size()
        noise = np.random.default_rng(0).normal(DARK, 50, 64 + np.prod(self.size)).astype("f4")
        found = {}
        for first, (name, B) in zip(range(0, 64, 16), _references().items(), strict=True):
            found[name] = np.empty((4, 4, *self.size), np.uint16)
            for k, at in enumerate(np.ndindex(4, 4), first):
                plane = cv2.resize(2e4 * B[at], self.size[::-1])
                found[name][at] = plane + noise[k : k + plane.size].reshape(self.size)
        return found

    def file(self, name: str) -> Path:
        if not (path := self.folder / name).exists():
            match name:
                case "mosaic.png" | "colour.png":
                    cv2.imwrite(str(path), getattr(self, path.stem))
                case "sensor.h5" | "calibration.h5":
                    getattr(self, path.stem).save(path)
                case "B.npy":
                    np.save(path, self.triple[0])
                case "mueller.npy":
                    np.save(path, self.mueller)
                case "references":
                    samples = self.references
                    path.mkdir()
                    for sample, B in samples.items():
                        np.save(path / sample, B)
                case "recording.h5":
                    _record(path, self.mosaic, None)
                case "packed.h5":
                    _record(path, self.packed, "12p")
        return path

    def _check_mueller_size(self):
        if np.prod(self.size) > _MUELLER_PIXELS:
            raise NotApplicableError


def _record(path, frame, packing):
    config = Config()
    info = SourceInfo("benchmark", frame.shape, frame.dtype, packing=packing)
    setup = Setup(config.processing, None, info, config.read_options())
    header = Snapshot(setup, config).header(setup.processor(np.asarray), ())
    create_recording(path, header, overwrite=False)
    with Appender(path) as file:
        for index in range(FRAMES):
            known = {"frame_id": index, "arrival_ns": index * 10**7}
            file.add("", dict.fromkeys(recording.FRAME_COLUMNS) | known, {"raw": frame})
        file.commit(recording.COMPLETE, {})
