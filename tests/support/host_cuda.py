"""A stand-in for CuPy, so that the product's GPU path runs where there is no GPU.

Each kernel is compiled by NVRTC, and the same source is then built with g++ and run thread by
thread. Arrays don't mix with NumPy's, and work on a stream is put off until something waits for
it, so a missing transfer or a missing wait gives a wrong result here too. Memory is spoilt as soon
as CuPy's pool could give it to another array.
"""

import ctypes
import threading
import weakref
from collections import Counter, deque
from functools import cache, partial
from types import SimpleNamespace

import numpy as np

from tests.support import host_cuda_memory
from tests.support.host_kernels import HostKernel

calls = Counter()
"""Counts `launch` (a kernel or a graph), `synchronize`, `array_operation`, `upload`, `download`."""

_device = threading.RLock()
_streams = weakref.WeakSet()


class _Local(threading.local):
    """Each thread starts on device 0 and its null stream, whatever the thread that made it uses."""

    def __init__(self):
        self.devices, self.entered_streams, self.current_stream = [0], [Stream.null], Stream.null


class RawKernel(HostKernel):
    def __call__(self, grid, block, arguments):
        calls["launch"] += 1
        get_current_stream().queue.append(self.bind_arguments(grid, block, arguments))


class Graph:
    def __init__(self, operations):
        self._operations = operations

    def launch(self, stream=None):
        calls["launch"] += 1
        (stream or get_current_stream()).queue.extend(self._operations)


class Event:
    def __init__(self, block=False, disable_timing=False):
        self.stream, self.done, self.is_captured = None, False, False

    def synchronize(self):
        calls["synchronize"] += 1
        self.run_queued_work()

    def run_queued_work(self):
        if self.stream.is_capturing():
            raise RuntimeError("operation not permitted when stream is capturing")
        with _device:
            while not self.done:
                self.stream.queue.popleft()()


class Stream:
    def __init__(self, null=False, non_blocking=False):
        _streams.add(self)
        self.queue, self.device_id = deque(), -1 if null else _local.devices[-1]
        self.ptr, self._suspended_queue = 0 if null else id(self), None

    @staticmethod
    def from_external(handle):
        """As in CuPy, the result belongs to the current device, whichever the stream's own is."""
        (stream,) = (each for each in _streams if each.ptr == handle.__cuda_stream__()[1])
        return ExternalStream(stream)

    def is_capturing(self):
        return self._suspended_queue is not None

    def begin_capture(self):
        assert self is not Stream.null and not self.is_capturing()
        self.record().run_queued_work()
        self._suspended_queue, self.queue = self.queue, deque()

    def end_capture(self):
        graph = Graph(list(self.queue))
        self.queue, self._suspended_queue = self._suspended_queue, None
        return graph

    def use(self):
        if self.device_id not in (-1, _local.devices[-1]):
            raise RuntimeError("the stream is not of the current device")
        _local.current_stream = self
        return self

    def __enter__(self):
        _local.entered_streams.append(self.use())
        return self

    def __exit__(self, *exception):
        """As in CuPy, this restores the enclosing `with` block's stream, and not one from `use`."""
        _local.entered_streams.pop()
        _local.current_stream = _local.entered_streams[-1]

    def record(self, event=None):
        event = event or Event()
        event.stream, event.is_captured = self, self.is_capturing()
        self.queue.append(lambda: setattr(event, "done", True))
        return event

    def wait_event(self, event):
        if event.is_captured != self.is_capturing():
            raise RuntimeError("cudaErrorStreamCaptureIsolation: a dependency leaves the capture")
        self.queue.append(event.run_queued_work)

    def synchronize(self):
        self.record().synchronize()


class ExternalStream(Stream):
    """Another object for the same queue."""

    def __init__(self, stream):
        self._stream, self.device_id = stream, _local.devices[-1]

    def __getattr__(self, name):
        return getattr(self._stream, name)


Stream.null = Stream(null=True)
_local = _Local()


def get_current_stream(device_id=-1):
    return _local.current_stream


class Device:
    def __init__(self, device=None):
        self.id = _local.devices[-1] if device is None else device

    def __enter__(self):
        _local.devices.append(self.id)
        return self

    def __exit__(self, *exception):
        _local.devices.pop()

    @property
    def pci_bus_id(self):
        return f"0000:{self.id:02x}:00.0"

    def synchronize(self):
        calls["synchronize"] += 1
        for reference in _streams.data.copy():  # Other threads may be making streams.
            if (stream := reference()) and stream.device_id in (-1, self.id):
                stream.record().run_queued_work()


def _allocate(shape, dtype):
    """The pool reuses memory in the order of the stream that was current here, and of no other."""
    assert np.dtype(dtype).isnative, "CuPy's kernels ignore byte order"
    stream, memory = get_current_stream(), np.full(shape, 77, dtype).reshape(-1).view(np.uint8)

    def free():
        if stream.queue:
            stream.queue.append(lambda: memory.fill(77))
        else:
            memory.fill(77)

    owner = np.frombuffer(memory.data, dtype)  # NumPy makes this the base of all its views.
    weakref.finalize(owner, free).atexit = False
    return ndarray(owner.reshape(shape))


def _unwrap(value):
    if isinstance(value, tuple | list):
        return type(value)(map(_unwrap, value))
    if isinstance(value, np.ndarray):
        raise TypeError("a NumPy array was given where CuPy needs one of its own")
    return value.host if isinstance(value, ndarray) else value


def _wrap(value):
    if type(value) is tuple:
        return tuple(map(_wrap, value))
    if isinstance(value, np.ndarray | np.generic):
        return ndarray(np.asarray(value))
    return value


def _on_device(function, *, is_view=False):
    def call(*args, **keywords):
        if not is_view:
            calls["array_operation"] += 1
            get_current_stream().record().run_queued_work()
        return _wrap(function(*_unwrap(args), **{k: _unwrap(v) for k, v in keywords.items()}))

    return call


class ndarray:
    __array_ufunc__ = None

    def __init__(self, host, dtype=None, memptr=None, strides=None):
        """Wraps the NumPy array `host`. With `memptr` it is CuPy's call, and `host` is a shape."""
        self._memory = None if memptr is None else memptr.mem
        if memptr is not None:
            host = np.ndarray(host, dtype, memptr.mem.content, memptr.offset, strides)
        self.host, self.device, self._stream = host, Device(), get_current_stream()

    def __del__(self):
        if self._stream.queue:  # Kernels know only its address.
            self._stream.queue.append(lambda host=self.host: host)

    def __array__(self, *args, **keywords):
        raise TypeError("implicit conversion to a NumPy array is not allowed")

    def __getattr__(self, name):
        if name in ("ctypes", "setflags", "resize") or name.startswith("__"):
            raise AttributeError(name)
        found = getattr(self.host, name)
        if name in ("item", "tolist"):
            return getattr(self.get(), name)
        if name in ("reshape", "transpose", "swapaxes"):
            return partial(self._view_or_copy, found)
        return _on_device(found) if callable(found) else _wrap(found)

    def __getitem__(self, index):
        if any(isinstance(i, ndarray) for i in (index if isinstance(index, tuple) else [index])):
            return _on_device(self.host.__getitem__)(index)
        return self._view_or_copy(self.host.__getitem__, index)

    def _view_or_copy(self, method, *args):
        view = _on_device(method, is_view=True)(*args)
        view._memory = self._memory
        return view if np.may_share_memory(view.host, self.host) else _on_device(method)(*args)

    def __bool__(self):
        return bool(self.get())

    def __len__(self):
        return len(self.host)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    @property
    def flags(self):
        names = ("c_contiguous", "f_contiguous", "owndata")
        return SimpleNamespace(**{name: getattr(self.host.flags, name) for name in names})

    @property
    def data(self):
        def memset_async(value, size, stream):
            stream.queue.append(lambda: ctypes.memset(self.host.ctypes.data, value, size))

        def copy_from_device_async(source, size, stream):
            stream.queue.append(lambda: ctypes.memmove(self.host.ctypes.data, source.ptr, size))

        return SimpleNamespace(
            ptr=self.host.ctypes.data,
            mem=self._memory or SimpleNamespace(ptr=self.host.ctypes.data),
            memset_async=memset_async,
            copy_from_device_async=copy_from_device_async,
        )

    def fill(self, value):
        calls["array_operation"] += 1
        get_current_stream().queue.append(partial(self.host.fill, value))

    def set(self, arr, stream):
        assert isinstance(arr, np.ndarray) and self.host.flags.forc
        assert (arr.shape, arr.dtype) == (self.shape, self.dtype)
        assert not stream.is_capturing(), "CuPy refuses an upload during a capture"
        calls["upload"] += 1
        stream.queue.append(lambda: np.copyto(self.host, arr))

    def get(self, stream=None, order="C", out=None, blocking=True):
        stream = stream or get_current_stream()
        out = np.empty(self.shape, self.dtype) if out is None else out
        assert (out.shape, out.dtype) == (self.shape, self.dtype) and out.flags.forc
        assert not stream.is_capturing(), "CuPy refuses a download during a capture"
        calls["download"] += 1
        stream.queue.append(lambda: np.copyto(out, self.host))
        if blocking:
            stream.synchronize()
        return out


_OPERATORS = "add sub isub mul rmul imul truediv rtruediv matmul lt gt ge and iand invert setitem"
for _name in _OPERATORS.split():
    setattr(ndarray, f"__{_name}__", _on_device(getattr(np.ndarray, f"__{_name}__")))


class CuPy:
    ndarray, RawKernel = ndarray, RawKernel
    float32, nan = np.float32, np.nan

    def __init__(self):
        self.registered = {}
        runtime = SimpleNamespace(
            getDevice=lambda: Device().id,
            getDeviceProperties=lambda _: {"name": b"host stand-in", "major": 9, "minor": 0},
            CUDARuntimeError=RuntimeError,
            memGetInfo=lambda: (2**33, 2**33),
            hostRegister=lambda address, size, flags: self.registered.update({address: size}),
            hostUnregister=self.registered.pop,
            getDeviceCount=lambda: 2,
            **{function.__name__: function for function in host_cuda_memory.RUNTIME_FUNCTIONS},
        )
        self.cuda = SimpleNamespace(
            runtime=runtime,
            nvrtc=SimpleNamespace(getSupportedArchs=lambda: (75, 80, 86, 89, 90, 100, 120)),
            Device=Device,
            Event=Event,
            MemoryPointer=host_cuda_memory.MemoryPointer,
            UnownedMemory=host_cuda_memory.UnownedMemory,
            Stream=Stream,
            get_current_stream=get_current_stream,
        )

    def asarray(self, array):
        if isinstance(array, ndarray):
            return array
        staged = np.array(array)
        copy = _allocate(staged.shape, staged.dtype.newbyteorder("="))
        copy.set(staged.astype(copy.dtype, copy=False), get_current_stream())
        return copy

    def empty(self, shape, dtype):
        return _allocate(shape, dtype)

    def may_share_memory(self, a, b):
        """CuPy misses it for arrays that came in separately, as a tensor's views do by DLPack."""
        return a.data.ptr == b.data.ptr

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _on_device(getattr(np, name), is_view=name == "broadcast_to")


@cache
def modules():
    return {"cupy": CuPy(), "cupyx": SimpleNamespace(empty_pinned=np.empty)}
