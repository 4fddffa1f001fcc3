"""The panels side by side, with one zoom and one probe for all."""

import math
import time
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np
from PySide6.QtCore import QPointF, QRectF, Qt, QTimer, Signal
from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QWidget

from malus.optics.outputs import COLOUR, DOFP, MUELLER
from malus.viewer import legend, theme
from malus.viewer.look import Look
from malus.viewer.panel import Panel
from malus.viewer.sampling import Sample
from malus.viewer.shot import Shot
from malus.viewer.tile import Tile
from malus.viewer.views import STRENGTHS, View, layouts_of, orientation_among, views_of

MAX_PANELS = 9
_GAP, _TITLE = 4, 30
_SURVEY_S = 0.25


class Board(QWidget):
    rearranged = Signal()
    """The views on offer, those that are shown, or the chosen panel."""
    surveyed = Signal()
    probed = Signal()
    grown = Signal(object)
    """With the first tile of a new panel."""

    def __init__(self) -> None:
        super().__init__()
        self.setMinimumSize(360, 200)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.shot: Shot | None = None
        self.views: dict[str, View] = {}
        self.layouts: dict[str, list[str]] = {}
        self.keys: list[str] = []
        self.visible = QRectF(0, 0, 1, 1)
        """The part of the frame that every tile shows."""
        self.pixel: tuple[int, int] | None = None
        self.pinned = False
        self.colour = 1
        self.placeholder = theme.label(kind="placeholder")
        self.placeholder.setParent(self)
        self.placeholder.setWordWrap(True)
        self.placeholder.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self._pool: list[Panel] = []
        self._looks: dict[View, Look] = {}
        self._offered: object = None
        self._chosen, self._before_enlarging = 0, (list[str](), 0)
        self._ticks, self._dimmed = True, False
        self._survey_at = 0.0
        self._redraw = QTimer(self, singleShot=True)
        self._redraw.timeout.connect(self.draw)
        # If no frame follows, the probe and the levels must not be left with an earlier one.
        self._catch_up = QTimer(self, singleShot=True, interval=round(1000 * _SURVEY_S))
        self._catch_up.timeout.connect(self.refresh)

    @property
    def panels(self) -> list[Panel]:
        return self._pool[: len(self.keys)]

    @property
    def chosen(self) -> Panel | None:
        return self.panels[self._chosen] if self.keys else None

    @property
    def needs(self) -> list[str]:
        return [name for panel in self.panels for name in panel.look.view.needs]

    def set_shot(self, shot: Shot, computable: Collection[str], survey: bool) -> None:
        """Levels follow a stream a few times a second, and at once if `survey` says so."""
        before, self.shot = self.shot, replace(shot, colour=self.colour)
        if before is None or before.size != shot.size:
            self.placeholder.hide()
            self.pixel, self.pinned = (shot.size[1] // 2, shot.size[0] // 2), False
            self.fit()
        if before is None or before.facts.get("run") != shot.facts.get("run"):
            self._offered = None
        self.offer(computable)
        self._survey_at = 0 if survey else self._survey_at
        self.draw()

    def offer(self, computable: Collection[str]) -> None:
        if self.shot is None or self._offered == (offered := (self.shot.outputs, [*computable])):
            return
        overview, same_run = self.layouts.get("Overview", []), self._offered is not None
        usual, needs = self.keys == overview, [n for key in overview for n in self.views[key].needs]
        self._offered, self.views = offered, views_of(*offered)
        self.layouts = layouts_of(self.views, self.shot.maps)
        if same_run and all(name in self.shot.maps for name in needs):
            self.layouts["Overview"] = overview  # Maps that were added don't rearrange it.
        # What was chosen waits for its maps, unless this is another kind of instrument.
        kept = [panel.look.view for panel in self.panels]
        alike = self.shot.intensity is None or all(
            view.key in self.views or _kin(view, self.shot) for view in kept
        )
        if alike and not usual:
            self.views |= {view.key: view for view in kept if view.key not in self.views}
        self.arrange(self.keys if alike and not usual else self.layouts["Overview"])

    def arrange(self, keys: list[str]) -> None:
        assert self.shot is not None
        self.keys = keys[:MAX_PANELS]
        for number, key in enumerate(self.keys):
            look = self._look(key)
            if number == len(self._pool):
                self._pool.append(self._new_panel(look))
            self._pool[number].set_look(look)
            self._pool[number].offer(self.views, self.shot.maps)
        for number, panel in enumerate(self._pool):
            panel.setVisible(number < len(self.keys))
        self._place()
        self._choose(min(self._chosen, len(self.keys) - 1))
        self.refresh()

    def add_panel(self) -> None:
        if self.shot:
            unseen = [key for key in self.shot.maps if key not in self.keys]
            self._chosen = len(self.keys)
            self.arrange([*self.keys, *(unseen or self.keys)[:1]])

    def remove_panel(self) -> None:
        if len(self.keys) > 1:
            self.arrange([key for n, key in enumerate(self.keys) if n != self._chosen])

    def enlarge(self) -> None:
        """The chosen panel alone, or all of them again."""
        keys, chosen = self._before_enlarging
        if len(self.keys) > 1:
            self._before_enlarging = self.keys, self._chosen
            self.arrange([self.keys[self._chosen]])
        elif keys := [key for key in keys if key in self.views]:
            self._chosen = chosen
            self.arrange(keys)

    def fit(self) -> None:
        if self.shot:
            self._show(QRectF(0, 0, *self.shot.size[::-1]))

    def zoom(self, factor: float) -> None:
        if self.chosen:
            (tile := self.chosen.tiles[0]).scaleBy((1 / factor, 1 / factor))
            self._show(tile.viewRect())

    def set_ticks(self, shown: bool) -> None:
        self._ticks = shown
        self._redraw.start()

    def set_colour(self, colour: int) -> None:
        self.colour, self.shot = colour, self.shot and replace(self.shot, colour=colour)
        self.refresh()

    def set_dimmed(self, dimmed: bool) -> None:
        if dimmed != self._dimmed:
            self._dimmed = dimmed
            self._redraw.start()

    def refresh(self) -> None:
        """After a change of levels."""
        self._survey_at = 0
        self._redraw.start()

    def draw(self) -> None:
        if (shot := self.shot) is None:
            return
        self._redraw.stop()
        angle = orientation_among(shot.maps) if self._ticks else None
        shown = [key for key in self.keys if key in shot.maps and key in STRENGTHS]
        angle = angle and next((key for key in shown if STRENGTHS[key][0] in shot.maps), angle)
        ticks = (angle, self._look(angle).fade) if angle else None
        for tile in self._tiles():
            tile.dimmed, tile.probed = self._dimmed, self.pixel
        surveying, sample_at = time.monotonic() >= self._survey_at, cache(partial(Sample.on, shot))
        with np.errstate(all="ignore"):  # A file or another publisher may hold any float.
            if surveying:
                self._survey_at, survey = time.monotonic() + _SURVEY_S, Sample.survey(shot)
                for look in {panel.look for panel in self.panels}:
                    if all(name in shot.maps for name in look.view.needs):
                        look.survey(survey)
            for panel in self.panels:
                panel.draw(shot, sample_at, ticks)
        if surveying:
            self._catch_up.stop()
            self.surveyed.emit()
        else:
            self._catch_up.start()

    def resizeEvent(self, event: QResizeEvent) -> None:
        self.placeholder.setGeometry(self.rect())
        self._place()

    def _look(self, key: str) -> Look:
        if (view := self.views[key]) not in self._looks:
            self._looks[view] = Look(view)
        return self._looks[view]

    def _tiles(self) -> Iterator[Tile]:
        return (tile for panel in self._pool for tile in panel.tiles)

    def _new_panel(self, look: Look) -> Panel:
        panel, number = Panel(self, look), len(self._pool)
        panel.picked.connect(partial(self._pick, number))
        panel.grown.connect(partial(self._adopt, number, panel))
        panel.resized.connect(partial(self._aim, panel))
        return panel

    def _adopt(self, number: int, panel: Panel, tile: Tile) -> None:
        assert self.shot is not None
        tile.frame_size = self.shot.size
        tile.sigRangeChangedManually.connect(lambda _: self._show(tile.viewRect()))
        tile.pointed.connect(self._point)
        tile.clicked.connect(partial(self._click, number))
        if tile is panel.tiles[0]:
            self.grown.emit(tile)

    def _pick(self, number: int, key: str) -> None:
        self._chosen = number
        keys = [key if n == number else old for n, old in enumerate(self.keys)]
        QTimer.singleShot(0, self, partial(self.arrange, keys))  # It rebuilds the menu in use.

    def _choose(self, number: int) -> None:
        self._chosen = number
        for n, panel in enumerate(self.panels):
            panel.set_chosen(n == number and len(self.keys) > 1)
        self.rearranged.emit()

    def _click(self, number: int, point: QPointF, double: bool) -> None:
        """The first click on a panel chooses it. Later ones pin the probe, and let it go."""
        if double:
            self.pinned = False
            self.enlarge()
        elif number != self._chosen:
            self._choose(number)
        else:
            pinned, self.pinned = self.pinned, False
            self._point(point)
            self.pinned = not pinned
        self.probed.emit()

    def _point(self, point: QPointF) -> None:
        x, y = math.floor(point.x()), math.floor(point.y())
        height, width = self.shot.size if self.shot else (0, 0)
        if not self.pinned and 0 <= x < width and 0 <= y < height and (x, y) != self.pixel:
            self.pixel = x, y
            for tile in self._tiles():
                tile.probed = self.pixel
                tile.update()
            self.probed.emit()

    def _show(self, part: QRectF) -> None:
        self.visible = QRectF(part)
        for panel in self._pool:
            self._aim(panel)

    def _aim(self, panel: Panel) -> None:
        assert self.shot is not None
        for tile in panel.tiles:
            tile.frame_size = self.shot.size
            tile.setRange(self.visible, padding=0)
        self._redraw.start()

    def _place(self) -> None:
        """In as many columns as make the images largest."""
        if not (self.shot and (count := len(self.keys))):
            return
        down, across = self.shot.size

        def cell(columns: int) -> tuple[int, int]:
            rows = math.ceil(count / columns)
            return (self.width() - _GAP) // columns, (self.height() - _GAP) // rows

        def scale(columns: int) -> float:
            width, height = cell(columns)
            return min((width - legend.WIDTH) / across, (height - _TITLE) / down)

        columns = max(range(1, count + 1), key=scale)
        width, height = cell(columns)
        for number, panel in enumerate(self.panels):
            row, column = divmod(number, columns)
            left, top = _GAP + column * width, _GAP + row * height
            panel.setGeometry(left, top, width - _GAP, height - _GAP)


def _kin(view: View, shot: Shot) -> bool:
    table = MUELLER if shot.intensity != "s0" else COLOUR if shot.coloured else DOFP
    return all(name in table for name in view.needs)
