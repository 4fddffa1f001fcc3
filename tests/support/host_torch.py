"""A stand-in for the part of CUDA torch that Malus calls, on the streams of `host_cuda`."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np

from tests.support import host_cuda


class Tensor:
    """A view of a one-dimensional NumPy array, with strides and an offset in elements."""

    is_cuda, requires_grad, device = True, False, SimpleNamespace(type="cuda")

    def __init__(self, storage, shape, strides, offset=0, device_index=0):
        self._storage, self._device_index = storage, device_index
        self.shape, self._strides, self._offset = tuple(shape), tuple(strides), offset
        self.dtype = f"torch.{storage.dtype}"

    def __del__(self):
        """Kernels know only its address, and torch reuses memory in the order of a stream."""
        host_cuda.get_current_stream().queue.append(lambda storage=self._storage: storage)

    def get_device(self):
        return self._device_index

    def data_ptr(self):
        return self.get_memory().ctypes.data

    def element_size(self):
        return self._storage.itemsize

    def stride(self):
        return self._strides

    def resolve_neg(self):
        return self

    def as_strided(self, shape, strides, offset):
        assert min(strides, default=0) >= 0, "torch has no negative strides"
        return Tensor(self._storage, shape, strides, offset, self._device_index)

    def __getitem__(self, index):
        assert index == ()
        return self

    def get_memory(self):
        return self._storage[self._offset :].view(np.uint8)

    def view_on_host(self):
        """Return its memory as it is now. Queued work has not run."""
        strides = [self.element_size() * stride for stride in self._strides]
        return np.ndarray(self.shape, self._storage.dtype, self.get_memory(), 0, strides)


def create_tensor(array, device_index=0):
    """Return a tensor that holds a copy of a NumPy array."""
    array = np.array(array, order="C")
    strides = [stride // array.itemsize for stride in array.strides]
    return Tensor(array.reshape(-1), array.shape, strides, device_index=device_index)


class Torch:
    Tensor = Tensor

    def __init__(self):
        self._stream = host_cuda.Stream.null
        self.cuda = SimpleNamespace(
            current_stream=lambda device_index: SimpleNamespace(cuda_stream=self._stream.ptr)
        )

    def __getattr__(self, name):
        if name not in np.sctypeDict:
            raise AttributeError(name)
        return f"torch.{name}"

    def empty(self, shape, *, dtype, device):
        return create_tensor(np.full(shape, 77, dtype.removeprefix("torch.")), device)

    @contextmanager
    def select_stream(self, stream):
        """Make a `host_cuda.Stream` torch's current one. CuPy's current stream is unchanged."""
        previous, self._stream = self._stream, stream
        try:
            yield
        finally:
            self._stream = previous
