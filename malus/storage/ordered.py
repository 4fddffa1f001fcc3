"""A file under HDF5 that is valid whenever its writer dies or its disk fills.

HDF5 flushes its structures in no safe order, and can't recover from a failed write. So new space
is written straight through, while changes to what is already there wait for `commit`, which makes
them in an order in which every step leaves a readable file. This holds for the earliest HDF5
format, and for growing datasets and changing attributes in place.
"""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

PAGE = 4096
"""A kill can cut a write, but only between pages. So the nodes of chunk indexes are aligned."""
_NEAR = 1 << 16
_LARGE = 1 << 20
_WINDOW_S, _BUSIEST = 0.4, 0.9


class _Uncached:
    """Writes whole pages past the system's cache, which takes a fifth of the processor time.

    It gives way for good to the cache where it isn't possible, or once the disk is busy nearly
    all the time: the cache can still save a short recording that is faster than its disk.
    """

    def __init__(self, path: Path) -> None:
        self._fd: int | None = None
        if sys.platform == "linux":
            with suppress(OSError):
                self._fd = os.open(path, os.O_WRONLY | os.O_DIRECT)
        self._since, self._busy_s = time.monotonic(), 0.0

    def write(self, offset: int, data: memoryview) -> int:
        """Returns how many of the first bytes it wrote."""
        if self._fd is None or len(data) < _LARGE or offset % PAGE:
            return 0
        start = time.monotonic()
        try:
            os.lseek(self._fd, offset, os.SEEK_SET)
            written = os.write(self._fd, data[: len(data) // PAGE * PAGE])
        except OSError:  # If the disk is at fault, the ordinary write says so.
            self.close()
            return 0
        self._busy_s += (now := time.monotonic()) - start
        if now - self._since > _WINDOW_S:
            if self._busy_s > _BUSIEST * (now - self._since):
                self.close()
            self._since, self._busy_s = now, 0.0
        return written

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
        self._fd = None


def _bar_locks(file: Any) -> None:
    """Windows enforces locks, so the one that any HDF5 reader takes would fail the next write."""
    if sys.platform == "win32":
        import msvcrt

        with suppress(OSError):  # Where there are no locks, readers get none either.
            file.seek(1 << 43)  # Past the data, which stays readable without a lock.
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)


class OrderedFile:
    """What h5py asks of a file object."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("r+b", buffering=0)
        _bar_locks(self._file)
        self._head = self._committed = self._size = self._file.seek(0, os.SEEK_END)
        self._uncached = _Uncached(path)
        self._position = 0
        self._held: dict[int, bytes] = {}
        self._error: OSError | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (self._size if whence == os.SEEK_END else 0)
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> bytes:
        start, data = self._position, bytearray(size)
        self._file.seek(start)
        self._file.readinto(data)
        for offset, held in self._held.items():
            low, high = max(offset, start), min(offset + len(held), start + size)
            if low < high:
                data[low - start : high - start] = held[low - offset : high - offset]
        self._position += size
        return bytes(data)

    def write(self, data: Any) -> int:
        view = memoryview(data)
        if self._position >= self._committed and not self._error:
            try:
                self._put(self._position, view)
            except OSError as error:
                self._error = error
        if self._position < self._committed or (self._error and len(view) < _NEAR):
            self._held.pop(self._position, None)
            self._held[self._position] = bytes(view)
        self._position += len(view)
        self._size = max(self._size, self._position)
        return len(view)

    def truncate(self, size: int) -> None:
        self._size = max(self._size, size)

    def flush(self) -> None:
        pass

    def commit(self) -> None:
        """Make all writes so far part of the file. Call it after HDF5's own flush."""
        if self._error:
            raise self._error
        if self._size > self._committed:
            self._file.truncate(self._size)
        self._committed = self._size
        head = sorted(offset for offset in self._held if 0 < offset < self._head)
        for offset in sorted(self._held.keys() - head, key=self._turn):
            self._put(offset, self._held[offset])
        # The lengths of the datasets come last, and in one write, so that they agree.
        while head:
            near = [offset for offset in head if offset < head[0] + _NEAR]
            self.seek(head[0])
            self._put(head[0], self.read(near[-1] + len(self._held[near[-1]]) - head[0]))
            head = head[len(near) :]
        self._held.clear()

    def close(self) -> None:
        """Give back the space of whatever was not committed."""
        self._uncached.close()
        with self._file:
            self._file.truncate(self._committed)
            os.fsync(self._file.fileno())

    def _turn(self, offset: int) -> tuple[int, int]:
        """The superblock, which says where the file ends; then data; then the chunk indexes.

        Those go from the root down: a full node may give up chunks only once its parent points to
        their new place.
        """
        data = self._held[offset]
        return (2, -data[5]) if data.startswith(b"TREE\x01") else (min(offset, 1), 0)

    def _put(self, offset: int, data: bytes | memoryview) -> None:
        written = self._uncached.write(offset, memoryview(data))
        self._file.seek(offset + written)
        view = memoryview(data)[written:]
        while view:
            view = view[self._file.write(view) :]
