"""Runs a processor on raw frames in host memory, on the CPU or on a GPU."""

from collections.abc import Callable
from contextlib import suppress
from itertools import cycle
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from malus.errors import DeviceError
from malus.kernels.cpu import thread_count
from malus.kernels.cuda import gpu_name
from malus.kernels.memory import aligned_empty
from malus.pipeline.config import Device
from malus.processing.gpu_streams import StreamContext
from malus.processing.maps import Maps
from malus.stream.device_buffers import CudaDevice

IN_FLIGHT = 3
"""How many frames may be submitted and not yet waited for."""

Work = Callable[[Any, Maps, Any], Any]
"""Takes a raw frame, maps to fill and a counter, on the device. None means no maps yet."""


class Submitted(NamedTuple):
    result: Any
    """What the work returned."""
    wait: Callable[[], int]
    """Returns the counter once the maps are in `out` and the raw frame is free again."""


class Engine(Protocol):
    name: str
    device: CudaDevice | None
    """The GPU, whose arrays `submit` also takes as `out`."""

    def empty(self, shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
        """Host memory that this device reaches fastest."""

    def pin(self, address: int, nbytes: int) -> Callable[[], None]:
        """Make other host memory as fast, until the returned function is called."""

    def upload(self, array: NDArray[Any]) -> Any: ...

    def submit(self, work: Work, raw: NDArray[Any], out: Maps) -> Submitted: ...


def choose_engine(device: Device) -> Engine:
    if device != "cpu":
        try:
            return CudaEngine()
        except DeviceError:
            if device == "cuda":
                raise
    return CpuEngine()


class CpuEngine:
    def __init__(self) -> None:
        self.name = f"cpu ({thread_count()} threads)"
        self.device: CudaDevice | None = None

    def empty(self, shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
        return np.asarray(aligned_empty(shape, dtype))

    def pin(self, address: int, nbytes: int) -> Callable[[], None]:
        return lambda: None

    def upload(self, array: NDArray[Any]) -> Any:
        return array

    def submit(self, work: Work, raw: NDArray[Any], out: Maps) -> Submitted:
        count = np.zeros(1, np.int32)
        return Submitted(work(raw, out, count), count.item)


class CudaEngine:
    """Uploads and computes on one stream, whose order lets successive frames share their arrays.

    A kernel takes a fraction of its frame's upload, so overlapping the two would gain little.
    """

    def __init__(self) -> None:
        self.name = f"cuda ({gpu_name()})"
        import cupyx

        self._gpu = CudaDevice()
        self.device: CudaDevice | None = self._gpu
        self._cupy, self._cupyx = self._gpu.cupy, cupyx
        self._stream = self._cupy.cuda.Stream(non_blocking=True)
        self._device_arrays: Maps = {}
        self._host_counts = cycle([self.empty((1,), np.int32) for _ in range(IN_FLIGHT)])

    def empty(self, shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
        with self._gpu.activate():
            return np.asarray(self._cupyx.empty_pinned(shape, dtype))

    def pin(self, address: int, nbytes: int) -> Callable[[], None]:
        runtime = self._cupy.cuda.runtime

        def unpin() -> None:
            # After a fault every call fails, and that must not hide the fault or stop a close.
            with suppress(runtime.CUDARuntimeError), self._gpu.activate():
                runtime.hostUnregister(address)

        try:
            with self._gpu.activate():
                runtime.hostRegister(address, nbytes, 0)
        except runtime.CUDARuntimeError:  # Downloads still work, only without overlapping.
            return lambda: None
        return unpin

    def upload(self, array: NDArray[Any]) -> Any:
        return self._gpu.upload_array(array)

    def submit(self, work: Work, raw: NDArray[Any], out: Maps) -> Submitted:
        """Arrays of `out` that are on the device are written in place, and never downloaded."""
        if not raw.dtype.isnative:  # `set` copies bytes, and a GPU ignores the dtype's byte order.
            raw = raw.astype(raw.dtype.newbyteorder("="))
        stream, host_count = self._stream, next(self._host_counts)
        host_maps = {name: array for name, array in out.items() if isinstance(array, np.ndarray)}
        with StreamContext(self._gpu.id, stream):
            arrays = self._match_arrays({"raw frame": raw, "count": host_count, **host_maps})
            frame, count = arrays["raw frame"], arrays["count"]
            frame.set(raw, stream=stream)
            count.data.memset_async(0, count.nbytes, stream)
            result = work(frame, {name: arrays.get(name, a) for name, a in out.items()}, count)
            for name, array in host_maps.items() if result is not None else ():
                arrays[name].get(stream, out=array, blocking=False)
            count.get(stream, out=host_count, blocking=False)
            done = self._gpu.record_event(stream)

        def wait() -> int:
            done.synchronize()
            return int(host_count[0])

        return Submitted(result, wait)

    def _match_arrays(self, host_arrays: Maps) -> Maps:
        """Return a device array like each of these. Those of the last frame are reused or freed."""
        previous, self._device_arrays = self._device_arrays, {}
        for name, host in host_arrays.items():
            array = previous.get(name)
            if array is None or array.shape != host.shape or array.dtype != host.dtype:
                array = self._cupy.empty(host.shape, host.dtype)
            self._device_arrays[name] = array
        return self._device_arrays
