"""The time slider of a file."""

from collections.abc import Callable

from PySide6.QtCore import Qt, QTimer
from PySide6.QtGui import QAction
from PySide6.QtWidgets import QHBoxLayout, QSlider, QToolButton, QWidget

from malus.viewer import theme
from malus.viewer.feed import MAX_FPS
from malus.viewer.files import FileFeed
from malus.viewer.shot import Shot

_USUAL_FPS, _SLOWEST_FPS = 10.0, 1.0


class Timeline(QWidget):
    """Playing skips no frame: it waits for each to be read, and for as long as `busy` says."""

    def __init__(self, feed: FileFeed, play: QAction, busy: Callable[[], object]) -> None:
        super().__init__()
        self._feed, self._play, self._busy = feed, play, busy
        self.slider = QSlider(Qt.Orientation.Horizontal)
        self.slider.setMaximum(feed.frames - 1)
        self.slider.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.slider.setAccessibleName("Frame")
        self.position = theme.label()
        self.position.setMinimumWidth(self.fontMetrics().horizontalAdvance("0" * 28))
        button, layout = QToolButton(), QHBoxLayout(self)
        button.setDefaultAction(play)
        layout.setContentsMargins(6, 2, 6, 2)
        layout.addWidget(button)
        layout.addWidget(self.slider, 1)
        layout.addWidget(self.position)
        fps = min(max(feed.fps or _USUAL_FPS, _SLOWEST_FPS), MAX_FPS)
        self._timer = QTimer(self, interval=round(1000 / fps))
        self._timer.timeout.connect(self._advance)
        self.slider.valueChanged.connect(feed.seek)
        play.toggled.connect(self._set_playing)
        feed.arrived.connect(self._follow)
        feed.failed.connect(lambda _: play.setChecked(False))

    def step(self, frames: int) -> None:
        self.slider.setValue(self.slider.value() + frames)

    def _set_playing(self, playing: bool) -> None:
        if playing and self.slider.value() == self.slider.maximum():
            self.slider.setValue(0)
        (self._timer.start if playing else self._timer.stop)()

    def _advance(self) -> None:
        if self.slider.value() == self.slider.maximum():
            self._play.setChecked(False)
        elif not (self._feed.reading or self._busy() or self.slider.isSliderDown()):
            self.step(1)

    def _follow(self, shot: Shot) -> None:
        start = self._feed.start_s
        when = f"   {shot.time_s - start:.3f} s" if shot.time_s and start else ""
        self.position.setText(f"frame {shot.number} of 0 to {self._feed.frames - 1}{when}")
