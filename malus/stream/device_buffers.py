"""The publisher's frames in GPU memory, which are downloaded only when a sink asks for them."""

import sys
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from malus.errors import DeviceError
from malus.stream.wire import Plane

_ALLOCATION_GRANULARITY = 2 * 2**20
"""CUDA packs smaller allocations into one block, all of which an IPC handle would expose."""


class CudaDevice:
    """The GPU that is current when this is made. Any thread may use it."""

    def __init__(self) -> None:
        import cupy

        self.cupy = cupy
        self.id: int = cupy.cuda.runtime.getDevice()
        # The current device belongs to a thread, and every new thread starts on the first.
        self.activate = partial(cupy.cuda.Device, self.id)
        self.pci_bus_id: str = self.activate().pci_bus_id
        """The same in every process, unlike `id`, which CUDA_VISIBLE_DEVICES changes."""

    def record_event(self, stream: Any) -> Any:
        """Return an event behind the work now on `stream`. Waiting for it does not spin."""
        return stream.record(self.cupy.cuda.Event(block=True, disable_timing=True))

    def upload_array(self, array: NDArray[Any]) -> Any:
        """Return a copy on this device, which any stream may read."""
        with self.activate():
            uploaded = self.cupy.asarray(array)
            self.cupy.cuda.get_current_stream().synchronize()
        return uploaded

    def wrap_memory(self, pointer: int, nbytes: int) -> Any:
        """Return a CuPy memory object over an allocation that CuPy does not own."""
        return self.cupy.cuda.UnownedMemory(pointer, nbytes, None, self.id)

    def view_plane(
        self, memory: Any, plane: Plane, offset: int, strides: tuple[int, ...] | None = None
    ) -> Any:
        """Return a CuPy array over `memory`. `offset` and `strides` are in bytes."""
        start = self.cupy.cuda.MemoryPointer(memory, offset)
        return self.cupy.ndarray(plane.shape, np.dtype(plane.dtype), start, strides)


class DeviceBuffer:
    """One frame's planes in one allocation, outside CuPy's pool: a handle names all of it."""

    def __init__(
        self,
        device: CudaDevice,
        planes: Mapping[str, Plane],
        offsets: Mapping[str, int],
        nbytes: int,
    ) -> None:
        self._device, runtime = device, device.cupy.cuda.runtime
        self._download_lock = threading.Lock()
        self.downloaded_names: frozenset[str] = frozenset()
        """The planes whose host copies hold the present frame."""
        self.ipc_handle = b""
        """Empty where other processes cannot open this memory."""
        nbytes += -nbytes % _ALLOCATION_GRANULARITY
        with device.activate():
            try:
                self._download_stream = device.cupy.cuda.Stream(non_blocking=True)
                self._pointer: int = runtime.malloc(nbytes)
            except runtime.CUDARuntimeError as error:
                raise DeviceError(
                    f"cannot allocate {nbytes / 1e6:.0f} MB on the GPU for a frame: {error}. "
                    "Choose fewer outputs, free GPU memory, or use device: cpu"
                ) from error
            if sys.platform == "linux":
                with suppress(runtime.CUDARuntimeError):
                    self.ipc_handle = bytes(runtime.ipcGetMemHandle(self._pointer))
            memory = device.wrap_memory(self._pointer, nbytes)
            self.arrays = {n: device.view_plane(memory, p, offsets[n]) for n, p in planes.items()}

    def download_planes(self, names: Iterable[str], host: Mapping[str, NDArray[Any]]) -> None:
        """Copy these planes into `host`, unless that was done. Their kernels must have finished."""
        with self._download_lock:
            if missing := [name for name in names if name not in self.downloaded_names]:
                with self._device.activate():
                    for name in missing:
                        self.arrays[name].get(self._download_stream, out=host[name], blocking=False)
                    self._device.record_event(self._download_stream).synchronize()
                self.downloaded_names = self.downloaded_names.union(missing)

    def free_memory(self) -> None:
        runtime = self._device.cupy.cuda.runtime
        # After a fault every call fails, and that must not hide the fault or stop a close.
        with suppress(runtime.CUDARuntimeError), self._device.activate():
            runtime.free(self._pointer)
