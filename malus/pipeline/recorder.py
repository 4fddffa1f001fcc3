"""The pipeline's side of one recording: hands frames to the writer, and counts what is lost."""

import logging
import pickle
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any, cast

import numpy as np
from numpy.typing import NDArray

from malus.acquisition.source import Capture
from malus.errors import FileError, MalusError
from malus.pipeline.writer import Entry, Order, image_specs, images_in, slot_bytes, start_writer
from malus.storage import recording
from malus.storage.appending import Appender
from malus.storage.ordered import PAGE
from malus.storage.recording import Header, Row
from malus.stream import memory

log = logging.getLogger(__name__)

_WAITING_BYTES = 256 << 20
"""Of raw frames, and as much of maps: 0.7 s of a 5 MP camera at 75 fps."""
_FEWEST_SLOTS, _MOST_SLOTS = 4, 1024
_SILENCE_S = 30.0
"""How long a writer that does nothing is waited for."""
_HURRIED_SILENCE_S = 1.0
"""The same once a user has asked for the run to end, which takes 2 s at most."""
_PATIENCE_S = 1.5
"""After which a stop would look like a hang."""


@dataclass(frozen=True)
class RecordingSummary:
    path: str
    frames: int
    """Those that are safely in the file."""
    lost: dict[str, int]
    """By cause: the source's own; slow_disk; write_failed; and maps, for maps not stored."""
    error: str | None = None

    def check(self) -> None:
        """Raise unless the recording has everything."""
        if self.lost or self.error:
            raise FileError(
                f"{self.error or f'{self.path}: is incomplete'}. "
                f"{self.frames} frames were recorded, and {recording.losses(self.lost)}."
            )


class Recorder:
    """One thread calls `add_frame`, and one `add_step`. Neither call ever waits for the disk,
    unless `patient` says that it may. A failure is logged at once, unless it is a capture's.

    A writer that falls silent at the end is left to finish alone, and soon if `hurried` says so.
    """

    def __init__(
        self,
        path: Path,
        header: Header,
        overwrite: bool,
        hurried: Callable[[], bool],
        most_frames: int = _MOST_SLOTS,
    ) -> None:
        self.path, self._header, self._hurried = path, header, hurried
        self.map_names = list(header.maps)
        self._lock = threading.Lock()
        self._lost: Counter[str] = Counter()
        self._sent = self._written = 0
        self._error: str | None = None
        self._outputs = ""
        self._closed = self._shared = self._created = self._complete = False
        self._heard_at = time.monotonic()
        self._ready = threading.Event()
        self._outbox: SimpleQueue[Order | Entry | None] = SimpleQueue()
        self._free: dict[str, SimpleQueue[int]] = {"": SimpleQueue(), "maps": SimpleQueue()}
        size = self._divide_memory(min(most_frames, _MOST_SLOTS))
        self._segment: memory.Segment | None = memory.Segment(size)
        self._memory: Any = self._segment.memory
        self._process = start_writer()
        self._outbox.put(Order(path, overwrite, header, self._segment.address))
        self._threads = [
            threading.Thread(target=work, name="malus-record", daemon=True)
            for work in (partial(self._send, header, self._memory), self._listen)
        ]
        for thread in self._threads:
            thread.start()
        try:
            # Faulting the pages in while the writer starts spares the first frames.
            np.frombuffer(self._memory, np.uint8)[PAGE::PAGE] = 0
            while not (self._ready.wait(0.05) or self._is_hung()):
                pass
            if not self._ready.is_set() or self._error:
                raise FileError(self._error or f"{path}: the disk doesn't answer.")
        except BaseException:
            self._hurried = lambda: True  # It holds no frames yet.
            if not self._end_writer():
                self._process.kill()
            if self._created:  # An empty file would only bar the next try.
                path.unlink(missing_ok=True)
            raise

    def has_room(self) -> bool:
        return not self._free[""].empty()

    def add_frame(
        self, raw: NDArray[Any], capture: Capture, patient: Callable[[], bool]
    ) -> int | None:
        """The frame's index in the file, or None if it is lost."""
        row = {name: getattr(capture, name) for name in recording.FRAME_COLUMNS}
        slot = self._fill("", {"raw": raw}, patient)
        with self._lock:
            if self._closed:
                return None
            if slot is None:
                self._lose({"write_failed" if self._error else "slow_disk": 1})
                return None
            self._expect_answer()
            self._post("", row, slot)
            self._sent += 1
            return self._sent - 1

    def add_step(
        self, row: Row, maps: Mapping[str, NDArray[Any]] | None, patient: Callable[[], bool]
    ) -> None:
        """Note what processing did with a frame, and store the chosen ones of its maps."""
        place, wanted = {"raw_index": row["raw_index"]}, self._header.maps.keys()
        slot = None
        if maps and wanted and wanted <= maps.keys():
            slot = self._fill("maps", maps, patient)
        with self._lock:
            if self._closed or self._error:
                return
            self._post("processed", row)
            if maps and (names := " ".join(maps)) != self._outputs:
                self._outputs = names
                self._post("outputs", place | {"names": names})
            if slot is not None:
                self._post("maps", place, slot)
            elif maps and wanted:
                self._lose({"maps": 1})

    def add_lost(self, lost: Mapping[str, int]) -> None:
        with self._lock:
            if not self._closed:
                self._lose(lost)

    def summary(self) -> RecordingSummary:
        with self._lock:
            unwritten = Counter(write_failed=self._sent - self._written if self._error else 0)
            lost, error = dict(self._lost + unwritten), self._error
            if self._segment is None and not (self._complete or error):
                error = (
                    f"{self.path}: the disk doesn't answer. If it does again, process "
                    f"{self._process.pid} adds the frames that it still holds"
                )
            return RecordingSummary(str(self.path), self._written, lost, error)

    def close(self) -> RecordingSummary:
        with self._lock:
            self._closed = True
            self._outbox.put(Entry(None, {}, None, dict(self._lost), recording.COMPLETE))
        if not self._end_writer():
            if self._complete:
                log.warning("%s is complete, but the disk is still emptying its cache.", self.path)
        elif self._error:
            with suppress(MalusError):  # A killed writer may not have told of its last frames.
                self._written = len(recording.StoredRecording(self.path))
            self._note_failure()
        return self.summary()

    def _divide_memory(self, most_slots: int) -> int:
        end = PAGE
        for table, free in self._free.items():
            if size := slot_bytes(image_specs(self._header, table)):
                for _ in range(min(max(_WAITING_BYTES // size, _FEWEST_SLOTS), most_slots)):
                    free.put(end)
                    end += size
        return end

    def _fill(
        self, table: str, images: Mapping[str, NDArray[Any]], patient: Callable[[], bool]
    ) -> int | None:
        buffer = self._memory
        while not (self._error or self._closed):
            waits = patient() and not (self._hurried() and self._is_hung())
            try:
                slot = self._free[table].get(block=waits, timeout=0.05)
            except Empty:
                if waits:
                    continue
                break
            specs = image_specs(self._header, table)
            for name, image in images_in(buffer, slot, specs).items():
                np.copyto(image, images[name])
            return slot
        return None

    def _post(self, table: str | None, row: Row, slot: int | None = None) -> None:
        self._outbox.put(Entry(table, row, slot, dict(self._lost)))

    def _lose(self, lost: Mapping[str, int]) -> None:
        for cause in lost.keys() - self._lost.keys() - {"write_failed"}:
            log.warning("%s: the recording is losing frames (%s).", self.path, cause)
        self._lost.update(lost)
        if self._outbox.empty() and not self._error:  # A stalled writer must not grow the queue.
            self._post(None, {})

    def _expect_answer(self) -> None:
        if self._written == self._sent:  # It has had nothing to say.
            self._heard_at = time.monotonic()

    def _is_hung(self) -> bool:
        silence_s = _HURRIED_SILENCE_S if self._hurried() else _SILENCE_S
        return time.monotonic() - self._heard_at > silence_s

    def _send(self, header: Header, buffer: Any) -> None:
        with suppress(OSError), cast(IO[bytes], self._process.stdin) as pipe:
            while message := self._outbox.get():
                if isinstance(message, Entry) and message.slot and not self._shared:
                    size = slot_bytes(image_specs(header, message.table or ""))
                    message = message._replace(content=buffer[message.slot : message.slot + size])
                pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
                pipe.flush()

    def _listen(self) -> None:
        error = None
        with (
            suppress(EOFError, pickle.UnpicklingError),
            cast(IO[bytes], self._process.stdout) as pipe,
        ):
            while True:
                kind, value = pickle.load(pipe)
                self._heard_at = time.monotonic()
                if kind == "free":
                    self._free[value[0]].put(value[1])
                elif kind == "written":
                    self._written, self._complete = value
                elif kind == "ready":
                    self._shared, self._created = value, True
                    self._ready.set()
                else:
                    error = value
        if (status := self._process.wait()) or error:
            self._error = error or f"{self.path}: its writer was ended (status {status})"
            if self._ready.is_set():
                if "name" not in self._header.attributes:
                    log.error("%s. Recording has stopped; what was written is kept.", self._error)
                self._note_failure()
        self._ready.set()

    def _note_failure(self) -> None:
        reason = str(self._error).removeprefix(f"{self.path}: ")
        with suppress(OSError), Appender(self.path) as file:
            file.commit(f"failed: {reason}", self.summary().lost)

    def _end_writer(self) -> bool:
        """False if it is left running. A kill would lose the frames that it still holds."""
        self._outbox.put(None)
        self._expect_answer()
        explain_at = time.monotonic() + _PATIENCE_S
        while busy := [thread for thread in self._threads if thread.is_alive()]:
            # With the file complete, the wait is for the disk's cache, which may hold gigabytes.
            if self._is_hung() and (self._hurried() or not self._complete):
                break
            if time.monotonic() > explain_at:
                explain_at = float("inf")
                log.warning("Waiting for the disk to take the last frames.")
            busy[0].join(0.05)
        if self._segment:
            self._segment.retire()
        # The summary outlives the recording, and the buffers must not.
        self._memory, self._header = b"", replace(self._header, files={}, arrays={})
        self._segment = None
        return not busy
