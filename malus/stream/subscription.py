"""What a subscriber asks for: which outputs, which of their pixels, and how often."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, Self

from malus.errors import InputError, unknown
from malus.stream import wire

Transport = Literal["cuda", "shared", "tcp"]
"""How pixels reach a subscriber: CUDA IPC, shared host memory, or the socket."""

_MAX_COORDINATE = 2**31 - 1


class Region(NamedTuple):
    """In pixels of an array's last two axes, from its top left corner."""

    x: int
    y: int
    width: int
    height: int


@dataclass(frozen=True)
class Subscription:
    """The fields of a `subscribe` request. `create` documents them."""

    outputs: list[str] | None = None
    every_frame: bool = False
    region: Region | None = None
    step: int = 1
    max_fps: float | None = None
    checksums: bool = False

    @classmethod
    def create(
        cls,
        outputs: Iterable[str] | None,
        every_frame: bool,
        region: Any = None,
        step: Any = 1,
        max_fps: Any = None,
        checksums: bool = False,
    ) -> Self:
        """Validate the arguments of `Subscriber`, or raise an InputError that names the bad one.

        `checksums` asks for those of the publisher's maps, beside raw frames.
        """
        if not _is_integer(step, minimum=1):
            raise InputError(f"step must be a positive integer, not {step!r:.60}")
        if max_fps is not None:
            is_number = isinstance(max_fps, Real) and not isinstance(max_fps, bool)
            if not (is_number and 0 < max_fps <= sys.float_info.max):
                raise InputError(f"max_fps must be None or a positive number, not {max_fps!r:.60}")
            if every_frame:
                raise InputError(f"max_fps={max_fps} skips frames, so it excludes every_frame=True")
        return cls(
            parse_output_names(outputs),
            bool(every_frame),
            None if region is None else _parse_region(region),
            int(step),
            None if max_fps is None else float(max_fps),
            checksums,
        )

    @classmethod
    def from_request(cls, request: wire.Header) -> Self:
        names = None if request.get("outputs") is None else wire.get_list(request, "outputs", str)
        return cls.create(
            names,
            wire.get(request, "every_frame", bool),
            request.get("region"),
            request.get("step", 1),
            request.get("max_fps"),
            request.get("checksums") is True,
        )

    @property
    def includes_raw(self) -> bool:
        return wire.RAW in (self.outputs or ())

    @property
    def selects_pixels(self) -> bool:
        return self.region is not None or self.step != 1

    @property
    def required_features(self) -> list[str]:
        """Those that the publisher must announce: an older one ignores unknown keys."""
        is_used = {
            "region": self.region is not None,
            "step": self.step != 1,
            "max_fps": self.max_fps is not None,
            "raw": self.includes_raw,
        }
        return [feature for feature, used in is_used.items() if used]

    @property
    def pixel_index(self) -> tuple[Any, ...]:
        """The NumPy index of the selected pixels."""
        if not self.selects_pixels:
            return (...,)
        x, y, width, height = self.region or (0, 0, _MAX_COORDINATE, _MAX_COORDINATE)
        return ..., slice(y, y + height, self.step), slice(x, x + width, self.step)

    def select_planes(
        self, planes: Mapping[str, wire.Plane], raw_plane: wire.Plane | None
    ) -> dict[str, wire.Plane]:
        """Return the planes that the subscriber receives, from those that the publisher has."""
        available = {**planes, wire.RAW: raw_plane} if raw_plane else planes
        for name in self.outputs or ():
            if name not in available:
                problem = unknown("output", name[:100], available)
                raise InputError(f"{problem}; or add it to the pipeline's outputs")
        return {name: self._crop_plane(name, available[name]) for name in self.outputs or planes}

    def _crop_plane(self, name: str, plane: wire.Plane) -> wire.Plane:
        if not self.selects_pixels:
            return plane
        if len(plane.shape) < 2:
            raise InputError(f"region and step need an image, but {name} has shape {plane.shape}")
        *leading_axes, full_height, full_width = plane.shape
        x, y, width, height = self.region or (0, 0, full_width, full_height)
        if x + width > full_width or y + height > full_height:
            raise InputError(
                f"region (x={x}, y={y}, width={width}, height={height}) does not lie inside "
                f"{name}, which has width={full_width} and height={full_height}"
            )
        return replace(
            plane, shape=(*leading_axes, -(-height // self.step), -(-width // self.step))
        )


def parse_output_names(outputs: Iterable[str] | None) -> list[str] | None:
    """Return one name or several as a list without repeats. None stands for all."""
    if outputs is None:
        return None
    is_collection = isinstance(outputs, Iterable) and not isinstance(outputs, str)
    names: list[Any] = list(outputs) if is_collection else [outputs]
    if not names:
        raise InputError("outputs is empty. Name at least one, or pass None for all.")
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"outputs must be names, not {names!r:.60}")
    return list(dict.fromkeys(names))


def _is_integer(value: Any, minimum: int) -> bool:
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    return is_integer and minimum <= int(value) <= _MAX_COORDINATE


def _parse_region(region: Any) -> Region:
    is_sequence = isinstance(region, tuple | list) or getattr(region, "ndim", None) == 1
    if not (is_sequence and len(region) == 4 and all(map(_is_integer, region, (0, 0, 1, 1)))):
        raise InputError(
            "region must be four integers (x, y, width, height), with x and y from 0 and a "
            f"positive size, not {region!r:.60}"
        )
    return Region(*map(int, region))
