"""From a camera's raw values to intensities."""

import operator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from malus.kernels.maths import NAN, is_finite
from malus.kernels.program import Array, Plane
from malus.kernels.values import COLUMN, Matrix, Value, where


class Packing(NamedTuple):
    """`pixels` values of `bits` bits in every `nbytes` bytes."""

    bits: int
    pixels: int
    nbytes: int
    shared_middle_byte: bool = False
    """GigE Vision: the outer bytes hold two pixels' high bits, the middle one their low bits."""

    def in_groups_of(self, pixels: int) -> "Packing":
        """The same, with groups joined until they hold at least that many pixels."""
        times = max(pixels // self.pixels, 1)
        return self._replace(pixels=times * self.pixels, nbytes=times * self.nbytes)

    def unpack(self, raw: Array, plane: Plane = (), members: slice = slice(None)) -> Value:
        """The value at this pixel, counting only the given members of each group."""
        chosen = range(self.pixels)[members]
        if self.shared_middle_byte:
            bytes_of = tuple((i // 2 * 3 + 1, i // 2 * 3 + i % 2 * 2) for i in chosen)
            word, low = raw.word(plane, self.nbytes, bytes_of), [i % 2 * 4 for i in chosen]
            scale = 1 << (self.bits - 8)
            value = (word >> 8) * scale + (word >> _by_column(low) & scale - 1)
        else:  # PFNC: one stream of bits, the lowest first
            starts = [divmod(self.bits * i, 8) for i in chosen]
            span = range(-(-(self.bits + max(bit for _, bit in starts)) // 8))
            picks = tuple(tuple(min(b + k, self.nbytes - 1) for k in span) for b, _ in starts)
            shift = _by_column([bit for _, bit in starts])
            value = raw.word(plane, self.nbytes, picks) >> shift & (1 << self.bits) - 1
        unpacked: Value = value.to("float")
        return unpacked


PACKINGS = {
    "10p": Packing(10, 4, 5),
    "12p": Packing(12, 2, 3),
    "14p": Packing(14, 4, 7),
    "10packed": Packing(10, 2, 3, shared_middle_byte=True),
    "12packed": Packing(12, 2, 3, shared_middle_byte=True),
}


def _by_column(choices: list[int]) -> Any:
    chosen: Any = choices[0]
    for index, choice in enumerate(choices[1:], 1):
        chosen = where((COLUMN & len(choices) - 1).equals(index), choice, chosen)
    return chosen


def finite(value: Value) -> Any:
    """Infinity was not measured either, and unlike NaN it can turn back into a number."""
    return where(is_finite(value), value, NAN)


def intensities(
    values: Any,
    raw: Array,
    dark: Array | Value | None = None,
    saturation: Value | None = None,
    clipped: Array | None = None,
) -> tuple[Matrix, Matrix]:
    """The values of `raw` less the dark level, and whether each was clipped."""
    values = np.asarray(values, dtype=object)
    flags = np.full(values.shape, False, dtype=object)
    if saturation is not None:
        flags = _each(lambda value: value >= saturation, values)
    if clipped is not None:
        flags = _each(lambda flag, known: flag | known, flags, clipped.here())
    if dark is not None:
        level = dark.here() if isinstance(dark, Array) else dark
        values = _each(lambda value, level: value - level, values, level)
    if raw.dtype.startswith("float") or isinstance(dark, Array):
        values = _each(finite, values)
    return values, flags


def any_of(flags: Matrix) -> Any:
    return reduce(operator.or_, dict.fromkeys(flags.flat))


def _each(function: Any, *matrices: Any) -> Matrix:
    return np.asarray(np.frompyfunc(function, len(matrices), 1)(*matrices), dtype=object)
