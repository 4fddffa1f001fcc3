"""A user's eyes and hands: what is on the screen, and the mouse and keys."""

from time import monotonic, sleep

import numpy as np
from PySide6.QtCore import QPoint, QPointF, Qt
from PySide6.QtGui import QImage, QKeySequence, QMouseEvent, QWheelEvent
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication

LEFT, NONE, PLAIN = Qt.LeftButton, Qt.NoButton, Qt.NoModifier


def until(condition, seconds=30):

    deadline = monotonic() + seconds
    while not condition():
        assert monotonic() < deadline
        QApplication.processEvents()
        sleep(0.003)


def screen(window):
    """(H, W, 3), as integers."""
    QApplication.processEvents()
    image = window.picture().convertToFormat(QImage.Format_RGBX8888)
    return (
        np.array(image.constBits()).reshape(image.height(), image.width(), 4)[..., :3].astype(int)
    )


def panel(window, key):
    return window.board.panels[window.board.keys.index(key)]


def spot(panel, x, y, tile=0):
    """Where a point of the frame is on a panel's canvas."""
    return panel.canvas.mapFromScene(panel.tiles[tile].mapViewToScene(QPointF(x, y)))


def patch(window, key, x0, y0, x1, y1, tile=0):
    """The screen's pixels for a part of the frame."""
    pixels, shown = screen(window), panel(window, key)
    a, b = (shown.canvas.mapTo(window, spot(shown, *p, tile)) for p in ((x0, y0), (x1, y1)))
    return pixels[a.y() : b.y(), a.x() : b.x()]


def rows(table):
    texts = [
        [table.item(row, column).text() for column in range(table.columnCount())]
        for row in range(table.rowCount())
    ]
    return {name: values for name, *values in texts}


def press(window, *keys):
    for key in keys:
        QTest.keySequence(window, QKeySequence(key))


def type_in(box, text):
    box.setFocus()
    box.selectAll()
    QTest.keyClicks(box, text)
    QTest.keyClick(box, Qt.Key_Return)


def choose(window, key, title):
    shown = panel(window, key)
    (action,) = [a for a in shown.title.menu().actions() if a.text() == title]
    action.trigger()
    until(lambda: shown.look.view.title == title)


def _mouse(canvas, kind, at, button, buttons):
    QTest.qWait(12)  # pyqtgraph ignores moves that come faster than 100 a second.
    port = canvas.viewport()
    event = QMouseEvent(kind, QPointF(at), QPointF(port.mapToGlobal(at)), button, buttons, PLAIN)
    QApplication.sendEvent(port, event)


def hover(canvas, at):
    _mouse(canvas, QMouseEvent.Type.MouseMove, at, NONE, NONE)


def drag(canvas, start, end=None):
    """Without an end it is a click."""
    hover(canvas, start)
    _mouse(canvas, QMouseEvent.Type.MouseButtonPress, start, LEFT, LEFT)
    for at in ((start + end) / 2, end) if end else ():
        _mouse(canvas, QMouseEvent.Type.MouseMove, at, NONE, LEFT)
    _mouse(canvas, QMouseEvent.Type.MouseButtonRelease, end or start, LEFT, NONE)


def scroll(canvas, at, notches):
    port = canvas.viewport()
    where = QPointF(at), QPointF(port.mapToGlobal(at))
    turn = QPoint(), QPoint(0, 120 * notches)
    QApplication.sendEvent(port, QWheelEvent(*where, *turn, NONE, PLAIN, Qt.NoScrollPhase, False))


def saved(folder, **maps):
    np.savez(path := folder / "maps.npz", **maps)
    return path


def is_striped_red(pixels):
    colours = set(map(tuple, pixels.reshape(-1, 3).tolist()))
    return colours == {(255, 31, 31), (255, 255, 255)}


def is_checked_grey(pixels):
    colours = np.unique(pixels.reshape(-1, 3), axis=0)
    return len(colours) == 2 and np.ptp(colours, axis=1).max() < 20
