"""The quality and time of demosaicking methods on four-angle scenes."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from malus.learn.scenes import read_scene, sampled
from malus.learn.scores import Scores, maps_of, mean_scores, score
from malus.optics.mosaic import SONY, Layout
from malus.processing.dofp import demosaic
from malus.processing.models import Model


class Evaluation(NamedTuple):
    scores: Scores
    """Means over the scenes."""
    ms_per_megapixel: float


def evaluate(
    scenes: list[Path],
    methods: Mapping[str, str | Model],
    after_scene: Callable[[], None],
    layout: Layout = SONY,
) -> dict[str, Evaluation]:
    scores: dict[str, list[Scores]] = {name: [] for name in methods}
    seconds, pixels = dict.fromkeys(methods, 0.0), 0
    shapes: set[tuple[int, ...]] = set()
    for path in scenes:
        scene = read_scene(path)
        mosaic, truth = sampled(scene, layout), maps_of(scene)
        for name, method in methods.items():
            run = partial(demosaic, mosaic, method=method, layout=layout, colour="mono")
            if mosaic.shape not in shapes:  # A new shape can need a kernel, which isn't timed.
                run()
            start = time.perf_counter()
            maps = run()
            seconds[name] += time.perf_counter() - start
            if method == "superpixel":
                maps = {key: _doubled(values, mosaic.shape) for key, values in maps.items()}
            scores[name].append(score(maps, truth))
        pixels += mosaic.size
        shapes.add(mosaic.shape)
        after_scene()
    return {n: Evaluation(mean_scores(scores[n]), 1e9 * seconds[n] / pixels) for n in methods}


def _doubled(values: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Each cell's value at all of its pixels."""
    return np.pad(values.repeat(2, 0).repeat(2, 1), [(0, side % 2) for side in shape], "edge")
