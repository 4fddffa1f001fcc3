"""Every value of one pixel, and the key to pixels that have none."""

import numpy as np
from PySide6.QtGui import QPixmap
from PySide6.QtWidgets import QHBoxLayout, QVBoxLayout, QWidget

from malus.viewer import colours, theme
from malus.viewer.board import Board
from malus.viewer.sampling import Sample
from malus.viewer.shot import figure


class Probe(QWidget):
    def __init__(self, board: Board) -> None:
        super().__init__()
        self._board = board
        self.heading, self.table = theme.label("Pixel", "heading"), theme.Table("", "")
        self.heading.setToolTip("Point at an image. Click to pin the probe, and again to free it.")
        self.table.setMinimumHeight(60)
        key, layout = QHBoxLayout(), QVBoxLayout(self)
        for name, pair in (
            ("saturated", colours.SATURATED),
            ("undefined (NaN)", colours.UNDEFINED),
        ):
            swatch = theme.label()
            swatch.setPixmap(
                QPixmap.fromImage(theme.image_of(colours.pattern(pair, (16, 16))).copy())
            )
            key.addWidget(swatch)
            key.addWidget(theme.label(name, "quiet"), 1)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self.heading)
        layout.addWidget(self.table, 1)
        layout.addLayout(key)
        board.probed.connect(self._show)
        board.surveyed.connect(self._show)

    def _show(self) -> None:
        board = self._board
        if not (board.shot and board.pixel):
            return
        x, y = board.pixel
        self.heading.setText(f"Pixel: x {x}, y {y}" + ", pinned" * board.pinned)
        rows = []
        for name, image, output in board.shot.images():
            value = image[y, x].item()
            text = str(value).lower() if isinstance(value, bool) else figure(value, output.unit)
            rows.append((name, text))
        pixel = Sample(board.shot, np.array([y * board.shot.size[1] + x]))
        if "saturated" not in board.shot.maps and pixel.saturated():
            rows.append(("saturated", "true"))
        self.table.fill(rows)
