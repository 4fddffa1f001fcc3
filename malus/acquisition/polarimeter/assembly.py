"""Putting each frame of a cycle in its place in B."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from malus.acquisition.polarimeter.settings import PolarimeterSettings
from malus.acquisition.source import SourceInfo
from malus.optics.mosaic import SONY, in_angle_order


class Assembly:
    """B, which holds the latest frame of each state."""

    def __init__(self, settings: PolarimeterSettings, camera: SourceInfo) -> None:
        self._order, self._sliding = settings.order(), settings.sliding
        height, width = camera.shape
        self._parts: list[Any] = [np.s_[:, :]]
        self.layout = settings.layout or camera.layout or SONY
        if settings.sensor == "dofp":
            height, width = height // 2, width // 2
            rows, columns = (
                [slice((at - start) % 2, 2 * size, 2) for at in (0, 1)]
                for start, size in zip(camera.origin, (height, width), strict=True)
            )
            self._parts = in_angle_order([[(r, c) for c in columns] for r in rows], self.layout)
        self.intensities = np.empty((*settings.shape, height, width), camera.dtype)
        self._grid = len(settings.shape) == 2
        self.unbroken = 0
        """How many frames in a row have been added. Set it to 0 after a loss."""

    def add(self, place: int, frame: NDArray[Any]) -> bool:
        """Returns whether that makes a B to give out."""
        analyser, generator = self._order[place]
        images = self.intensities[:, generator] if self._grid else self.intensities
        for row, part in enumerate(self._parts, analyser * len(self._parts)):
            images[row] = frame[part]
        self.unbroken += 1
        length = len(self._order)
        return self.unbroken >= length and (self._sliding or place == length - 1)
