"""Made-up scenes, with sharper edges and a wider range of polarization than photographs have."""

from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from malus.learn.scenes import Scene
from malus.optics.stokes import analysed

SIZE = 192
_DRAWN = 2 * SIZE
"""Shapes are drawn finer than the pixels, so that edges fall between them."""
_SHAPES = 250


def invent(rng: Generator, photographs: list[Scene]) -> Scene:
    """Overlapping shapes of different materials, textured by noise or by a photograph."""
    shape = _shapes(rng, int(_log_uniform(rng, 8, _SHAPES)))

    def each(values: NDArray[Any]) -> Any:
        return values.astype(np.float32)[shape]

    n = _SHAPES + 1
    brightness = each(rng.uniform(0.15, 1, n) ** rng.uniform(0.5, 2))
    brightness *= np.exp(each(rng.exponential(0.12, n)) * _clouds(rng, rng.uniform(0, 0.8)))
    # Materials often share their polarization, and a darker one is often the more polarized.
    material = rng.integers(0, rng.choice([1, 3, n]), n)
    dolp = each(rng.exponential(_log_uniform(rng, 0.02, 0.4), n)[material])
    dolp *= np.exp(0.3 * _clouds(rng, 1.5)) * (brightness / 0.4) ** -rng.uniform(0, 0.7)
    twice = each(rng.uniform(0, 2 * np.pi, n)[material])
    twice += each(rng.exponential(0.4, n)[material]) * _clouds(rng, rng.uniform(0.8, 2))
    dolp = np.minimum(dolp, 0.98)
    images = np.stack(analysed(2.0, 2 * dolp * np.cos(twice), 2 * dolp * np.sin(twice)), -1)
    images = cv2.GaussianBlur(images * brightness[..., None], (0, 0), rng.uniform(0.5, 1.8))
    images = cv2.resize(images, (SIZE, SIZE), interpolation=cv2.INTER_AREA)
    scene = np.ascontiguousarray(images.transpose(2, 0, 1))
    photograph = photographs[rng.integers(len(photographs))]
    if rng.random() < 0.4 and min(photograph.shape[1:]) >= SIZE:
        top, left = (rng.integers(side - SIZE + 1) for side in photograph.shape[1:])
        scene *= photograph[:, top : top + SIZE, left : left + SIZE].mean(0) + 0.02
    return np.asarray(scene / np.percentile(scene[:, ::4, ::4], 99), np.float32)


def _log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())


def _clouds(rng: Generator, slope: float) -> NDArray[np.float32]:
    """Noise of unit variance, whose octaves grow with their size to this power."""
    total: Any = np.zeros((3, 3), np.float32)
    for size in (6, 12, 24, 48, 96, 192):
        total = cv2.resize(total, (size, size), interpolation=cv2.INTER_CUBIC)
        total += rng.standard_normal((size, size), np.float32) * size**-slope
    total = cv2.resize(total, (_DRAWN, _DRAWN), interpolation=cv2.INTER_CUBIC)
    return np.asarray((total - total.mean()) / total.std())


def _shapes(rng: Generator, count: int) -> NDArray[np.uint8]:
    """The number of the topmost shape at each pixel. Smaller ones lie on top."""
    canvas = np.zeros((_DRAWN, _DRAWN), np.uint8)
    upright = rng.random() < 0.5  # As buildings and print are, nearly.
    radii = sorted((_log_uniform(rng, 4, 150) for _ in range(count)), reverse=True)
    for number, radius in enumerate(radii, 1):
        centre, kind = rng.uniform(0, _DRAWN, 2), rng.integers(5)
        angle = 90 * rng.integers(2) + rng.normal(0, 4) if upright else rng.uniform(0, 180)
        box = tuple(centre), (2 * radius, 2 * radius * rng.uniform(0.1, 1)), angle
        a, b, c, d = corners = cv2.boxPoints(box)
        if kind == 0:
            cv2.ellipse(canvas, box, number, int(rng.choice([-1, -1, 2, 4])))
        elif kind == 1:
            cv2.fillConvexPoly(canvas, corners.astype(np.int32)[: rng.integers(3, 5)], number)
        elif kind == 2:
            period = _log_uniform(rng, 6, 30)
            for t in np.arange(0, 1, period / (2 * radius)):
                ends = np.array([b + t * (c - b), a + t * (d - a)], np.int32)
                cv2.polylines(canvas, [ends], False, number, max(1, int(period / 3)))
        elif kind == 3:
            cv2.polylines(canvas, [corners.astype(np.int32)], True, number, int(rng.integers(1, 6)))
        else:
            text = "".join(map(chr, rng.integers(48, 123, 6)))
            origin, scale = centre.astype(int).tolist(), min(0.4 + radius / 30, 2.5)
            cv2.putText(canvas, text, origin, 0, scale, number, int(rng.integers(1, 4)))
    return canvas
