"""A controller that takes text commands on a serial port, which the config spells out."""

import math
import re
import time
from collections.abc import Iterable, Mapping
from string import Template
from threading import Event
from typing import Literal, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from malus.acquisition.devices.base import Device, DeviceSettings, Schedule, State
from malus.acquisition.devices.link import Link
from malus.errors import DeviceError, InputError
from malus.settings import Settings

_CLEARING_S = 0.1
_CLOSING_S = 0.5
"""For all the answers to `on_close`, so that a dead controller doesn't hold up a stop."""
_TIMES = ("period_us", "settle_us", "pause_us")


class ClockCommands(Settings):
    store: str
    """Sent for each state of the cycle, with $index and a $NAME for each channel."""
    start: str
    """With $count, $period_us, $settle_us and $pause_us."""


class SerialSettings(DeviceSettings):
    type: Literal["serial"] = "serial"
    port: str
    baud: PositiveInt
    channels: Mapping[str, str] = Field(min_length=1)
    """The command that sets each one, with $value in it."""
    limits: tuple[float, float]
    """The lowest and the highest value that may be sent."""
    terminator: str = "\r"
    reply_end: str = Field(min_length=1)
    reply: re.Pattern[str] = re.compile("")
    """What a command that worked answers, less any echo and outer blanks. All else is a fault."""
    boot_ms: NonNegativeFloat = 0
    """For a board that restarts when its port is opened."""
    on_open: tuple[str, ...] = ()
    on_close: tuple[str, ...]
    temperature: str | None = None
    """A command whose answer is a number of degrees Celsius."""
    clock: ClockCommands | None = None

    @model_validator(mode="after")
    def _placeholders(self) -> Self:
        for command in self.channels.values():
            _check_template(command, ["value"])
        if self.clock:
            _check_template(self.clock.store, self.channels, ["index"])
            _check_template(self.clock.start, [], ["count", *_TIMES])
        return self

    def open(self, cancel: Event | None = None) -> Device:
        return SerialDevice(self, cancel)

    def bounds(self) -> tuple[float, float]:
        return self.limits

    def check_schedule(self, schedule: Schedule) -> None:
        if not self.clock:
            raise InputError("clocked sequencing needs its `clock` commands")


def _check_template(command: str, needed: Iterable[str], optional: Iterable[str] = ()) -> None:
    template = Template(command)
    found = set(template.get_identifiers())
    if not (template.is_valid() and {*needed} <= found <= {*needed, *optional}):
        names = ", ".join(f"${name}" for name in (*needed, *optional))
        raise ValueError(f"the command {command!r} should be written with {names} ($$ for a $)")


def _fill(command: str, values: State) -> str:
    texts = {name: np.format_float_positional(value, 6, trim="-") for name, value in values.items()}
    return Template(command).substitute(texts)


class SerialDevice(Device):
    def __init__(self, settings: SerialSettings, cancel: Event | None) -> None:
        self._settings = settings
        self._link = Link(settings.port, settings.baud, cancel)
        try:
            self._link.cancel.wait(settings.boot_ms / 1000)
            self._link.send(settings.terminator)  # Ends any half command in the controller.
            time.sleep(_CLEARING_S)
            for command in settings.on_open:
                self._order(command)
        except BaseException as error:
            try:
                self.close()
            except DeviceError as also:
                error.add_note(str(also))
            raise

    def set(self, state: State) -> None:
        self._settings.check(state)
        for name, value in state.items():
            self._order(_fill(self._settings.channels[name], {"value": value}))

    def run(self, schedule: Schedule) -> None:
        self._settings.check_schedule(schedule)
        clock = self._settings.clock
        assert clock
        for index, state in enumerate(schedule.states):
            self._settings.check(state)
            self._order(_fill(clock.store, {"index": index, **state}))
        times_ms = schedule.period_ms, schedule.settle_ms, schedule.pause_ms
        times = {name: round(1000 * ms) for name, ms in zip(_TIMES, times_ms, strict=True)}
        self._order(_fill(clock.start, {"count": len(schedule.states), **times}))

    def temperature_c(self) -> float | None:
        if not (command := self._settings.temperature):
            return None
        answer = self._ask(command)
        try:
            degrees = float(answer)
        except ValueError:
            degrees = math.nan
        if not math.isfinite(degrees):
            raise DeviceError(f"{self._link.name}: {command!r} gave {answer!r}, not a temperature")
        return degrees

    def close(self) -> None:
        self._link.cancel = Event()  # These commands matter most when all else is cancelled.
        deadline, failures = time.monotonic() + _CLOSING_S, []
        for command in self._settings.on_close:
            try:
                self._order(command, deadline)
            except DeviceError as error:
                failures.append(error)
        self._link.close()
        if failures:
            raise DeviceError(f"{failures[0]} Its output may still be on.")

    def _order(self, command: str, deadline: float | None = None) -> None:
        answer = self._ask(command, deadline)
        if not self._settings.reply.fullmatch(answer):
            raise DeviceError(
                f"{self._link.name}: {command!r} was answered with {answer!r}. Correct the "
                "command, or `reply` if that answer means success."
            )

    def _ask(self, command: str, deadline: float | None = None) -> str:
        settings = self._settings
        self._link.send(command + settings.terminator)
        deadline = deadline or time.monotonic() + settings.timeout_s
        answer = self._link.reply(command, settings.reply_end, deadline)
        return answer.strip().removeprefix(command).strip()
