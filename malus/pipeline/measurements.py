"""How each kind of raw frame becomes maps."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from malus.acquisition.source import SourceInfo
from malus.calibration.history import history_of, last_check
from malus.calibration.identity import dark_facts, fitted, identity
from malus.errors import InputError, MalusError
from malus.optics import colour_filters
from malus.optics.colour import order_at
from malus.optics.mosaic import METHODS, SONY, Layout, check_layout
from malus.optics.outputs import Output
from malus.pipeline.config import ProcessingSettings, SettingError
from malus.pipeline.drift import InUse
from malus.processing.analysed import measure_stokes
from malus.processing.calibration import Calibration
from malus.processing.dofp import check_method, demosaic
from malus.processing.levels import find_packing, unpacked_shape
from malus.processing.maps import Maps, dofp_outputs, mueller_outputs
from malus.processing.mueller import TOLERANCE, decompose
from malus.processing.sensor import SensorCalibration
from malus.storage import hdf5
from malus.storage.dark import Dark
from malus.storage.inputs import ReadOptions, read_matrices

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Measurement:
    compute: Callable[..., Maps]
    """Takes a frame and the keywords of `demosaic`."""
    choose: Callable[[Iterable[str] | None], dict[str, Output]]
    size: tuple[int, ...]
    last_step: Mapping[str, Any] = field(default_factory=dict)
    """Keywords for whichever step derives the outputs."""
    noise_gain: float = 1.0
    """The noise of s0 or M[0, 0] for unit noise in the frames."""
    calibration: Calibration | None = None
    file: InUse | None = None
    """The calibration's or the sensor's, if it is one of Malus's."""
    offsets: Dark | None = None
    """A sensor calibration's."""
    colour: str | None = None
    """The Bayer order at the top left corner of the frames."""
    sensor: SensorCalibration | None = None
    """Cropped to the frames."""


def measurement(
    settings: ProcessingSettings,
    info: SourceInfo,
    options: ReadOptions,
    replayed: bool = False,
    sensor: SensorCalibration | None = None,
) -> Measurement:
    """`sensor` serves where `settings` name none. It fits the frames. Its offsets are unused."""
    settings.check_kind(info.kind)
    if info.kind == "mosaic":
        return _mosaic(settings, info, options, replayed, sensor)
    size = tuple(n // settings.binning for n in info.shape[-2:])
    if 0 in size:
        raise SettingError(("processing", "binning"), f"exceeds frames of {info.shape[-2:]}")
    if info.kind == "intensities":
        return _intensities(settings, info, options, size, replayed)
    if info.kind == "mueller":
        tolerance = TOLERANCE if settings.tolerance is None else settings.tolerance
        last_step = {"tolerance": tolerance, "cloude_filter": settings.cloude_filter}
        return Measurement(_decompose, mueller_outputs, size, last_step)
    assert info.matrices is not None
    rows = info.matrices[0]
    gain = float(np.linalg.norm(np.linalg.pinv(rows)[0]))
    return Measurement(partial(measure_stokes, analyser=rows), dofp_outputs, size, {}, gain)


def layout_of(settings: ProcessingSettings, info: SourceInfo) -> Layout:
    """At the top left corner of the frames."""
    return check_layout(np.roll(settings.layout or info.layout or SONY, info.origin, axis=(0, 1)))


def colour_of(settings: ProcessingSettings, info: SourceInfo) -> str | None:
    """The Bayer order at the top left corner of the frames, or None for a mono sensor."""
    key, order = ("processing", "colour"), settings.colour or info.colour
    if order == "mono" and info.colour:
        raise SettingError(key, f"{info.name} is a colour sensor, not mono")
    if order is None or order == "mono":
        if settings.white is not None:
            raise SettingError(("processing", "white"), "needs a colour sensor: give `colour`")
        return None
    try:
        return order_at(order, *info.origin)
    except InputError as error:
        raise SettingError(key, f"{info.name}: {error}") from error


def _mosaic(
    settings: ProcessingSettings,
    info: SourceInfo,
    options: ReadOptions,
    replayed: bool,
    sensor: SensorCalibration | None,
) -> Measurement:
    colour = colour_of(settings, info)
    side = 4 if colour else 2
    size = unpacked_shape(info.shape, info.dtype, find_packing(info.packing))
    if min(size) < side:
        raise InputError(
            f"{info.name}: a mosaic is at least {side}x{side}, not {size[0]}x{size[1]}"
        )
    layout, file, offsets = layout_of(settings, info), None, None
    keywords: dict[str, Any] = {}
    if path := settings.sensor:
        whole = SensorCalibration.load(path)
        try:
            sensor = _fitted(whole, info, options, size)
            # Files don't tell their layout, so the sensor's holds unless one is set.
            if sensor.layout != layout and (info.live or settings.layout):
                raise InputError(f"its layout is {sensor.layout}, not {layout}")
        except InputError as error:
            problem = f"{path} doesn't fit {info.name}: {error}"
            raise SettingError(("processing", "sensor"), problem) from error
        file, offsets = _in_use("sensor", path, whole, info, replayed), _offsets(sensor)
    if sensor:
        # Only `Levels` subtracts the offsets, and an average has lost them already.
        layout, keywords = sensor.layout, {"sensor": sensor, "dark": 0.0}
    if settings.method == "superpixel":
        size = tuple(n // side for n in size)
    try:  # The model is kept, so that a run doesn't change with its file.
        method = check_method(settings.method, layout, colour=bool(colour)) or settings.method
    except MalusError as error:
        raise SettingError(("processing", "method"), str(error)) from error
    compute = partial(demosaic, method=method, layout=layout, colour=colour or "mono", **keywords)
    choose = partial(dofp_outputs, colour=bool(colour))
    interpolation = (colour_filters.METHODS if colour else METHODS).get(str(method))
    gain = interpolation.noise_gain if interpolation else 1.0
    return Measurement(
        compute,
        choose,
        size,
        noise_gain=gain,
        file=file,
        offsets=offsets,
        colour=colour,
        sensor=sensor,
    )


def _offsets(sensor: SensorCalibration) -> Dark:
    known = sensor.metadata
    conditions = dark_facts(known)
    return Dark(sensor.offset, known.get("dark_noise", 0.0), known.get("frames", 1), conditions)


def _fitted[T: (Calibration, SensorCalibration)](
    whole: T, info: SourceInfo, options: ReadOptions, shape: Any
) -> T:
    of_files = {"wavelength_nm": float(options.wavelength)} if options.wavelength else {}
    return fitted(whole, identity(info) or of_files, shape)


def _in_use(
    key: str, path: Path, whole: Calibration | SensorCalibration, info: SourceInfo, replayed: bool
) -> InUse:
    """A check that failed says nothing against frames that were saved before it."""
    live = info.live and not replayed
    check = last_check(path, lambda: whole.hash, whole.metadata) if live else None
    if check and not check.passed:
        raise SettingError(
            ("processing", key),
            f"{path} failed its check of {check.date:%Y-%m-%d %H:%M %Z} (see {history_of(path)}). "
            "Calibrate again, or repeat `malus calibrate check`",
        )
    if live and not check and not whole.metadata.get("validated"):
        log.warning("%s has not been validated: run `malus calibrate check`.", path)
    return InUse(path, whole, check)


def _intensities(
    settings: ProcessingSettings,
    info: SourceInfo,
    options: ReadOptions,
    size: tuple[int, ...],
    replayed: bool,
) -> Measurement:
    key, path = ("processing", "calibration"), settings.calibration
    if path is None and info.matrices is None:
        raise SettingError(key, f"{info.name} needs A and W: give a calibration")
    own = path is not None and path.suffix.lower() in hdf5.ENDINGS
    try:
        if path and own:
            whole = Calibration.load(path)
        else:
            matrices: Any = read_matrices(path, options) if path else info.matrices
            whole = (Calibration.paired if len(info.shape) == 3 else Calibration)(*matrices)
        calibration = _fitted(whole, info, options, info.shape)
        binned = calibration.binned(settings.binning)
    except InputError as error:
        raise SettingError(
            key, f"{path or 'the one that came with it'} doesn't fit {info.name}: {error}"
        ) from error
    if settings.cloude_filter and calibration.rows == 3:
        raise SettingError(("processing", "cloude_filter"), "needs all four rows of M")
    tolerance = calibration.tolerance if settings.tolerance is None else settings.tolerance
    last_step = {"tolerance": tolerance, "cloude_filter": settings.cloude_filter}
    return Measurement(
        binned.measure,
        partial(mueller_outputs, rows=calibration.rows),
        size,
        last_step,
        binned.noise_gain,
        calibration,
        _in_use("calibration", path, whole, info, replayed) if path and own else None,
    )


def _decompose(matrices: Any, **keywords: Any) -> Maps:
    for raw_only in ("dark", "saturation", "clipped", "count"):
        keywords.pop(raw_only, None)
    return decompose(matrices, **keywords)
