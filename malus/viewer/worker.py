"""Keeps whatever can wait, such as a socket or a disk, off the thread that answers input."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from PySide6.QtCore import QObject, Qt, Signal

from malus.errors import MalusError

_Job = tuple[Callable[[], Any], Callable[[Any], object]]


class Worker(QObject):
    """Runs jobs in order. A job replaces a waiting one of the same key, so none pile up."""

    failed = Signal(str)
    _returned = Signal(object)

    def __init__(self, name: str) -> None:
        super().__init__()
        self._jobs: dict[str, _Job] = {}
        self._changed = threading.Condition()
        self._closed = False
        self.unfinished = 0
        self._returned.connect(self._deliver, Qt.ConnectionType.QueuedConnection)
        self._thread = threading.Thread(target=self._run, name=f"malus-view-{name}", daemon=True)
        self._thread.start()

    def submit(
        self, key: str, work: Callable[[], Any], done: Callable[[Any], object] = lambda _: None
    ) -> None:
        """`done` gets the result, on the window's thread."""
        with self._changed:
            self.unfinished += key not in self._jobs
            self._jobs[key] = work, done
            self._changed.notify()

    def close(self) -> None:
        """Jobs that were submitted still run, such as saving a file, but nothing hears of them."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def join(self, timeout_s: float | None = None) -> None:
        self._thread.join(timeout_s)

    def _run(self) -> None:
        while self._run_one():
            pass

    def _run_one(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._closed)
            if not self._jobs:
                return False
            work, done = self._jobs.pop(next(iter(self._jobs)))
        try:
            outcome: Callable[[], object] = partial(done, work())
        except MalusError as error:
            outcome = partial(self.failed.emit, str(error))
        except Exception as error:
            outcome = partial(self._raise, error)
        if not self._closed:
            self._returned.emit(outcome)
        return True

    def _raise(self, error: Exception) -> None:
        self.failed.emit(f"{type(error).__name__}: {error}")
        raise error

    def _deliver(self, outcome: Callable[[], object]) -> None:
        self.unfinished -= 1
        if not self._closed:
            outcome()
