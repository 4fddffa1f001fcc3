"""Applying a config to a camera, and reading back what the camera made of it."""

import re
from dataclasses import dataclass

from malus.acquisition.genicam import formats
from malus.acquisition.genicam.features import Features, Value
from malus.acquisition.genicam.formats import PixelFormat
from malus.acquisition.genicam.linear import check_linear, make_linear
from malus.acquisition.genicam.settings import CameraSettings, Region
from malus.acquisition.genicam.triggers import enable_chunks, set_trigger, trigger_source
from malus.errors import DeviceError

_EXPOSURE = ("ExposureTime", "ExposureTimeAbs", "ExposureTimeRaw")
_GAIN = ("Gain", "GainAbs", "GainRaw")
_BLACK_LEVEL = ("BlackLevel", "BlackLevelAbs", "BlackLevelRaw")
_RATE = ("AcquisitionFrameRate", "AcquisitionFrameRateAbs")
_RATE_LIMIT = ("AcquisitionFrameRateEnable", "AcquisitionFrameRateEnabled")
_LINE_TIME_US = 50.0
_GAIN_STEP_DB = 0.5


@dataclass(frozen=True)
class State:
    """How a camera is set, as read back from it."""

    format: PixelFormat
    codes: frozenset[int]
    """The camera's PFNC codes for frames that are stored as `format` is."""
    region: Region
    exposure_us: float | None
    gain_db: float | None
    fps: float | None
    trigger: str | None
    saturation: float
    black_level: float | None
    chunks: dict[str, str]
    levels: dict[str, Value]
    """Exposure, gain and black level under the camera's own names, in its own units."""


def configure(features: Features, settings: CameraSettings, mosaic: bool) -> State:
    """Set up a camera that is not acquiring. The order is that in which features limit others."""
    features.prefer("AcquisitionMode", "Continuous")
    features.prefer("GenDCStreamingMode", "Off")
    features.prefer("ExposureMode", "Timed")
    _select_component(features, mosaic)
    make_linear(features)
    _set_format(features, settings.pixel_format, mosaic)
    make_linear(features)  # The format decides which features exist.
    set_trigger(features, settings.trigger)
    features.prefer("GainSelector", "All", "AnalogAll")
    features.prefer("BlackLevelSelector", "All", "AnalogAll")
    if settings.black_level is None:
        _zero_black_level(features)
    _limit_rate(features, settings.fps)
    for name, value in settings.features.items():
        features.set(name, value)
    if settings.region:
        _set_region(features, settings.region)
    exposure_us = None if settings.exposure_us == "auto" else settings.exposure_us
    set_levels(features, exposure_us, settings.gain_db)
    if settings.fps:
        features.set(features.first(*_RATE) or _RATE[0], settings.fps)
        set_levels(features, exposure_us, None)  # Some cameras shorten it to reach the rate.
    check_linear(features, mosaic)
    source = trigger_source(features)
    return read_state(features, settings, mosaic, enable_chunks(features, source) if source else {})


def read_state(
    features: Features, settings: CameraSettings, mosaic: bool, chunks: dict[str, str]
) -> State:
    usable = formats.usable(features.choices("PixelFormat"), mosaic)
    pixel_format = formats.require(features.get("PixelFormat"), usable)
    region = Region(
        x=features.get("OffsetX") or 0,
        y=features.get("OffsetY") or 0,
        width=features.get("Width"),
        height=features.get("Height"),
    )
    if pixel_format.colour and (region.x % 4 or region.y % 4):
        raise DeviceError(
            "on a colour sensor, the region's x and y must be multiples of 4: cameras differ in "
            "how they name the colours elsewhere"
        )
    exposure, gain, trigger = (
        exposure_name(features),
        _gain_name(features),
        trigger_source(features),
    )
    rate = features.first("ResultingFrameRate", "AcquisitionResultingFrameRate", *_RATE)
    levels = (features.first(*names) for names in (_EXPOSURE, _GAIN, _BLACK_LEVEL))
    return State(
        format=pixel_format,
        codes=_codes(features, pixel_format),
        region=region,
        exposure_us=features.get(exposure) if exposure else None,
        gain_db=features.get(gain) if gain else None,
        fps=features.get(rate) if rate and not trigger else None,
        trigger=trigger,
        saturation=settings.saturation or _saturation(features, pixel_format),
        black_level=_black_level(features, settings.black_level),
        chunks=chunks,
        levels={
            name: value for name in levels if name and (value := features.get(name)) is not None
        },
    )


def pinned(settings: CameraSettings, state: State) -> CameraSettings:
    """Settings that bring back `state` in a camera that has lost power and forgotten it."""
    return settings.model_copy(
        update={
            "pixel_format": state.format.name,
            "region": state.region,
            "exposure_us": state.exposure_us,
            "gain_db": state.gain_db,
            "features": settings.features | state.levels,
        }
    )


def exposure_name(features: Features) -> str | None:
    """The feature that holds the exposure in microseconds."""
    name = features.first(*_EXPOSURE)
    if name is None or features.get("ExposureMode") not in (None, "Timed"):
        return None
    unit = features.node(name).unit
    return name if unit in ("us", "µs") or not (unit or name.endswith("Raw")) else None


def _gain_name(features: Features) -> str | None:
    """The feature that holds the gain in dB. Without that unit it may be a factor, or steps."""
    name = features.first(*_GAIN)
    return name if name and features.node(name).unit == "dB" else None


def set_levels(features: Features, exposure_us: float | None, gain_db: float | None) -> None:
    for key, value, name, names, slack in (
        ("exposure_us", exposure_us, exposure_name(features), _EXPOSURE, _LINE_TIME_US),
        ("gain_db", gain_db, _gain_name(features), _GAIN, _GAIN_STEP_DB),
    ):
        if value is None:
            continue
        if name is None:
            own = features.first(*names)
            advice = (
                f"Set {own} under `features`, in the camera's own unit." if own else "Remove it."
            )
            raise DeviceError(f"`{key}`: the camera has no such setting in that unit. {advice}")
        features.set(name, round(value) if isinstance(features.get(name), int) else value, slack)


def _select_component(features: Features, mosaic: bool) -> None:
    """Leave only the sensor's raw image on, in a camera that can also send computed ones."""
    wanted = ("PolarizedRaw", "Raw", "Intensity") if mosaic else ("Intensity", "Raw")
    raw = features.prefer("ComponentSelector", *wanted)
    if raw and features.node("ComponentEnable") is not None:
        features.set("ComponentEnable", True)
        for component in features.each("ComponentSelector"):
            if component not in (None, raw) and features.get("ComponentEnable"):
                features.set("ComponentEnable", False)


def _set_format(features: Features, name: str | None, mosaic: bool) -> None:
    usable = formats.usable(features.choices("PixelFormat"), mosaic)
    if name is None:
        name = features.get("PixelFormat")
        if usable and name not in [each.name for each in usable]:
            name = usable[0].name
    features.set("PixelFormat", formats.require(name, usable).name)


def _set_region(features: Features, region: Region) -> None:
    for offset, start, size, length in (
        ("OffsetX", region.x, "Width", region.width),
        ("OffsetY", region.y, "Height", region.height),
    ):
        if features.writable(offset):  # The old offset limits the new size.
            features.set(offset, 0)
        features.set(size, length)
        if start or features.get(offset):
            features.set(offset, start)


def _limit_rate(features: Features, fps: float | None) -> None:
    """An old limit would cap the exposure, or have the camera ignore triggers."""
    features.prefer("AcquisitionFrameRateAuto", "Off")
    if (limit := features.first(*_RATE_LIMIT)) and features.writable(limit):
        features.set(limit, fps is not None)
    if fps and (rate := features.first(*_RATE)):
        node = features.node(rate)  # The exposure and the region may yet widen its range.
        features.set(rate, min(max(fps, node.min), node.max))


def _zero_black_level(features: Features) -> None:
    name = features.first(*_BLACK_LEVEL)
    if name and features.writable(name) and features.node(name).min <= 0:
        features.set(name, 0)


def _black_level(features: Features, given: float | None) -> float | None:
    """Only 0 means the same in every camera: the unit may be counts at any depth, or percent."""
    name = features.first(*_BLACK_LEVEL)
    if given is not None or name is None:
        return given
    if offset := features.get(name):
        raise DeviceError(
            f"{name} is {offset:g}, in a unit that differs between cameras. Set `black_level` to "
            "the mean raw value with the lens covered, or DoLP would read too low."
        )
    return 0.0


def _saturation(features: Features, pixel_format: PixelFormat) -> float:
    name = features.first("AdcBitDepth", "ADCBitDepth", "SensorBitDepth", "BslSensorBitDepth")
    bits = re.search(r"\d+", str(features.get(name))) if name else None
    highest = pixel_format.saturation(int(bits[0]) if bits else None)
    # Cameras that put 12 bits at the lower end of Mono16 say so here.
    return float(min(highest, features.get("PixelDynamicRangeMax") or highest))


def _codes(features: Features, wanted: PixelFormat) -> frozenset[int]:
    """Empty if the camera numbers its formats in a way of its own."""
    codes = set()
    for entry in features.node("PixelFormat").entries:
        other = formats.parse(entry.symbolic)
        if other and (other.bits, other.packing, other.colour) == (
            wanted.bits,
            wanted.packing,
            wanted.colour,
        ):
            codes.add(entry.value & 0xFFFFFFFF)
    return frozenset(code for code in codes if code >> 24)
