"""A recording, or a file of maps from `malus process`, one frame at a time."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from malus.errors import FileError, InputError
from malus.optics.outputs import COLOUR, DOFP, MUELLER, PICTURE, THREE_ROWS
from malus.pipeline.recordings import open_recording
from malus.storage import hdf5
from malus.storage.containers import open_arrays
from malus.storage.maps import says_colour
from malus.viewer.feed import Feed, State
from malus.viewer.shot import OUTPUTS, Shot, output_of


class _Recorded:
    """Any map can be computed from the raw frames."""

    def __init__(self, path: Path) -> None:
        self._recording = recording = open_recording(path)
        self.frames, self.fps, self.flaws = len(recording), recording.fps, recording.flaws
        self.source = f"specimen {recording.name}" if recording.name else "recording"
        if not self.frames:
            raise FileError(f"{path}: has no frame.")
        linear = COLOUR if recording.colour else DOFP
        self.computable = list(linear if recording.kind in ("mosaic", "analysed") else MUELLER)
        try:
            recording[0].maps({"polarizance"} & {*self.computable} or None)
        except InputError:
            self.computable = list(THREE_ROWS)

    def read(self, index: int, more: list[str]) -> Shot:
        frame = self._recording[index]
        maps = frame.maps(dict.fromkeys([*self._recording.outputs, *more, "saturated"]))
        maps = {name: np.ascontiguousarray(values) for name, values in maps.items()}
        arrival_ns = frame.metadata.get("arrival_ns")
        outputs = {name: output_of(name, bool(self._recording.colour)) for name in maps}
        return Shot(maps, outputs, index, arrival_ns and arrival_ns / 1e9, frame.metadata)


class _Processed:
    fps, flaws, source = None, "", "processed maps"

    def __init__(self, path: Path) -> None:
        self.computable: list[str] = []
        self._arrays = {a.variable: a for a in open_arrays(path) if a.variable in OUTPUTS}
        if not self._arrays:
            raise FileError(
                f"{path}: holds no maps. Make them from raw frames with `malus process`."
            )
        coloured = says_colour(path) or any(
            name == PICTURE or (name in COLOUR and len(array.shape) == 4 and array.shape[1] == 3)
            for name, array in self._arrays.items()
        )
        self._outputs = {str(name): output_of(str(name), coloured) for name in self._arrays}
        layouts = set()
        for name, array in self._arrays.items():
            planes = self._outputs[str(name)].planes
            frames = array.shape[: max(len(array.shape) - 2 - len(planes), 0)]
            layouts.add((frames, size := array.shape[-2:]))
            fits = len(size) == 2 and array.shape == (*frames[:1], *planes, *size)
            if not fits or len(layouts) > 1 or 0 in array.shape:
                raise FileError(
                    f"{array}: has shape {array.shape}. Each map must be "
                    f"({', '.join(map(str, ('[frames]', *planes, 'H', 'W')))}), like the others."
                )
        self._stacked, self.frames = bool(frames), frames[0] if frames else 1

    def read(self, index: int, more: list[str]) -> Shot:
        maps = {}
        for name, array in self._arrays.items():
            # `read` is made for raw frames, and would refuse flags.
            stored = replace(array, dtype=np.dtype("u1")) if array.dtype == bool else array
            values = stored.read((index,) if self._stacked else ())
            with np.errstate(over="ignore"):
                maps[str(name)] = np.ascontiguousarray(values, OUTPUTS[str(name)].dtype)
        return Shot(maps, self._outputs, index, None)


class FileFeed(Feed):
    def __init__(self, path: Path) -> None:
        super().__init__(str(path), State.FILE)
        if not path.is_file():
            raise FileError(f"{path}: no such file. An endpoint is written tcp://HOST:PORT.")
        self._file = _Recorded(path) if path.suffix.lower() in hdf5.ENDINGS else _Processed(path)
        self.frames, self.fps = self._file.frames, self._file.fps
        self.source, self.computable = self._file.source, self._file.computable
        self.flaws = self._file.flaws
        first = self._file.read(0, [])
        self.start_s, self._own = first.time_s, set(first.maps)
        self._index, self._more = 0, list[str]()
        self._reader = self._worker("file")
        self._reader.submit("read", lambda: first, self.arrived.emit)

    @property
    def reading(self) -> bool:
        return self._reader.unfinished > 0

    def seek(self, index: int) -> None:
        self._index = index
        self._reader.submit("read", partial(self._file.read, index, self._more), self.arrived.emit)

    def require(self, names: Collection[str]) -> None:
        more = [name for name in names if name in self.computable and name not in self._own]
        if more != self._more:
            self._more = more
            self.seek(self._index)
