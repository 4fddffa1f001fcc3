"""Stepped sequencing: set a state, wait until it has settled, trigger one frame."""

import math
import time
from collections.abc import Generator, Sequence

from malus.acquisition.devices.base import State
from malus.acquisition.devices.bench import Bench
from malus.acquisition.polarimeter.sequence import SILENCES, Events, Feed, Loss, Shot
from malus.acquisition.source import Capture
from malus.errors import DeviceError

_DAMAGED = ("incomplete", "short")
_CLOCK_RATE = 1.001
"""The most by which a camera's clock is taken to outrun the host's."""


class SteppedSequencer:
    def __init__(
        self, feed: Feed, bench: Bench, cycle: Sequence[State], frame_timeout_s: float
    ) -> None:
        self._shutter, self._bench, self._cycle = Shutter(feed), bench, cycle
        self._frame_timeout_s = frame_timeout_s

    def events(self, exposure_us: float | None) -> Events:
        timeout_s = self._frame_timeout_s + (exposure_us or 0) / 1e6
        while True:
            yield from self._shutter.get_in_step(timeout_s)
            for place, state in enumerate(self._cycle):
                self._bench.start(state)
                while not self._bench.settled():
                    yield None
                result = yield from self._shutter.take(timeout_s)
                if isinstance(result, Loss):
                    yield result
                    break
                yield Shot(place, result)


class Shutter:
    """A frame belongs to the last trigger only while no earlier one can still be on its way."""

    def __init__(self, feed: Feed) -> None:
        self._feed, self._in_step = feed, True
        self._lead_s = math.inf
        """The last frame's timestamp less the time of its trigger."""
        self.triggered_at = 0.0
        """By `time.perf_counter`, just after the last trigger."""

    def take(self, timeout_s: float) -> Generator[None, None, Capture | Loss]:
        """Trigger one frame. Call `get_in_step` after a Loss."""
        feed, self._in_step = self._feed, False
        if feed.poll() or (cause := feed.new_loss()) in _DAMAGED:
            return Loss("stray", "the camera sent a frame that was not triggered")
        begun = time.perf_counter()
        if cause or not feed.camera.trigger():
            return Loss("disconnected", "the camera was away")
        self.triggered_at = time.perf_counter()
        while True:
            capture = feed.poll()
            if cause := feed.new_loss():
                self._in_step = cause in _DAMAGED and not capture  # That was this trigger's frame.
                return Loss(cause, f"the camera lost a frame ({cause})")
            if capture:
                if self._runs_behind(capture, begun, timeout_s / 2):
                    return Loss("stray", "the timestamps show frames from earlier triggers")
                self._in_step = True
                return capture
            if time.perf_counter() > self.triggered_at + timeout_s:
                return Loss("timeout", "a trigger gave no frame within `frame_timeout_ms`")
            yield None

    def get_in_step(self, timeout_s: float) -> Generator[None, None, None]:
        """A frame may outlive a restart, but it would come before that of a trial trigger."""
        feed, trials = self._feed, 0
        while not self._in_step:
            if trials == SILENCES:
                raise DeviceError(
                    f"{feed.camera.info.name}: no sync: {SILENCES} software triggers in a row did "
                    "not give one frame each. Check the cable and the bandwidth, or raise "
                    "`frame_timeout_ms`."
                )
            trials, self._lead_s = trials + 1, math.inf
            yield from feed.restart()
            feed.camera.trigger()
            if (yield from feed.wait(timeout_s)) and not (yield from feed.wait(timeout_s)):
                self._in_step = True
        feed.new_loss()

    def _runs_behind(self, capture: Capture, begun: float, slack_s: float) -> bool:
        """Whether this frame was taken later after the last than its arrival allows.

        If a late frame passed for the trial's, each trigger fetches the frame of the one before.
        The wait after the trial then shows between two frames that were triggered close together.
        """
        if capture.camera_timestamp_ns is None:
            return False
        taken = capture.camera_timestamp_ns / 1e9 / _CLOCK_RATE
        lead, self._lead_s = self._lead_s, taken - begun
        return taken - lead > time.perf_counter() + slack_s
