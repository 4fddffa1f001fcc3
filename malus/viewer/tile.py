"""One image that can be zoomed and panned."""

import math
from typing import Any

import pyqtgraph as pg
from PySide6.QtCore import QPointF, QRect, QRectF, Qt, Signal
from PySide6.QtGui import QColor, QImage, QPainter, QPen

from malus.viewer import theme
from malus.viewer.colours import Pixels
from malus.viewer.sampling import Lattice

_MOST_SAMPLES = 1_500_000
"""A larger or denser screen is filled by repeating pixels."""
_FEWEST_PIXELS, _MOST_FRAMES = 4, 4
"""How far zooming goes, in and out."""


class Tile(pg.ViewBox):  # type: ignore[misc]
    """Its coordinates are the frame's: pixel (x, y) reaches from there to (x + 1, y + 1)."""

    pointed = Signal(object)
    clicked = Signal(object, bool)
    """With the point, and whether the click was double."""

    def __init__(self) -> None:
        super().__init__(lockAspect=True, invertY=True, enableMenu=False, defaultPadding=0)
        self.disableAutoRange()
        self.caption = ""
        self.frame_size = (1, 1)
        self.probed: tuple[int, int] | None = None
        self.dimmed = False
        self._image: QImage | None = None
        self._target = QRect()

    def lattice(self, density: float) -> Lattice | None:
        """One point for each of the screen's pixels that the frame covers."""
        height, width = self.frame_size
        self.updateMatrix()
        whole = self.childGroup.transform().mapRect(QRectF(0, 0, width, height))
        self._target = whole.intersected(self.rect().adjusted(0, 0, -0.5, -0.5)).toRect()
        if self._target.isEmpty():
            return None
        part = self.childGroup.transform().inverted()[0].mapRect(QRectF(self._target))
        across, down = self._target.width(), self._target.height()
        density = min(density, math.sqrt(_MOST_SAMPLES / (across * down)))
        counts = math.ceil(across * density), math.ceil(down * density)
        return Lattice(part.left(), part.top(), part.right(), part.bottom(), *counts)

    def set_pixels(self, pixels: Pixels | None) -> None:
        self._image = None if pixels is None else theme.image_of(pixels)
        self.update()

    def paint(self, painter: QPainter, *_: Any) -> None:
        if self._image is None:
            return
        painter.drawImage(self._target, self._image)
        if self.dimmed:
            painter.fillRect(self._target, QColor(18, 20, 24, 150))
        if self.caption:
            box = painter.fontMetrics().boundingRect(self.caption).adjusted(-4, -1, 4, 1)
            box.moveTopLeft(self._target.topLeft())
            painter.fillRect(box, QColor(18, 20, 24, 190))
            painter.setPen(QColor(theme.TEXT))
            painter.drawText(box, Qt.AlignmentFlag.AlignCenter, self.caption)
        if self.probed:
            pixel = self.childGroup.transform().mapRect(QRectF(*self.probed, 1, 1))
            margin = max(7 - pixel.width(), 0) / 2
            painter.setClipRect(self._target, Qt.ClipOperation.IntersectClip)
            for colour, width in (("black", 3), ("white", 1)):
                painter.setPen(QPen(QColor(colour), width))
                painter.drawRect(pixel.adjusted(-margin, -margin, margin, margin))

    def scaleBy(self, s: Any = None, center: Any = None, x: Any = None, y: Any = None) -> None:
        factor = y or x or s[1]
        span = factor * min(self.viewRect().width(), self.viewRect().height())
        if span >= _FEWEST_PIXELS if factor < 1 else span <= _MOST_FRAMES * max(self.frame_size):
            super().scaleBy((factor, factor), center)

    def hoverEvent(self, event: Any) -> None:
        if not event.isExit():
            self.pointed.emit(self._point(event))

    def mouseClickEvent(self, event: Any) -> None:
        if event.button() == Qt.MouseButton.LeftButton:
            event.accept()
            self.clicked.emit(self._point(event), event.double())

    def _point(self, event: Any) -> QPointF:
        """At the centre of the screen's pixel, which is where its colour was picked."""
        corner = QPointF(event.scenePos()).toPoint().toPointF()
        return QPointF(self.mapSceneToView(corner + QPointF(0.5, 0.5)))
