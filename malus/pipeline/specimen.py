"""Specimen capture: a few frames begun after the request, with their averaged maps."""

import json
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from malus.acquisition.source import Capture, SourceInfo
from malus.errors import DeviceError, FileError, InputError
from malus.pipeline.config import MAX_AVERAGE, Config, load_config
from malus.pipeline.engines import choose_engine
from malus.pipeline.processor import Processor
from malus.pipeline.recorder import Recorder, RecordingSummary
from malus.pipeline.replay import Replay, ReplaySource
from malus.pipeline.setup import Snapshot
from malus.pipeline.sources import open_source
from malus.processing.arrays import number
from malus.storage import recording
from malus.storage.appending import Appender
from malus.storage.atomic import atomic_write

MAX_NAME, MAX_META = 256, 16 << 10
_SILENCE_S = 120.0
_TRANSIT_NS = 250_000_000
"""Allowed for from the end of an exposure until its frame arrives: readout, cable and queues."""
_STEADY_FRAMES = 3
"""At one exposure, for auto-exposure to count as settled."""

Meta = Mapping[str, str | float | bool]


def next_path(folder: Path, stem: str) -> Path:
    """One past the highest number in use, so that a deleted file's is not given out again."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        names = [re.fullmatch(rf"{stem}-([0-9]+)\.h5", path.name) for path in folder.iterdir()]
    except OSError as error:
        raise FileError(f"{folder}: can't hold recordings: {error.strerror}.") from error
    return folder / f"{stem}-{max((int(name[1]) for name in names if name), default=0) + 1:04}.h5"


class Request:
    """Chooses the frames of one capture from those that it is offered."""

    def __init__(
        self, config: Config, name: str, average: int, meta: Meta, timeout_s: float | None
    ) -> None:
        _check(name, average, meta)
        self._config, self._average = config, average
        self._specimen = {"name": name, "meta": dict(meta), "average": average}
        self._timeout_s = None if timeout_s is None else number(timeout_s, "timeout", at_least=0)
        self._asked_ns, self._asked_at = time.time_ns(), time.monotonic()
        self._lock = threading.Lock()
        self._recorder: Recorder | None = None
        self._taken = self._furthest = self._steady = 0
        self._settings: object = None
        self._spoilt = False

    def aim(self, info: SourceInfo, *, running: bool) -> None:
        """`running` says whether the source was already at work at the time of the request."""
        self._info, self._fresh = info, not (running and info.live)
        order = json.loads(str(info.details["order"])) if info.details.get("sliding") else [0]
        # A sliding polarimeter's B shares frames with those of the cycle before it.
        self._arrivals: deque[int] = deque(maxlen=len(order))
        self._sharing = 0

    def offer(self, raw: NDArray[Any], capture: Capture) -> bool:
        """True if the frame brings the capture further than it has been."""
        with self._lock:
            if (settings := (capture.exposure_us, capture.gain_db)) != self._settings:
                self._spoilt |= 0 < self._taken < self._average
                self._settings, self._steady = settings, 0
            self._steady += 1
            self._sharing -= 1
            recorder = self._recorder if self._is_usable(capture) else None
            self._arrivals.append(capture.arrival_ns)
            live = self._info.live
            if recorder and (recorder.has_room() or not live):
                recorder.add_frame(raw, capture, lambda: not self._is_late())
                self._taken += 1
                self._sharing, self._heard_at = self._arrivals.maxlen or 1, time.monotonic()
            further, self._furthest = self._taken > self._furthest, max(self._taken, self._furthest)
            return further

    def fulfil(
        self,
        snapshot: Snapshot,
        processor: Processor,
        wait: Callable[[], bool],
        hurried: Callable[[], bool] = lambda: False,
    ) -> RecordingSummary:
        """`wait` lets a frame or a moment pass, and returns False once no more frames can come."""
        header = snapshot.header(processor, processor.outputs, **self._specimen)
        path = next_path(self._config.recording.folder, "capture")
        self._heard_at = time.monotonic()
        with atomic_write(path) as temporary:
            try:
                while not self._collect(
                    Recorder(temporary, header, True, hurried, self._average), wait
                ):
                    pass
                self._add_maps(temporary)
            except FileError as error:
                raise FileError(str(error).replace(str(temporary), str(path))) from error
        return RecordingSummary(str(path), self._average, {})

    def _collect(self, recorder: Recorder, wait: Callable[[], bool]) -> bool:
        """False if the camera's settings changed on the way, so that it has to start again."""
        try:
            with self._lock:
                self._recorder, self._taken, self._spoilt = recorder, 0, False
            while self._taken < self._average and not (self._spoilt or recorder.summary().error):
                if (late := self._is_late()) or not (wait() or self._taken == self._average):
                    when = "in the time allowed" if late else "before it ended"
                    raise DeviceError(
                        f"{self._info.name} gave {self._taken} of {self._average} frames {when}. "
                        "Nothing was saved."
                    )
        finally:
            with self._lock:
                self._recorder = None
            summary = recorder.close()
        if summary.error or summary.lost:
            problem = summary.error or f"{summary.path}: the disk is too slow"
            raise FileError(f"{problem}. Nothing was saved.")
        return not self._spoilt

    def _add_maps(self, path: Path) -> None:
        replay, engine = Replay(path, Config()), choose_engine(self._config.device)
        replay.check_dark()
        processor = replay.setup.processor(engine.upload)
        maps = processor.empty_maps(engine.empty)
        replay.compute(replay.groups[0], processor, engine, maps)
        with Appender(path) as file:
            file.add("maps", {"raw_index": self._average - 1}, maps)
            file.commit(recording.COMPLETE, {})

    def _is_usable(self, capture: Capture) -> bool:
        auto = getattr(self._config.source, "exposure_us", None) == "auto"
        if self._spoilt or self._taken == self._average or self._sharing > 0:
            return False
        if auto and self._steady < _STEADY_FRAMES:
            return False
        begun_ns = capture.arrival_ns
        if self._info.kind != "mosaic":  # A cycle begins where the one before it ended.
            begun_ns = self._arrivals[0] if len(self._arrivals) == self._arrivals.maxlen else 0
        exposure_ns = round(1e3 * (capture.exposure_us or 0))
        return self._fresh or begun_ns - exposure_ns - _TRANSIT_NS >= self._asked_ns

    def _is_late(self) -> bool:
        if self._timeout_s is None:
            return time.monotonic() - self._heard_at > _SILENCE_S
        return time.monotonic() - self._asked_at > self._timeout_s


def _check(name: str, average: int, meta: Meta) -> None:
    if not (isinstance(name, str) and name.strip() and name.isprintable()) or len(name) > MAX_NAME:
        raise InputError(f"a specimen's name is one line of 1 to {MAX_NAME} characters")
    if type(average) is not int or not 1 <= average <= MAX_AVERAGE:
        raise InputError(f"average must be a whole number from 1 to {MAX_AVERAGE:,}")
    if not isinstance(meta, Mapping) or not all(
        isinstance(key, str) and key and isinstance(value, str | int | float)
        for key, value in meta.items()
    ):
        raise InputError("meta gives each key a text or a number")
    try:
        size = len(json.dumps(dict(meta), ensure_ascii=False, allow_nan=False).encode())
    except ValueError as error:
        raise InputError(f"meta can't be stored: {error}") from error
    if size > MAX_META:
        raise InputError(f"meta is over the limit of {MAX_META >> 10} KiB")


def capture(
    config: Config | str | PathLike[str],
    name: str,
    average: int = 1,
    meta: Meta | None = None,
    timeout_s: float | None = None,
    *,
    step: Callable[[], None] = lambda: None,
) -> RecordingSummary:
    """Open a config's source, and save `average` frames of it with their averaged maps.

    It fails after `timeout_s` or, by default, after two minutes without a frame. `step` is called
    for each frame, for a progress bar.
    """
    config = config if isinstance(config, Config) else load_config(Path(config))
    request = Request(config, name, average, meta or {}, timeout_s)
    with config.blaming():
        source, setup = open_source(config)
        with closing(source):
            processor = setup.processor(lambda array: array)
            if isinstance(source, ReplaySource):
                processor.set_transform(*source.first_pose)
            request.aim(source.info, running=False)
            raw = np.empty(source.info.shape, source.info.dtype)

            def read() -> bool:
                try:
                    if (taken := source.read(raw, 0.05)) and request.offer(raw, taken):
                        step()
                except EOFError:
                    return False
                return True

            return request.fulfil(Snapshot(setup, config), processor, read)
