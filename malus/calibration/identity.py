"""Which instrument a calibration holds for, and the part of it that a region needs."""

import json
import math
from collections.abc import Mapping
from typing import Any

from malus.acquisition.source import SourceInfo
from malus.errors import InputError
from malus.processing.calibration import Calibration
from malus.processing.sensor import SensorCalibration

Facts = Mapping[str, Any]

_OPTICS = (
    "camera", "serial", "binning", "sensor", "layout", "paired", "order",
    "generator_states", "analyser_states",
)  # fmt: skip
_PLUMBING = {
    "baud", "boot_ms", "clock", "limits", "marker_line", "max_volts", "on_close", "reply",
    "reply_end", "temperature", "terminator", "trigger_line",
}  # fmt: skip
"""A device's settings that can't change the light."""


def identity(info: SourceInfo) -> dict[str, Any]:
    """Files don't say which instrument or region they came from."""
    return {**info.details, "camera": info.name, "origin": list(info.origin)} if info.live else {}


def dark_facts(facts: Facts) -> dict[str, Any]:
    """Those that the dark level depends on. A and W depend only on the camera and the region."""
    named = ("camera", "origin", "binning", "pixel_format", "exposure_us", "gain_db", "black_level")
    # The camera's own features count too, where it gives no value in a unit that Malus knows.
    in_units = {
        "BlackLevel": None,
        "Gain": facts.get("gain_db"),
        "ExposureTime": facts.get("exposure_us"),
    }
    own = tuple(name for name, value in in_units.items() if value is None)
    return {k: v for k, v in facts.items() if v is not None and (k in named or k.startswith(own))}


def misfits(then: Facts, now: Facts, also: tuple[str, ...] = ()) -> list[str]:
    """How an instrument differs from what it was, in words, as far as both are known."""
    keys = ["wavelength_nm"] if "wavelength_nm" in then and "wavelength_nm" in now else []
    if "camera" not in then or "camera" not in now:
        return _changed(then, now, keys)
    then, now = _with_drives_opened(then), _with_drives_opened(now)
    for key in then | now:
        # Waiting longer than it took to settle changes nothing.
        hurried = key.startswith("settle_ms.") and now.get(key, 0) < then.get(key, 0)
        if hurried or key in _OPTICS + also or key.startswith("drive."):
            keys.append(key)
    return _changed(then, now, keys)


def fitted[T: (Calibration, SensorCalibration)](
    calibration: T, now: Facts, shape: tuple[int, ...]
) -> T:
    """The calibration for frames of this shape from this instrument, or an InputError."""
    then, size = calibration.metadata, shape[-2:]
    if found := misfits(then, now):
        raise InputError("; ".join(found[:3]))
    own = calibration.shape if isinstance(calibration, SensorCalibration) else calibration.size
    top = left = 0
    if own and "origin" in then and "origin" in now:
        top, left = _offset(then, own, now, size)
    elif own not in ((), size):
        raise InputError(f"the frames have {size} pixels, but the calibration has {own}")
    if isinstance(calibration, SensorCalibration):
        return calibration if own == size else calibration.cropped(top, left, *size)
    if own not in ((), size):
        region = ..., slice(top, top + size[0]), slice(left, left + size[1])
        A, W = (m if m.ndim == 2 else m[region] for m in (calibration.A, calibration.W))
        make = Calibration.paired if calibration.is_paired else Calibration
        metadata = then | {"origin": now["origin"]}
        calibration = make(A, W, noise=calibration.noise, metadata=metadata)
    calibration.check(shape)
    return calibration


def _offset(then: Facts, own: tuple[int, ...], now: Facts, size: tuple[int, ...]) -> list[int]:
    cell = 2 if now.get("sensor") == "dofp" else 1  # In a polarimeter, a cell is one pixel of B.
    shifts = [new - old for new, old in zip(now["origin"], then["origin"], strict=True)]
    was, wanted = (
        f"{cell * width}x{cell * height} pixels at x={facts['origin'][1]}, y={facts['origin'][0]}"
        for facts, (height, width) in ((then, own), (now, size))
    )
    if any(not 0 <= s <= cell * (o - n) for s, o, n in zip(shifts, own, size, strict=True)):
        raise InputError(f"it covers {was}, and the region is {wanted}")
    if any(shift % cell for shift in shifts):
        raise InputError(f"it covers {was}, whose 2x2 cells a region of {wanted} cuts through")
    return [shift // cell for shift in shifts]


def _with_drives_opened(facts: Facts) -> dict[str, Any]:
    opened: dict[str, Any] = {}
    for key, value in facts.items():
        if key.startswith("drive."):
            opened |= {f"{key}.{k}": v for k, v in json.loads(value).items() if k not in _PLUMBING}
        else:
            opened[key] = value
    return opened


def _changed(then: Facts, now: Facts, keys: list[str]) -> list[str]:
    def same(a: Any, b: Any) -> bool:
        numbers = isinstance(a, float) and isinstance(b, float)
        return math.isclose(a, b, rel_tol=1e-3) if numbers else bool(a == b)

    return [
        f"{key} was {then.get(key, 'not set')!s:.200}, and is {now.get(key, 'not set')!s:.200}"
        for key in keys
        if not same(then.get(key), now.get(key))
    ]
