"""The stand-in's cudaMalloc and CUDA IPC, over Linux's anonymous shared memory.

As on a GPU, a process cannot open its own handles. Freed memory is overwritten at once, also for
processes that have it open, since CUDA leaves its contents undefined.
"""

import ctypes
import mmap
import os
import sys
import uuid
from pathlib import Path
from typing import NamedTuple

import numpy as np

HANDLE_BYTES = 64
UNDEFINED_BYTE = 77
_CLOSE_ON_EXEC = 1


class Allocation(NamedTuple):
    content: np.ndarray
    handle: bytes
    descriptor: int


allocations: dict[int, Allocation] = {}
"""By address: what this process has from `malloc`."""
opened: dict[int, np.ndarray] = {}
"""By address: what it has from `ipcOpenMemHandle`."""


def malloc(nbytes: int) -> int:
    name, descriptor = uuid.uuid4().hex, -1
    if sys.platform == "linux":
        descriptor = ctypes.CDLL(None).memfd_create(name.encode(), _CLOSE_ON_EXEC)
        os.ftruncate(descriptor, nbytes)
    content = np.frombuffer(mmap.mmap(descriptor, nbytes), np.uint8)
    content.fill(UNDEFINED_BYTE)
    handle = f"{os.getpid()} {descriptor} {name}".encode().ljust(HANDLE_BYTES)
    allocations[content.ctypes.data] = Allocation(content, handle, descriptor)
    return content.ctypes.data


def free(pointer: int) -> None:
    allocation = allocations.pop(pointer)
    allocation.content.fill(UNDEFINED_BYTE)
    if allocation.descriptor >= 0:
        os.close(allocation.descriptor)


def ipcGetMemHandle(pointer: int) -> bytes:
    return allocations[pointer].handle


def ipcOpenMemHandle(handle: bytes) -> int:
    assert type(handle) is bytes and len(handle) == HANDLE_BYTES
    pid, descriptor, name = handle.decode().split()
    path = Path(f"/proc/{pid}/fd/{descriptor}")
    try:
        if int(pid) == os.getpid() or name not in str(path.readlink()):
            raise RuntimeError("cudaErrorDeviceUninitialized: invalid device context")
        with path.open("r+b") as file:
            content = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
    except OSError as error:
        raise RuntimeError("cudaErrorInvalidResourceHandle: invalid resource handle") from error
    opened[content.ctypes.data] = content
    return content.ctypes.data


def ipcCloseMemHandle(pointer: int) -> None:
    del opened[pointer]


class UnownedMemory:
    def __init__(self, ptr: int, size: int, owner: object, device_id: int = -1) -> None:
        self.ptr, self._owner = ptr, owner
        if owner is not None:  # A tensor of `host_torch`.
            self.content = owner.get_memory()
            return
        self.content = (opened[ptr] if ptr in opened else allocations[ptr].content)[:size]
        assert len(self.content) == size


class MemoryPointer(NamedTuple):
    mem: UnownedMemory
    offset: int


RUNTIME_FUNCTIONS = malloc, free, ipcGetMemHandle, ipcOpenMemHandle, ipcCloseMemHandle
