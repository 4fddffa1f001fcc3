"""`malus view`, and the window that `malus demo` and `malus run` open."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from malus.cli.options import OverwriteOption
from malus.errors import DeviceError

_INSTALL = 'in Malus\'s folder, run: pip install ".[viewer]"'


def view(
    target: Annotated[
        str,
        typer.Argument(metavar="[ENDPOINT|FILE]", help="A stream, a recording or a file of maps."),
    ] = "tcp://127.0.0.1:5555",
    snapshot: Annotated[
        Path | None, typer.Option(metavar="PNG", help="Save the window once it is drawn, and exit.")
    ] = None,
    outputs: Annotated[
        str | None,
        typer.Option(metavar="NAMES", help="Receive only these maps, on a slow network."),
    ] = None,
    key: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="From `malus keys`, for another user or machine."),
    ] = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Show a stream or a file in a window."""
    if not _installed():
        raise DeviceError(f"the viewer is not installed: {_INSTALL}")
    if not (_has_display() or os.environ.get("QT_QPA_PLATFORM")):
        if not snapshot:
            raise DeviceError("there is no display. --snapshot saves a picture without one.")
        os.environ["QT_QPA_PLATFORM"] = "offscreen"
    os.environ["PYQTGRAPH_QT_LIB"] = "PySide6"
    try:
        from malus.viewer.app import run
    except ImportError as error:
        raise DeviceError(f"Qt can't load: {error}. docs/viewer.md lists what it needs.") from error
    run(target, outputs.replace(",", " ").split() if outputs else None, key, snapshot, overwrite)


def _installed() -> bool:
    return all(map(find_spec, ("PySide6", "pyqtgraph")))


def _has_display() -> bool:
    return sys.platform in ("win32", "darwin") or any(
        map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY"))
    )


@contextmanager
def companion(endpoint: str) -> Iterator[Callable[[], None]]:
    """Yields a function that opens a viewer in a process of its own, and then looks after it.

    The window closes with the block. The block never waits for the window, nor ends with it.
    """
    from malus.stream.endpoints import as_reached

    endpoint = as_reached(endpoint, "tcp://[::1]:1" if "[" in endpoint else "tcp://127.0.0.1:1")
    process: subprocess.Popen[bytes] | None = None
    over = False

    def attend() -> None:
        nonlocal process, over
        if over or (process and process.poll() is None):
            return
        if process:
            hint = f"The window has closed. `malus view {endpoint}` opens it, and Ctrl-C stops."
        elif not _has_display():
            hint = f"There is no display. `malus view {endpoint} --snapshot PNG` saves a picture."
        elif not _installed():
            hint = f"To see the maps in a window, {_INSTALL}"
        else:
            command = [sys.executable, "-P", "-m", "malus", "view", endpoint]
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL)
            return
        over = True
        print(hint, file=sys.stderr, flush=True)

    try:
        yield attend
    finally:
        if process:
            process.terminate()
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
