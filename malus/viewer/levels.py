"""The chosen panel's histogram, and the controls for its colours."""

import math

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import QSignalBlocker, Qt
from PySide6.QtWidgets import QCheckBox, QFormLayout, QHBoxLayout, QVBoxLayout, QWidget

from malus.viewer import theme
from malus.viewer.board import Board
from malus.viewer.look import Look
from malus.viewer.shot import OUTPUTS
from malus.viewer.views import STRENGTHS, title_of

_BINS = 64
_MOST = 1e12


class Levels(QWidget):
    def __init__(self, board: Board) -> None:
        super().__init__()
        self._board = board
        self._heading = theme.label("Levels", "heading")
        self._plot = theme.plot()
        self._plot.hideAxis("left")
        self._plot.setMouseEnabled(False, False)
        self._plot.setFixedHeight(104)
        self.bars = self._plot.plot(stepMode="center", fillLevel=0, pen=None, brush=theme.QUIET)
        self.range = pg.LinearRegionItem(
            brush=f"{theme.ACCENT}22",
            hoverBrush=f"{theme.ACCENT}33",
            pen=pg.mkPen(theme.ACCENT, width=2),
            hoverPen=pg.mkPen("w", width=2),
            swapMode="block",
        )
        self._plot.addItem(self.range, ignoreBounds=True)
        self.low, self.high = (theme.number_box(n, -_MOST, _MOST, 3) for n in ("Low", "High"))
        self.automatic = QCheckBox("Auto")
        self.automatic.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.fade = theme.number_box("Fade below", 0, 1, 3)
        self._fade_label = theme.label()
        self._ends, self._fading = QWidget(), QWidget()
        ends, fading, layout = QHBoxLayout(self._ends), QFormLayout(self._fading), QVBoxLayout(self)
        for widget in (self.low, self.high, self.automatic):
            ends.addWidget(widget, widget is not self.automatic)
        fading.addRow(self._fade_label, self.fade)
        for part in (self._heading, self._plot, self._ends, self._fading):
            layout.addWidget(part)
        for box in (ends, fading, layout):
            box.setContentsMargins(0, 0, 0, 0)
        for hidden in (self.range, self._ends, self._fading):
            hidden.hide()
        self.range.sigRegionChanged.connect(lambda: self._set(*self.range.getRegion()))
        self.low.valueChanged.connect(lambda low: self._set(low, None))
        self.high.valueChanged.connect(lambda high: self._set(None, high))
        self.automatic.clicked.connect(self.set_automatic)
        self.fade.valueChanged.connect(self._set_fade)
        board.surveyed.connect(self._show)
        board.rearranged.connect(self._show)

    @property
    def _look(self) -> Look | None:
        return self._board.chosen.look if self._board.chosen else None

    def set_automatic(self, automatic: bool = True) -> None:
        if (look := self._look) and look.adjustable:
            look.set_automatic(automatic)
            self._board.refresh()

    def _set(self, low: float | None, high: float | None) -> None:
        if look := self._look:
            now = look.levels
            look.set_levels(now[0] if low is None else low, now[1] if high is None else high)
            self._board.refresh()

    def _set_fade(self, fade: float) -> None:
        if look := self._look:
            look.fade = fade
            self._board.refresh()

    def _show(self) -> None:
        if not (look := self._look) or not self.isVisible():
            return
        view, (low, high) = look.view, look.levels
        self._heading.setText(
            f"Levels: {title_of(view.maps[0]) if view.brightness else view.title}"
        )
        if not (self.range.moving or any(line.moving for line in self.range.lines)):
            self._draw_histogram(look)
        self._ends.setVisible(look.adjustable)
        self.range.setVisible(look.adjustable)
        self.automatic.setChecked(look.automatic)
        decimals = 1 if high - low > 20 else max(4, 2 - math.floor(math.log10(high - low)))
        for box, value in ((self.low, low), (self.high, high)):
            theme.show_number(box, value, decimals, (high - low) / 20)
        fades = bool(view.angle and not view.brightness)
        self._fading.setVisible(fades)
        if fades:
            size = STRENGTHS[str(view.angle)][0]
            self._fade_label.setText(f"Fade below {title_of(size).removeprefix('Linear ')}")
            degrees = OUTPUTS[size].unit == "deg"
            with QSignalBlocker(self.fade):
                self.fade.setMaximum(90 if degrees else 1)
            theme.show_number(self.fade, look.fade, 1 if degrees else 3, 1 if degrees else 0.01)

    def _draw_histogram(self, look: Look) -> None:
        """It reaches past the levels, to show what they cut off."""
        values, (low, high) = look.values.astype(float), look.levels
        if look.adjustable and values.size:
            low, high = min(low, values.min()), max(high, values.max())
        if look.view.output.unit == "counts" and high - low > _BINS:
            # Whole counts in bins of a fractional width would look like a comb.
            high = low + _BINS * np.ceil((high - low) / _BINS)
        counts, edges = np.histogram(values, _BINS, (low, high))
        self.bars.setData(edges, np.sqrt(counts))
        self._plot.setRange(xRange=(low, high), yRange=(0, counts.max() ** 0.5 or 1), padding=0.04)
        with QSignalBlocker(self.range):
            self.range.setRegion(look.levels)
