"""A GenICam camera as a source: it counts what it loses, and comes back after an unplug."""

import logging
import math
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from malus.acquisition.clipping import Ceiling
from malus.acquisition.exposure import exposure_factor, sample_rows
from malus.acquisition.genicam.configure import exposure_name, pinned
from malus.acquisition.genicam.connection import Connection, connect, naming, reconnect
from malus.acquisition.genicam.counting import FrameCount
from malus.acquisition.genicam.library import FAILURES, reason
from malus.acquisition.genicam.settings import CameraSettings
from malus.acquisition.genicam.stream import Frame
from malus.acquisition.source import Capture, SourceInfo
from malus.errors import DeviceError, InputError
from malus.processing.averaging import unpacked

POLL_S = 0.0005
CHECK_S = 0.5
"""How often a silent camera is asked whether it is there, and an absent one is looked for."""
STALL_S = 5.0
"""A free-running camera is reopened once its frames are this much overdue."""
METER_S = 0.1
LONGEST_AUTO_EXPOSURE_US = 100_000.0
"""Unless `fps` sets the limit."""
BAUMER_LAYOUT = ((135, 0), (90, 45))
"""What Baumer's neoAPI reference gives for the component PolarizedRaw."""
_GONE = "it doesn't answer, or was reset"

log = logging.getLogger(__name__)


class Camera:
    """A `Source`. `trigger` and `adjust` may be called from any thread."""

    def __init__(self, settings: CameraSettings, *, mosaic: bool = True) -> None:
        self._settings, self._mosaic = settings, mosaic
        self._lock = threading.Lock()
        self._count = FrameCount()
        connection = connect(settings, mosaic)
        self._connection: Connection | None = connection
        self._camera, self._state = connection.camera, connection.state
        self._closed = False
        self._complaint = ""
        self._opened_at = self._heard_at = self._checked_at = time.monotonic()
        self._metered_at, self._asked_us = -math.inf, 0.0
        self.info = _describe(connection)
        self._ceiling = Ceiling(self.info.name)
        self._sample(np.zeros(self.info.shape, self.info.dtype))  # Compiles the unpacking.
        if settings.exposure_us == "auto" and self._state.exposure_us is None:
            self.close()
            raise DeviceError(f"{self.info.name}: `auto` needs an exposure time in microseconds")

    @property
    def lost(self) -> Mapping[str, int]:
        """By cause: incomplete, short, missing, adjusting or disconnected."""
        return dict(self._count.lost)

    def read(self, into: NDArray[Any], timeout_s: float) -> Capture | None:
        if (into.shape, into.dtype) != (self.info.shape, self.info.dtype):
            raise InputError(
                f"frames are {self.info.dtype} {self.info.shape}, not {into.dtype} {into.shape}"
            )
        deadline = time.monotonic() + timeout_s
        while True:
            with self._lock, naming(self._camera):
                if self._closed:
                    raise EOFError
                if capture := self._poll(into):
                    return capture
            if time.monotonic() >= deadline:
                return None
            time.sleep(POLL_S)  # harvesters would hold the GIL while it waits.

    def trigger(self) -> bool:
        """Start one frame. False if the camera is away, which `read` is trying to mend."""
        with self._lock, naming(self._camera):
            if self._state.trigger != "Software":
                raise DeviceError("it can't be triggered from here without `trigger: software`")
            if self._connection:
                try:
                    self._connection.features.node("TriggerSoftware").execute()
                except FAILURES as error:
                    self._drop(reason(error))
            return self._connection is not None

    def adjust(self, *, exposure_us: float | None = None, gain_db: float | None = None) -> bool:
        """Change settings from the next frame that is read. False if the camera is away.

        Acquisition restarts, because no camera promises which frame a change first applies to.
        """
        with self._lock, naming(self._camera):
            return self._adjust(exposure_us, gain_db)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._disconnect()

    def _poll(self, into: NDArray[Any]) -> Capture | None:
        if self._connection is None:
            self._look_for_camera()
            return None
        try:
            frame = self._connection.stream.take(into, self._state)
            if frame is None:
                self._watch(self._connection)
                return None
            self._heard_at = self._checked_at = time.monotonic()
            if isinstance(frame, str):
                self._count.lose(frame)
                return None
            pixels = self._sample(into)
            capture = self._capture(frame, self._ceiling.level(pixels, self._state.saturation))
            if self._settings.exposure_us == "auto":
                self._meter(self._connection, pixels)
        except FAILURES as error:
            self._drop(reason(error))
            return None
        return capture

    def _sample(self, frame: NDArray[Any]) -> NDArray[Any]:
        return unpacked(sample_rows(frame), self.info.packing)

    def _capture(self, frame: Frame, saturation: float) -> Capture:
        return Capture(
            frame_id=self._count.deliver(frame.camera_id),
            camera_timestamp_ns=frame.timestamp_ns,
            exposure_us=self._state.exposure_us,
            gain_db=self._state.gain_db,
            saturation=saturation,
            black_level=self._state.black_level,
            trigger_count=frame.chunks.get("trigger_count"),
            line_status=frame.chunks.get("line_status"),
        )

    def _adjust(self, exposure_us: float | None, gain_db: float | None) -> bool:
        if (connection := self._connection) is None:
            return False
        if not connection.is_alive():  # What a reset left in it would pass for our settings.
            self._drop(_GONE)
            return False
        try:
            self._count.lose("adjusting", connection.stream.stop())
            self._count.restart()
            connection.resume(exposure_us, gain_db)
        except FAILURES as error:
            self._drop(reason(error))
        finally:
            self._state, self._heard_at = connection.state, time.monotonic()
        return self._connection is not None

    def _meter(self, connection: Connection, pixels: NDArray[Any]) -> None:
        state, now = self._state, time.monotonic()
        if now - self._metered_at < METER_S or state.exposure_us is None:
            return
        self._metered_at = now
        factor = exposure_factor(pixels, state.saturation, state.black_level or 0)
        if factor == 1 or not (name := exposure_name(connection.features)):
            return
        node, fps = connection.features.node(name), self._settings.fps
        longest = min(node.max, 1e6 / fps if fps else LONGEST_AUTO_EXPOSURE_US)
        wanted = max(node.min, min(state.exposure_us * factor, longest))
        # At the end of its range, or of its resolution, the camera would restart for nothing.
        if not any(
            math.isclose(wanted, old, rel_tol=0.02) for old in (state.exposure_us, self._asked_us)
        ):
            self._asked_us = wanted
            with suppress(DeviceError):  # If it takes less than it offers, frames still say what.
                self._adjust(wanted, None)

    def _watch(self, connection: Connection) -> None:
        """To most producers, an unplugged camera is only one that sends nothing."""
        now, state = time.monotonic(), self._state
        if now - self._checked_at < CHECK_S:
            return
        self._checked_at = now
        period_s = max(1 / state.fps if state.fps else 0, (state.exposure_us or 0) / 1e6)
        if not connection.is_alive():
            self._drop(_GONE)
        elif not state.trigger and period_s and now - self._heard_at > STALL_S + 3 * period_s:
            self._drop("it sends no frames")

    def _drop(self, why: str) -> None:
        log.warning("%s is lost (%s). Reconnecting.", self.info.name, why)
        self._disconnect()
        self._count.lose("disconnected")
        self._count.restart()
        self._checked_at, self._complaint = -math.inf, ""

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def _look_for_camera(self) -> None:
        if time.monotonic() - self._checked_at < CHECK_S:
            return
        try:
            connection = reconnect(self._camera, pinned(self._settings, self._state), self._mosaic)
        except DeviceError as error:  # A camera that is still booting fails in any way.
            connection = None
            if str(error) != self._complaint:
                self._complaint = str(error)
                log.warning("Still reconnecting: %s", error)
        self._checked_at = now = time.monotonic()
        if connection is None:
            return
        self._connection, self._state = connection, connection.state
        if not self._state.trigger and self._count.total > 1:
            rate = self._count.total / (self._heard_at - self._opened_at + POLL_S)
            self._count.lose("disconnected", round(rate * (now - self._heard_at)) - 1)
        self._heard_at = now
        log.warning("%s is back.", self.info.name)


def _describe(connection: Connection) -> SourceInfo:
    camera, state = connection.camera, connection.state
    details = {
        "vendor": camera.vendor,
        "model": camera.model,
        "serial": camera.serial,
        "producer": camera.producer,
        "producer_vendor": camera.producer_vendor,
        "pixel_format": state.format.name,
        "binning": connection.binning,
        "trigger": state.trigger or "off",
        "fps": state.fps,
        **state.levels,
    }
    return SourceInfo(
        name=camera.name,
        shape=connection.shape,
        dtype=state.format.dtype,
        details={key: value for key, value in details.items() if value is not None},
        packing=state.format.packing,
        origin=(state.region.y, state.region.x),
        layout=BAUMER_LAYOUT if connection.component == "PolarizedRaw" else None,
        colour=state.format.colour,
    )
