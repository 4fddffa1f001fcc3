"""The pictures of a calibration's report, as values for its template to lay out."""

import base64
import io
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from cmap import Color, Colormap
from PIL import Image

from malus.calibration.references import Floats

SIDE = 300
"""A map has at most this many pixels a side, whatever the camera."""
MISSING = "#e040c0"

_TURN, _TILT = np.radians([33, 20])
_VIEW = np.array(
    [
        [-np.sin(_TURN), np.cos(_TURN), 0],
        [np.cos(_TURN) * np.sin(_TILT), np.sin(_TURN) * np.sin(_TILT), -np.cos(_TILT)],
        [np.cos(_TURN) * np.cos(_TILT), np.sin(_TURN) * np.cos(_TILT), np.sin(_TILT)],
    ]
)
"""From S1, S2, S3 to right, down, and towards the reader."""
AXES = dict(zip(("S1", "S2", "S3"), _VIEW.T, strict=True))
EQUATOR = math.sin(_TILT)
"""Its height as drawn, over its width."""


class Map(NamedTuple):
    title: str
    note: str
    png: str
    scale: tuple[float, float] | None
    colours: list[str]
    """Along the scale, or one for each label."""
    labels: list[str]


class StateOnSphere(NamedTuple):
    x: float
    y: float
    in_front: bool
    foot: float
    """The y of its projection on the equator's plane."""
    azimuth: float
    ellipticity: float
    degree: float


def picked(values: Floats) -> Floats:
    """Few enough pixels to show. None are averaged, so that scatter looks as large as it is."""
    step = _step(values)
    return values[..., ::step, ::step]


def _step(values: Floats) -> int:
    """Odd, so that it meets every channel of a mosaic."""
    return math.ceil(int(max(values.shape[-2:])) / SIDE) | 1


def scaled_map(
    title: str, note: str, values: Floats, *, signed: bool = False, least: float = 0
) -> Map:
    """Of values that were `picked`. A few outliers don't stretch the scale.

    The scale spans at least `least`, and enough that rounding doesn't look like structure.
    """
    known = np.isfinite(values)
    low, high = np.percentile(values[known], (0.5, 99.5)).tolist() if known.any() else (0, 0)
    high = max(high, low + max(least, 1e-3 * abs(low), 1e-3))
    if signed:
        high = max(-low, high)
        low = -high
    level = np.clip((np.where(known, values, low) - low) / (high - low), 0, 1)
    colours = [c.hex for c in Colormap("crameri:vik" if signed else "viridis").iter_colors(64)]
    png = _png(np.where(known, np.rint(63 * level), 64), [*colours, MISSING])
    return Map(title, note, png, (float(low), float(high)), colours[::7], [])


def class_map(title: str, classes: Floats, colours: Mapping[str, str]) -> Map:
    """Of every pixel's index into `colours`. A block shows its highest, so that none is hidden."""
    labels = [
        f"{name}: {count:,}"
        for index, name in enumerate(colours)
        for count in [np.count_nonzero(classes == index)]
    ]
    step = _step(classes)
    for axis in (0, 1):
        classes = np.maximum.reduceat(classes, np.arange(0, classes.shape[axis], step), axis)
    note = f"Each point shows the worst of {step} by {step} pixels." if step > 1 else ""
    palette = list(colours.values())
    return Map(title, note, _png(classes, palette), None, palette, labels)


def _png(indices: Floats, colours: list[str]) -> str:
    image, file = Image.fromarray(indices.astype(np.uint8)), io.BytesIO()
    image.putpalette([part for colour in colours for part in Color(colour).rgba8[:3]])
    image.save(file, "png")
    return base64.b64encode(file.getvalue()).decode()


def on_sphere(stokes: Floats) -> list[StateOnSphere]:
    """From (states, 3 or 4, pixels): each state's median over the pixels that have one."""
    with np.errstate(all="ignore"):
        reduced = stokes[:, 1:] / stokes[:, :1]
    states: list[Any] = []
    for pixels in reduced:
        known = pixels[:, np.isfinite(pixels).all(axis=0)]
        if not known.size:
            return []
        s = np.pad(np.median(known, axis=1), (0, 3 - len(known)))
        degree = float(np.linalg.norm(s))
        shown = s / max(degree, 1)  # A faulty fit can lie far outside.
        x, y, depth = _VIEW @ shown
        azimuth, ellipticity = np.degrees(np.arctan2([s[1], s[2]], [s[0], np.hypot(*s[:2])])) / 2
        foot = _VIEW[1, :2] @ shown[:2]
        azimuth = round(azimuth, 1) % 180
        states.append(StateOnSphere(x, y, depth >= 0, foot, azimuth, ellipticity, degree))
    return states
