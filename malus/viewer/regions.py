"""Rectangles on the images, with a table of their statistics and a plot over time."""

import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import QSignalBlocker, Qt, QTimer, Signal
from PySide6.QtWidgets import QComboBox, QGridLayout, QHBoxLayout, QPushButton, QWidget

from malus.viewer import theme
from malus.viewer.board import Board
from malus.viewer.shot import OUTPUTS, Shot, figure, period
from malus.viewer.tile import Tile
from malus.viewer.trace import Box, Reading, Trace, measure, write_csv
from malus.viewer.worker import Worker

COLOURS = {"A": "#ff5ce1", "B": "#35e0ff", "C": "#ff9d3b", "D": "#8dff5c", "E": "#b79cff"}
_PERIOD_S, _REST = 0.1, 4
"""A stream is measured at most ten times a second, and for at most a fifth of the time."""
_REPAINT_MS, _PLOTTED = 250, 1000


@dataclass
class Region:
    box: Box
    curve: Any
    outlines: list[Any] = field(default_factory=list)
    trace: Trace = field(default_factory=Trace)


class Regions(QWidget):
    """`start_s` is the time of a file's first frame. A stream's starts at the first reading."""

    said = Signal(str)
    save_wanted = Signal()

    def __init__(self, board: Board, live: bool, start_s: float | None) -> None:
        super().__init__()
        self._board, self._live, self._start_s = board, live, start_s
        self.regions: dict[str, Region] = {}
        self.worker = Worker("regions")
        self._tiles: list[Tile] = []
        self._due = 0.0
        self._size: tuple[int, int] | None = None
        # If no frame follows one that was passed over, as in a pause, it is measured after all.
        self._catch_up = QTimer(self, singleShot=True, interval=_REPAINT_MS)
        self._catch_up.timeout.connect(self.measure)
        self.names, self.output = QComboBox(), QComboBox()
        self.names.setAccessibleName("Region")
        self.output.setAccessibleName("Plotted output")
        self.output.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToContents)
        self._where = theme.label(kind="quiet")
        self.table, self._plot = theme.Table("", "mean", "SD", "pixels"), theme.plot()
        self._plot.showGrid(True, True, 0.25)
        self._plot.setMouseEnabled(False, False)
        self._plot.getAxis("left").setWidth(62)
        self._axis = "seconds" if live or start_s else "frame"
        left, right, layout = QHBoxLayout(), QHBoxLayout(), QGridLayout(self)
        left.addWidget(theme.label("Region", "heading"))
        left.addWidget(self.names)
        left.addWidget(self._where, 1)
        right.addWidget(theme.label("Mean of", "heading"))
        right.addWidget(self.output)
        self._units = theme.label(kind="quiet")
        right.addWidget(self._units, 1)
        for box, text, act in (
            (left, "Remove", self.remove),
            (right, "Clear", self.clear),
            (right, "Save CSV…", self.save_wanted.emit),
        ):
            box.addWidget(button := QPushButton(text))
            button.clicked.connect(lambda _=False, act=act: act())
        for widget in (self.names, self.output, *self.findChildren(QPushButton)):
            widget.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        layout.setContentsMargins(6, 0, 6, 4)
        layout.addLayout(left, 0, 0)
        layout.addLayout(right, 0, 1)
        layout.addWidget(self.table, 1, 0)
        layout.addWidget(self._plot, 1, 1)
        layout.setColumnMinimumWidth(0, 400)
        layout.setColumnStretch(1, 1)
        self._repaint = QTimer(self, singleShot=True, interval=_REPAINT_MS)
        self._repaint.timeout.connect(self._show)
        self.names.activated.connect(self._show)
        self.output.activated.connect(self._show)
        board.grown.connect(self._adopt)
        self.hide()

    def add(self, box: Box | None = None) -> None:
        """By default round the probe, or in the middle if that is out of sight."""
        board = self._board
        name = next((name for name in COLOURS if name not in self.regions), None)
        if name is None:
            self.said.emit(f"There are {len(COLOURS)} regions already. Remove one first.")
        if name is None or not (board.shot and board.pixel):
            return
        if box is None:
            seen, (x, y) = board.visible, board.pixel
            side = max(round(min(seen.width(), seen.height(), *board.shot.size) / 8), 1)
            x, y = (x, y) if seen.contains(x, y) else seen.center().toPoint().toTuple()
            box = Box(x - side // 2, y - side // 2, side, side)
            while box in [region.box for region in self.regions.values()] and box.x > 0:
                box = box._replace(x=box.x - side - side // 4)
        pen = pg.mkPen(COLOURS[name])
        curve = self._plot.plot(pen=pen, symbolPen=None, symbolBrush=COLOURS[name], symbolSize=4)
        self.regions[name] = Region(box, curve)
        for tile in self._tiles:
            self._outline(name, tile)
        self.names.addItem(name)
        self.show()
        self.move_to(name, box)

    def move_to(self, name: str, box: Box) -> None:
        self._place(name, box)
        self.names.setCurrentText(name)
        self.measure(at_once=True)

    def _place(self, name: str, box: Box) -> None:
        """Inside the frame."""
        assert self._board.shot is not None
        rows, columns = self._board.shot.size
        width, height = min(max(box.width, 1), columns), min(max(box.height, 1), rows)
        x, y = min(max(box.x, 0), columns - width), min(max(box.y, 0), rows - height)
        region, box = self.regions[name], Box(x, y, width, height)
        if box != region.box and not self._live:
            region.trace = Trace()  # A file's readings can be taken again, and must not mix.
        region.box = box
        for outline in region.outlines:
            with QSignalBlocker(outline):
                outline.setPos((x, y))
                outline.setSize((width, height))

    def remove(self) -> None:
        if region := self.regions.pop(self.names.currentText(), None):
            self.names.removeItem(self.names.currentIndex())
            self._plot.removeItem(region.curve)
            for tile, outline in zip(self._tiles, region.outlines, strict=True):
                tile.removeItem(outline)
            for item in (region.curve, *region.outlines):
                item.deleteLater()
            self.setVisible(bool(self.regions))
            self._show()

    def clear(self) -> None:
        for region in self.regions.values():
            region.trace = Trace()
        self._start_s = None if self._live else self._start_s
        self.measure(at_once=True)

    def measure(self, at_once: bool = False) -> None:
        """The board's shot, on another thread."""
        if not (self.regions and (shot := self._board.shot)):
            return
        if shot.size != self._size:
            self._size = shot.size
            for name, region in self.regions.items():
                self._place(name, region.box)
        rested = not self.worker.unfinished and time.monotonic() >= self._due
        if at_once or rested or not self._live:
            self._catch_up.stop()
            boxes = {name: region.box for name, region in self.regions.items()}
            self.worker.submit("measure", partial(_measure_all, shot, boxes), self._note)
        else:
            self._catch_up.start()

    def save(self, path: Path) -> None:
        readings = {name: region.trace.readings() for name, region in self.regions.items()}
        work = partial(write_csv, path, readings)
        self.worker.submit(f"save {path}", work, lambda path: self.said.emit(f"Saved {path}"))

    def _adopt(self, tile: Tile) -> None:
        self._tiles.append(tile)
        for name in self.regions:
            self._outline(name, tile)

    def _outline(self, name: str, tile: Tile) -> None:
        region, colour = self.regions[name], COLOURS[name]
        pens = {"pen": pg.mkPen(colour, width=2), "hoverPen": pg.mkPen("w", width=2)}
        outline = pg.ROI(region.box[:2], region.box[2:], rotatable=False, handlePen=colour, **pens)
        outline.addScaleHandle((1, 1), (0, 0))
        outline.setAcceptedMouseButtons(Qt.MouseButton.LeftButton)
        pg.TextItem(name, "k", anchor=(0, 1), fill=colour).setParentItem(outline)
        outline.sigRegionChanged.connect(partial(self._dragged, name))
        outline.sigClicked.connect(lambda *_: self._dragged(name, outline))
        tile.addItem(outline, ignoreBounds=True)
        region.outlines.append(outline)

    def _dragged(self, name: str, outline: Any) -> None:
        self.move_to(name, Box(*map(round, (*outline.pos(), *outline.size()))))

    def _note(self, result: tuple[dict[str, Reading], float]) -> None:
        readings, took_s = result
        self._due = time.monotonic() + max(_PERIOD_S - took_s, _REST * took_s)
        for name, reading in readings.items():
            if (region := self.regions.get(name)) and (self._live or region.box == reading.box):
                self._start_s = self._start_s or reading.time_s
                at = reading.time_s - self._start_s if reading.time_s and self._start_s else None
                region.trace.add(reading.frame if at is None else at, reading)
        if not self._repaint.isActive():
            self._repaint.start()

    def _show(self) -> None:
        region = self.regions.get(self.names.currentText())
        if region is None or (reading := region.trace.latest) is None:
            return
        x, y, width, height = reading.box
        self._where.setText(f"{width}x{height} at x {x}, y {y}")
        units = reading.units
        self.table.fill(
            [
                (name, figure(mean, units[name]), figure(sd, units[name]), f"{pixels:,}")
                for name, (mean, sd, pixels) in reading.statistics.items()
            ]
        )
        plotted = self.output.currentText()
        if list(units) != [self.output.itemText(n) for n in range(self.output.count())]:
            self.output.clear()
            self.output.addItems(list(units))
            self.output.setCurrentText(plotted)
            plotted = self.output.currentText()
        self._units.setText(f"{units[plotted]} against {self._axis}".strip())
        turn = period(OUTPUTS[plotted]) if plotted in OUTPUTS else None
        for each in self.regions.values():
            places, means = map(np.array, each.trace.course(plotted, _PLOTTED))
            # No line crosses the plot where an angle wraps round, or where there is no value.
            joined = np.abs(np.diff(means, append=np.nan)) < (turn / 2 if turn else np.inf)
            symbol = "o" if len(places) < 60 and np.isfinite(means).all() else None
            each.curve.setData(places, means, connect=joined, symbol=symbol)


def _measure_all(shot: Shot, boxes: dict[str, Box]) -> tuple[dict[str, Reading], float]:
    start = time.perf_counter()
    readings = {name: measure(shot, box) for name, box in boxes.items()}
    return readings, time.perf_counter() - start
