"""An image's value between its pixels."""

from typing import Any

import numpy as np

from malus.kernels.maths import clip, minimum
from malus.kernels.program import Array
from malus.kernels.values import Value, constant, floor, mark_boundary, where

TAPS = {"nearest": 1, "bilinear": 2, "bicubic": 4}

_EDGE = 1e-3
"""How far past the outermost pixel's centre, in pixels, is still inside: rounding, and no more."""


def inside(position: Value, size: Value) -> Any:
    return (position >= -_EDGE) & (position <= (size - 1).to("float") + _EDGE)


def folded(position: Value, size: Value) -> tuple[Any, Any]:
    """The position mirrored into the image, and -1 if that reverses the direction, else 1."""
    last = (size - 1).to("float")
    period = where(last > 0, 2.0 * last, 1.0)
    offset = position - period * floor(position / period + 0.5)
    within = inside(position, size)
    return where(within, position, minimum(abs(offset), last)), where(
        ~within & (offset < 0), -1.0, 1.0
    )


def _weights(interpolation: str, f: Value) -> list[Any]:
    """For the pixels round a point that lies `f` past one of them."""
    if interpolation == "bilinear":
        return [1.0 - f, f]
    g = 1.0 - f  # Catmull-Rom
    return [
        -0.5 * f * g * g,
        g + f * g * (1.0 - 1.5 * f),
        f + f * g * (1.0 - 1.5 * g),
        -0.5 * f * f * g,
    ]


def _window(interpolation: str, position: Value, size: Value, taps: int) -> tuple[Any, list[Any]]:
    """The first of `taps` pixels in the image, and their weights. Edge pixels repeat outwards."""
    position = clip(position, 0.0, (size - 1).to("float"))
    if interpolation == "nearest":
        return floor(position + 0.5).to("int"), [1.0]
    if interpolation == "bilinear" and taps == 2:  # The same as below, in fewer steps.
        whole = minimum(floor(position), (size - 2).to("float"))
        return whole.to("int"), _weights(interpolation, mark_boundary(position - whole))
    whole = floor(position)
    weights = _weights(interpolation, mark_boundary(position - whole))
    wanted = whole.to("int") - (len(weights) // 2 - 1)
    first = clip(wanted, 0, size - taps)
    places = [clip(wanted + k, 0, size - 1) - first for k in range(len(weights))]
    return first, [
        sum(where(place.equals(tap), w, 0.0) for place, w in zip(places, weights, strict=True))
        for tap in range(taps)
    ]


def sample_integers(image: Array, row: Value, column: Value) -> Any:
    """The integers of the pixel nearest to a point, exactly, as values of kind int64."""
    height, width = image.size
    top, left = _window("nearest", row, height, 1)[0], _window("nearest", column, width, 1)[0]
    return image.gather(top, left, (1, 1), "int64")[0][0]


def sample(
    image: Array,
    row: Value,
    column: Value,
    interpolation: str,
    taps: tuple[int, int],
    on_grid: Value | None = None,
) -> Any:
    """The image at a point. Flags are true if any pixel that goes into the result is.

    Where `on_grid` is true, the point is a pixel centre, and its neighbours' NaN is not propagated.
    """
    height, width = image.size
    top, down = _window(interpolation, row, height, taps[0])
    left, across = _window(interpolation, column, width, taps[1])
    rows = image.gather(top, left, taps)
    if image.kind == "bool":
        return np.bitwise_or.reduce(np.array(rows), axis=(0, 1))
    if on_grid is not None:
        rows = [
            [
                where(on_grid & constant(v * w).equals(0.0), 0.0, p)
                for p, w in zip(pixels, across, strict=True)
            ]
            for pixels, v in zip(rows, down, strict=True)
        ]
    lines = [sum(p * w for p, w in zip(pixels, across, strict=True)) for pixels in rows]
    return sum(line * w for line, w in zip(lines, down, strict=True))
