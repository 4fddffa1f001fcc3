"""The key to a panel's colours: a bar with its unit, or a wheel for an orientation."""

import math

import numpy as np
from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QPainter, QPainterPath, QPaintEvent
from PySide6.QtWidgets import QWidget

from malus.viewer import colours, theme
from malus.viewer.look import Look
from malus.viewer.shot import OUTPUTS
from malus.viewer.views import STRENGTHS, title_of

WIDTH = 112
_RADIUS, _BAR, _TALLEST = 35, 14, 420
_LEFT = Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter
_NOTE = Qt.AlignmentFlag.AlignHCenter | Qt.TextFlag.TextWordWrap


class Legend(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.setFixedWidth(WIDTH)
        font = self.font()
        font.setPointSizeF(0.88 * font.pointSizeF())
        self.setFont(font)
        self._look: Look | None = None
        self._fade = 0.0
        self._drawn: object = None

    @property
    def wheel(self) -> QRectF:
        top = max(self.height() / 2 - 2 * _RADIUS, 18)
        return QRectF(WIDTH / 2 - _RADIUS - 3, top, 2 * _RADIUS, 2 * _RADIUS)

    def describe(self, look: Look, fade: float) -> None:
        self._look, self._fade = look, fade
        if (state := (look.view, look.levels, look.white, fade)) != self._drawn:
            self._drawn = state
            self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        if self._look is not None:
            with QPainter(self) as painter:
                painter.setPen(QColor(theme.TEXT))
                (self._paint_wheel if self._look.view.angle else self._paint_bar)(
                    painter, self._look
                )

    def _paint_bar(self, painter: QPainter, look: Look) -> None:
        output, (low, high) = look.view.output, look.levels
        height = max(min(self.height() - 44, _TALLEST), 2)
        bar = QRectF(10, (self.height() - height) // 2 + 8, _BAR, height)
        values = high - (np.arange(height) + 0.5) * ((high - low) / height)
        marks = _marks(low, high, height, output.cyclic)
        if output.dtype == "bool":
            values, marks = values.round(), {0.25: "false", 0.75: "true"}
        painter.drawImage(bar, theme.image_of(colours.scaled(values[:, None], output, look.levels)))
        for value, text in marks.items():
            y = bar.bottom() - (value - low) / (high - low) * (height - 1) - 1
            painter.drawLine(QPointF(bar.right(), y), QPointF(bar.right() + 3, y))
            painter.drawText(QRectF(bar.right() + 7, y - 10, WIDTH, 20), _LEFT, text)
        painter.setPen(QColor(theme.QUIET))
        unit = {"deg": "degrees"}.get(output.unit, output.unit)
        painter.drawText(QRectF(bar.left(), bar.top() - 26, WIDTH, 20), _LEFT, unit)

    def _paint_wheel(self, painter: QPainter, look: Look) -> None:
        """Each direction from the centre has the colour of that orientation."""
        wheel, view = self.wheel, look.view
        y, x = np.mgrid[1 : -1 : 4j * _RADIUS, -1 : 1 : 4j * _RADIUS]
        angles, radius = np.degrees(np.arctan2(y, x)), np.hypot(x, y)
        size = STRENGTHS[str(view.angle)][0]
        unit = "°" if OUTPUTS[size].unit else ""
        if view.brightness:
            pixels = colours.composite(angles, radius, (0, 0.8), np.ones_like(x), 1)
            low, high = look.levels
            note = (
                f"hue: {title_of(str(view.angle))}\n"
                f"tint: {_short(size)}\n{low:.4g} to {high:.4g}{unit}\n"
                f"light: {title_of(view.brightness)}\n0 to {look.white:g}"
            )
        elif self._fade:
            pixels = colours.faded(angles, 2 * radius)
            note = f"fades below\n{_short(size)} {self._fade:g}{unit}"
        else:
            pixels, note = colours.faded(angles, None), "not faded"
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.drawImage(wheel, theme.image_of(pixels))
        corners = QPainterPath()
        corners.addRect(wheel.adjusted(-1, -1, 1, 1))
        corners.addEllipse(wheel)
        painter.fillPath(corners, QColor(theme.PANEL))
        for angle in (0, 45, 90, 135):
            along = QPointF(math.cos(math.radians(angle)), -math.sin(math.radians(angle)))
            box = QRectF(0, 0, 40, 16)
            box.moveCenter(wheel.center() + along * (_RADIUS + (15 if angle % 90 else 10)))
            painter.drawText(box, Qt.AlignmentFlag.AlignCenter, f"{angle}°")
        painter.setPen(QColor(theme.QUIET))
        painter.drawText(QRectF(0, wheel.bottom() + 8, WIDTH - 2, 120), _NOTE, note)


def _short(name: str) -> str:
    return "DoLP" if name == "dolp" else name.removeprefix("linear_")


def _marks(low: float, high: float, pixels: int, cyclic: bool) -> dict[float, str]:
    """Round values, far enough apart to be read, with their labels."""
    if cyclic:
        return {value: f"{value:g}" for value in np.linspace(low, high, 5).tolist()}
    least = (high - low) / max(pixels / 36, 2)
    decade = 10.0 ** math.floor(math.log10(least))
    step = next(n * decade for n in (1, 2, 2.5, 5, 10, 20) if n * decade >= least)
    return {
        n * step: f"{n * step:.8g}"
        for n in range(math.ceil(low / step - 1e-6), int(high // step) + 2)
        if n * step <= high + 1e-6 * step
    }
