"""A camera from the moment it is opened until it is closed or unplugged."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from malus.acquisition.genicam import discovery, producers
from malus.acquisition.genicam.configure import configure, read_state, set_levels
from malus.acquisition.genicam.discovery import CameraInfo
from malus.acquisition.genicam.library import FAILURES, reason
from malus.acquisition.genicam.linear import binning_of
from malus.acquisition.genicam.settings import CameraSettings
from malus.acquisition.genicam.stream import Stream
from malus.errors import DeviceError

_RESCAN_TIMEOUT_S = 0.2


class Connection:
    """A camera that is set up and acquiring."""

    def __init__(
        self, camera: CameraInfo, device: Any, settings: CameraSettings, mosaic: bool
    ) -> None:
        self.camera = camera
        self._settings, self._mosaic = settings, mosaic
        try:
            self._acquirer = producers.acquire(Path(camera.producer), device)
        except FAILURES as error:
            raise DeviceError(
                f"{camera.name} can't be opened: {reason(error)}. Close any program that uses it."
            ) from error
        try:
            with naming(camera):
                self.stream = Stream(self._acquirer)
                self.features = self.stream.features
                self.state = configure(self.features, settings, mosaic)
                self.shape = self.state.format.shape(
                    self.state.region.height, self.state.region.width
                )
                self.binning = binning_of(self.features)
                self.component = self.features.get("ComponentSelector")
                self._pulse = self._feel()
                self.stream.start()
        except BaseException:
            self.close()
            raise

    def _feel(self) -> list[object]:
        return [self.features.get(name) for name in ("Width", "PixelFormat", "TriggerMode")]

    def is_alive(self) -> bool:
        """Whether the camera still answers, and has not been reset."""
        try:
            return self._feel() == self._pulse
        except FAILURES:
            return False

    def resume(self, exposure_us: float | None, gain_db: float | None) -> None:
        """Start the stopped stream with these settings, or with what the camera took of them."""
        try:
            set_levels(self.features, exposure_us, gain_db)
        finally:
            self.state = read_state(self.features, self._settings, self._mosaic, self.state.chunks)
            self.stream.start()

    def close(self) -> None:
        producers.release(Path(self.camera.producer), self._acquirer)


def connect(settings: CameraSettings, mosaic: bool) -> Connection:
    paths = [settings.producer] if settings.producer else []
    with producers.scanning():
        found = discovery.scan(paths, discovery.SCAN_TIMEOUT_S)
        if not found:
            raise DeviceError(discovery.no_camera_advice(paths))
        camera = discovery.choose(list(found), settings.serial, settings.model)
        return Connection(camera, found[camera], settings, mosaic)


def reconnect(camera: CameraInfo, settings: CameraSettings, mosaic: bool) -> Connection | None:
    """Open that very camera through the same producer, if it is there."""
    with producers.scanning():
        for found, device in discovery.scan([Path(camera.producer)], _RESCAN_TIMEOUT_S).items():
            if found.identity == camera.identity:
                return Connection(found, device, settings, mosaic)
    return None


@contextmanager
def naming(camera: CameraInfo) -> Iterator[None]:
    """Turn any failure into a DeviceError that starts with the camera's name."""
    try:
        yield
    except (DeviceError, *FAILURES) as error:
        raise DeviceError(f"{camera.name}: {reason(error)}") from error
