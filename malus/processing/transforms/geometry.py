"""Where each pixel of a turned or mirrored image comes from, on the host and in a kernel."""

import math
from typing import Any, NamedTuple

import numpy as np

from malus.errors import InputError
from malus.kernels import program
from malus.kernels.maths import NAN
from malus.kernels.values import COLUMN, ROW, Value, where
from malus.optics.resampling import TAPS, folded, inside, sample
from malus.optics.transforms import basis_change
from malus.processing.arrays import MAX_PIXELS

_SNAP = 1e-9
"""Closer than this to a whole number, a cosine or a size is that number."""


def _cos_sin(degrees: Any) -> tuple[Any, Any]:
    """Of a number or an array. Where one is snapped to 0, the other is exactly 1 or -1."""
    radians, library = degrees * (math.pi / 180), np if isinstance(degrees, np.ndarray) else math
    cos, sin = library.cos(radians), library.sin(radians)
    return cos * (abs(cos) >= _SNAP) + 0.0, sin * (abs(sin) >= _SNAP) + 0.0


def compute_move_parameters(
    angle: Any, handedness: Any, source: tuple[int, ...], size: tuple[int, ...]
) -> tuple[tuple[Any, ...], Any]:
    """Compute the run-time parameters of `Mover`, for one transform or for arrays of them.

    Args:
        angle: The rotation, in degrees.
        handedness: -1 if the image is mirrored before the rotation, else 1.
        source: The source's height and width.
        size: The result's height and width.

    Returns:
        The nine parameters, and whether every pixel is sampled at a source pixel's centre.
    """
    cos, sin = _cos_sin(angle)
    # The inverse of the rotation, with rows counting downwards, and then of the mirror.
    a, b, c, d = cos * handedness, sin * handedness, -sin, cos
    last_row, last_column = size[0] - 1, size[1] - 1
    top = (source[0] - 1 - (a * last_row + b * last_column)) / 2
    left = (source[1] - 1 - (c * last_row + d * last_column)) / 2
    on_grid = (cos * sin == 0) & (top % 1 == 0) & (left % 1 == 0)
    return (a, b, c, d, top, left, *_cos_sin(2 * angle), handedness), on_grid


class Sampling(NamedTuple):
    """What is compiled into a kernel that moves pixels."""

    interpolation: str | None
    """None if the image is a view that is already in place."""
    taps: tuple[int, int] = (1, 1)
    outside: str = "nan"
    """nan, identity, mirror, or edge for the nearest pixel inside."""
    signs: tuple[float, float] = (1.0, 1.0)
    """For a view: the cosine of twice the angle, and the handedness."""


class Geometry:
    """A mirror about the horizontal axis, or none, and then a turn, on an image of one size."""

    def __init__(self, angle: float, mirrored: bool, source: tuple[int, ...], expand: bool) -> None:
        height, width = self.source = source
        if min(source) < 1:
            raise InputError(f"an image of {height}x{width} pixels can't be transformed")
        self._angle, self._handedness = angle, -1.0 if mirrored else 1.0
        cos, sin = _cos_sin(angle)
        self._sin = sin
        if expand:
            spans = abs(cos) * height + abs(sin) * width, abs(sin) * height + abs(cos) * width
            height, width = (math.ceil(span - _SNAP) for span in spans)
            if height * width > MAX_PIXELS:
                raise InputError(
                    f"{height}x{width} pixels after expanding: the limit is {MAX_PIXELS:,}"
                )
        self.size = height, width
        self._parameters, self._on_grid = compute_move_parameters(
            angle, self._handedness, source, self.size
        )
        self.is_view = self._on_grid and self.size == (source if sin == 0 else source[::-1])
        """Whether every pixel only changes its place."""
        self.keeps_rows = self.is_view and sin == 0

    def plan(self, interpolation: str, outside: str) -> tuple[Sampling, dict[str, float]]:
        """How to sample, and the run-time numbers of `Mover`."""
        if self.is_view:
            cos_twice = _cos_sin(2 * self._angle)[0]
            return Sampling(None, signs=(cos_twice, self._handedness)), {}
        interpolation = "nearest" if self._on_grid else interpolation
        down, across = (min(TAPS[interpolation], n) for n in self.source)
        named = {f"move{i}": float(n) for i, n in enumerate(self._parameters)}
        return Sampling(interpolation, (down, across), outside), named

    @property
    def basis_change(self) -> Any:
        return basis_change(*_cos_sin(2 * self._angle), self._handedness).astype(float)

    def view(self, image: Any) -> Any:
        """The image after a flip or quarter turn that moves whole pixels."""
        a, b, c, d = self._parameters[:4]
        image = image[..., :: int(a + b), :: int(c + d)]
        return image if self._sin == 0 else image.swapaxes(-1, -2)


class Mover:
    """Inside a kernel: the source's values at this pixel, and the change of basis `t` they need."""

    def __init__(
        self, sampling: Sampling, reference: program.Array, numbers: dict[str, Value]
    ) -> None:
        self._sampling, self.interpolates = sampling, sampling.interpolation is not None
        self.filled: Any = False
        if sampling.interpolation is None:
            self.t = basis_change(sampling.signs[0], 0.0, sampling.signs[1])
            return
        a, b, c, d, top, left, cos_twice, sin_twice, handedness = numbers.values()
        y, x, (height, width) = ROW.to("float"), COLUMN.to("float"), reference.size
        row, column = b * x + (a * y + top), d * x + (c * y + left)
        self.filled = ~(inside(row, height) & inside(column, width))
        if sampling.outside == "mirror":
            (row, up), (column, back) = folded(row, height), folded(column, width)
            handedness = handedness * up * back
        self.row, self.column = row, column
        self.t = basis_change(cos_twice, sin_twice, handedness)

    def take(self, image: program.Array) -> Any:
        interpolation, taps = self._sampling[:2]
        if interpolation is None:
            return image.here()
        return sample(image, self.row, self.column, interpolation, taps)

    def fill(self, value: Any, identity: Any) -> Any:
        """`value`, or what stands in for it outside the frame."""
        if self._sampling.outside in ("mirror", "edge"):
            return value
        return where(self.filled, identity if self._sampling.outside == "identity" else NAN, value)

    def flag(self, image: program.Array | None) -> Any:
        flag = False if image is None else self.take(image)
        if self._sampling.outside == "mirror" or self.filled is False:
            return flag
        return flag & ~self.filled
