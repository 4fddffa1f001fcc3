"""Raw frames on the wire, and the setup that a subscriber needs to compute their maps."""

import zlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from malus.errors import StreamError
from malus.stream import wire

_CHECKSUM_BLOCK_LENGTH = 2**16


class ProcessingSetup(NamedTuple):
    """What decides the maps of a run, apart from each frame's header."""

    settings: wire.Header
    arrays: Mapping[str, NDArray[Any]]
    """C-contiguous and little-endian."""


@dataclass(frozen=True)
class RawOffer:
    """What a publisher has for subscribers that name the output `raw`."""

    plane: wire.Plane | None = None
    setup: ProcessingSetup | None = None
    is_packed: bool = False
    refusal: str = "this publisher has no raw frames"
    """Why `plane` or `setup` is None."""

    def read_setup_piece(self, request: wire.Header) -> tuple[wire.Header, list[Any]]:
        """Return the header and the buffers of the answer to a `setup` request."""
        if self.setup is None:
            raise StreamError(self.refusal)
        index = wire.get(request, "piece", int)
        if index == 0:
            planes = {name: wire.Plane(a.shape, a.dtype) for name, a in self.setup.arrays.items()}
            arrays = wire.write_planes(planes)
            return {"piece": 0, "settings": self.setup.settings, "arrays": arrays}, []
        pieces = _list_pieces(self.setup.arrays)
        if not 1 <= index <= len(pieces):
            raise wire.malformed(f"'piece' must be from 0 to {len(pieces)}")
        return {"piece": index}, [pieces[index - 1]]


class RawData(NamedTuple):
    """The raw frames of one published frame. `array` must not be written again."""

    array: NDArray[Any]
    levels: list[wire.Header]
    """The dark and saturation levels of each raw frame."""
    processing_state: Hashable
    """A subscriber gets checksums with its first frame, and whenever this changes."""


class SetupDownload:
    """Collects a ProcessingSetup from the answers to `setup` requests."""

    def __init__(self) -> None:
        self.next_piece = 0
        self._setup = ProcessingSetup({}, {})
        self._pieces: list[NDArray[np.uint8]] = []

    def add_piece(self, header: wire.Header, buffers: list[Any]) -> ProcessingSetup | None:
        """Store the answer for `next_piece`. Return the setup once it is complete."""
        if self.next_piece == 0:
            planes = wire.read_planes(header)
            arrays = {name: np.empty(plane.shape, plane.dtype) for name, plane in planes.items()}
            self._setup = ProcessingSetup(wire.get(header, "settings", dict), arrays)
            self._pieces = _list_pieces(arrays)
        else:
            wire.copy_piece(buffers, self._pieces[self.next_piece - 1])
        self.next_piece += 1
        return self._setup if self.next_piece > len(self._pieces) else None


def compute_checksum(array: NDArray[Any]) -> int:
    """Return the CRC-32 of a contiguous map, with every NaN as 0x7fc00000.

    Processors differ in the sign and the payload of the NaN that an operation gives.
    """
    values, checksum = array.reshape(-1), 0
    for start in range(0, len(values), _CHECKSUM_BLOCK_LENGTH):
        block = values[start : start + _CHECKSUM_BLOCK_LENGTH]
        if block.dtype.kind == "f":
            block = np.where(np.isnan(block), np.float32("nan"), block)
        checksum = zlib.crc32(block.data, checksum)
    return checksum


def _list_pieces(arrays: Mapping[str, NDArray[Any]]) -> list[NDArray[np.uint8]]:
    return [piece for array in arrays.values() for piece in wire.pieces(array)]
