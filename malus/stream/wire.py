"""The messages of docs/protocol.md: a kind, a CBOR header, and raw buffers.

Every reader here takes bytes from another program, and raises only StreamError.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn

import cbor2
import numpy as np
from numpy.typing import DTypeLike, NDArray

from malus.errors import DeviceError, FileError, InputError, StreamError

VERSION = 1
MAX_REQUEST_BYTES = 16 * 2**10
MAX_HEADER_BYTES = 256 * 2**10
MAX_PART_BYTES = 8 * 2**20
"""A frame up to this size goes whole, and the subscriber keeps ZeroMQ's buffers with no copy."""
PIECE_BYTES = 2**20
"""A larger frame's planes go in pieces, which pass through cache rather than fresh pages."""
MAX_FRAME_BYTES = 4 * 2**30
MAX_DEPTH = 16
MAX_DIMENSIONS = 8
MAX_HELD = 3
"""How many frames in shared memory a subscriber may keep while it asks for more."""
MAX_TEXT = 1000
FAILURES = {"input": InputError, "device": DeviceError, "file": FileError}
"""By the `cause` of a `failed` message."""
CONTROL_DISABLED = "control is turned off. Set stream.control to true in the pipeline's config."

RAW = "raw"
"""The name under which a subscriber can ask for raw frames."""
MAP_DTYPES = (np.dtype("<f4"), np.dtype("?"))
"""Those of outputs. Only a client that asks for raw frames is sent any other."""

_DTYPES = {np.dtype(code).name: np.dtype(f"<{code}") for code in "?BHIQbhiqefd"}

Header = dict[str, Any]


@dataclass(frozen=True)
class Plane:
    """One output of a stream. `limits` and `colormap` are hints for display."""

    shape: tuple[int, ...]
    dtype: DTypeLike
    unit: str = ""
    limits: tuple[float, float] | None = None
    colormap: str = ""
    nbytes: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        shape, dtype = tuple(map(int, self.shape)), np.dtype(self.dtype)
        if dtype not in _DTYPES.values():
            raise InputError(f"a stream carries little-endian real numbers, not {dtype}")
        if not 1 <= len(shape) <= MAX_DIMENSIONS or min(shape) < 1:
            raise InputError(f"an array needs 1 to {MAX_DIMENSIONS} axes, none of them empty")
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "nbytes", math.prod(shape) * dtype.itemsize)

    @cached_property
    def strides(self) -> tuple[int, ...]:
        """In bytes, for C order."""
        itemsize = np.dtype(self.dtype).itemsize
        return tuple(itemsize * math.prod(self.shape[i + 1 :]) for i in range(len(self.shape)))

    def view(
        self, memory: Any, offset: int = 0, strides: tuple[int, ...] | None = None
    ) -> NDArray[Any]:
        """This plane as it lies in `memory`, which the array keeps alive."""
        return np.ndarray(self.shape, self.dtype, memory, offset, strides)


@dataclass(frozen=True, kw_only=True)
class FrameInfo:
    """What the pipeline knows about one frame."""

    frame_id: int
    """The source's own count, which rises through lost frames too."""
    arrival_ns: int
    """`time.time_ns()` when the frame arrived from the camera."""
    camera_timestamp_ns: int | None = None
    exposure_us: float | None = None
    gain_db: float | None = None
    calibration: str | None = None
    """The hash of the calibration in force."""
    calibrated: bool = False
    dark_applied: bool = False
    saturated: int = 0
    """The number of clipped pixels."""
    dropped: Mapping[str, int] = field(default_factory=dict)
    """The frames lost before the publisher since the run began, by cause."""
    lost_total: int | None = None
    """How many of those were taken before this one. By default all of `dropped`."""
    settings: Mapping[str, str | float | bool] = field(default_factory=dict)


_NULL = type(None)
_FRAME_FIELDS: dict[str, tuple[type, ...]] = {
    "run": (str,),
    "sequence": (int,),
    "sent_ns": (int,),
    "frame_id": (int,),
    "arrival_ns": (int,),
    "camera_timestamp_ns": (int, _NULL),
    "exposure_us": (float, int, _NULL),
    "gain_db": (float, int, _NULL),
    "calibration": (str, _NULL),
    "calibrated": (bool,),
    "dark_applied": (bool,),
    "saturated": (int,),
    "dropped": (dict,),
    "settings": (dict,),
    "arrays": (list,),
}


def pieces(array: NDArray[Any]) -> list[NDArray[np.uint8]]:
    """Views of a contiguous array, as it is cut up for a subscriber."""
    flat = array.reshape(-1).view(np.uint8)
    return [flat[start : start + PIECE_BYTES] for start in range(0, len(flat), PIECE_BYTES)]


def copy_piece(buffers: Sequence[Any], target: NDArray[np.uint8]) -> None:
    """Copy the one buffer of a message into `target`, which is one of `pieces`."""
    if [len(buffer) for buffer in buffers] != [len(target)]:
        raise malformed("a piece has the wrong size")
    target[:] = np.frombuffer(buffers[0], np.uint8)


def _encode_other(encoder: cbor2.CBOREncoder, value: object) -> None:
    if not isinstance(value, np.generic | np.ndarray):
        raise InputError(f"a {type(value).__name__} can't be sent in a header")
    encoder.encode(value.tolist())


def encode(kind: str, header: Mapping[str, Any]) -> list[Any]:
    """The first two parts of a message."""
    return [kind.encode(), cbor2.dumps({"version": VERSION, **header}, default=_encode_other)]


class _NoTags(dict[int, Any]):
    """Tags would have the decoder compile patterns, parse mail and build huge numbers."""

    def __getitem__(self, tag: int) -> NoReturn:
        raise StreamError("CBOR tags are not allowed")


def decode(parts: Sequence[Any], max_bytes: int = MAX_HEADER_BYTES) -> tuple[str, Header]:
    """The kind and header of a message."""
    if len(parts) < 2 or len(parts[0]) > 32 or len(parts[1]) > max_bytes:
        raise malformed(f"expected a kind and a header of at most {max_bytes} bytes")
    try:
        kind = bytes(parts[0]).decode("ascii")
        header = cbor2.loads(
            bytes(parts[1]),
            semantic_decoders=_NoTags(),
            max_depth=MAX_DEPTH,
            strict_hashable_types=True,
        )
    except (cbor2.CBORError, ValueError) as error:
        raise malformed(str(error)) from None
    if type(header) is not dict:
        raise malformed("the header is not a map")
    if (version := get(header, "version", int)) != VERSION:
        raise StreamError(
            f"got stream format {version}, but this Malus speaks format {VERSION}. "
            "Install the same version at both ends."
        )
    return kind, header


def malformed(why: str) -> StreamError:
    return StreamError(f"malformed message: {why}")


def get[T](header: Header, key: str, kind: type[T]) -> T:
    """A field that must be there with exactly this type."""
    value = header.get(key)
    if type(value) is not kind:
        raise malformed(f"{key!r} must be of type {kind.__name__}")
    return value


def get_text(header: Header, key: str) -> str:
    """Another program's words, made safe to print."""
    return "".join(c if c.isprintable() else " " for c in get(header, key, str)[:MAX_TEXT])


def get_list[T](header: Header, key: str, kind: type[T]) -> list[T]:
    values = get(header, key, list)
    if any(type(value) is not kind for value in values):
        raise malformed(f"{key!r} must be a list of {kind.__name__}")
    return values


def check_frame(header: Header, arrays: list[Header]) -> None:
    """Refuse a frame's header unless it is complete and announces exactly `arrays`."""
    for key, kinds in _FRAME_FIELDS.items():
        if type(header.get(key, ...)) not in kinds:
            raise malformed(f"{key!r} must be of type {kinds[0].__name__}")
    if header["arrays"] != arrays:
        raise malformed("the arrays are not those that were subscribed to")
    if header.get("lost_total") is None:  # Publishers of release 0.1.0 send none.
        header["lost_total"] = sum(get(header["dropped"], key, int) for key in header["dropped"])
    get(header, "lost_total", int)


def write_planes(planes: Mapping[str, Plane]) -> list[Header]:
    """The `arrays` field of a header."""
    return [
        {
            "name": name,
            "dtype": np.dtype(plane.dtype).name,
            "shape": list(plane.shape),
            "unit": plane.unit,
            "limits": None if plane.limits is None else [float(x) for x in plane.limits],
            "colormap": plane.colormap,
        }
        for name, plane in planes.items()
    ]


def read_planes(header: Header) -> dict[str, Plane]:
    planes = {get(a, "name", str): _read_plane(a) for a in get_list(header, "arrays", dict)}
    if sum(plane.nbytes for plane in planes.values()) > MAX_FRAME_BYTES:
        raise malformed(f"a frame is larger than {MAX_FRAME_BYTES} bytes")
    return planes


def _read_plane(array: Header) -> Plane:
    shape, dtype = get_list(array, "shape", int), get(array, "dtype", str)
    unit, colormap = get(array, "unit", str), get(array, "colormap", str)
    try:
        limits = None
        if array.get("limits") is not None:
            low, high = get_list(array, "limits", float)
            limits = low, high
        return Plane(tuple(shape), _DTYPES[dtype], unit, limits, colormap)
    except (KeyError, ValueError):
        raise malformed("an array has a bad dtype, shape or limits") from None
