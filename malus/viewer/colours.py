"""From values to the screen's pixels, each by one look-up in a table."""

from functools import lru_cache
from typing import Any

import cv2
import numpy as np
from cmap import Colormap
from numpy.typing import NDArray

from malus.optics.outputs import Output
from malus.viewer.shot import OUTPUTS, period

Pixels = NDArray[np.uint32]
"""0xFFRRGGBB."""
Range = tuple[float, float]

SATURATED = (0xFFFF1F1F, 0xFFFFFFFF)
UNDEFINED = (0xFF8A8F98, 0xFF4A4E57)
FADED = (0.13, 0.13, 0.13)
TICK = (0, 224, 255, 255)
"""Blue, green, red and alpha."""
_TICK_EDGE = (20, 20, 20, 255)
_HUES, _FADES, _SHADES = 180, 24, 64
_WHEEL = OUTPUTS["aop"].colormap


def _pack(rgb: NDArray[Any]) -> Pixels:
    red, green, blue = np.moveaxis((rgb * 255 + 0.5).astype(np.uint32), -1, 0)
    return np.asarray(0xFF000000 | red << 16 | green << 8 | blue).ravel()


def _rgb(colormap: str, steps: int) -> NDArray[Any]:
    return np.asarray(Colormap(colormap)((np.arange(steps) + 0.5) / steps, N=1024))[:, :3]


@lru_cache(maxsize=32)
def _table(colormap: str) -> Pixels:
    return _pack(_rgb(colormap, 256))


@lru_cache(maxsize=1)
def _fading_table() -> Pixels:
    weight = np.linspace(0, 1, _FADES)[:, None] ** 2
    return _pack(_rgb(_WHEEL, _HUES)[:, None] * weight + np.array(FADED) * (1 - weight))


@lru_cache(maxsize=1)
def _composite_table() -> Pixels:
    weight = np.linspace(0, 1, _FADES)[:, None]
    tints = _rgb(_WHEEL, _HUES)[:, None] * weight + (1 - weight)
    return _pack(tints[:, :, None] * np.linspace(0, 1, _SHADES)[:, None])


def _steps(values: NDArray[Any], limits: Range, count: int) -> NDArray[np.int32]:
    """Which of `count` equal steps each value is in. NaN is in the first."""
    scaled = np.subtract(values, limits[0], dtype=np.float32)
    scaled *= np.float32(count / (limits[1] - limits[0]))
    cv2.patchNaNs(np.clip(scaled, 0, count - 1, out=scaled), 0)  # Faster than fmin and fmax.
    return np.asarray(scaled, np.int32)


def wrapped(values: NDArray[Any], output: Output) -> NDArray[Any]:
    """Angles within their limits. Other programs write orientations from -90 to 90."""
    if not (turn := period(output)) or not output.limits:
        return values
    return np.asarray(values - turn * np.floor((values - output.limits[0]) * np.float32(1 / turn)))


def _hues(angles: NDArray[Any]) -> NDArray[np.int32]:
    return _steps(wrapped(angles, OUTPUTS["aop"]), (0, 180), _HUES)


def scaled(values: NDArray[Any], output: Output, levels: Range) -> Pixels:
    return _table(output.colormap).take(_steps(wrapped(values, output), levels, 256), mode="wrap")


def picture(rgb: NDArray[Any], levels: Range) -> Pixels:
    red, green, blue = (_steps(plane, levels, 256).view(np.uint32) for plane in rgb)
    return np.asarray(np.uint32(0xFF000000) | red << 16 | green << 8 | blue)


def faded(angles: NDArray[Any], confidence: NDArray[Any] | None) -> Pixels:
    index = _hues(angles) * _FADES
    index += _FADES - 1 if confidence is None else _steps(confidence, (0, 1), _FADES)
    return _fading_table().take(index, mode="wrap")


def composite(
    angles: NDArray[Any], size: NDArray[Any], levels: Range, light: NDArray[Any], white: float
) -> Pixels:
    """Hue, saturation and value, with the hues of the colour wheel."""
    index = _hues(angles) * _FADES
    index += _steps(size, levels, _FADES)
    index *= _SHADES
    index += _steps(light, (0, white), _SHADES)
    return _composite_table().take(index, mode="wrap")


@lru_cache(maxsize=8)
def pattern(colours: tuple[int, int], shape: tuple[int, ...]) -> Pixels:
    """Stripes or checks, which no colour map can be mistaken for."""
    y, x = np.ogrid[: shape[0], : shape[1]]
    second = (x + y) % 8 >= 6 if colours == SATURATED else (x // 4 + y // 4) % 2 == 1
    return np.where(second, np.uint32(colours[1]), np.uint32(colours[0]))


def mark(pixels: Pixels, where: NDArray[np.bool_] | None, colours: tuple[int, int]) -> None:
    if where is not None and where.any():
        np.copyto(pixels, pattern(colours, pixels.shape), where=where)


def draw_ticks(pixels: Pixels, angles: NDArray[Any], lengths: NDArray[Any], width: int) -> None:
    """One line at the centre of each of equal cells. A length of 1 nearly fills its cell."""
    cell = np.divide(pixels.shape, angles.shape)
    rows, columns = np.nonzero(np.isfinite(angles) & (lengths > 0))
    turn = np.radians(angles[rows, columns])
    reach = 0.42 * cell.min() * lengths[rows, columns]
    centres = np.stack([(columns + 0.5) * cell[1], (rows + 0.5) * cell[0]], -1) - 0.5
    # Rows run down the screen, and angles run counter-clockwise on it.
    half = np.stack([reach * np.cos(turn), -reach * np.sin(turn)], -1)
    lines: Any = np.rint(16 * np.stack([centres - half, centres + half], 1)).astype(np.int32)
    canvas = pixels.view(np.uint8).reshape(*pixels.shape, 4)
    cv2.polylines(canvas, lines, False, _TICK_EDGE, width + 1, cv2.LINE_8, 4)
    cv2.polylines(canvas, lines, False, TICK, width, cv2.LINE_AA, 4)
