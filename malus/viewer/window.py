"""The viewer's window: its parts, its menus and its shortcuts."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from PySide6.QtCore import Qt, QTimer, Signal
from PySide6.QtGui import QAction, QCloseEvent, QImage, QKeySequence
from PySide6.QtWidgets import (
    QFileDialog,
    QGridLayout,
    QMainWindow,
    QMenu,
    QSplitter,
    QVBoxLayout,
    QWidget,
)

from malus.errors import FileError
from malus.storage.atomic import atomic_write
from malus.viewer.board import Board
from malus.viewer.feed import Feed, State
from malus.viewer.files import FileFeed
from malus.viewer.instrument import CaptureDialog, Instrument
from malus.viewer.levels import Levels
from malus.viewer.live import LiveFeed
from malus.viewer.probe import Probe
from malus.viewer.regions import Regions
from malus.viewer.shot import COLOUR_NAMES, Shot
from malus.viewer.status import Banner, StatusBar
from malus.viewer.timeline import Timeline

_SIDEBAR, _REGIONS = 264, 170
_STATUS_MS = 250
_LAYOUTS = ("Overview", "Composite", "Channels", "Matrix")
_THIRD_STOP = 2 ** (1 / 3)


class Window(QMainWindow):
    drawn = Signal()

    def __init__(self, feed: Feed) -> None:
        super().__init__()
        self.setWindowTitle(f"{feed.title} - Malus")
        self.feed, self.board, self.banner = feed, Board(), Banner()
        self.status = StatusBar(feed)
        self.levels, self.probe = Levels(self.board), Probe(self.board)
        self._live = isinstance(feed, LiveFeed)
        self.regions = Regions(self.board, self._live, getattr(feed, "start_s", None))
        self.commands: dict[str, QAction] = {}
        self._controlled: dict[QAction, str] = {}
        self._separators: dict[str, QAction] = {}
        self._newest: Shot | None = None
        self._required: object = None
        self._folder = Path.cwd()
        self._lay_out()
        self._add_commands()
        feed.arrived.connect(self._take)
        feed.changed.connect(self._refresh)
        self.board.rearranged.connect(self._refresh)
        self.regions.save_wanted.connect(self.commands["Save traces as CSV…"].trigger)
        for speaker in (feed, self.regions):
            speaker.said.connect(self.banner.say)
        for worker in (feed, self.regions.worker):
            worker.failed.connect(self.banner.complain)
        self._timer = QTimer(self, interval=_STATUS_MS)
        self._timer.timeout.connect(self._refresh)
        self._timer.start()
        self.board.setFocus()
        self._refresh()

    @property
    def paused(self) -> bool:
        return self._live and self.commands["Pause"].isChecked()

    def picture(self) -> QImage:
        self._refresh()
        self.board.draw()
        return self.grab().toImage()

    def closeEvent(self, event: QCloseEvent) -> None:
        if self._timer.isActive():
            self._timer.stop()
            self.hide()
            self.feed.close()
            self.regions.worker.close()
            self.regions.worker.join()

    def _lay_out(self) -> None:
        self.setStatusBar(self.status)
        self._side, sidebar = QVBoxLayout(), QWidget()
        sidebar.setLayout(self._side)
        sidebar.setFixedWidth(_SIDEBAR)
        self._side.setContentsMargins(4, 8, 8, 6)
        self._side.setSpacing(14)
        self._side.addWidget(self.levels)
        self._side.addWidget(self.probe, 1)
        stage, centre = QWidget(), QWidget()
        layers, self._grid = QGridLayout(stage), QGridLayout(centre)
        layers.addWidget(self.board, 0, 0, 3, 1)
        layers.addWidget(self.banner, 1, 0, Qt.AlignmentFlag.AlignHCenter)
        layers.setRowStretch(0, 1)
        layers.setRowMinimumHeight(2, 16)
        splitter = QSplitter(Qt.Orientation.Vertical, childrenCollapsible=False)
        splitter.addWidget(stage)
        splitter.addWidget(self.regions)
        splitter.setStretchFactor(0, 1)
        splitter.setSizes([1, _REGIONS])
        self._grid.addWidget(splitter, 0, 0)
        self._grid.addWidget(sidebar, 0, 1, 2, 1)
        self._grid.setRowStretch(0, 1)
        for layout in (layers, self._grid):
            layout.setContentsMargins(0, 0, 0, 0)
            layout.setSpacing(0)
        self.setCentralWidget(centre)

    def _add_commands(self) -> None:
        board, add = self.board, self._command
        file, view, regions = map(self.menuBar().addMenu, ("&File", "&View", "&Regions"))
        add(file, "Snapshot", "S", self._snapshot)
        add(file, "Save snapshot as…", "Ctrl+S", self._snapshot_as)
        add(file, "Save traces as CSV…", "Ctrl+E", self._traces_as)
        add(file, "Quit", "Ctrl+Q", self.close)
        for number, name in enumerate(_LAYOUTS, 1):
            add(view, name, str(number), partial(self._use_layout, name)).setCheckable(True)
        view.addSeparator()
        for number, name in enumerate(COLOUR_NAMES):
            add(view, name, str(number + 5), partial(self._use_colour, number)).setCheckable(True)
        view.addSeparator()
        add(view, "Add a panel", "Ctrl+N", board.add_panel)
        add(view, "Remove this panel", "Ctrl+W", board.remove_panel)
        add(view, "Enlarge this panel", "E", board.enlarge)
        add(view, "Automatic levels", "A", self.levels.set_automatic)
        view.addSeparator()
        add(view, "Zoom in", "+ =", partial(board.zoom, 1.5))
        add(view, "Zoom out", "-", partial(board.zoom, 1 / 1.5))
        add(view, "Fit", "0", board.fit)
        (ticks := add(view, "Ticks", "T")).setCheckable(True)
        ticks.setChecked(True)
        ticks.toggled.connect(board.set_ticks)
        add(regions, "Add region", "N", self.regions.add)
        add(regions, "Remove region", "Del", self.regions.remove)
        add(regions, "Clear traces", "", self.regions.clear)
        if isinstance(self.feed, LiveFeed):
            own = self._add_instrument(self.feed)
        elif isinstance(self.feed, FileFeed):
            own = self._add_timeline(self.feed)
        bar = self.addToolBar("Tools")
        bar.setMovable(False)
        bar.toggleViewAction().setVisible(False)
        for group in ([*own, "Snapshot"], _LAYOUTS, COLOUR_NAMES, ("Ticks", "Fit", "Add region")):
            if bar.actions():
                self._separators[group[0]] = bar.addSeparator()
            bar.addActions([self.commands[name] for name in group])
        if self._live:
            bar.widgetForAction(self.commands["Record"]).setObjectName("record")

    def _add_instrument(self, feed: LiveFeed) -> list[str]:
        self.instrument = instrument = Instrument(feed)
        self._side.insertWidget(0, instrument)
        self.capture_dialog = dialog = CaptureDialog(self)
        dialog.accepted.connect(
            lambda: instrument.capture(dialog.name.text().strip(), dialog.average.value())
        )
        menu = self.menuBar().addMenu("&Instrument")
        self._command(menu, "Pause", "Space", self._resume).setCheckable(True)
        for name, keys, control, act in (
            ("Record", "Ctrl+R", "start_recording", self._record),
            ("Capture…", "C", "capture", self._ask_for_specimen),
            ("Longer exposure", "]", "adjust", partial(instrument.scale_exposure, _THIRD_STOP)),
            (
                "Shorter exposure",
                "[",
                "adjust",
                partial(instrument.scale_exposure, 1 / _THIRD_STOP),
            ),
            ("More gain", "G", "adjust", partial(instrument.step_gain, 1)),
            ("Less gain", "Shift+G", "adjust", partial(instrument.step_gain, -1)),
            ("Turn counter-clockwise", "Ctrl+Left", "set_transform", partial(instrument.turn, 5)),
            ("Turn clockwise", "Ctrl+Right", "set_transform", partial(instrument.turn, -5)),
            ("Next flip", "Ctrl+F", "set_transform", instrument.next_flip),
        ):
            self._controlled[self._command(menu, name, keys, act)] = control
        self.commands["Record"].setCheckable(True)
        self.commands["Record"].setAutoRepeat(False)
        return ["Pause", "Record", "Capture…"]

    def _add_timeline(self, feed: FileFeed) -> list[str]:
        menu = self.menuBar().addMenu("&Time")
        (play := self._command(menu, "Play", "Space")).setCheckable(True)
        self.timeline = Timeline(feed, play, lambda: self.regions.worker.unfinished)
        self._grid.addWidget(self.timeline, 1, 0)
        self.timeline.setVisible(feed.frames > 1)
        for name, keys, frames in (
            ("Next frame", "Right", 1),
            ("Previous frame", "Left", -1),
            ("First frame", "Home", -feed.frames),
            ("Last frame", "End", feed.frames),
        ):
            self._command(menu, name, keys, partial(self.timeline.step, frames))
        return []

    def _command(
        self, menu: QMenu, name: str, keys: str, act: Callable[[], object] = lambda: None
    ) -> QAction:
        self.commands[name] = action = menu.addAction(name)
        action.setIconText(name)
        action.setShortcuts([QKeySequence(key) for key in keys.split()])
        action.setToolTip(f"{name} ({action.shortcut().toString()})")
        action.triggered.connect(lambda: act())
        return action

    def _take(self, shot: Shot) -> None:
        first, self._newest = self._newest is None, shot
        if first or not self.paused:
            self.board.set_shot(shot, self.feed.computable, survey=not self._live)
            self.regions.measure()
        if self._live:
            self.status.count(shot)
        if first:
            self._refresh()
        self.drawn.emit()

    def _refresh(self) -> None:
        feed, board, shot = self.feed, self.board, self._newest
        if feed.computable:
            board.offer(feed.computable)
        # Asked again when the stream's maps change, since another viewer may have taken one away.
        wish = board.needs, feed.computable, shot and ([*shot.maps], shot.facts.get("run"))
        if shot and wish != self._required:
            self._required = wish
            feed.require(board.needs)
        self.status.refresh(shot, self.paused)
        board.set_dimmed(feed.state == State.LOST)
        idle = f"{feed.title} is there, but has sent no frame yet."
        board.placeholder.setText(feed.notice or (idle if self._live else ""))
        self.banner.set_notice(feed.notice if shot else "", feed.state)
        for name in _LAYOUTS:
            keys = board.layouts.get(name)
            self.commands[name].setVisible(bool(keys) or name == "Overview")
            self.commands[name].setChecked(keys == board.keys)
        coloured = bool(board.shot and board.shot.coloured)
        self._separators[COLOUR_NAMES[0]].setVisible(coloured)
        for number, name in enumerate(COLOUR_NAMES):
            self.commands[name].setVisible(coloured)
            self.commands[name].setChecked(number == board.colour)
        self.commands["Add region"].setEnabled(board.shot is not None)
        self.commands["Save traces as CSV…"].setEnabled(bool(self.regions.regions))
        if isinstance(feed, LiveFeed):
            self._refresh_instrument(feed)

    def _refresh_instrument(self, feed: LiveFeed) -> None:
        for action, control in self._controlled.items():
            action.setEnabled(
                control in feed.controls and not (control == "capture" and feed.capturing)
            )
        if not feed.busy:
            self.commands["Record"].setChecked(bool((feed.recording or {}).get("under_way")))
        if self._newest:
            self.instrument.follow(self._newest)

    def _use_layout(self, name: str) -> None:
        if keys := self.board.layouts.get(name):
            self.board.arrange(keys)

    def _use_colour(self, colour: int) -> None:
        self.board.set_colour(colour)
        self._refresh()

    def _resume(self) -> None:
        if self._newest and not self.paused:
            self.board.set_shot(self._newest, self.feed.computable, survey=True)
        self.board.refresh()
        self._refresh()

    def _record(self) -> None:
        self.instrument.record(self.commands["Record"].isChecked())

    def _ask_for_specimen(self) -> None:
        self.capture_dialog.name.selectAll()
        self.capture_dialog.name.setFocus()
        self.capture_dialog.open()

    def _snapshot(self) -> None:
        now = time.time()
        name = f"malus-{time.strftime('%Y%m%d-%H%M%S', time.localtime(now))}-{now % 1 * 1000:03.0f}"
        self._save(self.picture(), self._folder / f"{name}.png", overwrite=False)

    def _snapshot_as(self) -> None:
        self._ask_for_path("png", partial(self._save, self.picture(), overwrite=True))

    def _traces_as(self) -> None:
        self._ask_for_path("csv", self.regions.save)

    def _save(self, picture: QImage, path: Path, overwrite: bool) -> None:
        work = partial(save_picture, picture, path, overwrite)
        self.regions.worker.submit(f"save {path}", work, lambda _: self.banner.say(f"Saved {path}"))

    def _ask_for_path(self, ending: str, use: Callable[[Path], None]) -> None:
        def chosen(name: str) -> None:
            self._folder = Path(name).parent
            use(Path(name))

        dialog = QFileDialog(self, "Save", str(self._folder), f"{ending.upper()} (*.{ending})")
        dialog.setAcceptMode(QFileDialog.AcceptMode.AcceptSave)
        dialog.setDefaultSuffix(ending)
        dialog.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        dialog.fileSelected.connect(chosen)
        dialog.open()


def save_picture(picture: QImage, path: Path, overwrite: bool) -> None:
    with atomic_write(path, overwrite) as temporary:
        if not picture.save(str(temporary), "PNG"):  # type: ignore[call-overload]
            raise FileError(f"{path}: can't be written. Check that the disk has room.")
