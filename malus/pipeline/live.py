"""The running pipeline: one thread each acquires, computes and publishes."""

import logging
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Self

from numpy.typing import NDArray

from malus.acquisition.source import Capture
from malus.errors import DeviceError
from malus.pipeline.config import Config
from malus.pipeline.control import Controls, planes_of
from malus.pipeline.drift import Drift
from malus.pipeline.engines import IN_FLIGHT, Submitted, choose_engine
from malus.pipeline.levels import FrameLevels
from malus.pipeline.raw_offer import RawCollector, create_raw_offer
from malus.pipeline.recorder import RecordingSummary
from malus.pipeline.replay import ReplayedCapture
from malus.pipeline.sources import open_source
from malus.pipeline.specimen import Meta, Request
from malus.pipeline.taps import Taps, Ticket
from malus.processing.network import AbandonedError, still_wanted
from malus.stream.pool import BASE_BUFFERS
from malus.stream.publisher import Draft, Publisher
from malus.stream.wire import FrameInfo

_WAITING_FRAMES = 4
"""Rides out a hiccup. Any more would only add latency when computing can't keep up."""
_MAX_PREFAULTED_RAW_BYTES = 64 << 20
"""Larger raw frames come so slowly that their buffers can be paged in after the start."""
_POLL_S = 0.05
_DRAIN_S = 0.3
"""How long frames that are already here may still be computed after a stop."""

log = logging.getLogger(__name__)


class _AcquiredFrame(NamedTuple):
    raw: NDArray[Any]
    capture: Capture
    ticket: Ticket
    source_lost_total: int
    """How many frames the source had lost in this run when it delivered this one."""


class _SubmittedFrame(NamedTuple):
    acquired: _AcquiredFrame
    draft: Draft
    submitted: Submitted
    levels: FrameLevels
    pending_count: int
    """`Processor.pending` after this frame."""
    lost_total: int
    """How many frames before this one were lost, at any stage."""


@dataclass(frozen=True)
class Statistics:
    """Once a run has ended, acquired + lost in the source = published * average + dropped."""

    acquired: int
    published: int
    dropped: dict[str, int]
    """By cause: the source's own; busy; averaging, for an average cut short; and stopped."""
    fps: float
    latency_ms: float
    """From a frame's arrival until it is published: the median of recent frames."""
    subscribers: int
    recording: RecordingSummary | None
    """The one under way, else the last one."""
    drift: dict[str, float]
    """`check_age_s` and `temperature_change_c`, where they are known."""


class Pipeline:
    """Opens the source and the endpoint of a config, and runs until it is closed.

    `wait` raises whatever stopped one of its threads. `record` is a recording that starts with the
    first frame.
    """

    def __init__(self, config: Config, record: Path | None = None, overwrite: bool = False) -> None:
        self.config = config
        self._stopping, self._ready, self._ended = (threading.Event() for _ in range(3))
        self._stop_at = float("inf")
        self._failure: BaseException | None = None
        self._exhausted = self._hurried = self._is_gpu_full = False
        self._free: SimpleQueue[NDArray[Any]] = SimpleQueue()
        self._waiting: SimpleQueue[_AcquiredFrame | None] = SimpleQueue()
        self._computed: SimpleQueue[_SubmittedFrame | None] = SimpleQueue()
        self._room = threading.Semaphore(IN_FLIGHT)
        self._acquired = self._published = self._busy = self._stopped = 0
        self._lost_before: Counter[str] = Counter()
        self._recent: deque[tuple[float, float]] = deque(maxlen=64)
        with ExitStack() as stack, config.blaming():
            self._open(stack, record, overwrite)
            self._resources = stack.pop_all()

    def _open(self, stack: ExitStack, record: Path | None, overwrite: bool) -> None:
        config, stream = self.config, self.config.stream
        self.engine = choose_engine(config.device)
        self.source, setup = open_source(config)
        stack.callback(self.source.close)
        info = self.source.info
        self.processor = setup.processor(self.engine.upload)
        self._drift = Drift(self.source, self.processor.calibration_file)
        stack.callback(self._drift.close)
        self._taps = Taps(
            config, self.source, setup, self.processor, self._ended, lambda: self._hurried
        )
        controls = Controls(self, self._taps)
        description = {"source": info.name, "kind": info.kind, "device": self.engine.name}
        raw_offer = create_raw_offer(setup, self.processor)
        self._raw_collector = RawCollector(raw_offer.plane, self.processor.average)
        is_prefaulted = math.prod(info.shape) * info.dtype.itemsize <= _MAX_PREFAULTED_RAW_BYTES
        self.publisher = Publisher(
            stream.endpoint,
            planes_of(self.processor.outputs, self.processor.size),
            description={
                **info.details,
                **description,
                "calibrated": self.processor.calibrated,
                **controls.description,
            },
            pub_endpoint=stream.pub_endpoint,
            allow_remote=stream.allow_remote,
            pin=self.engine.pin,
            device=self.engine.device,
            raw_offer=raw_offer,
            initial_buffer_count=BASE_BUFFERS if is_prefaulted else 1,
            commands=controls.commands,
            keys=stream.keys,
            control_endpoint=stream.control_endpoint,
        )
        stack.enter_context(self.publisher)
        raw_buffers = [
            self.engine.empty(info.shape, info.dtype) for _ in range(_WAITING_FRAMES + 2)
        ]
        for index, raw in enumerate(raw_buffers):
            if is_prefaulted or index == 0:
                raw.fill(0)
            self._free.put(raw)
        draft = self.publisher.reserve()
        self.engine.submit(self.processor.warm_up, raw_buffers[0], draft.arrays).wait()
        self.publisher.discard(draft)
        stack.callback(self._taps.close)
        if record:
            self._taps.start(record, (), overwrite)
        stack.callback(self._join, threads := list[threading.Thread]())
        for stage, next_queue in (
            (self._publish, None),
            (self._compute, self._computed),
            (self._acquire, self._waiting),
        ):
            name = f"malus{stage.__name__.replace('_', '-')}"
            thread = threading.Thread(None, self._guard, name, (stage, next_queue), daemon=True)
            thread.start()
            threads.append(thread)
        controls.ready.set()

    def wait(self, timeout_s: float | None = None) -> bool:
        """True once the run has ended, and False if it is still going after `timeout_s`."""
        deadline = time.monotonic() + (float("inf") if timeout_s is None else timeout_s)
        # In slices, since on Windows Ctrl-C doesn't interrupt a wait.
        while (left := deadline - time.monotonic()) > 0 and not self._ended.wait(min(left, 0.2)):
            pass
        ended = self._ended.is_set()
        self.publisher.check()
        if self._failure:
            with self.config.blaming():
                raise self._failure
        return ended

    def statistics(self) -> Statistics:
        now, recent = time.perf_counter(), list(self._recent)
        span = recent[-1][0] - recent[0][0] if recent else 0
        flowing = span > 0 and now - recent[-1][0] < max(1.0, 3 * span / len(recent))
        return Statistics(
            acquired=self._acquired,
            published=self._published,
            dropped=self._dropped(),
            fps=(len(recent) - 1) / span if flowing else 0.0,
            latency_ms=sorted(ms for _, ms in recent)[len(recent) // 2] if recent else 0.0,
            subscribers=self.publisher.subscribers,
            recording=next(reversed(self.recordings()), None),
            drift=self._drift.now(),
        )

    def start_recording(self, path: Path | None = None, maps: Iterable[str] = ()) -> Path:
        """Record raw frames and these outputs, by default to the config's `recording.folder`."""
        return self._taps.start(path, maps, overwrite=False)

    def stop_recording(self) -> RecordingSummary:
        return self._taps.stop()

    @property
    def storing(self) -> list[str] | None:
        """The outputs that the recording under way stores, or None if there is no recording."""
        return self._taps.storing

    def recordings(self) -> list[RecordingSummary]:
        """Those of this run so far, without its captures."""
        return self._taps.summaries()

    def capture(
        self, name: str, average: int = 1, meta: Meta | None = None, timeout_s: float | None = None
    ) -> RecordingSummary:
        """As `malus.capture`, from frames that begin after this call."""
        request = Request(self.config, name, average, meta or {}, timeout_s)
        return self._taps.capture(request)

    def hurry(self) -> None:
        """Have `close` wait only a second for a disk that hangs. A signal handler may call this."""
        self._hurried = True

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is KeyboardInterrupt:
            self.hurry()
        self.close()

    def _join(self, threads: list[threading.Thread]) -> None:
        self._stop_at = time.perf_counter() + _DRAIN_S
        self._stopping.set()
        self._taps.wind_down()
        if not any(thread.name == "malus-acquire" for thread in threads):
            # The start was interrupted, so no stage will tell the next that it has ended.
            self._waiting.put(None)
            self._computed.put(None)
        for thread in threads:
            thread.join()

    def _guard(self, stage: Callable[[], None], next_queue: SimpleQueue[Any] | None) -> None:
        """Run a stage, tell the next one when it ends, and stop them all if it fails."""
        try:
            stage()
        except BaseException as error:
            self._failure = self._failure or error
            self._stop_at = 0
            self._stopping.set()
            self._ended.set()
        finally:
            if next_queue is None:
                self._ended.set()
            else:
                next_queue.put(None)

    def _dropped(self) -> dict[str, int]:
        unfinished = self.processor.pending if self._ended.is_set() else 0
        counts = {"busy": self._busy, "stopped": self._stopped}
        averaging = {"averaging": self.processor.discarded + unfinished}
        for cause, count in (*self._count_source_losses().items(), *averaging.items()):
            counts[cause] = counts.get(cause, 0) + count
        return {cause: count for cause, count in counts.items() if count > 0}

    def _count_source_losses(self) -> dict[str, int]:
        """Return the frames that the source has lost since the run began, by cause."""
        lost = dict(self.source.lost) if self._ready.is_set() else {}
        return {cause: count - self._lost_before[cause] for cause, count in lost.items()}

    def _acquire(self) -> None:
        self._await_start(scratch := self._free.get())
        raw: NDArray[Any] | None = scratch
        while raw is not None and not self._stopping.is_set():
            try:
                capture = self.source.read(raw, _POLL_S)
            except EOFError:
                self._exhausted = True
                return
            if capture is not None:
                self._acquired += 1
                ticket, lost = self._taps.frame(raw, capture), self._count_source_losses()
                self._waiting.put(_AcquiredFrame(raw, capture, ticket, sum(lost.values())))
                raw = self._next_buffer()

    def _await_start(self, scratch: NDArray[Any]) -> None:
        """A camera runs from the moment it opens. What it took before now is not of this run."""
        wanted = self.config.stream.wait_for_subscribers
        while self.publisher.subscribers < wanted and not self._stopping.wait(0.01):
            pass
        if self.source.info.live:
            deadline = time.perf_counter() + 0.5
            while self.source.read(scratch, 0) and time.perf_counter() < deadline:
                pass
            self._lost_before = Counter(self.source.lost)
        self._ready.set()

    def _next_buffer(self) -> NDArray[Any] | None:
        """A live source can't wait, so it takes back the oldest frame that is still waiting."""
        while not self._stopping.is_set():
            if self.source.info.live and self._free.empty() and self._waiting.qsize() > 1:
                with suppress(Empty):
                    if oldest := self._waiting.get_nowait():
                        self._busy += 1
                        return oldest.raw
            with suppress(Empty):
                return self._free.get(timeout=_POLL_S)
        return None

    def _compute(self) -> None:
        still_wanted.set(lambda: time.perf_counter() < self._stop_at)
        processed_count = 0
        while item := self._waiting.get():
            if not self._has_room() or (draft := self._reserve_draft()) is None:
                self._stopped += 1
                continue
            raw, capture, ticket, source_lost_total = item
            if isinstance(capture, ReplayedCapture) and capture.pose:
                self.processor.set_transform(*capture.pose)
            work = partial(self.processor.process, capture)
            try:
                submitted = self.engine.submit(work, raw, draft.arrays)
            except AbandonedError:
                self.publisher.discard(draft)
                self._stopped += self.processor.average
                continue
            processed_count += 1
            # `dropped` can already count later frames, so this counts by the frame's own serial.
            busy_total = ticket.serial - processed_count
            lost_total = source_lost_total + busy_total + self.processor.discarded
            levels, pending_count = self.processor.levels.of(capture), self.processor.pending
            self._computed.put(
                _SubmittedFrame(item, draft, submitted, levels, pending_count, lost_total)
            )

    def _has_room(self) -> bool:
        """Wait for the engine and, if the source can wait too, for those who want every frame."""
        publisher, live = self.publisher, self.source.info.live
        while time.perf_counter() < self._stop_at:
            if not live and publisher.backlog + IN_FLIGHT + 1 > publisher.capacity:
                time.sleep(0.002)
            elif self._room.acquire(timeout=_POLL_S):
                return True
        return False

    def _reserve_draft(self) -> Draft | None:
        """Return a buffer for the next frame, or None if the run stops before one is free."""
        while time.perf_counter() < self._stop_at:
            if self._is_gpu_full and not self.publisher.poll_free_buffer():
                time.sleep(0.001)
                continue
            try:
                return self.publisher.reserve()
            except DeviceError as error:  # Another process has taken the rest of the GPU's memory.
                log.warning("Frames will wait for the buffers that subscribers hold: %s", error)
                self._is_gpu_full = True
        return None

    def _publish(self) -> None:
        used = self.processor.calibration_file or self.processor.calibration
        calibration = used.hash if used else None
        while entry := self._computed.get():
            (raw, capture, ticket, _), draft, (applied, wait), levels, pending, lost_total = entry
            saturated = wait()
            if self.publisher.needs_raw:
                self._raw_collector.add_frame(raw, levels, pending)
            else:
                self._raw_collector.discard_frames()
            self._free.put(raw)
            self._taps.step(ticket, pending, self._published, applied, draft)
            if applied is None:
                self.publisher.discard(draft)
            else:
                info = FrameInfo(
                    frame_id=capture.frame_id,
                    arrival_ns=capture.arrival_ns,
                    camera_timestamp_ns=capture.camera_timestamp_ns,
                    exposure_us=capture.exposure_us,
                    gain_db=capture.gain_db,
                    calibration=calibration,
                    calibrated=self.processor.calibrated,
                    dark_applied=applied.dark,
                    saturated=saturated,
                    dropped=self._dropped(),
                    lost_total=lost_total,
                    settings=applied.settings | self._drift.now(),
                )
                self.publisher.publish(draft, info, self._raw_collector.take_frames(applied))
                self._published += 1
                self._recent.append(
                    (time.perf_counter(), (time.time_ns() - capture.arrival_ns) / 1e6)
                )
            self._room.release()
        if self._exhausted and not self._failure:
            while self.publisher.backlog and not self._stopping.wait(0.01):
                pass
            self.publisher.close(finished=True)
