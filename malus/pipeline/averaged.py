"""The mean of a live instrument's frames at one setting, for a dark or a calibration's step."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from malus.acquisition.polarimeter.settings import PolarimeterSettings
from malus.acquisition.source import Capture
from malus.errors import DeviceError
from malus.pipeline.config import Config, SettingError
from malus.pipeline.levels import dark_conditions
from malus.processing.averaging import Averager

_SILENCE_S = 30.0
_BRIGHTEST_DARK = 0.1
"""Of the range. A mean above this was not taken in the dark."""


class Averaged(NamedTuple):
    averager: Averager
    noise: float
    """Of one frame."""
    saturation: float
    conditions: dict[str, Any]

    @property
    def brightest(self) -> Any:
        """Each pixel in its brightest state, as a share of the range above the black level."""
        mean, black = self.averager.mean, self.conditions.get("black_level", 0)
        return (mean.reshape(-1, *mean.shape[-2:]).max(0) - black) / (self.saturation - black)

    def light_seen(self) -> str | None:
        """In words, if this is too bright for a dark."""
        level = float(np.quantile(self.brightest, 0.99))
        return f"sees light, at {level:.0%} of its range" if level > _BRIGHTEST_DARK else None


def open_steady(config: Config, what: str) -> closing[Any]:
    """The config's instrument, which has to keep its exposure for `what`."""
    settings = config.source
    with config.blaming():
        if settings is None or settings.type == "files":
            raise SettingError(("source",), f"{what} needs an instrument, not files")
        if settings.exposure_us == "auto":
            raise SettingError(("source", "exposure_us"), f"{what} needs one exposure, not auto")
    if isinstance(settings, PolarimeterSettings):  # Sliding results would share their frames.
        settings = settings.model_copy(update={"sliding": False})
    return closing(settings.open())


def average(config: Config, source: Any, frames: int, on_frame: Callable[[], None]) -> Averaged:
    """Of the next frames, at least two."""
    info, averager = source.info, Averager()
    raw = np.empty(info.shape, info.dtype)
    # A polarimeter's cycle may take minutes, and each of its steps has a time-out of its own.
    silence_s = math.inf if isinstance(config.source, PolarimeterSettings) else _SILENCE_S
    while averager.frames < frames:
        capture = _read(source, raw, silence_s)
        levels = config.processing.saturation, capture.saturation
        saturation = min(filter(None, levels), default=0) or float(np.iinfo(raw.dtype).max)
        averager.add(raw, saturation=saturation, packing=info.packing)
        if averager.frames == 1:
            first, conditions = averager.mean.copy(), dark_conditions(info, capture)
        if dark_conditions(info, capture) != conditions:
            raise DeviceError(f"{info.name} changed its settings while its frames were averaged")
        on_frame()
    variance = float(np.square(first - averager.mean).mean()) * frames / (frames - 1)
    # Rounding to whole counts hides noise below that of the rounding itself.
    return Averaged(averager, max(variance, 1 / 12) ** 0.5, saturation, conditions)


def _read(source: Any, raw: Any, silence_s: float) -> Capture:
    deadline = time.monotonic() + silence_s
    while time.monotonic() < deadline:
        capture: Capture | None = source.read(raw, 0.1)
        if capture:
            return capture
    raise DeviceError(f"{source.info.name} sent no frame for {silence_s:g} s")
