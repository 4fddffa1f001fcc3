"""Thorlabs Elliptec rotation mounts, such as the ELL14, on one bus. Values are degrees."""

import re
import time
from collections.abc import Mapping
from threading import Event
from typing import Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from malus.acquisition.devices.base import Device, DeviceSettings, State
from malus.acquisition.devices.link import Link
from malus.errors import DeviceError
from malus.settings import Settings

BAUD = 9600
ATTEMPTS = 3
"""The motor is resonant, and now and then stops short."""
_NO_FAULT = ("GS00", "GS09")  # Fine and busy: the position is still to come.
_FAULTS = {
    "GS01": "communication time-out",
    "GS02": "mechanical time-out; see that it turns freely",
    "GS03": "command not understood",
    "GS04": "value out of range",
    "GS05": "isolated from the bus",
    "GS06": "just out of isolation",
    "GS07": "failed to initialise; switch it off and on",
    "GS08": "too hot; let it rest",
    "GS0A": "sensor error",
    "GS0B": "motor error",
    "GS0C": "position out of range",
    "GS0D": "overcurrent",
}
_ROTARY = "IN.{18}0168(?!0{8})([0-9A-F]{8})"  # A travel of 360, then the pulses in it.
_POSITION = "PO([0-9A-F]{8})"


class Mount(Settings):
    address: str = Field(pattern="^[0-9A-F]$", coerce_numbers_to_str=True)
    zero: float = 0
    """The mount's own reading, in degrees, when the optic's axis is horizontal."""
    reversed: bool = False
    """Whether a rising reading turns the optic clockwise, as the image is displayed."""


class ElliptecSettings(DeviceSettings):
    type: Literal["elliptec"] = "elliptec"
    port: str
    channels: Mapping[str, Mount] = Field(min_length=1)
    tolerance: PositiveFloat = 0.1
    """How many degrees from its target a mount may stop."""

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        if len({mount.address for mount in self.channels.values()}) < len(self.channels):
            raise ValueError("each mount on a bus needs its own `address`")
        return self

    def open(self, cancel: Event | None = None) -> Device:
        return Elliptec(self, cancel)


class Elliptec(Device):
    """Mounts move one after another, since answers on the shared wire would collide."""

    def __init__(self, settings: ElliptecSettings, cancel: Event | None) -> None:
        self._settings = settings
        self._link = Link(settings.port, BAUD, cancel)
        try:
            self._pulses = {name: self._ask(name, "in", _ROTARY) for name in settings.channels}
            for name in settings.channels:
                self._ask(name, "ho0", _POSITION)
        except BaseException:
            self.close()
            raise

    def set(self, state: State) -> None:
        self._settings.check(state)
        for name, angle in state.items():
            self._turn(name, angle)

    def close(self) -> None:
        self._link.close()  # A mount ends its move by itself, and rests without power.

    def _turn(self, name: str, angle: float) -> None:
        mount, pulses = self._settings.channels[name], self._pulses[name]
        reading = mount.zero + (-angle if mount.reversed else angle)
        target = round(reading / 360 * pulses) % pulses
        for _ in range(ATTEMPTS):
            reached = self._ask(name, f"ma{target:08X}", _POSITION)
            miss = abs(((reached - target) / pulses * 360 + 180) % 360 - 180)
            if miss <= self._settings.tolerance:
                return
        raise DeviceError(
            f"{self._link.name}: mount {name} stopped {miss:.2f} degrees from {angle:g} after "
            f"{ATTEMPTS} tries. See that it turns freely, or raise `tolerance`."
        )

    def _ask(self, name: str, command: str, answer: str) -> int:
        """The signed number in the mount's answer."""
        address = self._settings.channels[name].address
        deadline = time.monotonic() + self._settings.timeout_s
        self._link.send(address + command)
        while True:
            line = self._link.reply(address + command, "\r\n", deadline)
            sender, text = line[:1], line[1:]
            if sender != address or text in _NO_FAULT:
                continue
            if match := re.fullmatch(answer, text):
                return int.from_bytes(bytes.fromhex(match[1]), signed=True)
            fault = _FAULTS.get(text, "not what an Elliptec rotation mount answers")
            raise DeviceError(
                f"{self._link.name}: mount {name} answered {line!r} to {command!r}: {fault}"
            )
