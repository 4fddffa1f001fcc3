"""The inputs of `malus process` as frames of maps, which can be computed in any order."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, tee
from pathlib import Path
from typing import Protocol

import numpy as np

from malus import __version__
from malus.acquisition.files import describe_item
from malus.acquisition.source import Capture
from malus.errors import FileError
from malus.optics.mosaic import DEFAULT_METHOD
from malus.optics.outputs import Output
from malus.pipeline.config import Config, ProcessingSettings, SettingError
from malus.pipeline.engines import Engine, choose_engine
from malus.pipeline.measurements import colour_of
from malus.pipeline.processor import Processor
from malus.pipeline.recordings import open_recording
from malus.pipeline.replay import Replay
from malus.pipeline.setup import files_of
from malus.pipeline.sources import find_recordings
from malus.processing.maps import Maps
from malus.storage.inputs import Item, ReadOptions, open_inputs
from malus.storage.measurements import RAW

Result = tuple[Maps, int]
"""One frame of maps, and how many of its pixels were saturated."""


class Job(Protocol):
    engine: Engine
    files: list[Path]
    """All that is read, other than what the config names."""
    kind: str
    frames: int
    outputs: dict[str, Output]
    like: Maps
    """Arrays of the shapes and types of a frame of maps."""
    fps: float | None
    notes: list[str]

    def run(self, frames: range) -> Iterator[Result]:
        """The arrays of each result are used again for the next."""


@dataclass(frozen=True)
class Plan:
    """All that says what a job is. It can be sent to another machine that sees the same files."""

    config: Config
    inputs: Sequence[Path]
    options: ReadOptions

    def open(self) -> Job:
        engine = choose_engine(self.config.device)
        if recordings := find_recordings(self.inputs):
            return RecordingsJob(self, recordings, engine)
        return FilesJob(self, engine)

    def absolute(self) -> "Plan":
        given = self.config.processing.model_dump(exclude_unset=True)
        processing = ProcessingSettings.model_validate(given, context={"folder": Path.cwd()})
        config = self.config.model_copy(update={"processing": processing})
        return replace(self, config=config, inputs=[path.absolute() for path in self.inputs])

    def fingerprint(self, job: Job, frames: range | None = None) -> str:
        """Changes with anything that could change the results."""
        config = self.absolute().config
        files = {*job.files, *files_of(config.processing)}
        for path in [path for path in files if path.suffix.lower() == ".cod"]:
            files |= set(path.parent.glob("*.[cC][oO][dD]"))
        digest = hashlib.sha256()
        # The default method is listed too: it has changed between releases.
        settings = {"method": DEFAULT_METHOD} | config.processing.model_dump(exclude_unset=True)
        digest.update(
            repr((__version__, config.device, settings, job.outputs, self.options, frames)).encode()
        )
        digest.update(repr([path.absolute() for path in job.files]).encode())
        for path in sorted(path.absolute() for path in files if path.is_file()):
            status = path.stat()
            digest.update(repr((path, status.st_size, status.st_mtime_ns)).encode())
        return digest.hexdigest()[:16]


class FilesJob:
    def __init__(self, plan: Plan, engine: Engine) -> None:
        self.engine, self._config = engine, plan.config
        self._inputs = inputs = open_inputs(plan.inputs, plan.options)
        settings = plan.config.processing
        self.files = [*inputs.files, *inputs.calibrations]
        self.kind: str = inputs.kind
        self.fps: float | None = None
        self.frames, left_over = divmod(len(inputs), settings.average)
        if left_over:
            raise SettingError(
                ("processing", "average"),
                f"{len(inputs)} frames don't make groups of {settings.average}",
            )
        used = [settings.calibration] if settings.calibration else inputs.calibrations
        self.notes = [f"calibration: {path}" for path in used]
        self._prepare(inputs[0])
        self.outputs, self.like = self._processor.outputs, self._processor.empty_maps(engine.empty)

    def run(self, frames: range) -> Iterator[Result]:
        average, read = self._config.processing.average, self._inputs.__getitem__
        indices, to_read = tee(frame * average + n for frame in frames for n in range(average))
        with ThreadPoolExecutor(1, "malus-read") as reader:
            ahead = (reader.submit(read, index) for index in to_read)
            upcoming = next(ahead, None)
            for index in indices:
                assert upcoming is not None
                item, upcoming = upcoming.result(), next(ahead, None)
                if not item.corrected_like(self._model):
                    if self._processor.pending:
                        raise FileError(
                            f"{item.name}: can't be averaged with {self._model.name}, which has "
                            "another dark or calibration."
                        )
                    self._prepare(item)
                self._processor.check_mono(item.data, item.name)
                work = partial(self._processor.process, Capture(index, saturation=item.saturation))
                applied, wait = self.engine.submit(work, item.data, self.like)
                saturated = wait()
                if applied:
                    yield self.like, saturated

    def _prepare(self, item: Item) -> None:
        config, inputs = self._config, self._inputs
        info = describe_item(inputs, item, item.name)
        if inputs.kind != "mueller":
            config.check_for_files(have_dark=item.dark is not None)
        self._model = item
        self._processor = Processor(
            config.processing, config.outputs, info, inputs.options, self.engine.upload
        )


class RecordingsJob:
    """Each recording has its own settings. All have the outputs of the first."""

    def __init__(self, plan: Plan, paths: list[Path], engine: Engine) -> None:
        self.engine, self.files, self._plan = engine, paths, plan
        self._prepare(0, plan.config)
        self.outputs, self.fps = self._processor.outputs, self._replay.fps
        self.like, self.notes = self._maps, list[str]()
        self._config = plan.config.model_copy(update={"outputs": list(self.outputs)})
        counts, kind = [], self._replay.setup.info.kind
        self.kind: str = kind
        mono = self._processor.colour is None
        for path in paths:
            replay = self._replay if path == paths[0] else Replay(path, self._config, plan.options)
            if (other := replay.setup.info.kind) != kind:
                raise FileError(
                    f"{path}: is of the kind {other}, but {paths[0]} is of the kind {kind}. "
                    "Give only files that are alike."
                )
            if (colour_of(replay.setup.processing, replay.setup.info) is None) != mono:
                raise FileError(
                    f"{path}: and {paths[0]} are not both colour or both mono. "
                    "Give only files that are alike."
                )
            counts.append(len(replay.groups))
            if not counts[-1]:
                raise FileError(f"{path}: has no frame, or too few for one average.")
            if left_out := len(replay.stored) - replay.groups.size:
                self.notes.append(f"{path}: {left_out} frames are in no complete average")
            if flaws := replay.stored.flaws:
                self.notes.append(f"{path}: {flaws}")
        self._starts = [0, *accumulate(counts)]
        self.frames = self._starts[-1]

    def run(self, frames: range) -> Iterator[Result]:
        for frame in frames:
            if (number := bisect_right(self._starts, frame) - 1) != self._number:
                self._prepare(number, self._config)
            group = self._replay.groups[frame - self._starts[number]]
            yield self._maps, self._replay.compute(group, self._processor, self.engine, self._maps)

    def _prepare(self, number: int, config: Config) -> None:
        self._replay = Replay(self.files[number], config, self._plan.options)
        self._processor = self._replay.setup.processor(self.engine.upload)
        self._number, self._maps = number, self._processor.empty_maps(self.engine.empty)


class RawJob:
    """A recording's raw frames, unpacked."""

    def __init__(self, path: Path) -> None:
        self._recording = recording = open_recording(path)
        if not len(recording):
            raise FileError(f"{path}: has no frame.")
        self.engine, self.files = choose_engine("cpu"), [path]
        self.kind: str = recording.kind
        self.fps: float | None = recording.fps
        self.frames, self.notes = len(recording), list[str]()
        if recording.flaws:
            self.notes.append(f"{path}: {recording.flaws}")
        self.like: Maps = {RAW: np.empty_like(recording[0].raw)}
        self.outputs: dict[str, Output] = {RAW: Output("counts")}

    def run(self, frames: range) -> Iterator[Result]:
        return (({RAW: self._recording[index].raw}, 0) for index in frames)
