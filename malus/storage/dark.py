"""The dark file: HDF5 with a mean dark frame and the camera settings that it holds for."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from malus.storage.hdf5 import create, opened, plain, whole

FORMAT, VERSION = "malus dark", 1


class Dark(NamedTuple):
    mean: NDArray[np.float32]
    noise: float
    """The standard deviation of a typical pixel from frame to frame."""
    frames: int
    conditions: Mapping[str, Any]
    """Whatever changes the dark level: the camera, its region, format, exposure, gain and so on."""

    def misfits(self, conditions: Mapping[str, Any]) -> list[str]:
        """How the given conditions differ from those of this dark, in words."""
        found = []
        for key in {**self.conditions, **conditions}:
            then, now = self.conditions.get(key), conditions.get(key)
            close = (
                isinstance(then, float)
                and isinstance(now, float)
                and abs(then - now) <= 1e-3 * abs(now)
            )
            if then != now and not close:
                found.append(f"{key} was {then}, and is {now}")
        return found


def write_dark(path: Path, dark: Dark) -> None:
    """Write to a path that `atomic_write` gave."""
    with create(path, FORMAT, VERSION) as file:
        file.attrs.update(noise=dark.noise, frames=dark.frames)
        file.create_dataset("mean", data=dark.mean, fletcher32=True)
        file.create_group("conditions").attrs.update(dark.conditions)


def read_dark_file(path: Path) -> Dark:
    with opened(path, FORMAT, VERSION) as file:
        facts = plain(file.attrs)
        return Dark(
            whole(file["mean"]), facts["noise"], facts["frames"], plain(file["conditions"].attrs)
        )
