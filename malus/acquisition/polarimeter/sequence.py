"""What stepped and clocked sequencing share.

A sequencer is a generator that never blocks. It yields a Shot, a Loss, or None while it waits.
"""

import time
from collections.abc import Generator, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from malus.acquisition.source import Capture, Source

PATIENCE = 50
"""After this many cycles in a row without a whole one, acquisition stops."""
SILENCES = 5
"""Or after this many time-outs in a row on a camera that is there."""


class TriggeredCamera(Source, Protocol):
    def trigger(self) -> bool: ...

    def adjust(self, *, exposure_us: float | None = None, gain_db: float | None = None) -> bool:
        """Also restarts the acquisition, dropping frames on their way. False if it is away."""


class Shot(NamedTuple):
    """The feed's frame was taken in this place of the cycle, right after the last Shot or Loss."""

    place: int
    capture: Capture


class Loss(NamedTuple):
    """The frames so far can't be part of a B."""

    cause: str
    why: str
    cycles: int = 1


Events = Iterator[Shot | Loss | None]


class Feed:
    """A camera's frames, one at a time, and what it lost between them."""

    def __init__(self, camera: TriggeredCamera, frame: NDArray[Any]) -> None:
        self.camera, self.frame = camera, frame
        self._known: Mapping[str, int] = dict(camera.lost)

    def poll(self) -> Capture | None:
        return self.camera.read(self.frame, 0)

    def new_loss(self) -> str | None:
        """The cause of a frame that was lost since the last call."""
        known, self._known = self._known, dict(self.camera.lost)
        causes = [cause for cause, count in self._known.items() if count > known.get(cause, 0)]
        return "disconnected" if "disconnected" in causes else next(iter(causes), None)

    def wait(self, timeout_s: float) -> Generator[None, None, Capture | None]:
        deadline = time.monotonic() + timeout_s
        while not (capture := self.poll()) and time.monotonic() < deadline:
            yield None
        return capture

    def restart(self) -> Generator[None, None, bool]:
        """Drop the frames on their way. If the camera is away, wait for it and return False."""
        present = True
        while not self.camera.adjust():
            present = False
            self.poll()  # Reading is what reconnects it.
            yield None
        return present
