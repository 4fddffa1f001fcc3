"""The process that writes a recording, so that neither h5py nor the disk holds the pipeline up.

Pickles come on stdin: an `Order`, then `Entry`s. Answers go out on stdout.
"""

import mmap
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from malus.errors import MalusError
from malus.storage import recording
from malus.storage.appending import Appender, create_recording
from malus.storage.ordered import PAGE
from malus.storage.recording import ArraySpec, Header, Row
from malus.stream import memory

_COMMIT_S = 0.1
_STOPS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGBREAK", "SIGHUP")]
"""These reach a terminal's whole group, but it is the pipeline that ends a recording."""


class Order(NamedTuple):
    path: Path
    overwrite: bool
    header: Header
    memory: dict[str, Any]


class Entry(NamedTuple):
    """A row of a table. With no table it only brings `lost` and `status` up to date."""

    table: str | None
    row: Row
    slot: int | None
    """Where its images start in the shared memory."""
    lost: Mapping[str, int]
    status: str = recording.OPEN
    content: bytes | None = None
    """The images, where memory can't be shared."""


def image_specs(header: Header, table: str) -> Mapping[str, ArraySpec]:
    return {"": {"raw": header.raw}, "maps": header.maps}.get(table, {})


def slot_bytes(specs: Mapping[str, ArraySpec]) -> int:
    return sum(spec.nbytes + -spec.nbytes % PAGE for spec in specs.values())


def images_in(
    buffer: mmap.mmap | bytes, start: int, specs: Mapping[str, ArraySpec]
) -> dict[str, NDArray[Any]]:
    images = {}
    for name, spec in specs.items():
        images[name] = np.ndarray(spec.shape, spec.dtype, buffer, start)
        start += slot_bytes({name: spec})
    return images


def start_writer() -> "subprocess.Popen[bytes]":
    """Deaf to Ctrl-C from its first instant, since its imports take a while."""
    with ExitStack() as undo:
        flags = 0
        if sys.platform == "win32":
            flags = subprocess.CREATE_NEW_PROCESS_GROUP
        else:
            before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)  # A child inherits this.
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        # Not multiprocessing: its spawn would run the user's script again.
        return subprocess.Popen(
            [sys.executable, "-P", "-c", "from malus.pipeline.writer import main; main()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            creationflags=flags,
        )


def main() -> None:
    for number in _STOPS:
        signal.signal(number, signal.SIG_IGN)
    entries: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_receive, args=(entries,), daemon=True).start()
    if (order := entries.get()) is None:
        return
    try:
        shared = memory.attach(order.memory)
        create_recording(order.path, order.header, order.overwrite)
        with Appender(order.path) as file:
            _answer("ready", shared is not None)
            _write(file, order.header, shared, entries)
    except MalusError as error:
        _answer("failed", str(error))
    except OSError as error:
        _answer("failed", f"{order.path}: can't be written: {error.strerror or error}")


def _write(file: Appender, header: Header, shared: Any, entries: SimpleQueue[Any]) -> None:
    last, frames, due = Entry(None, {}, None, {}), 0, None
    while True:
        entry = last
        with suppress(Empty):
            entry = entries.get(timeout=due and max(due - time.monotonic(), 0))
        if entry is not None and entry is not last:
            last, due = entry, due or time.monotonic() + _COMMIT_S
            if entry.table is not None:
                buffer, start = (entry.content, 0) if entry.content else (shared, entry.slot or 0)
                images = images_in(buffer, start, image_specs(header, entry.table))
                file.add(entry.table, entry.row, images)
                frames += entry.table == ""
            if entry.slot is not None:
                _answer("free", (entry.table, entry.slot))
        if entry is None or (due and time.monotonic() >= due):
            file.commit(last.status, last.lost)
            _answer("written", (frames, last.status == recording.COMPLETE))
            due = None
        if entry is None:
            return


def _receive(entries: SimpleQueue[Any]) -> None:
    # Its own reader: at exit Python would wait for the lock of sys.stdin, which this thread holds.
    pipe = open(sys.stdin.fileno(), "rb", closefd=False)  # noqa: SIM115
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            entries.put(pickle.load(pipe))
    entries.put(None)


def _answer(kind: str, value: Any) -> None:
    # If the pipeline has died, what it handed over is still written.
    with suppress(OSError), open(sys.stdout.fileno(), "wb", closefd=False) as pipe:
        pipe.write(pickle.dumps((kind, value)))
