"""Where recordings and captures draw frames from a running pipeline."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from malus.acquisition.source import Capture, Source
from malus.errors import FileError, InputError
from malus.optics.outputs import Output
from malus.pipeline.config import Config
from malus.pipeline.processor import Applied, Pose, Processor
from malus.pipeline.recorder import Recorder, RecordingSummary
from malus.pipeline.setup import Setup, Snapshot, files_of
from malus.pipeline.specimen import Request, next_path
from malus.storage.recording import Header
from malus.stream.publisher import Draft

_SETTLE_S = 5.0
"""How long the last frames of a recording may take to get through the pipeline."""


class Ticket(NamedTuple):
    """Goes through the pipeline with a raw frame."""

    serial: int
    recorder: Recorder | None = None
    place: int | None = None


class Taps:
    """The acquiring thread calls `frame`, the publishing one `step`, and any thread the rest."""

    def __init__(
        self,
        config: Config,
        source: Source,
        setup: Setup,
        processor: Processor,
        ended: threading.Event,
        hurried: Callable[[], bool],
    ) -> None:
        self._hurried = hurried
        self._config, self._source, self._ended = config, source, ended
        self._processor, self._average = processor, setup.processing.average
        self._inputs = [*files_of(config.processing), *filter(None, [setup.recording])]
        self._snapshot = Snapshot(setup, config, processor.calibration_file)
        self._switching, self._capturing, self._tapping = (threading.Lock() for _ in range(3))
        self._choosing = threading.Lock()
        self._kept: list[str] = []
        """The outputs that must stay, from the moment that a recording begins to start."""
        self._recorder: Recorder | None = None
        self._recordings: list[Recorder | RecordingSummary] = []
        """Only the summary is kept of one that has ended."""
        self._request: Request | None = None
        self._source_lost: Counter[str] | None = None
        self._acquired = self._settled = self._steps = 0
        self._give_up_at = float("inf")

    @property
    def storing(self) -> list[str] | None:
        """The outputs that the recording under way stores, or None if there is no recording."""
        return self._kept if self._recorder else None

    def set_outputs(self, names: list[str], switch: Callable[[dict[str, Output]], None]) -> None:
        """As `Processor.set_outputs`, unless a recording needs one that would go."""
        with self._choosing:
            if stored := [name for name in self._kept if name not in names]:
                raise InputError(
                    f"the recording stores {', '.join(stored)}. Keep that, or stop it first"
                )
            self._processor.set_outputs(names, switch)

    def start(self, path: Path | None, maps: Iterable[str], overwrite: bool) -> Path:
        maps = list(dict.fromkeys([maps] if isinstance(maps, str) else maps))
        with self._switching:
            if self._ended.is_set():
                raise InputError("the run has ended, so there is nothing to record")
            if self._recorder:
                raise InputError(f"{self._recorder.path.name} is being recorded. Stop that first")
            header = self._keep(maps or self._config.recording.maps)
            try:
                path = Path(path or next_path(self._config.recording.folder, "recording"))
                if path.exists() and any(map(path.samefile, filter(Path.exists, self._inputs))):
                    raise FileError(f"{path}: is an input of this run. Choose another name.")
                recorder = Recorder(path, header, overwrite, self._hurried)
            except BaseException:
                self._kept = []
                raise
            with self._tapping:
                self._recorder, self._source_lost = recorder, None
            self._recordings.append(recorder)
        return path

    def stop(self) -> RecordingSummary:
        with self._switching:
            if summary := self._stop():
                return summary
        raise InputError("nothing is being recorded")

    def summaries(self) -> list[RecordingSummary]:
        return [r.summary() if isinstance(r, Recorder) else r for r in self._recordings]

    def capture(self, request: Request) -> RecordingSummary:
        request.aim(self._source.info, running=True)
        with self._capturing:
            self._request = request
            try:
                return request.fulfil(
                    self._snapshot,
                    self._processor,
                    lambda: not self._ended.wait(0.02),
                    self._hurried,
                )
            finally:
                self._request = None

    def frame(self, raw: NDArray[Any], capture: Capture) -> Ticket:
        if request := self._request:
            request.offer(raw, capture)
        with self._tapping:
            self._acquired += 1
            if (recorder := self._recorder) is None:
                return Ticket(self._acquired)
            self._count_source_losses(recorder)
            return Ticket(
                self._acquired, recorder, recorder.add_frame(raw, capture, self._may_wait)
            )

    def step(
        self, ticket: Ticket, pending: int, sequence: int, applied: Applied | None, draft: Draft
    ) -> None:
        """Tell of a processed frame: it filled `draft`, or it is number `pending` in an average."""
        if ticket.recorder and ticket.place is not None:
            pose = applied.settings if applied else self._processor.pose._asdict()
            row = {
                "raw_index": ticket.place,
                "number": self._steps,
                "averaged": pending or self._average,
                "sequence": sequence,
                **{key: pose[key] for key in Pose._fields},
            }
            maps = None
            if applied:  # The recorder notes every name, and reads only the maps that it stores.
                stored_names = [name for name in ticket.recorder.map_names if name in draft.arrays]
                maps = draft.arrays | draft.read_planes(stored_names)
            ticket.recorder.add_step(row, maps, self._may_wait)
        self._steps += 1
        self._settled = ticket.serial

    def wind_down(self) -> None:
        """The run is ending: a disk that hangs must not keep it from that."""
        self._give_up_at = time.monotonic() + _SETTLE_S

    def close(self) -> None:
        with self._capturing, self._switching:
            self._stop()

    def _keep(self, maps: list[str]) -> Header:
        with self._choosing:
            outputs = self._processor.outputs
            if absent := [str(name) for name in maps if name not in outputs]:
                raise InputError(
                    f"{', '.join(absent)} can't be stored: only outputs can, which are "
                    f"{', '.join(outputs)}. Any map can be computed from the recording later"
                )
            header, self._kept = self._snapshot.header(self._processor, maps), maps
        return header

    def _stop(self) -> RecordingSummary | None:
        with self._tapping:
            recorder, self._recorder, last = self._recorder, None, self._acquired
            if recorder is None:
                return None
            self._count_source_losses(recorder)
        deadline = time.monotonic() + _SETTLE_S
        while self._settled < last and time.monotonic() < deadline and not self._ended.wait(0.005):
            pass
        self._kept = []
        self._recordings[-1] = summary = recorder.close()
        return summary

    def _count_source_losses(self, recorder: Recorder) -> None:
        before, self._source_lost = self._source_lost, Counter(dict(self._source.lost))
        if before is not None and (new := self._source_lost - before):
            recorder.add_lost(new)

    def _may_wait(self) -> bool:
        return not self._source.info.live and time.monotonic() < self._give_up_at
