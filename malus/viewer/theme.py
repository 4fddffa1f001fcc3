"""The window's colours, and small widgets that every part of it uses."""

import html
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import QSignalBlocker, Qt
from PySide6.QtGui import QColor, QImage, QPalette
from PySide6.QtWidgets import (
    QApplication,
    QDoubleSpinBox,
    QLabel,
    QTableWidget,
    QTableWidgetItem,
    QWidget,
)

from malus.viewer.colours import Pixels

WINDOW, PANEL, FIELD, LINE = "#1d2026", "#121418", "#2a2e37", "#3a404b"
TEXT, QUIET, ACCENT = "#e4e7ec", "#98a0ad", "#4da3ff"
GOOD, WARNING, BAD = "#3fbf7f", "#f2b33d", "#ff6b61"

_RIGHT = Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
_STYLE = f"""
QToolBar {{ border: 0; border-bottom: 1px solid {LINE}; padding: 3px; spacing: 2px;
    background: {WINDOW}; }}
QToolBar::separator {{ background: {LINE}; width: 1px; margin: 4px 6px; }}
QToolButton {{ border: 0; border-radius: 4px; padding: 4px 8px; }}
QToolButton:hover {{ background: {FIELD}; }}
QToolButton:checked {{ background: #27456b; }}
QToolButton#record:checked {{ background: #b3261e; }}
QToolButton#title {{ font-weight: bold; padding: 2px 6px; }}
QToolButton#title::menu-indicator {{ image: none; }}
Panel {{ background: {PANEL}; border: 1px solid {PANEL}; border-radius: 4px; }}
Panel[chosen="true"] {{ border-color: #3d6ea8; }}
QLabel#heading {{ color: {QUIET}; font-weight: bold; }}
QLabel#placeholder {{ color: {QUIET}; font-size: 13pt; }}
QLabel#quiet {{ color: {QUIET}; }}
QCheckBox::indicator:unchecked {{ border: 1px solid #5d6470; width: 12px; height: 12px; }}
QMenu {{ background: {WINDOW}; border: 1px solid {LINE}; }}
QMenu::item:selected {{ background: #27456b; }}
QStatusBar {{ border-top: 1px solid {LINE}; }}
QStatusBar::item {{ border: 0; }}
QTableView {{ background: {PANEL}; border: 0; }}
QHeaderView::section {{ background: {PANEL}; color: {QUIET}; border: 0; padding: 2px 4px; }}
"""


def apply(application: QApplication) -> None:
    """Dark, since the room of an optical bench is."""
    application.setStyle("Fusion")
    palette, role = QPalette(QColor(FIELD), QColor(WINDOW)), QPalette.ColorRole
    for part in (role.WindowText, role.Text, role.ButtonText, role.ToolTipText):
        palette.setColor(part, QColor(TEXT))
        palette.setColor(QPalette.ColorGroup.Disabled, part, QColor("#5d6470"))
    for part, colour in (
        (role.Base, PANEL),
        (role.ToolTipBase, FIELD),
        (role.Highlight, "#2f6db5"),
    ):
        palette.setColor(part, QColor(colour))
    palette.setColor(role.PlaceholderText, QColor(QUIET))
    application.setPalette(palette)
    application.setStyleSheet(_STYLE)


def label(text: str = "", kind: str = "") -> QLabel:
    """Qt would otherwise read a file's or a publisher's text as HTML."""
    made = QLabel(text, textFormat=Qt.TextFormat.PlainText)
    made.setObjectName(kind)
    return made


def restyle(widget: QWidget, style: str) -> None:
    if widget.styleSheet() != style:
        widget.setStyleSheet(style)


def tip(widget: QWidget, text: str) -> None:
    widget.setToolTip(text and f"<p>{html.escape(text)}</p>")


def number_box(name: str, low: float, high: float, decimals: int, unit: str = "") -> QDoubleSpinBox:
    """Signals when typing has finished, and then gives the keys back to the shortcuts."""
    box = QDoubleSpinBox(decimals=decimals, minimum=low, maximum=high, suffix=unit)
    box.setAccessibleName(name)
    box.setKeyboardTracking(False)
    box.setMinimumWidth(70)
    box.editingFinished.connect(box.clearFocus)
    return box


def show_number(box: QDoubleSpinBox, value: float, decimals: int, step: float) -> None:
    """Without a signal, and never over what is being typed."""
    if box.hasFocus() and box.lineEdit().isModified():
        return
    with QSignalBlocker(box):
        if decimals != box.decimals():
            box.setDecimals(decimals)
        if step != box.singleStep():
            box.setSingleStep(step)
        if round(value, decimals) != box.value():
            box.setValue(value)


def plot() -> Any:
    made = pg.PlotWidget(background=PANEL, enableMenu=False)
    made.hideButtons()
    made.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
    for side in ("left", "bottom"):
        axis = made.getAxis(side)
        axis.setPen(LINE)
        axis.setTextPen(QUIET)
        axis.enableAutoSIPrefix(False)
    return made


class Table(QTableWidget):
    """Text in rows, to be read and not edited. The first column is the names."""

    def __init__(self, *headings: str) -> None:
        super().__init__(0, len(headings))
        self.setHorizontalHeaderLabels(headings)
        self.setShowGrid(False)
        self.setWordWrap(False)
        self.setEditTriggers(self.EditTrigger.NoEditTriggers)
        self.setSelectionMode(self.SelectionMode.NoSelection)
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.verticalHeader().hide()
        self.verticalHeader().setMinimumSectionSize(1)
        self.verticalHeader().setDefaultSectionSize(self.fontMetrics().height() + 4)
        header = self.horizontalHeader()
        header.setVisible(any(headings))
        header.setDefaultAlignment(_RIGHT)
        header.setDefaultSectionSize(self.fontMetrics().horizontalAdvance("-000000.00°"))
        header.setSectionResizeMode(0, header.ResizeMode.Stretch)

    def fill(self, rows: Sequence[Sequence[str]]) -> None:
        self.setRowCount(len(rows))
        for row, texts in enumerate(rows):
            for column, text in enumerate(texts):
                if item := self.item(row, column):
                    item.setText(text)
                else:
                    self.setItem(row, column, item := QTableWidgetItem(text))
                    if column:
                        item.setTextAlignment(_RIGHT)


def image_of(pixels: Pixels) -> QImage:
    """It keeps the array alive, and doesn't copy it."""
    height, width = pixels.shape
    data = np.ascontiguousarray(pixels).data
    return QImage(data, width, height, 4 * width, QImage.Format.Format_RGB32)
