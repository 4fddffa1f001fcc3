"""One view, with its title, its tiles and its legend."""

import math
from collections.abc import Callable, Mapping

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import QRectF, Qt, Signal
from PySide6.QtWidgets import QFrame, QGridLayout, QHBoxLayout, QMenu, QToolButton, QWidget

from malus.optics.outputs import PICTURE
from malus.viewer import colours, theme
from malus.viewer.legend import Legend
from malus.viewer.look import Look, tick_lengths
from malus.viewer.sampling import Lattice, Sample
from malus.viewer.shot import COLOUR_NAMES, INTENSITIES, Shot
from malus.viewer.tile import Tile
from malus.viewer.views import STRENGTHS, View, title_of

_GAP = 3
_TICK_PITCH = 17
"""In pixels of the screen."""


class Panel(QFrame):
    picked = Signal(str)
    """With the key of a view from its menu."""
    grown = Signal(object)
    """With a new tile."""
    resized = Signal()

    def __init__(self, parent: QWidget, look: Look) -> None:
        super().__init__(parent)
        self.look = look
        self.tiles: list[Tile] = []
        """Those that an earlier view left over are hidden."""
        self._parts: list[tuple[str, tuple[int, ...]]] = []
        self.title = QToolButton(popupMode=QToolButton.ToolButtonPopupMode.InstantPopup)
        self.title.setObjectName("title")
        self.title.setToolTip("Choose what this panel shows")
        self.title.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.title.setMenu(QMenu(self))
        self.title.menu().triggered.connect(lambda action: self.picked.emit(action.data()))
        self.note, self.legend = theme.label(kind="quiet"), Legend()
        self.note.setMinimumWidth(1)
        self.canvas = pg.GraphicsView(background=theme.PANEL)
        self.canvas.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
        self.canvas.setCursor(Qt.CursorShape.CrossCursor)
        self.canvas.sigDeviceRangeChanged.connect(self._place_tiles)
        heading, layout = QHBoxLayout(), QGridLayout(self)
        heading.addWidget(self.title)
        heading.addSpacing(6)
        heading.addWidget(self.note, 1)
        layout.setContentsMargins(4, 2, 0, 4)
        layout.setSpacing(0)
        layout.addLayout(heading, 0, 0, 1, 2)
        layout.addWidget(self.canvas, 1, 0)
        layout.addWidget(self.legend, 1, 1)

    def offer(self, views: Mapping[str, View], present: Mapping[str, object]) -> None:
        menu = self.title.menu()
        menu.clear()
        ready = [view for view in views.values() if all(name in present for name in view.needs)]
        for group in (ready, [view for view in views.values() if view not in ready]):
            menu.addSeparator()
            for view in group:
                menu.addAction(view.title.replace("&", "&&")).setData(view.key)

    def set_look(self, look: Look) -> None:
        self.look, view = look, look.view
        self.title.setText(f"{view.title.replace('&', '&&')}  ▾")
        self._parts = [(n, index) for n in view.maps for index in np.ndindex(view.planes)]
        while len(self.tiles) < len(self._parts):
            self.tiles.append(tile := Tile())
            self.canvas.addItem(tile)
            self.grown.emit(tile)
        for number, tile in enumerate(self.tiles):
            tile.setVisible(number < len(self._parts))
        for tile, (name, index) in zip(self.tiles, self._parts, strict=False):
            element = ",".join(map(str, index))
            tile.caption = element or (f"{name[1:]}°" if len(self._parts) > 1 else "")
        self._place_tiles()

    def draw(
        self, shot: Shot, sample_at: Callable[[Lattice], Sample], ticks: tuple[str, float] | None
    ) -> None:
        """`ticks` is the orientation to draw over an intensity, and where it fades."""
        look, view = self.look, self.look.view
        missing = [name for name in view.needs if name not in shot.maps]
        ticks = ticks if view.key in INTENSITIES else None
        for tile, (name, index) in zip(self.tiles, self._parts, strict=False):
            if missing or not (lattice := tile.lattice(self.devicePixelRatioF())):
                tile.set_pixels(None)
                continue
            pixels = look.pixels(sample_at(lattice), name, index)
            if ticks:
                density = self.devicePixelRatioF()
                across, down = (max(round(n / density / _TICK_PITCH), 1) for n in lattice[4:])
                sample = sample_at(lattice._replace(columns=across, rows=down))
                colours.draw_ticks(
                    pixels, sample[ticks[0]], tick_lengths(sample, *ticks), round(density) or 1
                )
            tile.set_pixels(pixels)
        notes = [COLOUR_NAMES[shot.colour].lower()] if shot.coloured and view.key != PICTURE else []
        notes += [f"ticks: {title_of(ticks[0])}"] if ticks else []
        if look.undefined:
            notes.append(f"{100 * look.undefined:.3g}% NaN")
        waiting = f"waiting for {', '.join(missing)}…"
        self.note.setText(waiting if missing else "   ".join(notes))
        fades = view.angle and STRENGTHS[view.angle][0] in shot.maps
        self.legend.describe(look, look.fade if fades else 0)

    def set_chosen(self, chosen: bool) -> None:
        self.setProperty("chosen", chosen)
        self.style().polish(self)
        self.update()

    def _place_tiles(self) -> None:
        if not self._parts:
            return
        planes, count = self.look.view.planes, len(self._parts)
        columns = planes[1] if len(planes) == 2 else math.ceil(math.sqrt(count))
        rows, size = math.ceil(count / columns), self.canvas.size()
        width, height = (size.width() + _GAP) // columns, (size.height() + _GAP) // rows
        if count > 1:  # Tiles stay together, rather than each in the middle of a wide cell.
            down, across = self.tiles[0].frame_size
            scale = min((width - _GAP) / across, (height - _GAP) / down)
            width, height = int(across * scale) + _GAP, int(down * scale) + _GAP
        left = (size.width() + _GAP - columns * width) // 2
        top = (size.height() + _GAP - rows * height) // 2
        for number, tile in enumerate(self.tiles[:count]):
            row, column = divmod(number, columns)
            extent = max(width - _GAP, 1), max(height - _GAP, 1)
            tile.setGeometry(QRectF(left + column * width, top + row * height, *extent))
        self.resized.emit()
