"""Opening a polarimeter's camera and devices, and closing them again if anything fails."""

import re
from contextlib import ExitStack, suppress

from malus.acquisition.devices.bench import Bench
from malus.acquisition.genicam import formats
from malus.acquisition.polarimeter.instrument import Polarimeter
from malus.acquisition.polarimeter.sequence import TriggeredCamera
from malus.acquisition.polarimeter.settings import PolarimeterSettings, Stepped
from malus.errors import DeviceError


def open_polarimeter(settings: PolarimeterSettings) -> Polarimeter:
    with ExitStack() as opened:
        camera = open_camera(settings)
        opened.callback(camera.close)
        bench = Bench(settings.devices)
        opened.callback(bench.close)
        polarimeter = Polarimeter(settings, camera, bench)
        opened.pop_all()
    return polarimeter


def open_camera(settings: PolarimeterSettings) -> TriggeredCamera:
    """The camera alone, waiting for triggers, in an unpacked format."""
    wanted, dofp = settings.camera, settings.sensor == "dofp"
    if isinstance(settings.sequencing, Stepped):
        wanted = wanted.model_copy(update={"trigger": "software"})
    else:  # On the falling edge, the exposure would run on into the next state.
        features = {"TriggerActivation": "RisingEdge"} | wanted.features
        wanted = wanted.model_copy(update={"features": features})
    camera = wanted.open(mosaic=dofp)
    stored = formats.parse(str(camera.info.details["pixel_format"]))
    assert stored
    misfit = _misfit(stored, dofp)
    if not (misfit or stored.packing):
        return camera
    camera.close()
    if misfit:
        raise DeviceError(f"{camera.info.name}: {misfit}")
    for bits in (stored.bits, 16):
        name = re.sub(r"\d\d\D+$", str(bits), stored.name)
        with suppress(DeviceError):
            return wanted.model_copy(update={"pixel_format": name}).open(mosaic=dofp)
    raise DeviceError(
        f"{camera.info.name}: {stored.name} is packed. Set a `pixel_format` that ends in a number."
    )


def _misfit(stored: formats.PixelFormat, dofp: bool) -> str | None:
    if stored.colour:
        return "a polarimeter needs a mono sensor, and this one is colour"
    if stored.polarized and not dofp:
        return f"{stored.name} comes from a polarization sensor. Set `sensor: dofp`."
    return None
