"""A polarimeter as a source: each read gives one whole B, and a broken cycle gives none."""

import json
import threading
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from malus.acquisition.devices.bench import Bench
from malus.acquisition.polarimeter.assembly import Assembly
from malus.acquisition.polarimeter.clocked import ClockedSequencer
from malus.acquisition.polarimeter.sequence import PATIENCE, Feed, Loss, Shot, TriggeredCamera
from malus.acquisition.polarimeter.settings import Clocked, PolarimeterSettings
from malus.acquisition.polarimeter.stepped import SteppedSequencer
from malus.acquisition.source import Capture, SourceInfo
from malus.errors import DeviceError, InputError

POLL_S = 0.0002


class Polarimeter:
    """A `Source`. A cycle advances only inside `read`; `adjust` may be called from any thread."""

    def __init__(
        self, settings: PolarimeterSettings, camera: TriggeredCamera, bench: Bench
    ) -> None:
        self._settings, self._camera, self._bench = settings, camera, bench
        self._feed = Feed(camera, np.empty(camera.info.shape, camera.info.dtype))
        self._assembly = Assembly(settings, camera.info)
        self._lock, self._gate = threading.Lock(), threading.Lock()
        self._lost: Counter[str] = Counter()
        self._given = self._failures = 0
        self._closed = False
        self._exposure_us = settings.exposure_us
        self.info = self._describe()
        sequencing, cycle = settings.sequencing, settings.cycle()
        self._sequencer: ClockedSequencer | SteppedSequencer
        if isinstance(sequencing, Clocked):
            self._sequencer = ClockedSequencer(self._feed, sequencing, len(cycle))
            bench.run(settings.schedule(sequencing))
        else:
            timeout_s = sequencing.frame_timeout_ms / 1000
            self._sequencer = SteppedSequencer(self._feed, bench, cycle, timeout_s)
        self._events = self._sequencer.events(self._exposure_us)

    @property
    def lost(self) -> Mapping[str, int]:
        """The cycles that were discarded, by cause."""
        return dict(self._lost)

    def read(self, into: NDArray[Any], timeout_s: float) -> Capture | None:
        if (into.shape, into.dtype) != (self.info.shape, self.info.dtype):
            raise InputError(
                f"B is {self.info.dtype} {self.info.shape}, not {into.dtype} {into.shape}"
            )
        deadline = time.monotonic() + timeout_s
        while True:
            with self._gate:  # Locks are unfair: a busy reader would keep `adjust` waiting.
                pass
            with self._lock:
                event = self._next_event()
                if isinstance(event, Loss):
                    self._discard(event)
                elif event and self._assembly.add(event.place, self._feed.frame):
                    return self._give(into, event.capture)
            if time.monotonic() >= deadline:
                return None
            if event is None:
                time.sleep(POLL_S)

    def adjust(self, *, exposure_us: float | None = None, gain_db: float | None = None) -> bool:
        """Discard the cycle under way, and change settings. False if the camera is away.

        Every later B is made of frames taken after the call, with or without a change.
        """
        if exposure_us is not None:
            self._settings.check_exposure(exposure_us)
        with self._gate, self._lock:
            try:
                if present := self._camera.adjust(exposure_us=exposure_us, gain_db=gain_db):
                    self._exposure_us = exposure_us or self._exposure_us
            finally:
                self._abandon("adjusting")
            return present

    def temperatures_c(self) -> dict[str, float]:
        """Now, by device. Any thread may ask."""
        return self._bench.temperatures_c()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            try:
                self._bench.close()
            finally:
                self._camera.close()

    def _next_event(self) -> Shot | Loss | None:
        if self._closed:
            raise EOFError
        try:
            return next(self._events)
        except BaseException:
            self._abandon("fault")  # An exception ends a generator.
            raise

    def _abandon(self, cause: str) -> None:
        if self._assembly.unbroken % len(self._settings.order()):
            self._lost[cause] += 1
        self._assembly.unbroken = 0
        self._events = self._sequencer.events(self._exposure_us)

    def _discard(self, loss: Loss) -> None:
        self._assembly.unbroken = 0
        if not loss.cycles:
            return
        self._lost[loss.cause] += loss.cycles
        self._failures += 1
        if self._failures >= PATIENCE:
            self._failures = 0
            raise DeviceError(
                f"{self._camera.info.name}: no sync: {PATIENCE} cycles in a row were discarded, "
                f"the last because {loss.why}."
            )

    def _give(self, into: NDArray[Any], last: Capture) -> Capture:
        self._settings.check_exposure(last.exposure_us)  # The camera may have rounded it up.
        np.copyto(into, self._assembly.intensities)
        number = self._given + self._lost.total()
        self._given, self._failures = self._given + 1, 0
        return replace(last, frame_id=number, trigger_count=None, line_status=None)

    def _describe(self) -> SourceInfo:
        settings, camera = self._settings, self._camera.info
        details: dict[str, Any] = {
            **camera.details,
            "sensor": settings.sensor,
            "layout": json.dumps(self._assembly.layout) if settings.sensor == "dofp" else None,
            "wavelength_nm": settings.wavelength_nm,
            "sequencing": settings.sequencing.type,
            **settings.sequencing.model_dump(include={"period_ms"}),
            "paired": settings.paired,
            "sliding": settings.sliding,
            "order": json.dumps(settings.order()),
        }
        for name, arm in (("generator", settings.generator), ("analyser", settings.analyser)):
            details[f"{name}_states"] = json.dumps(arm.states, sort_keys=True) if arm else None
        for name, device in settings.devices.items():
            drive = device.model_dump(mode="json", exclude={"port", "timeout_s", "settle_ms"})
            details[f"drive.{name}"] = json.dumps(drive, sort_keys=True)
            details[f"settle_ms.{name}"] = device.settle_ms
        for name, degrees in self.temperatures_c().items():
            details[f"temperature_c.{name}"] = degrees
        return SourceInfo(
            name=f"polarimeter with {camera.name}",
            shape=self._assembly.intensities.shape,
            dtype=camera.dtype,
            details={key: value for key, value in details.items() if value is not None},
            origin=camera.origin,
            kind="intensities" if settings.generator else "analysed",
            matrices=settings.nominal(),
        )
