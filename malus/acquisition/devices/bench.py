"""Several devices as one: each channel's value goes to its device, and all move at once."""

import logging
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event
from typing import Annotated

from pydantic import Field

from malus.acquisition.devices.base import Device, DeviceSettings, Schedule, State
from malus.acquisition.devices.commands import SerialSettings
from malus.acquisition.devices.elliptec import ElliptecSettings
from malus.acquisition.devices.nidaq import NidaqSettings
from malus.acquisition.devices.plugin import PluginSettings
from malus.acquisition.devices.prompt import PromptSettings
from malus.errors import DeviceError, InputError, unknown

AnyDevice = Annotated[
    ElliptecSettings | SerialSettings | NidaqSettings | PromptSettings | PluginSettings,
    Field(discriminator="type"),
]

log = logging.getLogger(__name__)


class Bench:
    """Open devices, by name. Each is used from a thread of its own, so no wait blocks another."""

    def __init__(self, devices: Mapping[str, DeviceSettings]) -> None:
        self._settings = devices
        self._channels = [channel for each in devices.values() for channel in each.channels]
        self._cancel = Event()
        self._devices: dict[str, Device] = {}
        self._workers = {name: ThreadPoolExecutor(1, "malus-device") for name in devices}
        self._state: dict[str, float] = {}
        self._moves: list[Future[float]] = []
        try:
            for name, settings in devices.items():
                with _naming(name):
                    self._devices[name] = settings.open(self._cancel)
        except BaseException:
            self.close()
            raise

    def set(self, state: State) -> None:
        """Set some channels, and wait until they have settled."""
        self.start(state)
        while not self.settled():
            time.sleep(0.001)

    def start(self, state: State) -> None:
        """Begin to set the channels whose values differ."""
        if strangers := [channel for channel in state if channel not in self._channels]:
            raise InputError(unknown("channel", strangers[0], self._channels))
        changes = {key: value for key, value in state.items() if self._state.get(key) != value}
        self._state |= changes
        for name, settings in self._settings.items():
            if own := {key: value for key, value in changes.items() if key in settings.channels}:
                self._moves.append(self._workers[name].submit(self._move, name, own))

    def settled(self) -> bool:
        """Whether all that was started is over. Raises the fault of a device that failed."""
        for move in [move for move in self._moves if move.done()]:
            if error := move.exception():
                self._moves.remove(move)
                self._state.clear()
                raise error
            if time.perf_counter() >= move.result():
                self._moves.remove(move)
        return not self._moves

    def run(self, schedule: Schedule) -> None:
        """Have the only device repeat a cycle."""
        [(name, device)] = self._devices.items()
        self._state.clear()
        with _naming(name):
            self._workers[name].submit(device.run, schedule).result()

    def temperatures_c(self) -> dict[str, float]:
        """Of the devices that have a sensor. Each answers after the move it is making."""
        found = {}
        for name, device in self._devices.items():
            # Asking one that has none, such as a prompt, would only mean waiting for it.
            if type(device).temperature_c is not Device.temperature_c:
                with _naming(name):
                    found[name] = self._workers[name].submit(device.temperature_c).result()
        return {name: degrees for name, degrees in found.items() if degrees is not None}

    def close(self) -> None:
        """Leave every device safe, even if another fails."""
        self._cancel.set()
        devices, self._devices = self._devices, {}
        closing = {name: self._workers[name].submit(devices[name].close) for name in devices}
        for worker in self._workers.values():
            worker.shutdown()
        for name, closed in closing.items():
            if error := closed.exception():  # Raising would hide the fault that led here.
                log.error("device %s: %s", name, error)

    def _move(self, name: str, state: State) -> float:
        """Returns when it will have settled. On Windows, `monotonic` may tick in 16 ms steps."""
        with _naming(name):
            if self._cancel.is_set():
                raise DeviceError("it is closed")
            self._devices[name].set(state)
        return time.perf_counter() + self._settings[name].settle_ms / 1000


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except DeviceError as error:
        raise DeviceError(f"device {name}: {error}") from error
