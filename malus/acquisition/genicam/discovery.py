"""Finding producers and cameras, and picking the camera that a config means."""

import logging
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from malus.acquisition.genicam import producers as _producers
from malus.acquisition.genicam.library import optional
from malus.errors import DeviceError

PATH_VARIABLE = f"GENICAM_GENTL{64 if sys.maxsize > 2**32 else 32}_PATH"
SCAN_TIMEOUT_S = 1.0
"""GigE Vision gives a camera this long to answer."""

_ACCESS = {0: "unknown", 1: "available", 2: "read-only", 3: "unreachable"}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CameraInfo:
    """A camera as one producer lists it. What the producer doesn't say is empty."""

    vendor: str
    model: str
    serial: str
    id: str
    interface: str
    """The transport, such as GEV for GigE Vision or U3V for USB3 Vision."""
    status: str
    """available, in use, read-only, unreachable or unknown."""
    producer: str
    producer_vendor: str

    @property
    def name(self) -> str:
        return f"{self.model} (serial {self.serial})" if self.serial else f"{self.model} {self.id}"

    @property
    def identity(self) -> tuple[str, str]:
        """What stays the same on another port or through another producer."""
        return self.model, self.serial or self.id


def find_cameras(producers: Sequence[Path] = ()) -> list[CameraInfo]:
    """The cameras of these producers or, with none given, of all that are installed."""
    with _producers.scanning():
        return list(scan(producers, SCAN_TIMEOUT_S))


def no_camera_advice(producers: Sequence[Path] = ()) -> str:
    """What to install or check when `find_cameras(producers)` finds nothing."""
    if paths := producers or installed_producers():
        return (
            f"No camera was found by {', '.join(map(str, paths))}. Check its cable and power, that "
            "the producer is from the camera's maker, and that the maker's own viewer sees it. "
            "A GigE camera must be on this computer's subnet and allowed through its firewall."
        )
    folders = os.environ.get(PATH_VARIABLE)
    state = f"has no .cti file in its folders ({folders})" if folders else "is not set"
    return (
        f"No GenTL producer was found: {PATH_VARIABLE} {state}. Install the camera maker's "
        "software (Lucid Arena, FLIR Spinnaker, Basler pylon, Allied Vision Vimba X, IDS peak, "
        f"...) and open a new terminal. Or set {PATH_VARIABLE} to the folder of its .cti file, "
        "or name that file: `producer:` in a config, `--producer` for `malus devices`."
    )


def installed_producers() -> list[Path]:
    folders = filter(None, os.environ.get(PATH_VARIABLE, "").split(os.pathsep))
    return [path for folder in folders for path in sorted(Path(folder).glob("*.cti"))]


def scan(producers: Sequence[Path], timeout_s: float) -> dict[CameraInfo, Any]:
    """Each camera with its harvesters device. Call it inside `producers.scanning()`."""
    found: dict[CameraInfo, Any] = {}
    failures = []
    for path in dict.fromkeys(path.resolve() for path in producers or installed_producers()):
        try:
            found |= {_describe(path, each): each for each in _producers.devices(path, timeout_s)}
        except DeviceError as error:
            failures.append(error)
    if failures and (producers or not found):
        raise DeviceError("\n".join(map(str, failures)))
    for failure in failures:  # One maker's broken installation mustn't hide another's camera.
        log.warning("%s", failure)
    return found


def _describe(producer: Path, device: Any) -> CameraInfo:
    known = device.property_dict
    return CameraInfo(
        vendor=known["vendor"] or "",
        model=known["model"] or "",
        serial=known["serial_number"] or "",
        id=known["id_"] or "",
        interface=known["tl_type"] or "",
        status=_ACCESS.get(known["access_status"] or 0, "in use"),
        producer=str(producer),
        producer_vendor=optional(lambda: device.parent.parent.vendor, ""),
    )


def choose(cameras: Sequence[CameraInfo], serial: str | None, model: str | None) -> CameraInfo:
    """The one camera that fits, through its own maker's producer if several list it."""
    fitting = [
        camera
        for camera in cameras
        if serial in (None, camera.serial) and (model or "").lower() in camera.model.lower()
    ]
    if not fitting:
        given = {"serial": serial, "model": model}
        wanted = " and ".join(
            f"{key} {value!r}" for key, value in given.items() if value is not None
        )
        raise DeviceError(f"no camera has {wanted}. Found: {_names(cameras)}")
    if len({camera.identity for camera in fitting}) > 1:
        raise DeviceError(f"several cameras fit: {_names(fitting)}. Choose one with `serial`.")
    # A third party's producer may draw a trial notice into the frames.
    return max(
        fitting, key=lambda c: c.vendor.lower().split()[:1] == c.producer_vendor.lower().split()[:1]
    )


def _names(cameras: Sequence[CameraInfo]) -> str:
    return ", ".join(dict.fromkeys(camera.name for camera in cameras))
