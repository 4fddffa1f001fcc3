"""`malus.open_recording`: a recording's frames, with their metadata and any map."""

import operator
import os
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from malus.acquisition.source import Capture
from malus.errors import InputError
from malus.pipeline.config import Config, Device
from malus.pipeline.document import explain
from malus.pipeline.engines import Engine, choose_engine
from malus.pipeline.measurements import colour_of
from malus.pipeline.processor import Processor
from malus.pipeline.replay import Replay
from malus.processing.averaging import unpacked
from malus.processing.maps import Maps, Result

_LINEAR = {"s1", "i0", "mueller"}
"""These have values at dark pixels, so a transform needs their thresholds."""


def open_recording(
    path: str | os.PathLike[str], device: Device = "cpu", **processing: Any
) -> "Recording":
    """Keywords replace keys of the `processing` that was recorded, such as `calibration`."""
    try:
        given = {"device": device, "processing": processing}
        config = Config.model_validate(given, context={"folder": Path.cwd()})
    except ValidationError as error:
        key, problem = explain(error)
        raise InputError(f"{key[-1]}: {problem}") from error
    return Recording(Path(path).absolute(), config)


class Recording:
    """A sequence of frames. It holds no file open, and can be pickled or shared by threads."""

    def __init__(self, path: Path, config: Config) -> None:
        self.path, self._config = path, config
        self._replay = replay = Replay(path, config)
        self._lock = threading.Lock()
        self._processors: dict[int, Processor] = {}
        stored = replay.stored
        self.kind = replay.setup.info.kind
        self.colour = colour_of(replay.setup.processing, replay.setup.info)
        """The Bayer order of its frames, if they are a colour sensor's."""
        self.outputs: list[str] = replay.setup.outputs or []
        """The maps that were live. Any other can be asked for too."""
        self.name: str | None = stored.attributes.get("name")
        self.meta: dict[str, Any] = stored.meta
        self.lost = stored.lost
        self.flaws = stored.flaws
        """Empty if it was finished, and lost nothing."""
        self.fps: float | None = stored.fps

    def __len__(self) -> int:
        return len(self._replay.stored)

    def __getitem__(self, index: int) -> "RecordedFrame":
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"{self.path} has {len(self)} frames, and no frame {index}")
        index = int(index) % len(self)
        group = self._group(index).tolist()
        row, pose = self._replay.stored.row(index), self._replay.pose(group[-1])
        return RecordedFrame(self, index, tuple(group), row | pose._asdict())

    def __iter__(self) -> Iterator["RecordedFrame"]:
        return (self[index] for index in range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Recording, (self.path, self._config)

    @cached_property
    def _engine(self) -> Engine:
        return choose_engine(self._config.device)

    @cached_property
    def _group_numbers(self) -> NDArray[np.int64]:
        numbers, groups = np.full(len(self), -1), self._replay.groups
        numbers[groups] = np.arange(len(groups))[:, None]
        return numbers

    def _group(self, index: int) -> NDArray[np.int64]:
        number = self._group_numbers[index]
        return np.array([index]) if number < 0 else np.asarray(self._replay.groups[number])

    def _raw(self, index: int) -> NDArray[Any]:
        return unpacked(self._replay.stored.read(index), self._replay.setup.info.packing)

    def _maps(self, group: tuple[int, ...], names: Iterable[str] | None) -> Maps:
        replay, stored = self._replay, self._replay.stored
        names = [names] if isinstance(names, str) else list(names or self.outputs)
        whole = replay.unchanged and len(group) == replay.setup.processing.average
        row = int(np.searchsorted(stored.mapped, group[-1]))
        maps = Result()
        if whole and group[-1] in stored.mapped[row : row + 1] and {*names} <= {*stored.map_names}:
            maps.update({name: stored.read_map(name, row) for name in names})
            # Setting up a processor can take seconds.
            if not _LINEAR & {*names} and replay.setup.processing.fill == "nan":
                return maps
        with self._lock:
            if len(group) not in self._processors:
                setup = replay.setup.averaging(len(group))
                self._processors[len(group)] = setup.processor(self._engine.upload)
            processor = self._processors[len(group)]
            maps.settings = processor.thresholds(Capture(**stored.row(group[-1])))
            if not maps:
                computed = processor.empty_maps(self._engine.empty, names)
                # Taken out while in use: an error half way through an average would spoil the next.
                del self._processors[len(group)]
                replay.compute(np.array(group), processor, self._engine, computed)
                self._processors[len(group)] = processor
                maps.update(computed)
        return maps


@dataclass(frozen=True)
class RecordedFrame:
    """`frame["dolp"]` is a map, and `frame.exposure_us` an entry of `metadata`."""

    recording: Recording = field(repr=False)
    index: int
    averaged: tuple[int, ...]
    """The frames that its maps are made of: those of its average, or else just itself."""
    metadata: dict[str, Any]

    @cached_property
    def raw(self) -> NDArray[Any]:
        """As the source gave it, with the dark level still in it. Packed pixels are unpacked."""
        return self.recording._raw(self.index)

    def maps(self, names: Iterable[str] | None = None) -> Maps:
        """Several maps in one pass: by default those that were live."""
        return self.recording._maps(self.averaged, names)

    def __getitem__(self, name: str) -> NDArray[Any]:
        if not isinstance(name, str):
            raise InputError(f"a map is asked for by its name, not by {name!r}")
        return self.raw if name == "raw" else np.asarray(self.maps(name)[name])

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("metadata", ()):
            raise AttributeError(f"a recorded frame has no {name!r}")
        return self.metadata[name]
