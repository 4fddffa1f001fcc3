"""pytest-qt stops pytest where Qt can't load, so it is switched on here, only where Qt can."""

import gc
import os
from importlib import import_module

import pytest

os.environ["QT_QPA_PLATFORM"] = "offscreen"
os.environ["QT_SCALE_FACTOR"] = "1"
os.environ["PYQTGRAPH_QT_LIB"] = "PySide6"
os.environ["PYTEST_QT_API"] = "pyside6"

try:
    for name in ("PySide6.QtWidgets", "pyqtgraph", "pytestqt"):
        import_module(name)
except ImportError as error:
    MISSING = f"needs the dependency group viewer-test and Qt's system libraries: {error}"
else:
    MISSING = None


def pytest_configure(config):
    if not MISSING:
        config.pluginmanager.import_plugin("pytestqt.plugin")


class _Skipped(pytest.Item):
    def runtest(self):
        pytest.skip(MISSING)


class _Unimported(pytest.File):
    def collect(self):
        yield _Skipped.from_parent(self, name="all")


def pytest_pycollect_makemodule(module_path, parent):
    return _Unimported.from_parent(parent, path=module_path) if MISSING else None


@pytest.fixture(scope="session")
def themed(qapp):
    from malus.viewer import theme

    theme.apply(qapp)


@pytest.fixture
def view(qtbot, themed):
    """Opens a window on an endpoint or a file, and by default waits for its first frame."""
    from PySide6.QtCore import QCoreApplication, QEvent

    from malus.viewer.app import open_feed
    from malus.viewer.window import Window

    windows = []

    def open_window(target, wait=True, outputs=None, key=None):
        windows.append(window := Window(open_feed(str(target), outputs, key)))
        window.resize(1280, 720)
        with qtbot.waitActive(window):
            window.show()
            window.activateWindow()
        if wait:
            qtbot.waitUntil(lambda: window.board.shot is not None, timeout=30_000)
            qtbot.wait(20)
        return window

    yield open_window
    while windows:
        windows[-1].close()
        windows.pop().deleteLater()
    QCoreApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
    gc.collect()  # Here, since Qt's objects must not be freed on a later test's thread.
