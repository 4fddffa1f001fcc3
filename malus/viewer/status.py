"""The status bar, and the banner for what must not be missed."""

import time
from collections import deque
from collections.abc import Mapping

from PySide6.QtCore import QRect, Qt, QTimer
from PySide6.QtGui import QMouseEvent
from PySide6.QtWidgets import QLabel, QStatusBar

from malus.pipeline.drift import in_words
from malus.viewer import theme
from malus.viewer.feed import Feed, State
from malus.viewer.files import FileFeed
from malus.viewer.live import LiveFeed
from malus.viewer.shot import Shot

_CHIPS = {State.LIVE: theme.GOOD, State.FILE: theme.ACCENT, State.LOST: theme.BAD}
_FIELDS = ("rate", "latency", "dropped", "saturated", "dark", "recording", "source", "calibration")
_RECENT, _MESSAGE_MS, _BANNER_WIDTH = 64, 6000, 640
_SHORTEST_S = 0.5
"""For a drawn rate: the first frames come closer together than the rest."""

_Field = tuple[str, str]
"""Text and its colour."""


class StatusBar(QStatusBar):
    def __init__(self, feed: Feed) -> None:
        super().__init__()
        self.setSizeGripEnabled(False)
        self._feed = feed
        self._recent: deque[tuple[float, int, int, float]] = deque(maxlen=_RECENT)
        """When each frame was drawn, its number, its `arrival_ns`, and its latency in seconds."""
        self._run: object = None
        self._had_dark = False
        self.state, self.fields = theme.label(), {name: theme.label() for name in _FIELDS}
        self.addWidget(self.state)
        for name, field in self.fields.items():
            field.setContentsMargins(5, 0, 5, 0)
            field.setMinimumWidth(1)  # Long text is cut, and never widens the window.
            (self.addPermanentWidget if name in _FIELDS[-2:] else self.addWidget)(field)

    def count(self, shot: Shot) -> None:
        """Call as each frame of a stream has been drawn."""
        assert isinstance(self._feed, LiveFeed)
        if shot.facts["run"] != self._run:
            self._run = shot.facts["run"]
            self._recent.clear()
            self._had_dark = False
        self._had_dark |= shot.facts["dark_applied"]
        # Another machine's clock can't be compared with ours.
        end_ns = time.time_ns() if self._feed.local else shot.facts["sent_ns"]
        latency_s = (end_ns - shot.facts["arrival_ns"]) / 1e9
        self._recent.append((time.monotonic(), shot.number, shot.facts["arrival_ns"], latency_s))

    def refresh(self, shot: Shot | None, paused: bool) -> None:
        feed, state = self._feed, self._feed.state
        paused &= state == State.LIVE
        colour = theme.WARNING if paused else _CHIPS.get(state, theme.WARNING)
        self.state.setText("PAUSED" if paused else state.upper())
        theme.restyle(
            self.state,
            f"background: {colour}; color: black; font-weight: bold; "
            "border-radius: 3px; padding: 1px 8px; margin-left: 4px",
        )
        size = f", {shot.size[1]}x{shot.size[0]}" if shot else ""
        fields = {"source": (feed.source + size, theme.QUIET)}
        if isinstance(feed, LiveFeed) and shot:
            device = feed.device and f" on {feed.device}"
            fields["source"] = feed.source + size + device, theme.QUIET
            fields |= self._rates(feed, paused) | _losses(shot) | _recording(feed)
            fields["calibration"] = _calibration(shot)
            if self._had_dark and not shot.facts["dark_applied"]:
                fields["dark"] = "dark left out", theme.BAD
        elif isinstance(feed, FileFeed):
            fields["dropped"] = feed.flaws, theme.WARNING
        if state == State.FILE and shot and (exposure := shot.fact("exposure_us")) is not None:
            gain = "" if shot.fact("gain_db") is None else f", {shot.fact('gain_db'):g} dB"
            fields["rate"] = f"exposure {exposure:g} µs{gain}", theme.TEXT
        for name, field in self.fields.items():
            text, colour = fields.get(name, ("", theme.TEXT))
            if text != field.text():
                field.setText(text)
                theme.tip(field, text)
            field.setVisible(bool(text))
            theme.restyle(field, f"color: {colour}")

    def _rates(self, feed: LiveFeed, paused: bool) -> dict[str, _Field]:
        if not self._recent:
            return {}
        (start, first, first_ns, _), (end, last, last_ns, _) = self._recent[0], self._recent[-1]
        if feed.state != State.LIVE:
            return {"rate": (f"last frame {_span(time.monotonic() - end)} ago", theme.WARNING)}
        latency = sorted(seconds for *_, seconds in self._recent)[len(self._recent) // 2]
        where = "" if feed.local else " at the publisher"
        fields = {"latency": (f"latency {1e3 * latency:.0f} ms{where}", theme.TEXT)}
        if end > start and last_ns > first_ns:
            drawn = f" ({(len(self._recent) - 1) / (end - start):.0f} drawn)"
            drawn = "" if paused or end - start < _SHORTEST_S else drawn
            fps = 1e9 * (last - first) / (last_ns - first_ns)
            fields["rate"] = f"{fps:.{1 if fps >= 1 else 3}f} fps{drawn}", theme.TEXT
        return fields


def _losses(shot: Shot) -> dict[str, _Field]:
    causes = {cause: n for cause, n in shot.facts["dropped"].items() if isinstance(n, int) and n}
    named = f" ({', '.join(map(str, causes))})" if causes else ""
    colour = theme.WARNING if causes else theme.TEXT
    fields = {"dropped": (f"{sum(causes.values()):,} dropped{named}", colour)}
    if saturated := shot.facts["saturated"]:
        fields["saturated"] = f"{saturated:,} saturated", theme.BAD
    return fields


def _recording(feed: LiveFeed) -> dict[str, _Field]:
    if not (now := feed.recording) or not (now.get("under_way") or now.get("error")):
        return {}
    lost = now["lost"].values() if isinstance(now.get("lost"), Mapping) else ()
    missing = sum(count for count in lost if isinstance(count, int))
    trouble = ", FAILED" if now.get("error") else f", {missing} lost" if missing else ""
    return {"recording": (f"● {now.get('frames')} recorded{trouble}", theme.BAD)}


def _calibration(shot: Shot) -> _Field:
    drift = in_words({key: shot.fact(key) for key in ("check_age_s", "temperature_change_c")})
    if not shot.facts["calibrated"]:
        return ", ".join(["uncalibrated", *drift]), theme.WARNING
    name = f"calibration {(shot.facts['calibration'] or 'applied')[:8]}"
    return ", ".join([name, *drift]), theme.TEXT


def _span(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds // 60:.0f} min"


class Banner(QLabel):
    """Lies over the images. An error stays until it is clicked, and other messages pass."""

    def __init__(self) -> None:
        super().__init__(textFormat=Qt.TextFormat.PlainText, wordWrap=True)
        self.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self._notice, self._message, self._error = ("", theme.WARNING), "", ""
        self._timer = QTimer(self, singleShot=True, interval=_MESSAGE_MS)
        self._timer.timeout.connect(lambda: self.say(""))
        self.hide()

    def set_notice(self, text: str, state: State) -> None:
        """It stays for as long as it holds."""
        self._notice = text, theme.BAD if state == State.LOST else theme.WARNING
        self._show()

    def say(self, message: str) -> None:
        self._message = message
        if message:
            self._timer.start()
        self._show()

    def complain(self, error: str) -> None:
        self._error, self._message = error and f"{error}  (Click to dismiss)", ""
        self._show()

    def mousePressEvent(self, event: QMouseEvent) -> None:
        self.complain("")

    def _show(self) -> None:
        shown = (self._error, theme.BAD), self._notice, (self._message, theme.GOOD)
        texts = [text[:500] for text, _ in shown if text]
        colour = next((colour for text, colour in shown if text), theme.GOOD)
        self.setText("\n".join(texts))
        theme.restyle(self, f"background: {colour}; color: black; border-radius: 5px")
        room = QRect(0, 0, _BANNER_WIDTH, 0)
        text_box = self.fontMetrics().boundingRect(room, Qt.TextFlag.TextWordWrap, self.text())
        self.setFixedSize(min(text_box.width(), _BANNER_WIDTH) + 32, text_box.height() + 16)
        self.setVisible(bool(texts))
        self.raise_()
