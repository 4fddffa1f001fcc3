"""The angle helpers on float32 maps, beside a copy of the map into an existing array."""

import sys
from collections.abc import Iterator
from functools import partial

import numpy as np

import malus
from benchmarks.report import Row, milliseconds, show

SHAPES = (48, 64), (487, 647), (2048, 2448)
MAX_COPIES = {"angle_difference": 4, "angle_mean": 10, "angle_spread, 5x5": 20}
"""The targets on the largest map, as multiples of the copy's time."""


def measure_rows(shape: tuple[int, int]) -> Iterator[Row]:
    angles, other = 180 * np.random.default_rng(0).random((2, *shape), np.float32)
    calls = {
        "copy": partial(np.copyto, np.empty_like(angles), angles),
        "angle_difference": partial(malus.angle_difference, angles, other),
        "angle_mean": partial(malus.angle_mean, angles),
        "angle_mean, weighted": partial(malus.angle_mean, angles, weights=other),
        "angle_mean, axis 0": partial(malus.angle_mean, angles, 0),
        "angle_spread, whole map": partial(malus.angle_spread, angles, None),
        "angle_spread, 5x5": partial(malus.angle_spread, angles, 5),
        "angle_spread, 21x21": partial(malus.angle_spread, angles, 21),
    }
    times_ms = dict(zip(calls, milliseconds(*calls.values(), rounds=3, each_s=0.1), strict=True))
    label = "{1}x{0}".format(*shape)
    for name, time_ms in times_ms.items():
        yield Row(f"{label} {name}, ms", time_ms)
    if shape == SHAPES[-1]:
        for name, target in MAX_COPIES.items():
            yield Row(f"{label} {name}, copies", times_ms[name] / times_ms["copy"], "<", target)


if __name__ == "__main__":
    sys.exit(show(row for shape in SHAPES for row in measure_rows(shape)))
