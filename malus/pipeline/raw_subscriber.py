"""`malus.RawSubscriber`: receives raw frames, and computes the publisher's maps from them."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, TypeAdapter

from malus import __version__
from malus.acquisition.source import Capture, SourceInfo
from malus.errors import InputError, StreamError
from malus.kernels.memory import recycled_empty
from malus.pipeline.config import ProcessingSettings
from malus.pipeline.control import planes_of
from malus.pipeline.levels import Levels
from malus.pipeline.processor import Processor
from malus.pipeline.raw_offer import FILE_SETTINGS, SOURCE_FIELDS
from malus.processing.dofp import METHOD_NAMES
from malus.processing.maps import Maps
from malus.processing.models import is_network
from malus.processing.sensor import SensorCalibration
from malus.storage.inputs import ReadOptions
from malus.storage.sensor import MAPS as SENSOR_MAPS
from malus.stream import wire
from malus.stream.device_receiver import DeviceReceiver, create_receiver
from malus.stream.frame import Frame, make_read_only
from malus.stream.raw import ProcessingSetup, compute_checksum
from malus.stream.session import SessionOptions
from malus.stream.subscriber import DEFAULT_ENDPOINT, Subscriber
from malus.stream.subscription import Subscription, parse_output_names


class RawSubscriber(Subscriber):
    """A `Subscriber` that is sent only raw frames, and computes their maps on this machine.

    The maps equal the publisher's bit for bit. That is verified against the publisher's checksums
    at the first frame, and after each change of outputs, transform or dark.

    Args:
        endpoint: The publisher's address.
        outputs: Any maps that the pipeline can compute, and "raw". By default those it publishes.
        timeout: The seconds to wait for each frame; by default for ever.
        every_frame: Get every frame in order, rather than the newest whenever ready for one.
        max_fps: The most frames a second that are sent. It excludes `every_frame`.
        device: Where to compute. "cpu" gives read-only NumPy arrays; "cuda" or "cuda:N", CuPy's.

    Raises:
        StreamError: If the maps cannot be reproduced here, such as those of a network.
    """

    def __init__(
        self,
        endpoint: str = DEFAULT_ENDPOINT,
        outputs: Iterable[str] | None = None,
        timeout: float | None = None,
        every_frame: bool = False,
        *,
        max_fps: float | None = None,
        device: str = "cpu",
    ) -> None:
        if (names := parse_output_names(outputs)) == [wire.RAW]:
            raise InputError("outputs names no map. For raw frames alone, use malus.Subscriber.")
        subscription = Subscription.create([wire.RAW], every_frame, max_fps=max_fps, checksums=True)
        receiver = create_receiver(device)
        computer = _MapComputer(names, receiver)
        self._connect(SessionOptions(endpoint, subscription, ("tcp",), receiver, computer), timeout)


@dataclass(frozen=True)
class _PublishedCapture(Capture):
    """With the levels that the publisher used."""

    __pydantic_config__ = ConfigDict(extra="forbid")

    dark_applied: bool = False


class _PublishedLevels(Levels):
    """Applies the dark to the frames that the publisher applied it to."""

    def _fits(self, capture: Capture) -> bool:
        return isinstance(capture, _PublishedCapture) and capture.dark_applied


class _MapComputer:
    def __init__(self, names: list[str] | None, receiver: DeviceReceiver | None) -> None:
        self.run: str | None = None
        self._names, self._receiver = names, receiver
        self._map_names = names and [name for name in names if name != wire.RAW]
        self._captures_adapter = TypeAdapter(list[_PublishedCapture])
        self._is_verified = False
        self._mismatch: str | None = None

    def load_setup(self, run: str, setup: ProcessingSetup) -> None:
        if (version := wire.get_text(setup.settings, "software")) != __version__:
            raise StreamError(
                f"the publisher runs Malus {version}, and this is {__version__}, whose maps may "
                "differ. Install the same version at both ends."
            )
        with self._activate_device():
            try:
                self._processor, self._frame_plane = self._create_processor(setup)
            except (ValueError, LookupError, TypeError, AssertionError) as error:
                problem = " ".join(str(error).split())[:200]
                raise wire.malformed(f"the processing setup is unusable ({problem})") from error
            blank_frame = self._upload(np.zeros(self._frame_plane.shape, self._frame_plane.dtype))
            self._count = self._upload(np.zeros(1, np.int32))
            self._processor.warm_up(blank_frame, self._allocate_maps(self._map_names), self._count)
        self.run, self._setup, self._is_verified, self._mismatch = run, setup, False, None

    def compute_frame(self, frame: Frame) -> Frame:
        if self._processor.pending:  # Ctrl-C interrupted an average.
            self.load_setup(frame.run, self._setup)
        header = dict(frame.header)
        published_names = wire.get(header["settings"], "outputs", str).split(",")
        names = self._names or published_names
        map_names = self._map_names or published_names
        if is_checked := "checksums" in header:
            map_names = list(dict.fromkeys(published_names + map_names))
        with self._activate_device():
            maps = self._compute_maps(frame, map_names)
            if is_checked:
                self._verify_maps(frame, {name: maps[name] for name in published_names})
        if self._mismatch:
            raise StreamError(self._mismatch)
        if not self._is_verified:
            raise wire.malformed("the first raw frame has no checksums")
        planes = planes_of(self._processor.choose_outputs(map_names), self._processor.size)
        described = {entry["name"]: entry for entry in header["arrays"] + wire.write_planes(planes)}
        header["arrays"] = [described[name] for name in names]
        arrays = {name: frame[name] if name == wire.RAW else maps[name] for name in names}
        return Frame(arrays, header, frame.skipped, frame.lost)

    def _create_processor(self, setup: ProcessingSetup) -> tuple[Processor, wire.Plane]:
        settings, arrays = setup
        processing = _parse_processing(wire.get(settings, "processing", dict))
        plane = wire.read_planes(wire.get(settings, "frame", dict))[wire.RAW]
        source = settings["source"]
        types: dict[str, Any] = {field.name: field.type for field in fields(SourceInfo)}
        info = SourceInfo(
            name="the publisher's source",
            shape=plane.shape,
            dtype=np.dtype(plane.dtype),
            matrices=(arrays["A"], arrays.get("W")) if "A" in arrays else None,
            **{key: TypeAdapter(types[key]).validate_python(source[key]) for key in SOURCE_FIELDS},
        )
        sensor = None
        if layout := settings["sensor_layout"]:
            sensor = SensorCalibration(*(arrays[name] for name in SENSOR_MAPS), layout=layout)
        outputs, options = wire.get_list(settings, "outputs", str), ReadOptions()
        processor = Processor(processing, outputs, info, options, self._upload, sensor=sensor)
        dark: Any = settings["dark"]
        if dark is not None:
            dark = arrays[dark] if isinstance(dark, str) else float(dark)
        processor.levels = _PublishedLevels(
            processing, replace(info, dark=dark), options, self._upload
        )
        return processor, plane

    def _compute_maps(self, frame: Frame, names: list[str]) -> Maps:
        processor, raw = self._processor, frame[wire.RAW]
        raw_frames = [raw] if processor.average == 1 else list(raw)
        try:
            all_levels = wire.get_list(frame.header, "raw_levels", dict)
            captures = self._captures_adapter.validate_python(
                [{"frame_id": frame.frame_id, **levels} for levels in all_levels]
            )
            expected = self._frame_plane.shape, self._frame_plane.dtype
            if (raw_frames[0].shape, raw_frames[0].dtype) != expected:
                raise ValueError(f"raw is {raw.shape} {raw.dtype}")
            processor.set_transform(
                wire.get(dict(frame.settings), "rotate", float), frame.settings["flip"]
            )
            maps, applied = self._allocate_maps(names), None
            for capture, raw_frame in zip(captures, raw_frames, strict=True):
                applied = processor.process(capture, raw_frame, maps, self._count)
            if applied is None:
                raise ValueError(f"it has {len(raw_frames)} raw frames")
        except (ValueError, KeyError) as error:
            problem = " ".join(str(error).split())[:200]
            raise wire.malformed(
                f"a frame does not fit the processing setup ({problem})"
            ) from error
        if self._receiver is None:
            return {name: make_read_only(array) for name, array in maps.items()}
        self._receiver.device.cupy.cuda.get_current_stream().synchronize()
        return maps

    def _verify_maps(self, frame: Frame, maps: Maps) -> None:
        checksums = wire.get(frame.header, "checksums", dict)
        differing_names = [
            name
            for name, array in maps.items()
            if compute_checksum(array.get() if self._receiver else array) != checksums.get(name)
        ]
        self._is_verified = True
        if differing_names:
            self._mismatch = (
                f"{', '.join(differing_names)} of frame {frame.sequence}, as computed here, differ "
                "from the publisher's. Use the same Malus, NumPy and device at both ends, or "
                "subscribe to the maps with malus.Subscriber."
            )

    def _allocate_maps(self, names: list[str] | None) -> Maps:
        if self._receiver is None:
            return self._processor.empty_maps(recycled_empty, names)
        outputs = self._processor.choose_outputs(names)
        return self._receiver.allocate_arrays(planes_of(outputs, self._processor.size))

    def _upload(self, array: NDArray[Any]) -> Any:
        return self._receiver.device.upload_array(array) if self._receiver else array

    def _activate_device(self) -> AbstractContextManager[Any]:
        return self._receiver.device.activate() if self._receiver else nullcontext()


def _parse_processing(given: wire.Header) -> ProcessingSettings:
    """Refuse what could name a file or a network before pydantic, which would look for it."""
    method = given.get("method")
    if FILE_SETTINGS & given.keys() or method not in METHOD_NAMES or is_network(method):
        raise ValueError("it names a file or a network")
    return ProcessingSettings.model_validate(given)
