"""The viewer on the 5 MP demo: its rate, its answer to input, its memory, and what it costs.

It draws offscreen, unless QT_QPA_PLATFORM names a platform such as xcb or windows.
"""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import psutil
from PySide6.QtCore import QEvent, QEventLoop, QObject, QTimer, Signal
from PySide6.QtWidgets import QApplication

import malus
from benchmarks.report import show
from malus.viewer import theme
from malus.viewer.app import SIZE, tune_process
from malus.viewer.live import LiveFeed
from malus.viewer.window import Window

SECONDS = 20
MEMORY_SECONDS = 60


class Watch(QObject):
    """Counts the frames that reach the screen, and times commands until they have been painted."""

    pressed = Signal(float)

    def __init__(self, window: Window) -> None:
        super().__init__()
        self.window, self.frames, self.answers_ms = window, 0, []
        self._number, self._waiting = None, []
        window.board.panels[0].canvas.viewport().installEventFilter(self)
        self.pressed.connect(self._zoom)

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if event.type() == QEvent.Type.Paint:
            self.frames += self.window.board.shot.number != self._number
            self._number = self.window.board.shot.number
            for start in self._waiting:  # The timer fires once this round of painting is over.
                QTimer.singleShot(
                    0, lambda start=start: self.answers_ms.append(1e3 * (time.time() - start))
                )
            self._waiting = []
        return False

    def _zoom(self, start: float) -> None:
        self.window.commands["Fit" if len(self.answers_ms) % 2 else "Zoom in"].trigger()
        self.window.board.draw()
        self._waiting.append(start)

    def press_keys(self, count: int) -> None:
        """From another thread, at moments that the window doesn't choose."""
        for pause in np.random.default_rng(0).uniform(0.08, 0.12, count):
            time.sleep(pause)
            self.pressed.emit(time.time())


@contextmanager
def demo() -> Iterator[tuple[psutil.Process, str]]:
    command = [sys.executable, "-m", "malus", "demo", "--headless", "--device", "cpu"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen([*command, "--bind", "tcp://127.0.0.1:*"], **pipes) as process:
        try:
            endpoint = next(line.split()[-1] for line in process.stdout if "tcp://" in line)
            yield psutil.Process(process.pid), endpoint
        finally:
            process.terminate()
            process.communicate()


def spin(seconds: float) -> None:
    loop = QEventLoop()
    QTimer.singleShot(round(1000 * seconds), loop.quit)
    loop.exec()


def observe(control: malus.Control, *processes: psutil.Process) -> list[float]:
    """The pipeline's rate, drops and latency, and each process's percentage of one core."""
    before, start, latencies = control.statistics(), time.perf_counter(), []
    for process in processes:
        process.cpu_percent()
    for _ in range(SECONDS):
        spin(1)
        latencies.append((after := control.statistics())["latency_ms"])
    fps = (after["published"] - before["published"]) / (time.perf_counter() - start)
    dropped = sum(after["dropped"].values()) - sum(before["dropped"].values())
    return [fps, dropped, np.median(latencies), *(process.cpu_percent() for process in processes)]


def private_mb() -> float:
    """Without the pipeline's buffers, which the viewer maps one by one as it meets them."""
    memory = psutil.Process().memory_info()
    return (memory.rss - getattr(memory, "shared", 0)) / 1e6


def rows():
    os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
    theme.apply(QApplication(["benchmark"]))
    names = ("frames a second", "frames dropped", "median latency, ms", "CPU, % of one core")
    with demo() as (pipeline, endpoint):
        control = malus.Control(endpoint)
        spin(2)
        for name, value in zip(names, observe(control, pipeline), strict=True):
            yield f"pipeline alone for {SECONDS} s: {name}", value
        tune_process()
        window = Window(LiveFeed(endpoint))
        window.resize(SIZE)
        window.show()
        while window.board.shot is None:
            spin(0.1)
        spin(2)
        watch, start = Watch(window), time.perf_counter()
        *figures, own_cpu = observe(control, pipeline, psutil.Process())
        drawn = watch.frames / (time.perf_counter() - start)
        for name, value in zip(names, figures, strict=True):
            yield f"pipeline with the viewer: {name}", value
        size = f"{SIZE.width()}x{SIZE.height()}"
        yield f"viewer, four panels at {size}: frames drawn a second", drawn, ">", 30
        yield "viewer: CPU, % of one core", own_cpu

        window.commands["Add region"].trigger()
        (keys := threading.Thread(target=watch.press_keys, args=(100,))).start()
        while keys.is_alive():
            spin(0.5)
        yield "from a zoom key to the screen: median, ms", np.median(watch.answers_ms)
        yield (
            "from a zoom key to the screen: p99, ms",
            np.percentile(watch.answers_ms, 99),
            "<",
            100,
        )

        window.commands["Fit"].trigger()
        spin(2)
        memory, frames = private_mb(), watch.frames
        spin(MEMORY_SECONDS)
        drawn = (watch.frames - frames) / MEMORY_SECONDS
        yield "with a region traced: frames drawn a second", drawn, ">", 30
        yield "private memory, MB", private_mb()
        yield f"its growth in {MEMORY_SECONDS} s, MB", private_mb() - memory, "<", 10
        window.close()


if __name__ == "__main__":
    sys.exit(show(rows()))
