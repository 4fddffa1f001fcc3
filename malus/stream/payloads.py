"""A published frame, and the work that makes it ready to send to one subscriber."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from malus.stream import wire
from malus.stream.pool import Claim, Layout
from malus.stream.raw import RawData, compute_checksum
from malus.stream.subscription import Subscription, Transport


@dataclass(frozen=True)
class Item:
    """A published frame. Its buffer is not written again while this exists."""

    sequence: int
    header: wire.Header
    claim: Claim
    raw: RawData | None = None

    @property
    def layout(self) -> Layout:
        return self.claim.buffer.layout


class Payload(NamedTuple):
    """A `frame` message. Only the transport "tcp" has `arrays`; the others lease the buffer."""

    item: Item
    transport: Transport
    header: wire.Header
    arrays: list[NDArray[Any]]


class Selection:
    """A subscription's part of the frames of one layout."""

    def __init__(
        self, subscription: Subscription, layout: Layout, raw_plane: wire.Plane | None
    ) -> None:
        self.layout, self._subscription = layout, subscription
        self.planes = subscription.select_planes(layout.planes, raw_plane)
        self.arrays_field = wire.write_planes(self.planes)
        self.nbytes = sum(plane.nbytes for plane in self.planes.values())
        self._map_names = [name for name in self.planes if name in layout.planes]
        self.location_fields = self._locate_pixels()
        """`offsets` in the buffer, and `strides` if the pixels are not all of them."""

    def is_ready(self, item: Item, transport: Transport) -> bool:
        """Return whether `prepare_payload` has nothing to download or to copy."""
        if transport == "tcp" and self._subscription.selects_pixels:
            return False
        return transport == "cuda" or item.claim.buffer.is_on_host(self._map_names)

    def prepare_payload(self, item: Item, transport: Transport, checksums: bool = False) -> Payload:
        """Download, pick and check what the message needs. Any thread may call this."""
        buffer, header = item.claim.buffer, {**item.header, "arrays": self.arrays_field}
        sources = {} if transport == "cuda" else buffer.read_planes(self._map_names)
        if item.raw and self._subscription.includes_raw:
            sources[wire.RAW], header["raw_levels"] = item.raw.array, item.raw.levels
        if checksums:
            maps = buffer.read_planes(self.layout.planes)
            header["checksums"] = {name: compute_checksum(array) for name, array in maps.items()}
        arrays = [sources[name] for name in self.planes] if transport == "tcp" else []
        if self._subscription.selects_pixels:
            index = self._subscription.pixel_index
            arrays = [np.ascontiguousarray(array[index]) for array in arrays]
        return Payload(item, transport, header, arrays)

    def _locate_pixels(self) -> wire.Header:
        offsets = [self.layout.offsets[name] for name in self._map_names]
        if not self._subscription.selects_pixels:
            return {"offsets": offsets}
        (x, y, *_), step = self._subscription.region or (0, 0, 0, 0), self._subscription.step
        all_strides = []
        for index, name in enumerate(self._map_names):
            *leading_strides, row_stride, column_stride = self.layout.planes[name].strides
            height, width = self.layout.planes[name].shape[-2:]
            offsets[index] += y * row_stride + x * column_stride
            all_strides.append(
                [*leading_strides, row_stride * min(step, height), column_stride * min(step, width)]
            )
        return {"offsets": offsets, "strides": all_strides}
