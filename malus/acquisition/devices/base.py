"""What every device has: named channels that take a number, a time-out and a safe state."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from threading import Event
from typing import Any, Protocol

from pydantic import Field, NonNegativeFloat, PositiveFloat

from malus.errors import DeviceError, InputError, unknown
from malus.settings import Settings

State = Mapping[str, float]
"""Values by channel, in the device's own unit."""
_NO_CLOCK = "it has no clock. Use stepped sequencing"


@dataclass(frozen=True)
class Schedule:
    """A cycle for a device to repeat on its own clock, triggering the camera in each state."""

    states: Sequence[State]
    period_ms: float
    """How long each state lasts."""
    settle_ms: float
    """From the start of a state to the trigger's rising edge."""
    pause_ms: float
    """How much longer the last state lasts. If 0, a marker line is high during the first."""


class Device(Protocol):
    """An open device. Its methods raise DeviceError, and are called one at a time."""

    def set(self, state: State) -> None:
        """Set some channels. Returns once the device has taken the values, before they settle."""

    def run(self, schedule: Schedule) -> None:
        """Repeat a cycle until closed."""
        raise DeviceError(_NO_CLOCK)

    def temperature_c(self) -> float | None:
        return None

    def close(self) -> None:
        """Leave the hardware safe."""


class DeviceSettings(Settings):
    channels: Mapping[str, Any] = Field(min_length=1)
    settle_ms: NonNegativeFloat
    """From the device taking a value until the light is steady. Too short gives a wrong M."""
    timeout_s: PositiveFloat = 5
    """For each answer."""

    @abstractmethod
    def open(self, cancel: Event | None = None) -> Device:
        """Setting `cancel` from another thread ends any wait with a DeviceError."""

    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest value that a channel may be given."""
        return -math.inf, math.inf

    def check(self, state: State) -> None:
        low, high = self.bounds()
        for channel, value in state.items():
            if channel not in self.channels:
                raise InputError(unknown("channel", channel, self.channels))
            if not (math.isfinite(value) and low <= value <= high):
                raise InputError(
                    f"{channel} can't be set to {value:g}: its limits are {low:g} and {high:g}"
                )

    def check_schedule(self, schedule: Schedule) -> None:
        """Raise InputError if the device can't run this on a clock of its own."""
        raise InputError(_NO_CLOCK)
