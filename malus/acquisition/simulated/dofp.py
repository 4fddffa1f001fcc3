"""A simulated DoFP camera that looks at stressed plastic."""

from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from malus.acquisition.simulated.scenes import coloured_plastic, stressed_plastic
from malus.acquisition.simulated.sensor import SensorSettings, Side, SimulatedSensor
from malus.optics.mosaic import ANGLES, SONY
from malus.optics.outputs import COLOURS
from malus.optics.stokes import analysed
from malus.processing.sensor import ideal_angles

_LAMP = 1.8
"""Behind a polarizer, it fills about 70% of the range."""
_RESPONSES = np.array([0.7, 1.0, 0.6], np.float32)[:, None, None]
"""Of red, green and blue to white light."""


class SimulatedDofpSettings(SensorSettings):
    type: Literal["simulated_dofp"] = "simulated_dofp"
    width: Side = 2448
    height: Side = 2048
    fps: Annotated[float, Field(gt=0, le=10_000)] = 75.0
    bits: Annotated[int, Field(ge=8, le=16)] = 8
    colour: Literal["RGGB", "GRBG", "GBRG", "BGGR"] | None = None
    imperfect: bool = False
    """Gains that scatter by 2%, angles by 1 degree, and extinction ratios from 100 to 400."""

    def open(self) -> "SimulatedDofp":
        return SimulatedDofp(self)


class SimulatedDofp(SimulatedSensor):
    """`truth` is the Stokes image in counts, until something is inserted.

    It is (3, H, W), or Stokes x colour (3, 3, H, W).
    """

    def __init__(self, settings: SimulatedDofpSettings) -> None:
        self._imperfect = settings.imperfect
        size, order = (settings.height, settings.width), settings.colour
        scene = coloured_plastic(size) * _RESPONSES if order else stressed_plastic(size)
        signal = self._mosaic(_filtered(scene, order) if order else scene)
        name = "simulated colour DoFP camera" if order else "simulated DoFP camera"
        super().__init__(settings, signal, name=name, colour=order)
        scene *= self.counts_per_signal
        self.truth = scene

    def insert(self, mueller: NDArray[Any]) -> None:
        """Look at an even, unpolarized lamp through this (4, 4) sample."""
        light = (_LAMP * mueller[:3, 0, None, None]).astype(np.float32)
        if order := self.info.colour:
            white = np.broadcast_to(light[:, None] * _RESPONSES, (3, 3, *self.info.shape))
            light = _filtered(white, order)
        self._show(self._mosaic(np.broadcast_to(light, (3, *self.info.shape))))

    def _mosaic(self, light: NDArray[Any]) -> NDArray[Any]:
        size = light.shape[1:]
        if self._imperfect:
            random = np.random.default_rng(0)
            gain, turn = random.standard_normal((2, *size), np.float32)
            extinction = 100 + 300 * random.random(size, np.float32)
            twice = 2 * np.radians(ideal_angles(SONY, size) + turn)
            along = light[1] * np.cos(twice) + light[2] * np.sin(twice)
            passed = (light[0] + along * (extinction - 1) / (extinction + 1)) / 2
            return np.asarray(passed * (1 + 0.02 * gain))
        mosaic = np.empty(size, np.float32)
        for row, column in np.ndindex(2, 2):
            channel = ANGLES.index(SONY[row][column])
            mosaic[row::2, column::2] = analysed(*light[:, row::2, column::2])[channel]
        return mosaic


def _filtered(scene: NDArray[Any], order: str) -> NDArray[Any]:
    """The Stokes image behind the colour filters."""
    rows, columns = np.ogrid[: scene.shape[2], : scene.shape[3]]
    cells = np.reshape([COLOURS.index(colour) for colour in order], (2, 2))
    return np.asarray(scene[:, cells[rows // 2 % 2, columns // 2 % 2], rows, columns])
