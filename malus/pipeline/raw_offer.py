"""The pipeline's side of raw subscriptions: its raw frames, and what decides their maps."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from malus import __version__
from malus.errors import InputError
from malus.kernels.memory import recycled_empty
from malus.pipeline.levels import FrameLevels
from malus.pipeline.processor import Applied, Pose, Processor
from malus.pipeline.setup import Setup
from malus.processing.models import is_network
from malus.stream import wire
from malus.stream.raw import ProcessingSetup, RawData, RawOffer

SOURCE_FIELDS = ("live", "packing", "origin", "layout", "colour", "kind")
"""Those of `SourceInfo` that are sent as they are. `name` is not: it can hold paths."""
FILE_SETTINGS = {"sensor", "calibration", "dark"}
"""Those of `processing` that can name a file. Their contents are sent instead."""
MAX_AVERAGE_FRAMES, MAX_AVERAGE_BYTES = 1024, 256 << 20
"""Of the raw frames of one average, which are sent together."""


def create_raw_offer(setup: Setup, processor: Processor) -> RawOffer:
    """Describe a run's raw frames and its processing, or say why either cannot be sent."""
    info, average = setup.info, processor.average
    try:
        frame_plane = wire.Plane(info.shape, info.dtype.newbyteorder("<"))
    except InputError as error:
        return RawOffer(refusal=f"its raw frames cannot be sent: {error}")
    limit = min(MAX_AVERAGE_FRAMES, max(MAX_AVERAGE_BYTES // frame_plane.nbytes, 1))
    if average > limit:
        return RawOffer(
            refusal=f"processing.average={average} exceeds the {limit} raw frames of this size "
            "that can be sent together. Subscribe to the maps instead."
        )
    plane = frame_plane if average == 1 else wire.Plane((average, *info.shape), frame_plane.dtype)
    if is_network(setup.processing.method):
        refusal = (
            "processing.method is a network, whose results differ between machines in their last "
            "bits. Subscribe to the maps, or to the output raw, with malus.Subscriber."
        )
        return RawOffer(plane, None, bool(info.packing), refusal)
    return RawOffer(plane, _export_setup(setup, processor, frame_plane), bool(info.packing))


def _export_setup(setup: Setup, processor: Processor, frame_plane: wire.Plane) -> ProcessingSetup:
    info, sensor, dark = setup.info, processor.sensor, processor.levels.host_dark
    processing = setup.processing.model_dump(mode="json", exclude=FILE_SETTINGS)
    arrays: dict[str, Any] = {}
    if info.kind == "mosaic":  # The publisher has checked that an unstated sensor is mono.
        processing["colour"] = processing["colour"] or info.colour or "mono"
    if calibration := processor.calibration:
        arrays |= {"A": calibration.A, "W": calibration.W}
        if processing["tolerance"] is None:
            processing["tolerance"] = calibration.tolerance
    elif info.kind == "analysed" and info.matrices:
        arrays["A"] = info.matrices[0]
    if sensor:
        arrays |= sensor.datasets
    if isinstance(dark, np.ndarray):
        name = "offset" if sensor and dark is sensor.offset else "dark"
        arrays[name], dark = dark, name
    settings = {
        "software": __version__,
        "source": {name: getattr(info, name) for name in SOURCE_FIELDS},
        "frame": {"arrays": wire.write_planes({wire.RAW: frame_plane})},
        "processing": processing,
        "outputs": list(processor.outputs),
        "dark": dark,
        "sensor_layout": sensor and sensor.layout,
    }
    arrays = {n: np.ascontiguousarray(a, a.dtype.newbyteorder("<")) for n, a in arrays.items()}
    return ProcessingSetup(settings, arrays)


class RawCollector:
    """Copies the raw frames of each published frame, whose own buffers are reused at once."""

    def __init__(self, plane: wire.Plane | None, average: int) -> None:
        self._plane, self._average = plane, average
        self._array: NDArray[Any] | None = None
        self._levels: list[wire.Header] = []

    def add_frame(self, raw: NDArray[Any], levels: FrameLevels, pending_count: int) -> None:
        """Copy a frame. `pending_count` is `Processor.pending` after it was processed."""
        index = (pending_count or self._average) - 1
        if index == 0 and self._plane:
            self._array, self._levels = recycled_empty(self._plane.shape, self._plane.dtype), []
        if self._array is None:  # The subscriber joined in the middle of this average.
            return
        np.copyto(self._array if self._average == 1 else self._array[index], raw)
        self._levels.append(
            {
                "dark_applied": levels.dark_applied,
                "black_level": None if levels.dark_applied else float(levels.dark),
                "saturation": levels.saturation and float(levels.saturation),
                "dark_noise": float(levels.dark_noise),
            }
        )

    def discard_frames(self) -> None:
        self._array = None

    def take_frames(self, applied: Applied) -> RawData | None:
        """Return the raw frames of the maps that `applied` describes, if it has them all."""
        array, self._array = self._array, None
        if array is None:
            return None
        state = applied.dark, *(applied.settings[key] for key in ("outputs", *Pose._fields))
        return RawData(array, self._levels, state)
