"""A person who sets the optics by hand, and presses Enter."""

import sys
import time
from collections.abc import Mapping
from threading import Event
from typing import Literal

from pydantic import Field, PositiveFloat

from malus.acquisition.devices.base import Device, DeviceSettings, State
from malus.errors import DeviceError

_POLL_S = 0.02

# `input` could not be interrupted, so the terminal is polled.
if sys.platform == "win32":
    import msvcrt

    def _enter_pressed() -> bool:
        keys = []
        while msvcrt.kbhit():
            keys.append(msvcrt.getwch())
        return "\r" in keys

else:
    import os
    import select

    def _enter_pressed() -> bool:
        if not select.select([sys.stdin], [], [], 0)[0]:
            return False
        if not os.read(sys.stdin.fileno(), 4096):
            raise DeviceError("the terminal's input has ended")
        return True


class PromptSettings(DeviceSettings):
    type: Literal["prompt"] = "prompt"
    channels: Mapping[str, str] = Field(min_length=1)
    """What to call each one, such as "the polarizer"."""
    timeout_s: PositiveFloat = 600

    def open(self, cancel: Event | None = None) -> Device:
        return Prompt(self, cancel or Event())


class Prompt(Device):
    def __init__(self, settings: PromptSettings, cancel: Event) -> None:
        if not (sys.stdin and sys.stdin.isatty()):
            raise DeviceError("a prompt needs a person at a terminal. Run Malus from one.")
        self._settings, self._cancel = settings, cancel

    def set(self, state: State) -> None:
        self._settings.check(state)
        while _enter_pressed():  # A key pressed twice must not confirm the next state.
            pass
        steps = [f"{self._settings.channels[name]} to {value:g}" for name, value in state.items()]
        print(f"Set {' and '.join(steps)}, then press Enter.", file=sys.stderr, flush=True)
        deadline = time.monotonic() + self._settings.timeout_s
        while not _enter_pressed():
            if self._cancel.wait(_POLL_S):
                raise DeviceError("stopped while waiting for Enter")
            if time.monotonic() > deadline:
                raise DeviceError(f"no Enter within `timeout_s`, {self._settings.timeout_s:g} s")

    def close(self) -> None:
        pass
