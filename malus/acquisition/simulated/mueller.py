"""A simulated 4x4 Mueller polarimeter that looks at fibrous tissue."""

from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from malus.acquisition.simulated.scenes import fibrous_tissue
from malus.acquisition.simulated.sensor import SensorSettings, Side, SimulatedSensor
from malus.optics import elements

_TETRAHEDRON = np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]]) / np.sqrt(3)
_NOMINAL = np.column_stack([np.ones(4), _TETRAHEDRON])
USUAL_TEMPERATURE_C = 22.0


class SimulatedMuellerSettings(SensorSettings):
    type: Literal["simulated_mueller"] = "simulated_mueller"
    width: Side = 516
    height: Side = 388
    fps: Annotated[float, Field(gt=0, le=10_000)] = 100.0
    bits: Annotated[int, Field(ge=8, le=16)] = 12
    specimen_angle: float = 0.0
    """Turns the specimen itself, counter-clockwise."""
    calibrated: bool = True
    """Whether it tells its true A and W, or only the nominal ones."""
    temperature_c: float = USUAL_TEMPERATURE_C
    """Each degree takes a degree of retardance from its liquid crystals."""

    @property
    def frames_per_measurement(self) -> int:
        return 16

    def open(self) -> "SimulatedMueller":
        return SimulatedMueller(self)


class SimulatedMueller(SimulatedSensor):
    """`truth` is the Mueller image in counts, until something is inserted."""

    def __init__(self, settings: SimulatedMuellerSettings) -> None:
        size = settings.height, settings.width
        scene = fibrous_tissue(size, settings.specimen_angle)
        A, W = self._states = instrument(size, settings.temperature_c - USUAL_TEMPERATURE_C)
        self._temperature_c = settings.temperature_c
        super().__init__(
            settings,
            elements.product(A, scene, W),
            name="simulated Mueller polarimeter",
            kind="intensities",
            matrices=(A, W) if settings.calibrated else (0.5 * _NOMINAL, _NOMINAL.T),
            calibrated=settings.calibrated,
        )
        self.truth = scene * self.counts_per_signal

    def insert(self, mueller: NDArray[Any]) -> None:
        """Put an even (4, 4) sample in place of the specimen."""
        A, W = self._states
        self._show(elements.product(A, mueller.astype(np.float32), W))

    def temperatures_c(self) -> dict[str, float]:
        return {"cells": self._temperature_c}


def instrument(size: tuple[int, int], warming_c: float) -> tuple[NDArray[Any], NDArray[Any]]:
    """Nearly optimal states, which drift over the field as they do behind liquid crystals."""
    y, x = np.linspace(-1, 1, size[0])[:, None], np.linspace(-1, 1, size[1])
    states = np.column_stack([np.ones(4), 0.98 * _TETRAHEDRON])
    A = elements.product(
        0.5 * states, elements.retarder(12 - warming_c + 6 * x * y + 4 * x, 25 + 5 * y)
    )
    W = elements.product(
        elements.retarder(9 - warming_c + 5 * y - 4 * x * x, 110 + 6 * x), states.T
    )
    return A.astype(np.float32, order="C"), W.astype(np.float32, order="C")
