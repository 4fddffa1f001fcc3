"""A calibration in use: how long ago it was checked, and how the temperature has changed since."""

import logging
import threading
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from malus.calibration.history import Entry
from malus.errors import MalusError
from malus.processing.calibration import Calibration
from malus.processing.sensor import SensorCalibration

log = logging.getLogger(__name__)

POLL_S = 5.0


class InUse(NamedTuple):
    """A calibration's file, before any crop."""

    path: Path
    calibration: Calibration | SensorCalibration
    last_check: Entry | None
    """At a live instrument."""

    @property
    def hash(self) -> str:
        """Computed on first use: it takes 0.4 s for A and W at 5 MP."""
        return self.calibration.hash


class Drift:
    """Asks for temperatures on a thread of its own, since a device answers only after its move."""

    def __init__(self, source: Any, file: InUse | None) -> None:
        self._source, self._check = source, file.last_check if file else None
        self._then = {
            key.removeprefix("temperature_c."): degrees
            for key, degrees in (file.calibration.metadata if file else {}).items()
            if key.startswith("temperature_c.")
        }
        self._change: float | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(None, self._poll, "malus-temperature", daemon=True)
        if self._then and hasattr(source, "temperatures_c"):
            self._read()
            self._thread.start()

    def now(self) -> dict[str, float]:
        """As much as is known, for a frame's header."""
        known = {} if (change := self._change) is None else {"temperature_change_c": change}
        if self._check:
            known["check_age_s"] = max((datetime.now(UTC) - self._check.date).total_seconds(), 0.0)
        return known

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()

    def _poll(self) -> None:
        while not self._closed.wait(POLL_S):
            self._read()

    def _read(self) -> None:
        try:
            now = self._source.temperatures_c()
        except MalusError as error:
            if self._change is not None:
                log.warning("The temperature is unknown: %s", error)
            now = {}
        changes = [now[name] - degrees for name, degrees in self._then.items() if name in now]
        self._change = max(changes, key=abs, default=None)


def in_words(drift: Mapping[str, Any]) -> list[str]:
    """For a status line, from a header's settings."""
    words = []
    if (age := drift.get("check_age_s")) is not None:
        span, unit = (86400, "d") if age >= 172800 else (3600, "h") if age >= 7200 else (60, "min")
        words.append(f"checked {age // span:.0f} {unit} ago")
    if (change := drift.get("temperature_change_c")) is not None:
        words.append(f"{change:+.1f} C since calibration")
    return words
