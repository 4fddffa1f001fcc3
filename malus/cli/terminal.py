"""The terminal's signals, and progress bars and the status line, which stay plain in a file."""

import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LOG_EVERY_S = 2.0


def on_stop(handler: Callable[..., object]) -> None:
    """Handle Ctrl-C, SIGTERM, Ctrl-Break and, except under nohup, the closing of the terminal."""
    for number in signal.Signals:
        hangup = number.name == "SIGHUP" and signal.getsignal(number) != signal.SIG_IGN
        if hangup or number.name in ("SIGINT", "SIGTERM", "SIGBREAK"):
            signal.signal(number, handler)


def printable(line: str) -> str:
    """Files and publishers are other people's text, and must not steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)


@contextmanager
def progress(what: str, total: int) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each step."""
    if not sys.stderr.isatty():
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(what, total=total)
        yield lambda: bar.advance(task)


@contextmanager
def status_line() -> Iterator[Callable[[str], None]]:
    """Yields a function that shows the newest status."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        with Live(console=Console(stderr=True), auto_refresh=False, transient=True) as line:
            yield lambda text: line.update(Text(text), refresh=True)
        return
    due = time.monotonic() + _LOG_EVERY_S / 2

    def log(text: str) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _LOG_EVERY_S
            print(text, file=sys.stderr, flush=True)

    yield log
