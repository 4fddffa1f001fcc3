"""A polarimeter used as a light meter: set the cells, and read the middle of the image."""

import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple, Protocol

import numpy as np

from malus.acquisition.devices.base import State
from malus.acquisition.devices.bench import Bench
from malus.acquisition.polarimeter.instrument import POLL_S
from malus.acquisition.polarimeter.opening import open_camera
from malus.acquisition.polarimeter.sequence import PATIENCE, Feed, Loss, TriggeredCamera
from malus.acquisition.polarimeter.settings import PolarimeterSettings, Stepped
from malus.acquisition.polarimeter.stepped import Shutter
from malus.calibration.faults import CalibrationError
from malus.errors import DeviceError

_SHARE = 8
"""Of each side of the image. Retardance varies over the field, which a mean would blur."""
_MAX_CLIPPED = 0.01


class Reading(NamedTuple):
    after_s: float
    """From the devices taking the state to the trigger: what `settle_ms` stands for."""
    by_s: float
    """The same, plus what this frame took longer than the quickest: it may have started late."""
    light: float
    """In counts, less the black level."""


class Photometer(Protocol):
    def set(self, state: State) -> None:
        """Returns once the devices have taken it, before the cells settle."""

    def read(self, after_s: float) -> Reading:
        """No sooner than this after `set`."""


@contextmanager
def open_photometer(settings: PolarimeterSettings) -> Iterator[Photometer]:
    """Always stepped. However it is left, the devices are made safe first."""
    stepped = settings.sequencing if isinstance(settings.sequencing, Stepped) else Stepped()
    timeout_s = stepped.frame_timeout_ms / 1000 + (settings.exposure_us or 0) / 1e6
    devices = {
        name: device.model_copy(update={"settle_ms": 0})
        for name, device in settings.devices.items()
    }
    with (
        closing(open_camera(settings.model_copy(update={"sequencing": stepped}))) as camera,
        closing(Bench(devices)) as bench,
    ):
        yield _CameraPhotometer(camera, bench, timeout_s)


class _CameraPhotometer:
    def __init__(self, camera: TriggeredCamera, bench: Bench, timeout_s: float) -> None:
        frame = np.empty(camera.info.shape, camera.info.dtype)
        self._name, self._bench, self._timeout_s = camera.info.name, bench, timeout_s
        self._shutter, self._set_at = Shutter(Feed(camera, frame)), 0.0
        self._quickest_s = np.inf
        top, left = ((side - max(side // _SHARE, min(side, 8))) // 2 for side in frame.shape)
        self._middle = frame[top : frame.shape[0] - top, left : frame.shape[1] - left]

    def set(self, state: State) -> None:
        self._bench.start(state)
        while not self._bench.settled():
            time.sleep(POLL_S)
        self._set_at = time.perf_counter()

    def read(self, after_s: float) -> Reading:
        time.sleep(max(self._set_at + after_s - time.perf_counter(), 0))
        for _ in range(PATIENCE):
            _finish(self._shutter.get_in_step(self._timeout_s))
            capture = _finish(self._shutter.take(self._timeout_s))
            if isinstance(capture, Loss):
                why = capture.why
                continue
            triggered, arrived = self._shutter.triggered_at, time.perf_counter()
            self._quickest_s = min(self._quickest_s, arrived - triggered)
            if np.mean(self._middle >= (capture.saturation or np.inf)) > _MAX_CLIPPED:
                raise CalibrationError(
                    "the middle of the image saturates: shorten `exposure_us`", "saturation"
                )
            light = float(self._middle.mean()) - (capture.black_level or 0)
            return Reading(
                triggered - self._set_at, arrived - self._quickest_s - self._set_at, light
            )
        raise DeviceError(f"{self._name}: {PATIENCE} frames in a row failed, the last as {why}.")


def _finish[T](steps: Generator[None, None, T]) -> T:
    while True:
        try:
            next(steps)
        except StopIteration as end:
            result: T = end.value
            return result
        time.sleep(POLL_S)
