"""Runs the window as a program."""

import gc
import os
import signal
import sys
from pathlib import Path

from PySide6.QtCore import QSize, QTimer, QtMsgType, qInstallMessageHandler
from PySide6.QtWidgets import QApplication

from malus.errors import InputError, StreamTimeoutError
from malus.storage.atomic import check_destination
from malus.viewer import theme
from malus.viewer.feed import Feed
from malus.viewer.files import FileFeed
from malus.viewer.live import LiveFeed
from malus.viewer.window import Window, save_picture

SIZE = QSize(1440, 900)
_SNAPSHOT_WAIT_S, _SILENT_S = 15, 3
_SETTLE_MS = 50
"""For the panels of the first frame to take their places."""


def open_feed(target: str, outputs: list[str] | None, key: Path | None) -> Feed:
    if "://" in target:
        return LiveFeed(target, outputs, key)
    if outputs or key:
        raise InputError("--outputs and --key are for a stream, not for a file")
    return FileFeed(Path(target).expanduser())


def tune_process() -> None:
    gc.freeze()  # A collection that walks all that was imported stalls the window for 60 ms.
    if hasattr(os, "nice"):  # When cores are short, skip frames before a pipeline drops any.
        os.nice(5)


def run(
    target: str, outputs: list[str] | None, key: Path | None, snapshot: Path | None, overwrite: bool
) -> None:
    if snapshot:
        if snapshot.suffix.lower() != ".png":
            raise InputError(f"--snapshot: {snapshot} must end in .png")
        check_destination(snapshot, overwrite)
    if not snapshot:
        tune_process()
    qInstallMessageHandler(_log)
    application = QApplication(["malus"])
    theme.apply(application)
    window = Window(open_feed(target, outputs, key))
    room = window.screen().availableSize() * 0.94
    window.resize(SIZE if application.platformName() == "offscreen" else SIZE.boundedTo(room))
    window.show()
    for name in ("SIGINT", "SIGTERM"):  # Python sees them at the next tick of the status bar.
        signal.signal(getattr(signal, name), lambda *_: application.exit())
    try:
        if snapshot:
            _take_snapshot(application, window, snapshot, overwrite)
        else:
            application.exec()
    finally:
        window.close()


def _log(kind: QtMsgType, context: object, message: str) -> None:
    if kind == QtMsgType.QtFatalMsg and "platform plugin" in message:
        print(
            "error: no window can open. Check DISPLAY, and the libraries in docs/viewer.md. "
            "With QT_QPA_PLATFORM=offscreen, --snapshot needs no display.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)  # Qt aborts once this returns, and no exception gets past it.
    if "propagateSizeHints" not in message:  # Qt says that of every window that is offscreen.
        print(message, file=sys.stderr)


def _take_snapshot(application: QApplication, window: Window, path: Path, overwrite: bool) -> None:
    window.drawn.connect(lambda: QTimer.singleShot(_SETTLE_MS, application.exit))
    QTimer.singleShot(1000 * _SNAPSHOT_WAIT_S, application.exit)
    note = f"Waiting up to {_SNAPSHOT_WAIT_S} s for a frame."
    QTimer.singleShot(
        1000 * _SILENT_S, window, lambda: window.board.shot or print(note, file=sys.stderr)
    )
    application.exec()
    if window.board.shot is None:
        advice = window.feed.notice or "Check that its source is running."
        raise StreamTimeoutError(f"{path}: not saved, as no frame came. {advice}")
    save_picture(window.picture(), path, overwrite)
