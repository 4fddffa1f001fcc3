"""Files replayed as a source."""

import time
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, PositiveFloat

from malus.acquisition.source import Capture, SourceInfo
from malus.errors import FileError
from malus.settings import ConfigPath
from malus.storage.inputs import Inputs, Item, ReadOptions, open_inputs

CACHE_BYTES = 512 * 2**20
"""For decoded frames, in a loop."""
_CATCH_UP_S = 1.0
"""After a longer hold-up, the replay goes on from where it is rather than racing."""


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


class FileSettings(ReadOptions):
    type: Literal["files"] = "files"
    path: Annotated[list[ConfigPath], Field(min_length=1), BeforeValidator(_as_list)]
    """Files, folders and glob patterns, or a recording, which the pipeline opens itself."""
    fps: PositiveFloat | None = None
    """None gives frames as fast as they are taken."""
    loop: bool = False

    def open(self) -> "FileSource":
        return FileSource(self)


class Pace:
    """Spaces the frames of a replay."""

    def __init__(self, fps: float | None) -> None:
        self._fps = fps
        self._due: float | None = None

    def wait(self, deadline: float) -> bool:
        """Until the next frame is due, or False at the deadline, a `perf_counter` time."""
        if self._fps is None:
            return True
        now = time.perf_counter()
        if self._due is None or now - self._due > _CATCH_UP_S:
            self._due = now
        time.sleep(max(min(self._due, deadline) - now, 0))
        if self._due > max(deadline, now):
            return False
        # Counted from when the frame was due, not from when it left, so that delays don't add up.
        self._due += 1 / self._fps
        return True


class FileSource:
    """Every frame has the dark and the calibration of `inputs[0]`, or is refused."""

    def __init__(self, settings: FileSettings) -> None:
        self.inputs = open_inputs(settings.path, settings)
        self._settings = settings
        self._first = self.inputs[0]
        self.info = describe_item(self.inputs, self._first, ", ".join(map(str, settings.path)))
        self.lost: Mapping[str, int] = {}
        # A loop comes back to its oldest frame first, so evicting would never score a hit.
        self._kept = CACHE_BYTES // self._first.data.nbytes if settings.loop else 0
        self._decoded = {0: (self._first.data, self._first.saturation)}
        self._count = 0
        self._pace = Pace(settings.fps)

    def read(self, into: NDArray[Any], timeout_s: float) -> Capture | None:
        if self._count == len(self.inputs) and not self._settings.loop:
            raise EOFError
        deadline = time.perf_counter() + timeout_s
        index = self._count % len(self.inputs)
        if index not in self._decoded:
            self._decoded[index] = self._decode(index)
        if not self._pace.wait(deadline):
            return None
        data, saturation = self._decoded[index] if index < self._kept else self._decoded.pop(index)
        np.copyto(into, data)
        self._count += 1
        return Capture(self._count - 1, saturation=saturation)

    def close(self) -> None:
        self._decoded.clear()

    def _decode(self, index: int) -> tuple[NDArray[Any], float | None]:
        item = self.inputs[index]
        if not item.corrected_like(self._first):
            raise FileError(
                f"{item.name}: has another dark or calibration than {self._first.name}, and a live "
                "run has only one. Replay them one at a time, or use `malus process`."
            )
        return item.data, item.saturation


def describe_item(inputs: Inputs, item: Item, name: str) -> SourceInfo:
    """The inputs as a source, with the dark and the calibration that came with `item`."""
    return SourceInfo(
        name,
        inputs.shape,
        inputs.dtype,
        live=False,
        details={"frames": len(inputs)},
        kind=inputs.kind,
        matrices=item.matrices,
        calibrated=item.matrices is not None,
        dark=item.dark,
    )
