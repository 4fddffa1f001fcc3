"""A received frame, and how its arrays stay intact while a program holds them."""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from malus.errors import unknown
from malus.stream import wire

Arrays = dict[str, NDArray[Any]]


class Frame(Mapping[str, NDArray[Any]]):
    """Arrays by output name: read-only NumPy arrays, or CuPy arrays that no other frame shares.

    The fields of `header` are attributes too.
    """

    run: str
    sequence: int
    sent_ns: int
    frame_id: int
    arrival_ns: int
    camera_timestamp_ns: int | None
    exposure_us: float | None
    gain_db: float | None
    calibration: str | None
    calibrated: bool
    dark_applied: bool
    saturated: int
    dropped: Mapping[str, int]
    lost_total: int
    settings: Mapping[str, str | float | bool]

    def __init__(self, arrays: Arrays, header: wire.Header, skipped: int, lost: int) -> None:
        vars(self).update({key: header[key] for key in Frame.__annotations__})
        self._arrays = arrays
        self.header = header
        self.skipped = skipped
        """How many frames were published between the previous one received and this one."""
        self.lost = lost
        """How many frames were lost before the publisher in that same interval."""

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self._arrays:
            raise KeyError(unknown("output", name, self._arrays))
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return f"<Frame {self.sequence}: {', '.join(self)}>"


def watch_storage(
    storage: Any, callback: Callable[[Any], None], argument: Any
) -> NDArray[np.uint8]:
    """An array over `storage`, with a callback for when it and every view of it are gone."""
    whole = np.frombuffer(storage, np.uint8)  # NumPy makes this the base of all its views.
    weakref.finalize(whole, callback, argument).atexit = False
    return whole


def make_read_only(array: NDArray[Any]) -> NDArray[Any]:
    array.flags.writeable = False
    return array


class Recycler:
    """Memory for large planes, used again once the last view of it dies: new pages are slow."""

    def __init__(self) -> None:
        self._spare: defaultdict[str, deque[memoryview]] = defaultdict(lambda: deque(maxlen=2))
        # Freeing one large, untouched block raises glibc's threshold for giving memory back.
        # At its default, ZeroMQ's buffers get new pages for every frame.
        np.empty(3 * wire.MAX_PART_BYTES, np.uint8)

    def empty(self, name: str, plane: wire.Plane) -> NDArray[Any]:
        spare = self._spare[name]
        if not spare:
            spare.append(np.empty(plane.nbytes, np.uint8).data)
        storage = spare.pop()
        return plane.view(watch_storage(storage, spare.append, storage))


class Assembly:
    """The arrays of a frame that comes over TCP. They are complete once `gaps` is empty."""

    def __init__(
        self, planes: Mapping[str, wire.Plane], buffers: Sequence[Any], recycler: Recycler
    ) -> None:
        if len(buffers) != len(planes) or any(
            len(buffer) != plane.nbytes and (len(buffer) or plane.nbytes <= wire.PIECE_BYTES)
            for plane, buffer in zip(planes.values(), buffers, strict=True)
        ):
            raise wire.malformed("the buffers don't match the arrays in the header")
        self.arrays: Arrays = {}
        self.gaps: deque[NDArray[np.uint8]] = deque()
        for (name, plane), buffer in zip(planes.items(), buffers, strict=True):
            if len(buffer):
                array = plane.view(buffer)
                array = array if array.flags.aligned else array.copy()
            else:
                array = recycler.empty(name, plane)
                self.gaps += wire.pieces(array)
            self.arrays[name] = make_read_only(array)

    def add(self, buffers: Sequence[Any]) -> None:
        wire.copy_piece(buffers, self.gaps.popleft())
