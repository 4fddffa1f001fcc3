"""Works out again what the live pipeline did with a recording's frames, or would have done."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from malus.acquisition.files import FileSettings, Pace
from malus.acquisition.source import Capture
from malus.errors import FileError
from malus.pipeline.config import Config, ProcessingSettings, SettingError
from malus.pipeline.engines import Engine
from malus.pipeline.levels import Levels
from malus.pipeline.processor import Pose, Processor
from malus.pipeline.setup import recorded_setup
from malus.processing.maps import Maps
from malus.storage.inputs import ReadOptions
from malus.storage.recording import StoredRecording

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class ReplayedCapture(Capture):
    pose: Pose | None = None
    """The transform's angle and flip, if they change at this frame."""


class Replay:
    """A recording under its own settings, except for those that `config` sets."""

    def __init__(self, path: Path, config: Config, options: ReadOptions | None = None) -> None:
        self.stored = stored = StoredRecording(path)
        setup, self._first_pose = recorded_setup(stored)
        changes = config.processing.model_dump(exclude_unset=True)
        recorded = setup.processing.model_dump()
        settings, transform = recorded | changes, changes.get("transform", {})
        fixed = {"rotate": 0.0, "flip": None} if transform is None else transform
        self._fixed: dict[str, Any] = {
            k: "none" if v is None else v for k, v in fixed.items() if k in Pose._fields
        }
        if "transform" in changes and transform is not None:
            rotate, flip = self._first_pose  # With `expand`, this decides the size.
            first = {"rotate": rotate, "flip": None if flip == "none" else flip}
            settings["transform"] = (recorded["transform"] or {}) | first | transform
        processing = ProcessingSettings.model_validate(settings)
        self.unchanged = not changes
        self._as_live = processing.average == setup.processing.average
        given = options.model_dump(include={"order", "wavelength"}) if options else {}
        self.setup = replace(
            setup,
            processing=processing,
            outputs=config.outputs or setup.outputs,
            options=setup.options.model_copy(update=given),
        ).with_foreign_files_read()
        if "dark" in changes:
            self.check_dark()

    @cached_property
    def groups(self) -> Indices:
        """The raw frames that make each frame of maps: a row of `average` indices for each."""
        n, stored = self.setup.processing.average, self.stored
        if n == 1:
            return np.arange(len(stored))[:, None]
        if self._as_live and "name" not in stored.attributes:
            # The live averages left out what the pipeline was too busy for.
            steps = stored.steps
            ends = np.flatnonzero(steps["averaged"] == n)
            ends = ends[ends >= n - 1]
            ends = ends[steps["number"][ends] - steps["number"][ends - n + 1] == n - 1]
            return np.asarray(steps["raw_index"][ends[:, None] + np.arange(1 - n, 1)])
        runs = np.split(np.arange(len(stored)), self._changes("exposure_us", "gain_db")[1:])
        return np.concatenate([run[: len(run) // n * n].reshape(-1, n) for run in runs])

    @property
    def fps(self) -> float | None:
        """The rate of its frames of maps."""
        return self.stored.fps and self.stored.fps / self.setup.processing.average

    def pose(self, index: int) -> Pose:
        """The transform's angle and flip at a raw frame."""
        steps, pose = self.stored.steps, self._first_pose
        if (row := np.searchsorted(steps["raw_index"], index, "right") - 1) >= 0:
            flip = steps["flip"][row].decode(errors="replace")
            with suppress(ValueError):
                flip = float(flip)
            pose = Pose(float(steps["rotate"][row]), flip)
        return pose._replace(**self._fixed)

    def compute(self, group: Indices, processor: Processor, engine: Engine, out: Maps) -> int:
        """Fill `out` with the maps of these frames, and return how many pixels were saturated."""
        processor.set_transform(*self.pose(group[-1]))
        applied, saturated = None, 0
        for index in group.tolist():
            work = partial(processor.process, Capture(**self.stored.row(index)))
            applied, wait = engine.submit(work, self.stored.read(index), out)
            saturated = wait()
        if applied is None:
            raise FileError(f"{self.stored.path}: its table of processed frames is damaged.")
        return saturated

    def check_dark(self) -> None:
        """Refuse a dark that fits none of the frames."""
        setup, misfit = self.setup, None
        levels = Levels(setup.processing, setup.info, setup.options, lambda array: array)
        for index in self._changes("exposure_us", "gain_db", "black_level", "saturation"):
            try:
                levels.of(Capture(**self.stored.row(index)))
            except SettingError as error:
                misfit = misfit or error
            else:
                return
        if misfit:
            raise misfit

    def _changes(self, *columns: str) -> Indices:
        """The first frame, and each at which one of these settings changed."""
        values = np.nan_to_num([self.stored.frames[name] for name in columns], nan=-1)
        return np.flatnonzero(np.diff(values, prepend=-2).any(0))


class ReplaySource:
    """A recording as a `Source`. With averaging it gives only frames of complete averages."""

    def __init__(self, replay: Replay, settings: FileSettings) -> None:
        self._replay, self._loop, self._pace = replay, settings.loop, Pace(settings.fps)
        self._order = replay.groups.ravel()
        if not len(self._order):
            raise FileError(f"{replay.stored.path}: has no frame, or no complete average.")
        self.info = replace(replay.setup.info, name=str(replay.stored.path), live=False)
        self.lost: Mapping[str, int] = {}
        self.first_pose = replay.pose(int(replay.groups[0, -1]))
        self._count = 0
        self._pose: Pose | None = None

    def read(self, into: NDArray[Any], timeout_s: float) -> Capture | None:
        laps, place = divmod(self._count, len(self._order))
        if laps and not self._loop:
            raise EOFError
        if not self._pace.wait(time.perf_counter() + timeout_s):
            return None
        stored, index = self._replay.stored, int(self._order[place])
        stored.read(index, into)
        self._count += 1
        row, ids = stored.row(index), stored.frames["frame_id"]
        row["frame_id"] += laps * int(ids[-1] - ids[0] + 1)
        del row["arrival_ns"]
        before, self._pose = self._pose, self._replay.pose(index)
        return ReplayedCapture(**row, pose=None if self._pose == before else self._pose)

    def close(self) -> None:
        pass
