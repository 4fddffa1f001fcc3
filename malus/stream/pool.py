"""The buffers that frames are computed into, and when each may be written again."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from malus.errors import MalusError
from malus.stream.device_buffers import CudaDevice, DeviceBuffer
from malus.stream.memory import ALIGNMENT, IPC_HANDLE_SLICE, Segment
from malus.stream.wire import Plane

Pin = Callable[[int, int], Callable[[], object]]

BASE_BUFFERS = 6
"""Three drafts, the newest frame, and two older ones with a subscriber."""
SPARE_BUFFERS = 2
QUEUE_BYTES = 512 * 2**20
_ALLOCATION_RETRY_S = 1.0


@dataclass(frozen=True, eq=False)
class Layout:
    """The planes of a frame. `number` rises each time that a publisher's planes change."""

    planes: Mapping[str, Plane]
    number: int = 0

    @cached_property
    def nbytes(self) -> int:
        return sum(plane.nbytes for plane in self.planes.values())

    @cached_property
    def capacity(self) -> int:
        """The backlog past which an every-frame subscriber loses its oldest frames."""
        return compute_capacity(self.nbytes)

    @cached_property
    def offsets(self) -> dict[str, int]:
        """Of each plane in a buffer, in bytes."""
        offsets, end = {}, ALIGNMENT
        for name, plane in self.planes.items():
            offsets[name] = end
            end += plane.nbytes + -plane.nbytes % ALIGNMENT
        return offsets

    @cached_property
    def buffer_nbytes(self) -> int:
        ends = (self.offsets[name] + plane.nbytes for name, plane in self.planes.items())
        return max(ends, default=ALIGNMENT)


def compute_capacity(frame_nbytes: int) -> int:
    """Return how many frames of this size are queued for an every-frame subscriber."""
    return min(max(QUEUE_BYTES // frame_nbytes, 4), 64)


class Buffer:
    """Memory for one frame, with every page already resident.

    With a `device`, the frame is computed into GPU memory, and `read_planes` downloads it.
    """

    def __init__(self, layout: Layout, pin: Pin | None, device: CudaDevice | None) -> None:
        self.layout, planes, offsets = layout, layout.planes, layout.offsets
        self.reusable = True
        """False once a reader that may still be looking at it can no longer say when it stops."""
        self.device_buffer: DeviceBuffer | None = None
        self.segment = Segment(layout.buffer_nbytes)
        with ExitStack() as resources, ExitStack() as undo:
            undo.callback(self.segment.retire)
            whole = np.frombuffer(self.segment.memory, np.uint8)
            if device:  # First, so that a retry on a full GPU is cheap.
                self.device_buffer = DeviceBuffer(device, planes, offsets, whole.nbytes)
                resources.callback(self.device_buffer.free_memory)
                if self.device_buffer.ipc_handle:
                    self.segment.memory[IPC_HANDLE_SLICE] = self.device_buffer.ipc_handle
            whole[ALIGNMENT:].fill(0)
            self._host_arrays = {name: p.view(whole, offsets[name]) for name, p in planes.items()}
            if pin:
                resources.callback(pin(whole.ctypes.data, whole.nbytes))
            undo.pop_all()
            self._resources = resources.pop_all()

    def begin_frame(self) -> dict[str, Any]:
        """Return the arrays to compute the next frame into: CuPy's with a device, else NumPy's."""
        if self.device_buffer is None:
            return dict(self._host_arrays)
        self.device_buffer.downloaded_names = frozenset()
        return dict(self.device_buffer.arrays)

    def is_on_host(self, names: Iterable[str]) -> bool:
        return self.device_buffer is None or self.device_buffer.downloaded_names.issuperset(names)

    def read_planes(self, names: Collection[str]) -> dict[str, NDArray[Any]]:
        """Return these planes of a finished frame in host memory. This can wait for a download."""
        if self.device_buffer and not self.is_on_host(names):
            self.device_buffer.download_planes(names, self._host_arrays)
        return {name: self._host_arrays[name] for name in names}

    def retire(self) -> None:
        # The segment goes first: a subscriber checks it after each copy from the GPU's memory.
        self.segment.retire()
        self._resources.close()


class Claim:
    """Keeps a buffer out of the pool for as long as anything refers to it."""

    def __init__(self, buffer: Buffer, give_back: Callable[[Buffer], None]) -> None:
        self.buffer = buffer
        self._give_back = give_back

    def __del__(self) -> None:
        self._give_back(self.buffer)


class Pool:
    """Making a buffer takes longer than a frame lasts, so a thread makes them ahead of need."""

    def __init__(
        self, layout: Layout, pin: Pin | None, device: CudaDevice | None, initial_buffer_count: int
    ) -> None:
        self.layout, self._pin, self.device = layout, pin, device
        self._changed = threading.Condition()
        self._all: set[Buffer] = set()
        self._made: Counter[Layout] = Counter()
        self._free: list[Buffer] = []
        self._spent: list[Buffer] = []
        self._window = 0
        self._closed = False
        self.failure: Exception | None = None
        self.allocation_error: str | None = None
        """Why the last buffer could not be made ahead of need. The run goes on without it."""
        self._retry_at = -math.inf
        self._thread = threading.Thread(target=self._run, name="malus-buffers", daemon=True)
        try:
            for _ in range(initial_buffer_count):
                self._free.append(self._make(layout))
        except BaseException:
            self._retire_all()
            raise
        self._thread.start()

    def take(self) -> Claim:
        with self._changed:
            buffer = self._free.pop() if self._free else None
            self._wake_if_needed()
        return Claim(buffer or self._make(self.layout), self._give_back)

    def poll_free_buffer(self) -> bool:
        """Return whether `take` would allocate nothing, and retry a failed allocation when due."""
        with self._changed:
            self._wake_if_needed()
            return bool(self._free)

    def switch(self, layout: Layout) -> None:
        """Hand out buffers of another layout, once they are made. The old go as they come back."""
        made: list[Buffer] = []
        try:
            while len(made) < self._wanted(layout):
                made.append(self._make(layout))
            with self._changed:
                self.layout, self._free, made = layout, made, self._free
        finally:
            for buffer in made:
                self._give_back(buffer)

    def expect(self, window: int) -> None:
        """Be ready for a full queue and `window` frames on their way; 0 is for no queue."""
        with self._changed:
            self._window, self.allocation_error, self._retry_at = window, None, -math.inf
            self._wake_if_needed()

    @property
    def ready(self) -> bool:
        """Whether the expected buffers have been made."""
        with self._changed:
            return self._made[self.layout] >= self._wanted(self.layout)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()
        self._retire_all()

    def _wanted(self, layout: Layout) -> int:
        return BASE_BUFFERS + (self._window and layout.capacity + self._window)

    def _make(self, layout: Layout) -> Buffer:
        buffer = Buffer(layout, self._pin, self.device)
        with self._changed:
            self._all.add(buffer)
            self._made[layout] += 1
        return buffer

    def _give_back(self, buffer: Buffer) -> None:
        with self._changed:
            if not self._closed:
                current = buffer.reusable and buffer.layout is self.layout
                (self._free if current else self._spent).append(buffer)
                self._wake_if_needed()

    def _retire_all(self) -> None:
        self._free.clear()
        self._spent.clear()
        while self._all:
            self._all.pop().retire()

    def _has_work(self) -> bool:
        enough = self.ready and len(self._free) >= SPARE_BUFFERS
        needs_buffer = not enough and time.monotonic() >= self._retry_at
        return self._closed or bool(self._spent) or needs_buffer or self._has_surplus()

    def _has_surplus(self) -> bool:
        return len(self._free) > self._wanted(self.layout)

    def _wake_if_needed(self) -> None:
        if self._has_work():
            self._changed.notify()

    def _run(self) -> None:
        try:
            while self._tend():
                pass
        except Exception as error:
            self.failure = error

    def _tend(self) -> bool:
        with self._changed:
            self._changed.wait_for(self._has_work)
            if self._closed:
                return False
            if self._has_surplus():
                self._spent.append(self._free.pop(0))
            spent = self._spent.pop() if self._spent else None
            if spent:
                self._all.remove(spent)
                self._made -= Counter([spent.layout])
        if spent:
            spent.retire()
        else:
            self._add_spare_buffer()
        return True

    def _add_spare_buffer(self) -> None:
        try:
            buffer = self._make(self.layout)
        except MalusError as error:  # A model may have filled the GPU since the run began.
            with self._changed:
                self.allocation_error = str(error)
                self._retry_at = time.monotonic() + _ALLOCATION_RETRY_S
        else:
            self._give_back(buffer)
