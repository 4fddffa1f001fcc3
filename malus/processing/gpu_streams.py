"""Shares GPU memory between CuPy and torch, and orders the work on their streams.

A call runs on the current stream of its main input's library, as that library's own operations do.
Nothing here waits for the device: streams wait for each other through events.
"""

import sys
import weakref
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from malus.errors import InputError

_tensors_by_address: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""The tensors that `allocate_in_torch` made, while their memory is in use."""


class _StreamHandle:
    """Implements the CUDA stream protocol, which older torch streams lack."""

    def __init__(self, address: int) -> None:
        self._address = address

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._address


def import_cupy(name: str) -> Any:
    """Return CuPy, which the CUDA tensor passed as the parameter `name` needs."""
    try:
        import cupy
    except ImportError as error:
        raise InputError(
            f"{name} is on a GPU, which takes Malus's cuda12 or cuda13 extra. "
            f"Install one, or pass {name}.cpu()"
        ) from error
    return cupy


def get_torch_stream(device_index: int) -> Any:
    """Return torch's current stream on a device, as a CuPy stream."""
    address = sys.modules["torch"].cuda.current_stream(device_index).cuda_stream
    return _wrap_stream(sys.modules["cupy"], address, device_index)


@lru_cache(maxsize=256)
def _wrap_stream(cupy: Any, address: int, device_index: int) -> Any:
    if not address:
        return cupy.cuda.Stream.null
    with cupy.cuda.Device(device_index):  # CuPy assigns an external stream to the current device.
        return cupy.cuda.Stream.from_external(_StreamHandle(address))


@cache
def _get_tensor_memory_type(cupy: Any) -> type:
    """Return the type of the memory under each result of `view_tensor`, and under its views."""
    return type("TensorMemory", (cupy.cuda.UnownedMemory,), {"__slots__": ()})


@cache
def _get_numpy_dtype(torch_dtype: Any) -> Any:
    return np.dtype(str(torch_dtype).removeprefix("torch."))


@cache
def _get_torch_dtype(numpy_dtype: Any) -> Any:
    return getattr(sys.modules["torch"], np.dtype(numpy_dtype).name)


def view_tensor(tensor: Any) -> Any:
    """Return a CuPy array over a CUDA tensor's memory. Unlike DLPack, this orders no streams."""
    cupy, size = sys.modules["cupy"], tensor.element_size()
    memory = _get_tensor_memory_type(cupy)(tensor.data_ptr(), 0, tensor, tensor.get_device())
    dtype, strides = _get_numpy_dtype(tensor.dtype), [size * s for s in tensor.stride()]
    return cupy.ndarray(tensor.shape, dtype, cupy.cuda.MemoryPointer(memory, 0), strides)


def is_tensor_view(array: Any) -> bool:
    """Return whether a CuPy array comes from `view_tensor`, and so is not one of the caller's."""
    return isinstance(array.data.mem, _get_tensor_memory_type(sys.modules["cupy"]))


def allocate_in_torch(shape: tuple[int, ...], dtype: Any, device_index: int) -> Any:
    """Return a CuPy array from torch's allocator, which `Tensor.record_stream` can protect."""
    tensor = sys.modules["torch"].empty(shape, dtype=_get_torch_dtype(dtype), device=device_index)
    if address := tensor.data_ptr():
        _tensors_by_address[address] = tensor
    return view_tensor(tensor)


def convert_to_tensor(array: Any) -> Any:
    """Return a tensor over a CuPy array's memory, in torch's own storage if it came from there."""
    owner, size = _tensors_by_address.get(array.data.mem.ptr), array.itemsize
    if owner is None or owner.dtype != _get_torch_dtype(array.dtype):
        return sys.modules["torch"].from_dlpack(array)
    offset = (array.data.ptr - owner.data_ptr()) // size
    return owner.as_strided(array.shape, [stride // size for stride in array.strides], offset)


def order_streams(first: Any, second: Any) -> None:
    """Make later work on `second` wait for the work queued on `first` so far."""
    if first.ptr != second.ptr:
        second.wait_event(first.record(sys.modules["cupy"].cuda.Event(disable_timing=True)))


class StreamContext:
    """Makes a device and a stream current. On exit, `other_streams` wait for that stream.

    CuPy's own `with stream` would not restore a stream that the caller chose with `Stream.use`.
    This is entered several times a call, and a generator-based context costs three times as much.
    """

    def __init__(self, device_index: int, stream: Any, other_streams: Sequence[Any] = ()) -> None:
        cuda = sys.modules["cupy"].cuda
        self._device = cuda.Device(device_index)
        self._previous_stream = cuda.get_current_stream(device_index)
        self._stream, self._other_streams = stream, other_streams

    def __enter__(self) -> None:
        self._device.__enter__()
        self._stream.use()

    def __exit__(self, *exception: object) -> None:
        try:
            for other in self._other_streams:
                order_streams(self._stream, other)
        finally:
            self._previous_stream.use()
            self._device.__exit__(*exception)
