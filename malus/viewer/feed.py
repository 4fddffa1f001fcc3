"""What the window asks of a stream or a file."""

from collections.abc import Collection
from enum import StrEnum

from PySide6.QtCore import QObject, Signal

from malus.viewer.worker import Worker

MAX_FPS = 37.5
"""Smooth to the eye. More would only take time from a pipeline on the same machine."""


class State(StrEnum):
    WAITING = "Waiting"
    LIVE = "Live"
    IDLE = "No frames"
    LOST = "Lost"
    ENDED = "Ended"
    FILE = "File"


class Feed(QObject):
    arrived = Signal(object)
    """With a `Shot`."""
    changed = Signal()
    """The state, the source or what it can do."""
    said = Signal(str)
    failed = Signal(str)

    def __init__(self, title: str, state: State) -> None:
        super().__init__()
        self.title, self.state = title, state
        self.notice = ""
        """What is amiss, for as long as it is."""
        self.source = ""
        self.computable: list[str] = []
        """The maps that `require` can add."""
        self._workers: list[Worker] = []

    def require(self, names: Collection[str]) -> None:
        """Have later shots hold these maps, as far as they are computable."""
        raise NotImplementedError

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
        for worker in self._workers:
            worker.join(3)

    def _worker(self, name: str) -> Worker:
        self._workers.append(worker := Worker(name))
        worker.failed.connect(self.failed)
        return worker
