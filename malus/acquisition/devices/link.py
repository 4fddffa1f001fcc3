"""A serial port whose waits have a deadline and can be cancelled."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event

from malus.errors import DeviceError

MAX_REPLY_BYTES = 4096
_POLL_S = 0.02
_WRITE_TIMEOUT_S = 0.5

if sys.platform == "win32":
    _FAILURES = (OSError, ValueError)
else:
    import termios

    _FAILURES = (OSError, ValueError, termios.error)  # pyserial lets it through after an unplug.


class Link:
    def __init__(self, port: str, baud: int, cancel: Event | None) -> None:
        import serial

        self.name, self.cancel = port, cancel or Event()
        with self._naming("Check `port`, and close any program that uses it."):
            self._port = serial.serial_for_url(
                port, baud, timeout=_POLL_S, write_timeout=_WRITE_TIMEOUT_S, exclusive=True
            )

    def send(self, text: str) -> None:
        with self._naming():
            self._port.reset_input_buffer()  # What came before can't be the answer.
            self._port.write(text.encode("latin-1"))

    def reply(self, command: str, end: str, deadline: float) -> str:
        """The text before `end`, which may arrive in pieces."""
        received, ending = b"", end.encode("latin-1")
        while not received.endswith(ending):
            if self.cancel.is_set():
                raise DeviceError(f"{self.name}: stopped while waiting for {command!r}")
            if time.monotonic() > deadline or len(received) > MAX_REPLY_BYTES:
                got = f", only {received[:60]!r}" if received else ""
                raise DeviceError(
                    f"{self.name}: no answer to {command!r}{got}. Check the power, the cable and "
                    "the settings, or raise `timeout_s`."
                )
            with self._naming():
                received += self._port.read(1)
        return received.removesuffix(ending).decode("latin-1")

    def close(self) -> None:
        self._port.close()

    @contextmanager
    def _naming(self, advice: str = "Check the cable.") -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            raise DeviceError(f"{self.name}: {error}. {advice}") from error
