"""Takes in NumPy, CuPy and torch arrays, and gives results back in the same kind."""

import math
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from numbers import Real
from typing import Any

import numpy as np

from malus.errors import InputError
from malus.kernels.cuda import record_upload
from malus.kernels.memory import recycled_empty
from malus.kernels.program import DTYPES
from malus.kernels.replay import get_address_range
from malus.processing import gpu_streams

Array = Any
"""A NumPy array, a CuPy array or a torch tensor."""

MAX_PIXELS = 1 << 28


def _is(array: object, module: str, name: str) -> bool:
    """Without importing the module: if nobody has, this can't be one of its arrays."""
    return isinstance(array, getattr(sys.modules.get(module), name, ()))


def _share(array: Array, name: str) -> Any:
    """The same memory as a NumPy or a CuPy array."""
    if not _is(array, "torch", "Tensor"):
        return array
    if array.requires_grad:
        raise InputError(f"{name} needs gradients, which Malus can't give. Pass {name}.detach()")
    if array.device.type == "cpu":
        return array.numpy()
    if array.device.type != "cuda":
        raise InputError(f"{name} is on {array.device}. Pass {name}.cpu()")
    cupy, device_index = gpu_streams.import_cupy(name), array.get_device()
    stream = gpu_streams.get_torch_stream(device_index)
    if stream.ptr != (cupy_stream := cupy.cuda.get_current_stream(device_index)).ptr:
        with cupy.cuda.Device(device_index):
            gpu_streams.order_streams(stream, cupy_stream)
    return gpu_streams.view_tensor(array.resolve_neg())


def native(array: Array, name: str) -> Any:
    """A NumPy or CuPy array of real numbers, without a copy where that is possible."""
    if _is(array, "torch", "Tensor") and "bfloat" in str(array.dtype):
        array = array.float()
    array = _share(array, name)
    if not _is(array, "cupy", "ndarray"):
        try:
            array = np.asanyarray(array)
        except ValueError as error:
            raise InputError(f"{name} is not an array: {error}") from error
    if array.dtype.kind not in "buif":
        raise InputError(f"{name} must hold real numbers, not {array.dtype}")
    if math.prod(array.shape[-2:]) > MAX_PIXELS:
        raise InputError(f"{name} has shape {array.shape}: the limit is {MAX_PIXELS:,} pixels")
    return array


def to_host(array: Array, name: str) -> Any:
    if _is(array, "torch", "Tensor") and not array.requires_grad:
        array = array.cpu()
    array = native(array, name)
    return _plain(array if isinstance(array, np.ndarray) else array.get())


def _plain(array: Any) -> Any:
    if type(array) is np.ndarray or not isinstance(array, np.ndarray):
        return array
    if isinstance(array, np.ma.MaskedArray) and np.ma.is_masked(array):
        return np.ma.filled(array.astype(np.result_type(array, np.float32)), np.nan)
    return np.asarray(array)


def number(value: Any, name: str, *, at_least: float = -math.inf) -> float:
    """A finite float, from a Python or NumPy scalar or an array that holds one."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if not isinstance(value, Real) or isinstance(value, bool) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, not {value!r}")
    if float(value) < at_least:
        raise InputError(f"{name} must be at least {at_least:g}, not {value!r}")
    return float(value)


class Place:
    """Where a call runs, and what kind of array it returns: both follow its main input."""

    def __init__(self, array: Array, name: str) -> None:
        self._torch = sys.modules["torch"] if _is(array, "torch", "Tensor") else None
        self.gpu: int | None = None
        self.xp: Any = np
        self._other_streams: list[Any] = []
        """The streams of the other GPU library, if this call uses any of its arrays."""
        if self._torch and array.is_cuda:
            self.gpu, self.xp = array.get_device(), gpu_streams.import_cupy(name)
            self._stream = gpu_streams.get_torch_stream(array.get_device())
            self._cupy_stream = self.xp.cuda.get_current_stream(self.gpu)
        elif _is(array, "cupy", "ndarray"):
            self.gpu, self.xp = array.device.id, sys.modules["cupy"]
            self._stream = self._cupy_stream = self.xp.cuda.get_current_stream(self.gpu)
        with self.active():
            given = native(array, name)
            self.dtype = given.dtype
            """Of the main input, before any conversion."""
            self.array = self._convert(given)

    def active(self) -> AbstractContextManager[Any]:
        """Return a context in which CuPy works on the main input's device and stream."""
        if self.gpu is None:
            return nullcontext()
        return gpu_streams.StreamContext(self.gpu, self._stream, self._other_streams)

    def take(self, array: Array, name: str) -> Any:
        """An input, brought here in a type that kernels read."""
        self.order_with(array)
        return self._convert(to_host(array, name) if self.gpu is None else native(array, name))

    def keep(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """Inputs for many later calls, which may come on other streams."""
        kept = {name: self.take(array, name) for name, array in arrays.items()}
        if self.gpu is not None:
            record_upload()
        return kept

    def empty(self, shape: tuple[int, ...], dtype: Any = "float32") -> Any:
        if self.gpu is None:
            return recycled_empty(shape, dtype)
        if self._torch:
            return gpu_streams.allocate_in_torch(shape, dtype, self.gpu)
        return self.xp.empty(shape, dtype)

    def give(self, array: Any) -> Array:
        if self._torch is None:
            return array
        if self.gpu is None:
            return self._torch.from_dlpack(array)
        return gpu_streams.convert_to_tensor(array)

    def _convert(self, array: Any) -> Any:
        array = _plain(array)
        if array.dtype not in DTYPES:
            plain = array.dtype.newbyteorder("=")
            array = array.astype(plain if plain in DTYPES else np.float32)
        return array if self.gpu is None else self.xp.asarray(array)

    def order_with(self, array: Array) -> None:
        """Run this call between the earlier and the later work of `array`'s library."""
        if self.gpu is None:
            return
        if _is(array, "cupy", "ndarray"):
            if gpu_streams.is_tensor_view(array):
                return
            stream = self._cupy_stream
        elif not self._torch and _is(array, "torch", "Tensor") and array.get_device() == self.gpu:
            stream = gpu_streams.get_torch_stream(self.gpu)
        else:
            return
        if stream is not self._stream and not self._other_streams:
            gpu_streams.order_streams(stream, self._stream)
            self._other_streams.append(stream)

    def writable(self, out: Array, shape: tuple[int, ...], dtype: Any, name: str) -> Any:
        """The memory of an array that the caller gave for a result."""
        self.order_with(out)
        array = _share(out, name)
        if not isinstance(array, self.xp.ndarray) or (
            self.gpu is not None and array.device.id != self.gpu
        ):
            raise InputError(f"{name} must be an array on the same device as the input")
        if array.shape != shape or array.dtype != dtype:
            raise InputError(
                f"{name} must be {np.dtype(dtype)} of shape {shape}, "
                f"not {array.dtype} of shape {array.shape}"
            )
        if self.gpu is None and not array.flags.writeable:
            raise InputError(f"{name} is read-only")
        return array

    def overlaps(self, array: Any, others: Iterable[Any]) -> bool:
        arrays = (other for other in others if isinstance(other, self.xp.ndarray))
        if self.gpu is None:
            return any(np.may_share_memory(array, other) for other in arrays)
        # CuPy's own test passes two views of one tensor, since each is wrapped separately.
        own = get_address_range(array)
        return any(
            own.start < r.stop and r.start < own.stop for r in map(get_address_range, arrays)
        )


def check_numbers(array: Any, name: str) -> None:
    if array.dtype == bool:
        raise InputError(f"{name} must hold numbers, not booleans")


def check_matrix_axes(shape: tuple[int, ...], wanted: tuple[int, ...], name: str) -> None:
    """Refuse an image unless its shape is (*wanted, H, W)."""
    n = len(wanted)
    if len(shape) == n + 2 and shape[:n] == wanted:
        return
    problem = f"{name} has shape {shape}, not ({', '.join(map(str, wanted))}, H, W)."
    if len(shape) == n + 2 and shape[2:] == wanted:
        axes = "(2, 3), (0, 1)" if n == 2 else "2, 0"
        problem += f" Matrix axes come first: pass np.moveaxis({name}, {axes})"
    elif shape == wanted:
        problem += f" For a single pixel, pass {name}[..., None, None]"
    elif len(shape) == 3 and n == 2 and shape[0] == math.prod(wanted):
        problem += f" If it lists the matrix row by row, pass {name}.reshape{(*wanted, *shape[1:])}"
    raise InputError(problem)
