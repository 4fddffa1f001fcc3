"""Carries out `control` requests, each on a thread of its own, so that none waits for another."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from malus.errors import InputError, MalusError, StreamError
from malus.stream import wire
from malus.stream.delivery import reply_to
from malus.stream.endpoints import Socket

Commands = Mapping[str, Callable[[wire.Header], Any]]
"""By name. Each takes a request's arguments, and returns plain data or raises a MalusError."""

MAX_RUNNING = 8
"""Of each command, so that a crowd of slow ones keeps no other out."""
_WORKING_S = 0.5
_LAST_WORDS_S = 0.2

log = logging.getLogger(__name__)


def _failed(error: Exception) -> list[Any]:
    cause = next((name for name, kind in wire.FAILURES.items() if isinstance(error, kind)), "other")
    # A path that isn't valid Unicode can't be sent as it is, and then no answer would ever come.
    message = str(error)[: wire.MAX_TEXT].encode(errors="backslashreplace").decode()
    return wire.encode("failed", {"cause": cause, "message": message})


class _Job(threading.Thread):
    def __init__(self, identity: bytes, command: str, work: Callable[[], Any]) -> None:
        super().__init__(name="malus-control", daemon=True)
        self.identity, self.command, self._work = identity, command, work
        self.reply: list[Any] | None = None
        self.told_at = time.monotonic()

    def run(self) -> None:
        try:
            self.reply = wire.encode("done", {"result": self._work()})
        except MalusError as error:
            self.reply = _failed(error)
        except Exception as error:
            log.exception("%s failed", self.command)
            self.reply = _failed(StreamError(f"{self.command} failed: {error!r}"))


class Desk:
    """Only the thread that owns `socket` calls this, and calls `tend` often while it is `busy`."""

    def __init__(self, socket: Socket, commands: Commands) -> None:
        self._socket, self._commands = socket, commands
        self._jobs: list[_Job] = []

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def take(self, identity: bytes, request: wire.Header) -> None:
        command, arguments = wire.get(request, "command", str), wire.get(request, "arguments", dict)
        if command not in self._commands:
            has = ", ".join(self._commands) or "none"
            problem = f"this pipeline has no control {command[:100]!r}. Its controls: {has}"
            reply_to(self._socket, identity, _failed(InputError(problem)))
        elif sum(job.command == command for job in self._jobs) >= MAX_RUNNING:
            problem = f"{MAX_RUNNING} {command} requests are under way. Wait for one to end."
            reply_to(self._socket, identity, _failed(StreamError(problem)))
        else:
            job = _Job(identity, command, lambda: self._commands[command](arguments))
            job.start()
            self._jobs.append(job)
            reply_to(self._socket, identity, wire.encode("working", {}))

    def tend(self) -> None:
        for job in list(self._jobs):
            if job.reply:
                self._jobs.remove(job)
                reply_to(self._socket, job.identity, job.reply)
            elif time.monotonic() - job.told_at > _WORKING_S:
                job.told_at = time.monotonic()
                reply_to(self._socket, job.identity, wire.encode("working", {}))

    def close(self) -> None:
        deadline = time.monotonic() + _LAST_WORDS_S
        for job in self._jobs:
            job.join(max(deadline - time.monotonic(), 0))
            cut_short = StreamError(f"the pipeline stopped during {job.command}")
            reply_to(self._socket, job.identity, job.reply or _failed(cut_short))
        self._jobs.clear()
