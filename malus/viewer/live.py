"""A stream: its newest frames, whether its publisher is there, and requests to its pipeline."""

import math
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from cmap import Catalog
from PySide6.QtCore import QTimer

from malus.errors import InputError, MalusError, StreamError, StreamTimeoutError
from malus.optics.outputs import Output
from malus.stream import endpoints
from malus.stream.control import Control
from malus.stream.frame import Frame
from malus.stream.subscriber import Subscriber, describe
from malus.viewer.feed import MAX_FPS, Feed, State
from malus.viewer.shot import OUTPUTS, Shot, output_of

_WAIT_S = 0.25
_SILENCE_S = 1.0
"""Without a frame or an answer for this long, something is amiss."""
_ABSENT = (State.LOST, State.ENDED)
_MAX_MAPS, _MAX_ELEMENTS = 64, 16


class LiveFeed(Feed):
    """Asks for a frame only once the window has the last, so a slow window skips frames."""

    def __init__(
        self, endpoint: str, outputs: list[str] | None = None, key: Path | None = None
    ) -> None:
        super().__init__(endpoint, State.WAITING)
        self._control = Control(endpoint, key, timeout=2 * _SILENCE_S)
        self._subscribe = partial(Subscriber, endpoint, outputs, _WAIT_S)
        self._subscriber: Subscriber | None = self._subscribe()
        self.local = endpoints.is_loopback(endpoints.split(endpoint)[0])
        self.notice = f"Waiting for {endpoint}. Start it with `malus run` or `malus demo`."
        self.device = ""
        self.controls: list[str] = []
        self.refusal = ""
        """Why there are no controls, if the pipeline has said."""
        self.recording: Mapping[str, Any] | None = None
        self._all_outputs = outputs is None
        self._added: tuple[str, set[str]] = "", set()
        """A run, and the maps that it computes for this window alone."""
        self._due = self._heard_at = time.monotonic()
        self._frames, self._polls, self._requests, self._captures = map(
            self._worker, ("frames", "polls", "requests", "captures")
        )
        self._timer = QTimer(self, interval=round(1000 * _SILENCE_S))
        self._timer.timeout.connect(self._poll)
        self._timer.start()
        self._frames.submit("frame", self._next, self._take)
        self._poll()

    @property
    def busy(self) -> bool:
        """Whether a change of settings is still under way."""
        return self._requests.unfinished > 0

    @property
    def capturing(self) -> bool:
        return self._captures.unfinished > 0

    def ask(
        self, key: str, request: Callable[[Control], Any], done: Callable[[Any], object]
    ) -> None:
        """Send a request, unless a later one of the same key overtakes it."""

        worker = self._captures if key == "capture" else self._requests
        worker.submit(key, partial(request, self._control), done)
        # Behind the request, so that the window is busy until it knows what came of it.
        self._requests.submit(f"poll after {key}", self._describe, self._described)

    def require(self, names: Collection[str]) -> None:
        if self.computable:
            self._requests.submit("outputs", partial(self._compute, list(names)))

    def close(self) -> None:
        self._timer.stop()
        self._frames.submit("frame", self._leave)
        self._requests.submit("outputs", self._give_back)
        super().close()

    def _compute(self, names: list[str]) -> None:
        """Never takes away a map that the pipeline had by itself."""
        try:
            stream = self._control.describe()
        except StreamTimeoutError:
            return  # It is gone, which the state will say. It is asked again when it is back.
        wanted = [name for name in names if name in _names(stream["description"], "computable")]
        now, added = list(stream["planes"]), self._added[1]
        if stream["run"] != self._added[0]:
            added = set()
        own = [name for name in now if name not in added]
        if set(outputs := list(dict.fromkeys(own + wanted)) or now) != set(now):
            self._control.set_outputs(outputs)
        self._added = stream["run"], set(outputs) - set(own)

    def _give_back(self) -> None:
        if self._added[1] and self.state in (State.LIVE, State.IDLE):
            self._compute([])

    def _leave(self) -> None:
        if self._subscriber:
            self._subscriber.close()
        self._subscriber = None

    def _next(self) -> Shot | MalusError | None:
        time.sleep(max(self._due - time.monotonic(), 0))
        self._due = max(self._due + 1 / MAX_FPS, time.monotonic())
        try:
            self._subscriber = self._subscriber or self._subscribe()
            return _shot(next(self._subscriber))
        except StreamTimeoutError:
            return None
        except (StopIteration, MalusError) as error:
            self._leave()
            self._due += _WAIT_S
            return error if isinstance(error, MalusError) else _EndedError()

    def _take(self, news: Shot | MalusError | None) -> None:
        try:
            self._tell(news)
        finally:  # Only now that the last frame is let go: with three held, the next is copied.
            self._frames.submit("frame", self._next, self._take)

    def _tell(self, news: Shot | MalusError | None) -> None:
        if isinstance(news, Shot):
            self._heard_at = time.monotonic()
            if self.state != State.LIVE:
                self._enter(State.LIVE, "")
                self._poll()
            self.arrived.emit(news)
        elif isinstance(news, _EndedError):
            if self.state != State.WAITING:
                self._enter(State.ENDED, f"The run at {self.title} has ended. Waiting for another.")
        elif news:
            self._heard_at = time.monotonic()
            self._enter(State.LOST, str(news))

    def _poll(self) -> None:
        if not self._polls.unfinished:
            self._polls.submit("poll", self._describe, self._described)

    def _describe(self) -> tuple[dict[str, Any], dict[str, Any] | MalusError] | None:
        with suppress(StreamError):
            description = describe(self.title, _SILENCE_S)["description"]
            try:
                has_statistics = "statistics" in _names(description, "controls")
                return description, self._control.statistics() if has_statistics else {}
            except MalusError as error:
                return description, error
        return None

    def _described(self, answer: tuple[dict[str, Any], dict[str, Any] | MalusError] | None) -> None:
        silent = time.monotonic() - self._heard_at > _SILENCE_S
        if answer is None:
            if silent and self.state in (State.LIVE, State.IDLE):
                self._enter(State.LOST, f"Lost {self.title}. Waiting for it to come back.")
            return
        description, statistics = answer
        self.source, self.device = (str(description.get(key, "")) for key in ("source", "device"))
        if isinstance(statistics, MalusError):
            self.controls, self.recording, self.refusal = [], None, str(statistics)
        else:
            self.controls, self.refusal = _names(description, "controls"), ""
            recording = statistics.get("recording")
            self.recording = recording if isinstance(recording, dict) else None
        can_add = self._all_outputs and "set_outputs" in self.controls
        self.computable = [n for n in _names(description, "computable") if can_add and n in OUTPUTS]
        self._enter(*((State.IDLE, "") if silent else (self.state, self.notice)))

    def _enter(self, state: State, notice: str) -> None:
        if state in _ABSENT:
            self.controls, self.computable, self.recording = [], [], None
        elif self.state in _ABSENT:
            self.said.emit(f"{self.title} is back")
        self.state, self.notice = state, notice
        self.changed.emit()


class _EndedError(StreamError):
    """The publisher said goodbye."""


def _names(description: Mapping[str, Any], key: str) -> list[str]:
    names = description.get(key)
    return [str(name) for name in names] if isinstance(names, list) else []


def _shot(frame: Frame) -> Shot:
    """Any program may publish, so only what can be drawn beside the first image is taken."""
    maps: dict[str, Any] = {}
    outputs: dict[str, Output] = {}
    size = next((array.shape[-2:] for array in frame.values() if array.ndim > 1), None)
    for hints in frame.header["arrays"][:_MAX_MAPS]:
        name, array = hints["name"], frame[hints["name"]]
        planes = array.shape[:-2]
        known = output_of(name, planes == (3,)) if name in OUTPUTS else None
        if array.shape[-2:] != size or len(planes) > 2 or math.prod(planes) > _MAX_ELEMENTS:
            continue
        if known and (known.planes, known.dtype) != (planes, hints["dtype"]):
            continue
        maps[name], outputs[name] = array, known or _hinted(hints, planes)
    if not maps:
        raise InputError("the stream has no images to show")
    return Shot(
        maps, outputs, frame.sequence, frame.arrival_ns / 1e9, {**frame.settings, **frame.header}
    )


def _hinted(hints: Mapping[str, Any], planes: tuple[int, ...]) -> Output:
    low, high = hints["limits"] or (0, 0)
    limits = (low, high) if -1e30 < low < high < 1e30 else None
    colormap = hints["colormap"] if hints["colormap"] in _colormaps() else "gray"
    return Output(hints["unit"], limits, colormap, planes, hints["dtype"])


@cache
def _colormaps() -> frozenset[str]:
    return frozenset(Catalog())
