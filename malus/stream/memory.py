"""Shared memory that only its owner's user can open, and that dies with its last user.

Linux has memfd, opened through /proc, which has no file to leave behind and takes no room in
/dev/shm. Windows has named mappings of the page file. Elsewhere the memory is private, and
frames go over TCP, as they do when `ulimit -f` is smaller than a segment. A segment starts with its
random token, by which a reader knows it.

Mappings are never closed by hand: they go when the last array over them does.
"""

import ctypes
import mmap
import os
import re
import secrets
import sys
from pathlib import Path

from malus.errors import StreamError
from malus.stream import wire

ALIGNMENT = 256
"""Of planes in a segment and in its twin on a GPU, whose cache lines have 128 bytes."""
TOKEN_BYTES = 32
IPC_HANDLE_SLICE = slice(64, 128)
"""Where a segment has its twin's CUDA IPC handle. On the wire, other users could read that."""
_CLOEXEC = 1


class Segment:
    """The publisher's side. The first ALIGNMENT bytes belong to the token and a handle."""

    def __init__(self, nbytes: int) -> None:
        token = secrets.token_hex(TOKEN_BYTES // 2)
        self._fd = _memory_file(f"malus-{token}", nbytes)
        try:
            if sys.platform == "win32":
                self.memory = mmap.mmap(-1, nbytes, tagname=f"malus-{token}")
            else:
                self.memory = mmap.mmap(self._fd, nbytes)
        except OSError as error:
            self._close()
            raise StreamError(
                f"can't get {nbytes / 1e6:.0f} MB of memory for frames: {error.strerror}. "
                "Choose fewer outputs, or raise this process's limits."
            ) from error
        self.memory[:TOKEN_BYTES] = token.encode()
        self.address = {"token": token, "pid": os.getpid(), "fd": self._fd, "size": nbytes}

    def retire(self) -> None:
        """Give the segment up. Whoever still has it mapped keeps its contents."""
        self.memory[:TOKEN_BYTES] = bytes(TOKEN_BYTES)
        self._close()

    def _close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)


def _memory_file(name: str, nbytes: int) -> int:
    """Its descriptor, or -1 where there can be none."""
    fd = -1
    if sys.platform == "linux":
        # Pythons built against an old libc lack `os.memfd_create`.
        fd = int(ctypes.CDLL(None).memfd_create(name.encode(), _CLOEXEC))
        try:
            if fd >= 0:
                os.fchmod(fd, 0o400)
                os.ftruncate(fd, nbytes)
        except OSError:
            os.close(fd)
            return -1
    return fd


def is_current(memory: mmap.mmap, token: str) -> bool:
    """Whether `memory` is the segment with this token, and not yet retired."""
    return memory[:TOKEN_BYTES] == token.encode()


def is_owner_alive(address: wire.Header) -> bool:
    """Return whether a process on Linux still has the segment at this validated address open."""
    try:
        target = os.readlink(f"/proc/{address['pid']}/fd/{address['fd']}")  # noqa: PTH115
    except OSError:
        return False
    return target == f"/memfd:malus-{address['token']} (deleted)"


def attach(address: wire.Header) -> mmap.mmap | None:
    """Map a segment read-only, or return None if it is out of reach or retired."""
    token = wire.get(address, "token", str)
    pid, fd, size = (wire.get(address, key, int) for key in ("pid", "fd", "size"))
    if (
        not re.fullmatch("[0-9a-f]{32}", token)
        or not TOKEN_BYTES <= size < 2 * wire.MAX_FRAME_BYTES
    ):
        raise wire.malformed("bad address of shared memory")
    try:
        memory = _open(token, pid, fd, size)
    except (OSError, ValueError):
        return None
    return memory if memory is not None and is_current(memory, token) else None


def _open(token: str, pid: int, fd: int, size: int) -> mmap.mmap | None:
    if sys.platform == "win32":
        name = f"malus-{token}"
        # Windows creates a mapping that isn't there, so look before asking for the whole size.
        with mmap.mmap(-1, TOKEN_BYTES, tagname=name, access=mmap.ACCESS_READ) as start:
            found = is_current(start, token)
            return mmap.mmap(-1, size, tagname=name, access=mmap.ACCESS_READ) if found else None
    else:
        # On another host these numbers name some unrelated file, which must not even be opened.
        if not is_owner_alive({"token": token, "pid": pid, "fd": fd}):
            return None
        with Path(f"/proc/{pid}/fd/{fd}").open("rb", buffering=0) as file:
            return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
