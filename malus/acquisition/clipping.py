"""Finds a camera that clips just short of its format's highest value, such as at 4094."""

import logging
import math
from typing import Any

from numpy.typing import NDArray

from malus.storage.pixels import is_cut_off

log = logging.getLogger(__name__)


class Ceiling:
    """The lowest value at which a camera was seen to clip. Once known, it catches single pixels."""

    def __init__(self, camera: str) -> None:
        self._camera, self._seen = camera, math.inf

    def level(self, pixels: NDArray[Any], stated: float) -> float:
        """The saturation level of a frame with these pixels, if the camera has `stated` one."""
        brightest = int(pixels.max(initial=0))
        if brightest < self._seen and is_cut_off(pixels, brightest, [stated]):
            log.warning(
                "%s clips at %d, below the %g that it states.", self._camera, brightest, stated
            )
            self._seen = float(brightest)
        return min(stated, self._seen)
