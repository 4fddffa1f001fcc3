"""Batches of training patches, each a function of the seed and the step alone."""

from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from malus.learn.scenes import Scene
from malus.learn.synthetic import invent
from malus.optics.stokes import analysed

_EDGE = 8
"""Registering a scene's four images leaves stripes along their edges."""
_ORIGINALS = 3
"""How many times as often a scene is drawn as each of its copies."""
_SHRINK = 1.3, 1.6, 2, 3
"""Smaller copies have finer detail, as a sharper lens would give."""
_TURN_DEG = 5, 14, 35
"""Turned copies lack the grid of a colour camera's interpolation, which a network would learn."""
_INVENTED_SHARE, _MOST_INVENTED = 0.2, 1000


class Patches:
    def __init__(self, scenes: list[Scene], size: int, seed: int, total: int) -> None:
        """`total` is about how many will be drawn, which sets how many scenes to invent."""
        self._size, self._seed = size, seed
        self._photographs = [copy for scene in scenes for copy in _copies(scene, size)]
        rng, count = np.random.default_rng([seed, 0]), min(1 + total // 100, _MOST_INVENTED)
        self._invented = [invent(rng, self._photographs) for _ in range(count)]

    def batch(self, step: int, count: int) -> NDArray[np.float32]:
        """(count, 4, size, size)"""
        rng = np.random.default_rng([self._seed, 1, step])
        return np.stack([self._patch(rng) for _ in range(count)])

    def _patch(self, rng: Generator) -> Scene:
        scenes = self._invented if rng.random() < _INVENTED_SHARE else self._photographs
        scene = scenes[rng.integers(len(scenes))]
        top, left = (rng.integers(side - self._size + 1) for side in scene.shape[1:])
        patch: Any = scene[:, top : top + self._size, left : left + self._size]
        # Any turn or mirroring of the picture, and of the polarization apart from it, is a scene.
        first, spin, down, right, transpose = rng.integers(0, [4, 2, 2, 2, 2])
        patch = patch[(first + (2 * spin - 1) * np.arange(4)) % 4]
        patch = patch[:, :: 2 * down - 1, :: 2 * right - 1]
        patch = patch.transpose(0, 2, 1) if transpose else patch
        gains = np.full(4, rng.uniform(0.4, 1), np.float32)
        if rng.random() < 0.2:  # Through a partial polarizer.
            p = 1.8 * rng.random() ** 2 * np.exp(2j * np.pi * rng.random())
            gains *= analysed(2, p.real, p.imag)
        patch = patch * gains[:, None, None]
        if rng.random() < 0.6:
            patch = _misaligned(rng, patch)
        if rng.random() < 0.4:  # Noise that a camera's own processing has spread.
            grain: Any = rng.standard_normal((self._size, self._size, 4), np.float32)
            grain = cv2.GaussianBlur(grain, (0, 0), rng.uniform(0.5, 1)).transpose(2, 0, 1)
            patch = patch + grain * np.sqrt(np.abs(patch) + 0.02) * 0.005 * 12 ** rng.random()
        if rng.random() < (0.9 if scenes is self._invented else 0.7):
            shot, read = 0.002 * 15 ** rng.random(), 0.0005 * 10 ** rng.random()
            sigma = np.sqrt(np.abs(patch) * shot**2 + read**2)
            patch = patch + sigma * rng.standard_normal(patch.shape, np.float32)
        return np.asarray(np.maximum(patch, 0), np.float32)


def _misaligned(rng: Generator, patch: Scene) -> Scene:
    """Each image moved a little: at random, and along the arc that a turning wedge draws."""
    steps = rng.choice([-1, 1]) * np.roll(np.arange(4), rng.integers(4))
    arc = rng.uniform(0, 0.5) * np.exp(2j * np.pi * (rng.random() + steps / 8))
    shifts = arc - arc.mean() + rng.normal(0, rng.uniform(0, 0.2), (4, 2)) @ [1, 1j]
    taps = np.arange(-3, 4)

    def lanczos(shift: float) -> NDArray[np.float64]:
        weights = np.sinc(taps - shift) * np.sinc((taps - shift) / 4)
        return np.asarray(weights / weights.sum())

    pairs = zip(np.ascontiguousarray(patch), shifts, strict=True)
    return np.stack([cv2.sepFilter2D(i, -1, lanczos(s.real), lanczos(s.imag)) for i, s in pairs])


def _copies(scene: Scene, size: int) -> list[Scene]:
    """The scene, smaller copies and turned ones, with its bright parts at 1 whatever its units."""
    scene = scene[:, _EDGE:-_EDGE, _EDGE:-_EDGE]
    scene = scene / np.float32(np.percentile(scene[:, ::4, ::4], 99.9) or 1)
    copies, sides = [scene] * _ORIGINALS, np.array(scene.shape[:0:-1])
    for factor in _SHRINK:
        if min(small := (sides / factor).astype(int).tolist()) >= size:
            shrunk = [cv2.resize(image, small, interpolation=cv2.INTER_AREA) for image in scene]
            copies.append(np.stack(shrunk))
    for degrees in _TURN_DEG:
        turn = cv2.getRotationMatrix2D((sides / 2).tolist(), degrees, 1)
        # The largest picture of the same shape that has no empty corner.
        kept = (sides * min((sides - _EDGE) / (np.abs(turn[:, :2]) @ sides))).astype(int)
        turn[:, 2] += (kept - sides) / 2
        if min(kept) >= size:
            turned = [
                cv2.warpAffine(i, turn, kept.tolist(), flags=cv2.INTER_LANCZOS4) for i in scene
            ]
            copies.append(np.stack(turned))
    return copies
