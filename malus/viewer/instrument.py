"""The controls of a running pipeline. They show what its frames say, not what was asked for."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from PySide6.QtCore import Qt
from PySide6.QtWidgets import (
    QComboBox,
    QDialog,
    QDialogButtonBox,
    QFormLayout,
    QLineEdit,
    QSpinBox,
    QWidget,
)

from malus.stream.control import Control
from malus.viewer import theme
from malus.viewer.live import LiveFeed
from malus.viewer.shot import Shot

_FLIPS = ("none", "left-right", "up-down")
_SETTLE_S = 0.3
"""Frames that were under way still have the old settings."""


class Instrument(QWidget):
    def __init__(self, feed: LiveFeed) -> None:
        super().__init__()
        self._feed, self._settled_at = feed, 0.0
        self.exposure = theme.number_box("Exposure", 0, 1e8, 0, " µs")
        self.gain = theme.number_box("Gain", -100, 100, 1, " dB")
        self.rotation = theme.number_box("Rotation", -360, 360, 1, "°")
        self.flip = QComboBox()
        self.flip.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.flip.addItems(_FLIPS)
        for box in (self.exposure, self.gain):
            box.setSpecialValueText("unknown")
            box.setValue(box.minimum())
        form = QFormLayout(self)
        form.setContentsMargins(0, 0, 0, 0)
        form.addRow(theme.label("Instrument", "heading"))
        for name in ("exposure", "gain", "rotation", "flip"):
            form.addRow(name.capitalize(), getattr(self, name))
        self.exposure.valueChanged.connect(
            lambda us: self._change("exposure", lambda c: c.adjust(exposure_us=us))
        )
        self.gain.valueChanged.connect(
            lambda db: self._change("gain", lambda c: c.adjust(gain_db=db))
        )
        self.rotation.valueChanged.connect(
            lambda angle: self._change("rotation", lambda c: c.set_transform(rotate=angle))
        )
        self.flip.textActivated.connect(self._set_flip)
        feed.changed.connect(self._enable)
        self._enable()

    def follow(self, shot: Shot) -> None:
        if self._feed.busy or time.monotonic() < self._settled_at:
            return
        exposure, gain = shot.fact("exposure_us"), shot.fact("gain_db")
        theme.show_number(self.exposure, exposure or 0, 0, max(round((exposure or 0) / 10), 1))
        theme.show_number(self.gain, self.gain.minimum() if gain is None else gain, 1, 1)
        theme.show_number(self.rotation, math.fmod(shot.fact("rotate") or 0, 360), 1, 5)
        axis = shot.fact("flip")
        self.flip.setPlaceholderText("" if axis is None else f"about {axis:g}°")
        self.flip.setCurrentIndex(self.flip.findText(str(shot.facts.get("flip", "none"))))

    def scale_exposure(self, factor: float) -> None:
        if self.exposure.value():
            self.exposure.setValue(max(float(f"{self.exposure.value() * factor:.3g}"), 1))

    def step_gain(self, db: float) -> None:
        if self.gain.value() > self.gain.minimum():
            self.gain.setValue(self.gain.value() + db)

    def turn(self, degrees: float) -> None:
        self.rotation.setValue((self.rotation.value() + degrees + 180) % 360 - 180)

    def next_flip(self) -> None:
        self.flip.setCurrentIndex((self.flip.currentIndex() + 1) % len(_FLIPS))
        self._set_flip(self.flip.currentText())

    def record(self, start: bool) -> None:
        if start:
            say = self._feed.said.emit
            self._feed.ask("start", Control.start_recording, lambda to: say(f"Recording to {to}"))
        else:
            self._feed.ask("stop", Control.stop_recording, self._report)

    def capture(self, name: str, average: int) -> None:
        self._feed.said.emit(f"Capturing {name}…")
        self._feed.ask("capture", lambda control: control.capture(name, average), self._report)

    def _report(self, summary: Mapping[str, Any]) -> None:
        text = (
            f"Saved {summary['frames']} frame{'s' * (summary['frames'] != 1)} in {summary['path']}"
        )
        if summary["lost"] or summary["error"]:
            lost = ", ".join(f"{count} {cause}" for cause, count in summary["lost"].items())
            self._feed.failed.emit(f"{text}, but it is incomplete: {summary['error'] or lost}")
        else:
            self._feed.said.emit(text)

    def _set_flip(self, flip: str) -> None:
        self._change("flip", lambda control: control.set_transform(flip=flip))

    def _change(self, key: str, request: Callable[[Control], None]) -> None:
        def settle(_: None) -> None:
            self._settled_at = time.monotonic() + _SETTLE_S

        self._feed.ask(key, request, settle)

    def _enable(self) -> None:
        for widget, control in (
            (self.exposure, "adjust"),
            (self.gain, "adjust"),
            (self.rotation, "set_transform"),
            (self.flip, "set_transform"),
        ):
            widget.setEnabled(control in self._feed.controls)
        theme.tip(self, self._feed.refusal)


class CaptureDialog(QDialog):
    def __init__(self, parent: QWidget) -> None:
        super().__init__(parent)
        self.setWindowTitle("Capture a specimen")
        self.name = QLineEdit(placeholderText="such as slide-12")
        self.name.setMinimumWidth(220)
        self.average = QSpinBox(minimum=1, maximum=10_000)
        standard = QDialogButtonBox.StandardButton
        buttons, form = QDialogButtonBox(standard.Ok | standard.Cancel), QFormLayout(self)
        (accept := buttons.button(standard.Ok)).setText("Capture")
        accept.setEnabled(False)
        form.addRow("Name", self.name)
        form.addRow("Frames to average", self.average)
        form.addRow(buttons)
        self.name.textChanged.connect(lambda text: accept.setEnabled(bool(text.strip())))
        buttons.accepted.connect(self.accept)
        buttons.rejected.connect(self.reject)
