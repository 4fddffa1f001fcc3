"""A subscriber's access to frames in the publisher's memory, on the host or on a GPU."""

import mmap
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from malus.stream import memory, wire
from malus.stream.device_receiver import DeviceMapping, DeviceReceiver
from malus.stream.frame import Arrays, Recycler, make_read_only, watch_storage

_CLEANUP_INTERVAL_FRAMES = 32

Planes = Mapping[str, wire.Plane]


class _Location(NamedTuple):
    """Of an array in a buffer, in bytes. Without `strides` it is contiguous."""

    offset: int
    strides: tuple[int, ...] | None


class _MappedBuffer(NamedTuple):
    host: mmap.mmap
    device: DeviceMapping | None
    address: wire.Header


class Leases:
    """Frames borrowed from one publisher's memory.

    A lease on host memory ends when the last view of its frame is collected. With a `receiver`,
    frames are copied from the publisher's GPU memory, and each lease ends with its copy.
    """

    def __init__(self, receiver: DeviceReceiver | None = None) -> None:
        self._receiver = receiver
        self._mapped: dict[str, _MappedBuffer] = {}
        self._held: set[int] = set()
        self._returned: deque[int] = deque()

    def can_map(self, address: wire.Header) -> bool:
        """Return whether this process can open the buffer at `address`."""
        return self._open_buffer(address) is not None

    def pop_returned(self) -> list[int]:
        """Return the leases that have ended since the last call."""
        leases = [self._returned.popleft() for _ in range(len(self._returned))]
        self._held.difference_update(leases)
        return leases

    def read_arrays(self, planes: Planes, shared: wire.Header, recycler: Recycler) -> Arrays | None:
        """Return the arrays of a frame's `shared` field, or None if its memory is out of reach."""
        lease, token = wire.get(shared, "lease", int), wire.get(shared, "token", str)
        if lease % _CLEANUP_INTERVAL_FRAMES == 0 or token not in self._mapped:
            self.unmap_retired()
        if (buffer := self._mapped.get(token) or self._open_buffer(shared)) is None:
            return None
        self._mapped[token] = buffer
        locations = _parse_locations(planes, shared, len(buffer.host))
        if self._receiver and buffer.device:
            # CUDA leaves undefined a buffer that its publisher has freed, or has died with.
            if not memory.is_owner_alive(buffer.address):
                return None
            device, source = self._receiver.device, buffer.device.memory
            views = {n: device.view_plane(source, planes[n], *at) for n, at in locations.items()}
            arrays = self._receiver.copy_arrays(planes, views)
            self._returned.append(lease)
            return arrays if memory.is_owner_alive(buffer.address) else None
        whole = watch_storage(buffer.host, self._returned.append, lease)
        arrays = {name: planes[name].view(whole, *at) for name, at in locations.items()}
        if "strides" in shared:
            for name, view in arrays.items():
                np.copyto(contiguous := recycler.empty(name, planes[name]), view)
                arrays[name] = make_read_only(contiguous)
        elif len(self._held.difference(self._returned.copy())) >= wire.MAX_HELD:
            arrays = {name: make_read_only(array.copy()) for name, array in arrays.items()}
        else:
            self._held.add(lease)
        return arrays

    def unmap_retired(self) -> None:
        """Release the buffers that the publisher has given up."""
        self._mapped = {t: b for t, b in self._mapped.items() if memory.is_current(b.host, t)}

    def unmap_all(self) -> None:
        """Release every buffer. Frames that are held keep theirs, and later ones map theirs."""
        self._mapped = {}

    def _open_buffer(self, address: wire.Header) -> _MappedBuffer | None:
        if (host := memory.attach(address)) is None:
            return None
        if self._receiver is None:
            return _MappedBuffer(host, None, address)
        device = self._receiver.open_mapping(host[memory.IPC_HANDLE_SLICE], len(host))
        return _MappedBuffer(host, device, address) if device else None


def _parse_locations(planes: Planes, shared: wire.Header, nbytes: int) -> dict[str, _Location]:
    offsets = wire.get_list(shared, "offsets", int)
    all_strides: list[Any] = [None] * len(planes)
    if "strides" in shared:
        all_strides = wire.get_list(shared, "strides", list)
    if not len(offsets) == len(all_strides) == len(planes):
        raise wire.malformed("'offsets' and 'strides' need one entry for each array")
    locations = {}
    for (name, plane), offset, strides in zip(planes.items(), offsets, all_strides, strict=True):
        extent, itemsize = plane.nbytes, plane.strides[-1]
        if strides is not None:
            is_valid = len(strides) == len(plane.shape) and all(
                type(stride) is int and stride > 0 and stride % itemsize == 0 for stride in strides
            )
            if not is_valid:
                raise wire.malformed(
                    f"the strides of {name} are not positive multiples of its type"
                )
            # An axis of length 1 never uses its stride, which could overflow NumPy's.
            axes = list(zip(plane.shape, strides, strict=True))
            strides = tuple(stride if length > 1 else itemsize for length, stride in axes)
            extent = itemsize + sum((length - 1) * stride for length, stride in axes)
        if offset % itemsize or not 0 <= offset <= nbytes - extent:
            raise wire.malformed("the arrays don't lie inside the shared memory")
        locations[name] = _Location(offset, strides)
    return locations
