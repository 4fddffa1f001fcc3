"""Clocked sequencing: a frame's state is the clock's count of triggers, modulo the cycle.

The order of arrival and frame ids miss ignored triggers, and a camera's trigger counter misses a
pulse that never reached it. So triggers are counted on the camera's timestamps, which ids and
counter must agree with. Every cycle's start is marked, by a line or by a pause before it.
"""

from collections.abc import Iterator

from malus.acquisition.polarimeter.sequence import PATIENCE, SILENCES, Events, Feed, Loss, Shot
from malus.acquisition.polarimeter.settings import Clocked
from malus.acquisition.source import Capture
from malus.errors import DeviceError

JITTER = 0.05
"""How far from its time a frame may be, in periods."""
_SILENCE_S = 0.5
_WRAP = 1 << 16  # Wider counters wrap at a multiple of this.


class _SyncError(Exception):
    """A frame contradicts the count."""


class ClockedSequencer:
    def __init__(self, feed: Feed, settings: Clocked, length: int) -> None:
        self._feed, self._settings, self._length = feed, settings, length
        self._proven = False
        """Whether the marks have been seen exactly one cycle apart."""
        self._forget()

    def events(self, exposure_us: float | None) -> Events:
        self._forget()
        silences = 0
        while True:
            capture = yield from self._feed.wait(_SILENCE_S + 3 * self._settings.period_ms / 1000)
            if capture:
                silences = 0
                yield from self._place(capture)
                continue
            if self._count is not None:
                yield Loss(self._feed.new_loss() or "timeout", "the frames stopped")
            self._forget()
            silences = silences + 1 if (yield from self._feed.restart()) else 0
            if silences == SILENCES:
                raise self._no_sync(
                    "no whole frames arrive. Check the clock, the trigger's cable and `trigger`"
                )

    def _forget(self) -> None:
        self._last: Capture | None = None
        self._count: int | None = None
        """The last frame's trigger, counted from a mark."""
        self._unbroken = self._unplaced = 0
        self._last_lost_cycle = -1
        self._why = "no frame is marked as the start of a cycle. Check " + (
            "`period_ms`, and that the clock pauses" if self._settings.pause else "`marker_bit`"
        )

    def _place(self, capture: Capture) -> Iterator[Shot | Loss]:
        last, self._last, cause = self._last, capture, self._feed.new_loss()
        marked = False
        try:
            periods = self._periods(last, capture)
            marked = self._is_marked(capture, periods)
            if last and self._count is not None:
                count = self._advance(self._count, last, capture, periods, marked)
                if count > self._count + 1:
                    self._unbroken = 0
                    yield from self._gap(self._count + 1, count - 1, cause)
                self._count = count
        except _SyncError as error:
            self._why = str(error)
            if self._proven and self._count is not None:
                yield Loss(cause or "sync", self._why)
            self._count = None
        if self._count is None and marked:
            self._count, self._unbroken, self._last_lost_cycle = 0, 0, -1
        self._proven |= marked and self._unbroken >= self._length
        self._unbroken += 1
        if self._proven and self._count is not None:
            self._unplaced = 0
            yield Shot(self._count % self._length, capture)
            return
        self._unplaced += 1
        if self._unplaced > PATIENCE * self._length:
            raise self._no_sync(self._why)

    def _periods(self, last: Capture | None, capture: Capture) -> float:
        """Since the last frame, or 0 if that is not known."""
        if capture.camera_timestamp_ns is None:
            raise _SyncError("the frames have no timestamps. Use stepped sequencing")
        if last is None or last.camera_timestamp_ns is None:
            return 0
        return (capture.camera_timestamp_ns - last.camera_timestamp_ns) / (
            1e6 * self._settings.period_ms
        )

    def _is_marked(self, capture: Capture, periods: float) -> bool:
        if (bit := self._settings.marker_bit) is None:
            return abs(periods - 1 - self._settings.pause) <= JITTER
        if capture.line_status is None:
            raise _SyncError("the frames carry no line status. Remove `marker_bit`")
        return bool(capture.line_status >> bit & 1)

    def _advance(
        self, count: int, last: Capture, capture: Capture, periods: float, marked: bool
    ) -> int:
        length, pause = self._length, self._settings.pause
        cycles, within = divmod(count % length + periods + JITTER, length + pause)
        place, late = divmod(within, 1)
        step = int(cycles * length + place) - count % length
        if late > 2 * JITTER or place >= length or step < max(1, capture.frame_id - last.frame_id):
            raise _SyncError(
                f"a frame came {periods * self._settings.period_ms:.4g} ms after the one before, "
                f"which doesn't fit {length} states of `period_ms`. Check the clock and its cable"
            )
        before, now = last.trigger_count, capture.trigger_count
        if step == 1 and before is not None and now is not None and (now - before) % _WRAP != 1:
            raise _SyncError(
                f"the camera's trigger counter went from {before} to {now} in one "
                "period. Check the trigger's cable for noise"
            )
        if marked != (place == 0) and not pause:
            raise _SyncError(
                f"the marker is not set in just one frame of every {length}. Check `marker_bit`, "
                "the line's polarity and the clock's number of states"
            )
        return count + step

    def _gap(self, first: int, last: int, cause: str | None) -> Iterator[Loss]:
        """These triggers gave no frame. Each cycle among them is counted once."""
        self._why = "frames or triggers are lost. Check the bandwidth, or raise `period_ms`"
        before = max(first // self._length - 1, self._last_lost_cycle)
        self._last_lost_cycle = last // self._length
        if self._proven:
            yield Loss(cause or "trigger", self._why, self._last_lost_cycle - before)

    def _no_sync(self, why: str) -> DeviceError:
        return DeviceError(f"{self._feed.camera.info.name}: no sync: {why}.")
