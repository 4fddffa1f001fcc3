"""A subscriber's side of the GPU: copies each frame into CuPy arrays that it owns."""

import re
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from malus.errors import DeviceError, InputError
from malus.stream.device_buffers import CudaDevice
from malus.stream.wire import Plane


class DeviceMapping:
    """Another process's allocation. Its handle is closed when this object is collected."""

    def __init__(self, device: CudaDevice, ipc_handle: bytes, nbytes: int) -> None:
        with device.activate():
            pointer = device.cupy.cuda.runtime.ipcOpenMemHandle(ipc_handle)
        weakref.finalize(self, _close_handle, device, pointer).atexit = False
        self.memory = device.wrap_memory(pointer, nbytes)


def _close_handle(device: CudaDevice, pointer: int) -> None:
    runtime = device.cupy.cuda.runtime
    with suppress(runtime.CUDARuntimeError), device.activate():
        runtime.ipcCloseMemHandle(pointer)


class DeviceReceiver:
    """Makes a subscriber's CuPy arrays on one GPU."""

    def __init__(self, device: CudaDevice) -> None:
        self.device, self._cupy = device, device.cupy

    def open_mapping(self, ipc_handle: bytes, nbytes: int) -> DeviceMapping | None:
        """Return the allocation of this handle, or None if CUDA refuses to open it."""
        with suppress(self._cupy.cuda.runtime.CUDARuntimeError):
            return DeviceMapping(self.device, ipc_handle, nbytes) if any(ipc_handle) else None
        return None

    def allocate_arrays(self, planes: Mapping[str, Plane]) -> dict[str, Any]:
        """Return new arrays that no queued work still reads, on whichever stream.

        CuPy's pool reuses a released frame's memory at once, while a model's kernels on that
        frame may still be queued on a stream that CuPy does not know.
        """
        with self.device.activate() as active_device:
            arrays = {name: self._cupy.empty(p.shape, p.dtype) for name, p in planes.items()}
            active_device.synchronize()
        return arrays

    def copy_arrays(
        self, planes: Mapping[str, Plane], sources: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Return finished copies of CuPy arrays, or of contiguous NumPy arrays."""
        arrays = self.allocate_arrays(planes)
        with self.device.activate():
            stream = self._cupy.cuda.get_current_stream()
            try:
                for name, array in arrays.items():
                    source = sources[name]
                    if not isinstance(source, self._cupy.ndarray):
                        array.set(source, stream)
                    elif source.flags.c_contiguous:
                        array.data.copy_from_device_async(source.data, source.nbytes, stream)
                    else:
                        self._cupy.copyto(array, source)
            finally:  # Also after Ctrl-C: the caller releases the sources next.
                stream.synchronize()
        return arrays


def create_receiver(device: object) -> DeviceReceiver | None:
    """Return the receiver for `device`: None for "cpu", else that of "cuda" or "cuda:N"."""
    if not (match := re.fullmatch(r"cpu|cuda(?::(\d{1,3}))?", str(device), re.ASCII)):
        raise InputError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r:.60}")
    if match[0] == "cpu":
        return None
    from malus.kernels.cuda import gpu_name

    gpu_name()  # Raises a DeviceError that says what is missing.
    import cupy

    index, device_count = match[1] and int(match[1]), cupy.cuda.runtime.getDeviceCount()
    if index is not None and int(index) >= device_count:
        raise DeviceError(f"device={match[0]!r} does not exist: CUDA finds {device_count} GPU(s)")
    with cupy.cuda.Device(index):
        return DeviceReceiver(CudaDevice())
