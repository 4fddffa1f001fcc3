"""Copying frames out of a producer's buffers, none of which leaves this module."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from malus.acquisition.genicam.configure import State
from malus.acquisition.genicam.features import Features
from malus.acquisition.genicam.library import gentl, harvesters, optional
from malus.errors import DeviceError

BUFFERS = 8
_FETCH_TIMEOUT_S = 0.001  # harvesters holds the GIL for this long. With 0 it never returns.

_TYPES = gentl.PAYLOADTYPE_INFO_IDS
_IMAGES = (_TYPES.PAYLOAD_TYPE_IMAGE, _TYPES.PAYLOAD_TYPE_CHUNK_DATA)


@dataclass(frozen=True)
class Frame:
    """What came with the pixels."""

    camera_id: int | None
    timestamp_ns: int | None
    chunks: dict[str, int | None]


class _Callback(harvesters.Callback):  # type: ignore[misc]
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def emit(self, context: object = None) -> None:
        self._action()


class Stream:
    def __init__(self, acquirer: Any) -> None:
        self.features = Features(acquirer.remote_device.node_map)
        self._acquirer = acquirer
        if len(acquirer.data_streams) != 1:
            raise DeviceError(f"Malus reads one stream, and this has {len(acquirer.data_streams)}")
        self._stream = acquirer.data_streams[0].module
        self._incomplete, self._waiting = False, 0
        # Without the callback, such a frame looks like a time-out.
        acquirer.add_callback(acquirer.Events.INCOMPLETE_BUFFER, _Callback(self._note_incomplete))
        # This comes between the camera's last frame and the flush.
        flushing = acquirer.Events.RETURN_ALL_BORROWED_BUFFERS
        acquirer.add_callback(flushing, _Callback(self._note_waiting))
        acquirer.num_buffers = max(BUFFERS, acquirer.min_num_buffers)
        self._ticks_per_s = optional(lambda: acquirer.device.timestamp_frequency, 0)

    def start(self) -> None:
        self._acquirer.start()

    def stop(self) -> int:
        """Returns how many frames were waiting, and are thrown away."""
        self._waiting = 0
        self._note_waiting()  # A producer may forget them as it stops.
        self._acquirer.stop()
        return self._waiting

    def take(self, into: NDArray[Any], state: State) -> Frame | str | None:
        """Copy a waiting frame, or say why it is lost. None at once if none is waiting."""
        if not optional(lambda: self._stream.num_awaiting_delivery, 1):
            return None
        self._incomplete = False
        buffer = self._acquirer.try_fetch(timeout=_FETCH_TIMEOUT_S, is_raw=True)
        if buffer is None:
            return "incomplete" if self._incomplete else None
        try:
            _check(buffer, state)
            if not _copy(buffer, into):
                return "short"
            return Frame(
                optional(lambda: buffer.frame_id, None),
                self._timestamp_ns(buffer),
                self._chunks(buffer, state.chunks),
            )
        finally:
            self._stream.queue_buffer(buffer)

    def _note_incomplete(self) -> None:
        self._incomplete = True

    def _note_waiting(self) -> None:
        self._waiting = max(self._waiting, optional(lambda: self._stream.num_awaiting_delivery, 0))

    def _timestamp_ns(self, buffer: Any) -> int | None:
        nanoseconds: int | None = optional(lambda: buffer.timestamp_ns, None)
        if nanoseconds is None and self._ticks_per_s:
            return optional(lambda: buffer.timestamp * 10**9 // self._ticks_per_s, None)
        return nanoseconds

    def _chunks(self, buffer: Any, names: dict[str, str]) -> dict[str, int | None]:
        # For a buffer without chunks, harvesters would show those of the one before.
        if not names or not optional(
            buffer.is_containing_chunk_data, optional(lambda: buffer.num_chunks, 0)
        ):
            return {}
        return {field: self.features.get(name) for field, name in names.items()}


def _check(buffer: Any, state: State) -> None:
    if (kind := optional(lambda: buffer.payload_type, _IMAGES[0])) not in _IMAGES:
        raise DeviceError(
            f"it sends GenTL payload type {kind}. Set it to send single, plain images."
        )
    code = optional(lambda: buffer.pixel_format, 0) & 0xFFFFFFFF
    mask = 0xFFFFFFFF if code >> 16 else 0xFFFF  # GenTL also allows a PFNC code's lower half.
    if code and state.codes and code not in {known & mask for known in state.codes}:
        raise DeviceError(
            f"it is set to {state.format.name} but sends pixel format {code:#010x}. "
            "Choose another `pixel_format`, or switch off any conversion in the producer."
        )
    expected = state.region.width, state.region.height
    size = optional(lambda: (buffer.width, buffer.height), expected)
    if all(size) and size != expected:
        raise DeviceError(
            f"it is set to {expected[0]}x{expected[1]} pixels but sends {size[0]}x{size[1]}"
        )


def _copy(buffer: Any, into: NDArray[Any]) -> bool:
    """Copy the rows without their padding. False if they are not all there."""
    height, row_bytes = len(into), into.shape[1] * into.itemsize
    start = optional(lambda: buffer.image_offset, 0)
    stride = row_bytes + optional(lambda: buffer.padding_x, 0)
    memory = buffer.raw_buffer
    filled = min(len(memory), optional(lambda: buffer.size_filled, len(memory)))
    rows = optional(lambda: buffer.delivered_image_height, 0) or height
    if rows < height or filled < start + (height - 1) * stride + row_bytes:
        return False
    big = (
        optional(lambda: buffer.pixel_endianness, 0)
        == gentl.PIXELENDIANNESS_IDS.PIXELENDIANNESS_BIG
    )
    dtype = into.dtype.newbyteorder(">" if big else "<")
    np.copyto(into, np.ndarray(into.shape, dtype, memory, start, (stride, into.itemsize)))
    return True
