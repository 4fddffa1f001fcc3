"""Live, calibrated polarimetry. Names load on first use, so that a subscriber starts fast."""

from importlib import import_module

from malus.errors import MalusError as MalusError

TYPE_CHECKING = False  # Ctrl-C gives a traceback until this file ends, and `typing` is slow.
if TYPE_CHECKING:
    from typing import Any

    from malus.calibration.ecm import ecm as ecm
    from malus.calibration.faults import CalibrationError as CalibrationError
    from malus.calibration.references import Polarizer as Polarizer
    from malus.calibration.references import Retarder as Retarder
    from malus.calibration.rotating import fit_rotating_retarders as fit_rotating_retarders
    from malus.calibration.sensor import calibrate_sensor as calibrate_sensor
    from malus.learn.augment import Augment as Augment
    from malus.pipeline.raw_subscriber import RawSubscriber as RawSubscriber
    from malus.pipeline.recordings import open_recording as open_recording
    from malus.pipeline.specimen import capture as capture
    from malus.processing.analysed import measure_stokes as measure_stokes
    from malus.processing.angles import angle_difference as angle_difference
    from malus.processing.angles import angle_mean as angle_mean
    from malus.processing.angles import angle_spread as angle_spread
    from malus.processing.averaging import Averager as Averager
    from malus.processing.calibration import Calibration as Calibration
    from malus.processing.dofp import demosaic as demosaic
    from malus.processing.mueller import decompose as decompose
    from malus.processing.sensor import SensorCalibration as SensorCalibration
    from malus.processing.transforms.transform import Transform as Transform
    from malus.processing.transforms.transform import flip as flip
    from malus.processing.transforms.transform import rotate as rotate
    from malus.stream.control import Control as Control
    from malus.stream.subscriber import Subscriber as Subscriber

__version__ = "0.1.0"

_MODULES = {
    "CalibrationError": "calibration.faults",
    "Polarizer": "calibration.references",
    "Retarder": "calibration.references",
    "ecm": "calibration.ecm",
    "fit_rotating_retarders": "calibration.rotating",
    "Augment": "learn.augment",
    "capture": "pipeline.specimen",
    "open_recording": "pipeline.recordings",
    "Averager": "processing.averaging",
    "Calibration": "processing.calibration",
    "Transform": "processing.transforms.transform",
    "angle_difference": "processing.angles",
    "angle_mean": "processing.angles",
    "angle_spread": "processing.angles",
    "calibrate_sensor": "calibration.sensor",
    "decompose": "processing.mueller",
    "demosaic": "processing.dofp",
    "flip": "processing.transforms.transform",
    "measure_stokes": "processing.analysed",
    "rotate": "processing.transforms.transform",
    "Control": "stream.control",
    "RawSubscriber": "pipeline.raw_subscriber",
    "SensorCalibration": "processing.sensor",
    "Subscriber": "stream.subscriber",
}

__all__ = ["MalusError", *_MODULES]


def __getattr__(name: str) -> "Any":
    if name not in _MODULES:
        raise AttributeError(f"module 'malus' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"malus.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
