"""A user's own class, which an installed package names in an entry point."""

from collections.abc import Callable
from importlib.metadata import entry_points
from threading import Event, Thread
from time import monotonic
from typing import Any, Literal

from pydantic import Field, field_validator

from malus.acquisition.devices.base import Device, DeviceSettings, Schedule, State
from malus.errors import DeviceError, unknown

GROUP = "malus.devices"
_POLL_S = 0.02
_CLOSING_S = 1.0


class PluginSettings(DeviceSettings):
    type: Literal["plugin"] = "plugin"
    name: str
    """Of the entry point. A config can't name any other code to run."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the class, after `channels`."""

    @field_validator("name")
    @classmethod
    def _installed(cls, name: str) -> str:
        if name not in (names := entry_points(group=GROUP).names):
            raise ValueError(
                unknown("plugin", name, sorted(names))
                if names
                else f"no installed package has an entry point in the group {GROUP}"
            )
        return name

    def open(self, cancel: Event | None = None) -> Device:
        return Plugin(self, cancel or Event())

    def check_schedule(self, schedule: Schedule) -> None:
        """Known only once the class is loaded."""


class Plugin(Device):
    """Gives the class what the other devices have: time-outs, cancelling and DeviceError."""

    def __init__(self, settings: PluginSettings, cancel: Event) -> None:
        self._settings, self._timeout_s, self._cancel = settings, settings.timeout_s, cancel
        point = entry_points(group=GROUP)[settings.name]
        self._device = self._call(
            "opening", lambda: point.load()(dict(settings.channels), **settings.options)
        )

    def set(self, state: State) -> None:
        self._settings.check(state)
        self._call("set", lambda: self._device.set(dict(state)))

    def run(self, schedule: Schedule) -> None:
        self._call("run", lambda: self._device.run(schedule))

    def temperature_c(self) -> float | None:
        read = getattr(self._device, "temperature_c", None)
        degrees = self._call("temperature_c", read) if read else None
        return None if degrees is None else float(degrees)

    def close(self) -> None:
        self._cancel, self._timeout_s = Event(), _CLOSING_S
        self._call("close", lambda: self._device.close())

    def _call(self, what: str, function: Callable[[], Any]) -> Any:
        outcome: dict[str, Any] = {}

        def attempt() -> None:
            try:
                outcome["result"] = function()
            except Exception as error:
                outcome["error"] = error

        thread = Thread(target=attempt, name="malus-plugin", daemon=True)  # It may never return.
        thread.start()
        deadline = monotonic() + self._timeout_s
        while thread.is_alive() and monotonic() < deadline and not self._cancel.is_set():
            thread.join(_POLL_S)
        if "result" in outcome:
            return outcome["result"]
        error = outcome.get("error")
        why = f"raised {error!r}" if error else f"didn't return within {self._timeout_s:g} s"
        raise DeviceError(f"plugin {self._settings.name}: {what} {why}") from error
