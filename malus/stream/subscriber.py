"""The receiving end of a stream."""

import math
import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import partial
from numbers import Real
from typing import Any, Self

from malus.errors import InputError, StreamError, StreamTimeoutError
from malus.stream import endpoints, wire
from malus.stream.device_receiver import create_receiver
from malus.stream.frame import Frame as Frame
from malus.stream.link import Link, SessionLostError
from malus.stream.session import Session, SessionOptions
from malus.stream.subscription import Subscription, Transport

DEFAULT_ENDPOINT = "tcp://127.0.0.1:5555"
_JOIN_S = 1.0


class Subscriber:
    """Iterates over the frames of a stream. Use it from one thread at a time.

    Args:
        endpoint: The publisher's address.
        outputs: The names to receive; by default all maps. "raw" is the source's own frame.
        timeout: The seconds to wait for each frame; by default for ever.
        every_frame: Get every frame in order, rather than the newest whenever ready for one.
        region: (x, y, width, height) in pixels of each array; by default all of it.
        step: Pick every step-th row and column of the region, from its first.
        max_fps: The most frames a second that are sent. It excludes `every_frame`.
        device: "cpu" gives read-only NumPy arrays; "cuda" or "cuda:N" gives CuPy arrays.
        shared_memory: False takes frames over TCP even from this host.
    """

    def __init__(
        self,
        endpoint: str = DEFAULT_ENDPOINT,
        outputs: Iterable[str] | None = None,
        timeout: float | None = None,
        every_frame: bool = False,
        *,
        region: Sequence[int] | None = None,
        step: int = 1,
        max_fps: float | None = None,
        device: str = "cpu",
        shared_memory: bool = True,
    ) -> None:
        subscription = Subscription.create(outputs, every_frame, region, step, max_fps)
        receiver = create_receiver(device)
        transports: tuple[Transport, ...] = ("tcp",)
        if shared_memory and not subscription.includes_raw:
            transports = ("cuda", "shared", "tcp") if receiver else ("shared", "tcp")
        self._connect(SessionOptions(endpoint, subscription, transports, receiver, None), timeout)

    @property
    def transport(self) -> Transport | None:
        """How pixels arrive: "cuda" (on the card), "shared" or "tcp". None until it has joined."""
        return self._session.transport

    def _connect(self, options: SessionOptions, timeout: float | None) -> None:
        if timeout is not None and not (isinstance(timeout, Real) and float(timeout) >= 0):
            raise InputError(f"timeout must be None or a number of seconds, not {timeout!r}")
        self.endpoint, self.timeout = options.endpoint, math.inf if timeout is None else timeout
        self._every_frame = options.subscription.every_frame
        self._said_goodbye = self._closed = False
        self._new_session = partial(Session, options)
        self._session = self._new_session(None)
        # Join now if the publisher is there, so that frames count from here and mistakes show.
        try:
            self._session.join_while_answered(min(self.timeout, _JOIN_S))
        except SessionLostError:
            self._rejoin()
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Frame:
        deadline = time.monotonic() + self.timeout
        while not self._closed:
            try:
                frame = self._session.next_frame(deadline)
            except SessionLostError:
                self._rejoin()
                if time.monotonic() < deadline:
                    continue
                frame = None
            except StreamError as error:
                raise StreamError(f"{self.endpoint}: {error}") from None
            except BaseException:
                # Ctrl-C or a failed allocation can lose a message, and the caller may read on.
                self._rejoin()
                raise
            if frame is not None:
                return frame
            if self._session.stopped:
                self._end_run()
            elif self._said_goodbye and not self._session.joined:
                break
            else:
                raise _timed_out(self.endpoint, self.timeout, self._session.joined)
        raise StopIteration

    def close(self) -> None:
        """Leave the stream. Arrays already received stay valid."""
        if not self._closed:
            self._closed = True
            self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _rejoin(self) -> None:
        old = self._session
        if old.joined:
            self._said_goodbye = old.stopped
        old.close()
        self._session = self._new_session(old.position)

    def _end_run(self) -> None:
        finished, missing = self._session.finished, self._session.missing
        if finished:
            self.close()
        else:
            self._rejoin()
        if missing and self._every_frame:
            raise StreamError(
                f"{self.endpoint}: the publisher stopped before its last {missing} frames arrived"
            )


def describe(endpoint: str = DEFAULT_ENDPOINT, timeout: float = 2.0) -> dict[str, Any]:
    """`run`, `description`, `planes` (name to Plane), `statistics` and the other endpoints."""
    with closing(Link(endpoint)) as link:
        link.send("describe", {})
        message = link.receive(timeout)
    if message is None:
        raise _timed_out(endpoint, timeout, joined=False)
    _, header, _ = message
    gate = header.get("control_endpoint") and wire.get(header, "control_endpoint", str)
    return {
        "run": wire.get(header, "run", str),
        "description": wire.get(header, "description", dict),
        "planes": wire.read_planes(header),
        "pub_endpoint": endpoints.as_reached(wire.get(header, "pub_endpoint", str), endpoint),
        "control_endpoint": endpoints.as_reached(gate, endpoint) if gate else None,
        "control": header.get("control") is not False,
        "statistics": wire.get(header, "statistics", dict),
    }


def _timed_out(endpoint: str, timeout: float, joined: bool) -> StreamTimeoutError:
    if joined:
        return StreamTimeoutError(
            f"no frame from {endpoint} in {timeout:g} s. Check that its source is still running."
        )
    return StreamTimeoutError(
        f"no answer from {endpoint} in {timeout:g} s. "
        "Start a publisher there, with `malus run` or `malus demo`."
    )
