"""Binds a sequence of GPU launches once, and replays it on other arrays of the same layout.

Checking and describing a call's arrays takes Python longer than most kernels run. Unlike the
capture of a CUDA graph, recording does not forbid other threads to synchronise the device.
"""

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

Enqueue = Callable[[Sequence[Any]], None]
"""Launches one kernel on the current stream, given its arguments."""


class _RecordedLaunch(NamedTuple):
    enqueue: Enqueue
    arguments: Sequence[Any]
    address_indices: Sequence[int]
    arrays: Sequence[Any]


class _Relocation(NamedTuple):
    argument_index: int
    array_index: int
    byte_offset: int


class _BoundLaunch(NamedTuple):
    enqueue: Enqueue
    arguments: list[Any]
    relocations: list[_Relocation]
    retained_arrays: list[Any]
    """The constants and temporaries whose addresses are among the arguments."""


_recording: ContextVar[list[_RecordedLaunch | None] | None] = ContextVar("recording", default=None)


def run_launch(
    enqueue: Enqueue,
    arguments: Sequence[Any],
    address_indices: Sequence[int],
    arrays: Sequence[Any],
) -> None:
    """Call `enqueue(arguments)`, and add it to the recording under way, if any.

    `address_indices` lists the arguments that are addresses. Those point into `arrays`.
    """
    enqueue(arguments)
    if (recording := _recording.get()) is not None:
        recording.append(_RecordedLaunch(enqueue, arguments, address_indices, arrays))


def prevent_replay() -> None:
    """Mark the work under way as one that a replay of its launches would not repeat."""
    if (recording := _recording.get()) is not None:
        recording.append(None)


def get_address_range(array: Any) -> range:
    """Return the addresses from a device array's first byte to its last."""
    spans = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    start = array.data.ptr + sum(span for span in spans if span < 0)
    return range(start, start + sum(map(abs, spans)) + array.itemsize)


class LaunchReplayer:
    """Holds the launches of the latest work. Use it from one thread, on one stream."""

    def __init__(self) -> None:
        self._key: object = None
        self._launches: list[_BoundLaunch] | None = None

    def run_work(self, work: Callable[[], None], key: Hashable, arrays: Sequence[Any]) -> None:
        """Call `work`, or replay its launches if `key` and the layouts of `arrays` are unchanged.

        Args:
            work: Does its device work through `run_launch`, or else calls `prevent_replay`.
            key: Everything other than `arrays` that the launches depend on.
            arrays: The device arrays that may be others at each call. They do not overlap.
        """
        full_key = key, [(array.shape, array.strides, array.dtype) for array in arrays]
        if full_key == self._key and self._launches is not None:
            addresses = [array.data.ptr for array in arrays]
            for enqueue, arguments, relocations, _ in self._launches:
                for argument_index, array_index, byte_offset in relocations:
                    arguments[argument_index] = addresses[array_index] + byte_offset
                enqueue(arguments)
            return
        self._launches = None
        recording: list[_RecordedLaunch | None] = []
        token = _recording.set(recording)
        try:
            work()
        finally:
            _recording.reset(token)
        self._key, self._launches = full_key, _bind_launches(recording, arrays)


def _bind_launches(
    recording: Sequence[_RecordedLaunch | None], arrays: Sequence[Any]
) -> list[_BoundLaunch] | None:
    """Return the launches with their addresses relative to `arrays`, or None if they won't do."""
    ranges, launches = [get_address_range(array) for array in arrays], []
    for launch in recording:
        if launch is None:
            return None
        relocations = [
            _Relocation(argument_index, array_index, address - arrays[array_index].data.ptr)
            for argument_index in launch.address_indices
            for array_index, addresses in enumerate(ranges)
            if (address := launch.arguments[argument_index]) in addresses
        ]
        retained = [a for a in launch.arrays if not any(a.data.ptr in each for each in ranges)]
        launches.append(_BoundLaunch(launch.enqueue, list(launch.arguments), relocations, retained))
    # An array that no launch uses was converted or copied by CuPy, which was not recorded.
    used_indices = {each.array_index for launch in launches for each in launch.relocations}
    return launches if len(used_indices) == len(arrays) else None
