"""Which dark level, saturation level and noise floor hold for a frame."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

from malus.acquisition.source import Capture, SourceInfo
from malus.calibration.identity import dark_facts
from malus.pipeline.config import ProcessingSettings, SettingError
from malus.processing.levels import find_packing, unpacked_shape
from malus.storage import hdf5
from malus.storage.dark import Dark, read_dark_file
from malus.storage.inputs import ReadOptions, read_dark

log = logging.getLogger(__name__)

_KEY = ("processing", "dark")


def dark_conditions(info: SourceInfo, capture: Capture) -> dict[str, Any]:
    """Everything that the dark level of a frame depends on, as far as it is known."""
    levels = {key: getattr(capture, key) for key in ("exposure_us", "gain_db", "black_level")}
    return dark_facts({**info.details, "camera": info.name, "origin": list(info.origin), **levels})


class FrameLevels(NamedTuple):
    dark: Any
    dark_applied: bool
    saturation: float | None
    dark_noise: float


class Levels:
    """`upload` brings a dark frame to the device that computes.

    A dark has to fit the first frame, unless frames are `replayed`, which may be in any order.
    A sensor calibration's `offsets` serve where there is no other dark, and need not fit at first.
    """

    def __init__(
        self,
        settings: ProcessingSettings,
        info: SourceInfo,
        options: ReadOptions,
        upload: Any,
        replayed: bool = False,
        offsets: Dark | None = None,
    ) -> None:
        self._settings, self._info = settings, info
        self._recorded: Dark | None = None
        self._fitted = True if replayed else None
        dark: Any = info.dark if settings.dark is None else settings.dark
        self._name = str(settings.dark)
        if dark is None and offsets is not None:
            self._name = f"The dark in {settings.sensor}"
            self._recorded, self._fitted, dark = offsets, True, offsets.mean
        elif isinstance(dark, Path) and dark.suffix.lower() in hdf5.ENDINGS:
            self._recorded = read_dark_file(dark)
            dark = self._recorded.mean
        elif isinstance(dark, Path) and info.live:
            raise SettingError(
                _KEY,
                f"{dark} doesn't say which exposure and gain it holds for. "
                "Record one with `malus calibrate dark`",
            )
        elif isinstance(dark, Path):
            dark = read_dark(dark, options)
        self.host_dark = dark
        """The level or the frames that are subtracted where they fit, or None."""
        if hasattr(dark, "shape"):
            shape = unpacked_shape(info.shape, info.dtype, find_packing(info.packing))
            if dark.shape not in (shape, shape[-2:]):
                raise SettingError(_KEY, f"{settings.dark} is {dark.shape}, but frames are {shape}")
            dark = upload(dark)
        self._dark = dark

    def of(self, capture: Capture) -> FrameLevels:
        saturation = self._settings.saturation or capture.saturation
        if self._info.live and saturation and capture.saturation:
            saturation = min(saturation, capture.saturation)  # No setting unclips a camera.
        if self._dark is None or not self._fits(capture):
            return FrameLevels(
                capture.black_level or 0.0, False, saturation, capture.dark_noise or 0
            )
        noise = self._recorded.noise if self._recorded else capture.dark_noise
        return FrameLevels(self._dark, True, saturation, noise or 0)

    def warm_up(self) -> list[FrameLevels]:
        """One of each sort that `of` gives, so that their kernels can be compiled beforehand."""
        darks = [0.0] if self._dark is None else [self._dark, 0.0][: 1 + self._info.live]
        return [FrameLevels(dark, False, self._settings.saturation, 0) for dark in darks]

    def _fits(self, capture: Capture) -> bool:
        if self._recorded is None or not self._info.live:
            return True
        misfits = self._recorded.misfits(dark_conditions(self._info, capture))
        if misfits:
            problem = f"{self._name} doesn't fit: {'; '.join(misfits)}."
            if self._fitted is None:
                raise SettingError(_KEY, f"{problem} Record another with `malus calibrate dark`")
            if self._fitted:
                log.warning("%s It is not applied until the settings fit again.", problem)
        self._fitted = not misfits
        return self._fitted
