"""Records a dark frame from the source of a config."""

from collections.abc import Callable
from pathlib import Path

from malus.errors import DeviceError, FileError
from malus.pipeline.averaged import average, open_steady
from malus.pipeline.config import Config
from malus.storage import hdf5
from malus.storage.atomic import atomic_write
from malus.storage.dark import Dark, write_dark


def record_dark(
    config: Config,
    path: Path,
    frames: int,
    *,
    overwrite: bool = False,
    on_frame: Callable[[], None] = lambda: None,
) -> Dark:
    """Average at least two frames, and save them with the settings that they were taken with."""
    if path.suffix.lower() not in hdf5.ENDINGS:
        raise FileError(f"{path}: a dark file's name ends in .h5")
    with atomic_write(path, overwrite) as temporary, open_steady(config, "a dark") as source:
        found = average(config, source, frames, on_frame)
        if seen := found.light_seen():
            raise DeviceError(f"{source.info.name} {seen}. Cover the lens and try again")
        dark = Dark(found.averager.mean, found.noise, frames, found.conditions)
        write_dark(temporary, dark)
    return dark
