"""Polarizers and wave plates as they come, and as a hand sets them."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from malus.optics import elements

Kind = Literal["dark", "air", "polarizer", "retarder"]


def as_inserted(kind: Kind, angle: float, retardance: float, error_deg: float) -> NDArray[Any]:
    """The Mueller matrix, with its angle and retardance off by up to `error_deg`.

    The same request always has the same errors. A polarizer at 0 is exact, since it defines 0.
    """
    if kind in ("dark", "air"):
        return np.eye(4) * (kind == "air")
    seed = round(angle % 180 * 100), kind == "retarder"
    turn, extra = np.random.default_rng(seed).uniform(-error_deg, error_deg, 2)
    if kind == "polarizer":
        return np.asarray(0.44 * elements.diattenuator(0.9999, angle + turn * (angle != 0)))
    plate = elements.retarder(retardance + extra, angle + turn)
    return np.asarray(0.96 * elements.product(plate, elements.diattenuator(0.004, angle + turn)))
