"""The analogue outputs of an NI-DAQmx board. Values are volts: for AC, the amplitude."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from threading import Event
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from malus.acquisition.devices.base import Device, DeviceSettings, Schedule, State
from malus.errors import DeviceError, InputError

MAX_SAMPLES = 10**7
"""For each channel, in one clocked cycle."""
_STEADY_SAMPLES, _STEADY_S = 1000, 0.025
"""The driver repeats the buffer, and can't keep a board fed from a very short one."""
_STEADY_RATE = 100_000
"""Samples a second, if the board can: the faster they go, the sooner old ones leave its FIFO."""


class NidaqSettings(DeviceSettings):
    type: Literal["nidaq"] = "nidaq"
    channels: Mapping[str, str] = Field(min_length=1)
    """The output for each one, such as Dev1/ao0."""
    load: Literal["cell", "controller"] = "cell"
    """A bare cell gets a square wave of zero mean, as DC ruins it. A controller gets DC."""
    frequency_hz: float = Field(2000, ge=100, le=50_000)
    max_volts: float = Field(10, gt=0, le=10)
    trigger_line: str | None = None
    """For clocked sequencing: the digital line to the camera, such as Dev1/port0/line0."""
    marker_line: str | None = None

    def open(self, cancel: Event | None = None) -> Device:
        return Nidaq(self)

    def bounds(self) -> tuple[float, float]:
        return -self.max_volts, self.max_volts

    def check_schedule(self, schedule: Schedule) -> None:
        if not self.trigger_line:
            raise InputError("clocked sequencing needs its `trigger_line`")
        if not (schedule.pause_ms or self.marker_line):
            raise InputError("`marker_bit` needs its `marker_line`")
        period, settle, pause = (
            self.samples(ms) for ms in (schedule.period_ms, schedule.settle_ms, schedule.pause_ms)
        )
        if period % 2 or pause % 2:
            step_ms = (2000 if pause else 1000) / self.frequency_hz
            raise InputError(
                f"`period_ms` must be a multiple of {step_ms:g}, so that each state holds whole "
                "periods of the square wave"
            )
        if settle % 1 or not 0 < settle < period - 1:
            raise InputError(
                f"`settle_ms` must be a multiple of {500 / self.frequency_hz:g}, above 0, and "
                "leave two of those before the end of `period_ms`"
            )
        if period * len(schedule.states) > MAX_SAMPLES:
            raise InputError(f"a cycle would take more than {MAX_SAMPLES} samples")

    def samples(self, milliseconds: float) -> float:
        """At two for each period of the square wave."""
        return round(milliseconds * self.frequency_hz / 500, 6)


class Nidaq(Device):
    def __init__(self, settings: NidaqSettings) -> None:
        try:
            import nidaqmx
        except ImportError as error:
            raise DeviceError(
                "NI-DAQ boards need NI's DAQmx driver and `pip install malus[nidaq]`"
            ) from error
        self._nidaqmx, self._settings = nidaqmx, settings
        self._volts = dict.fromkeys(settings.channels, 0.0)
        self._tasks = ExitStack()
        self._steady: Any = None
        self._clocked: Any = None
        self._repeats = self._samples = 0
        """The steady task's samples in each half period, and those in either task's buffer."""
        self.close()

    def set(self, state: State) -> None:
        self._settings.check(state)
        self._volts |= state
        with self._zero_on_failure():
            if self._steady is None:
                self._begin_steady()
            elif self._settings.load == "cell":
                self._replace(self._steady, self._steady_wave(self._volts))
                return
            self._steady.stop()  # Quicker, and a controller doesn't mind the voltage that is held.
            self._start(self._steady, self._steady_wave(self._volts))

    def run(self, schedule: Schedule) -> None:
        settings = self._settings
        settings.check_schedule(schedule)
        period, settle, pause = (
            int(settings.samples(ms))
            for ms in (schedule.period_ms, schedule.settle_ms, schedule.pause_ms)
        )
        waves = []
        for number, state in enumerate(schedule.states, 1):
            settings.check(state)
            waves.append(self._wave(state, period + pause * (number == len(schedule.states))))
        volts = np.hstack(waves)
        index, within = np.divmod(np.arange(volts.shape[1]), period)
        trigger = (settle <= within) & (within < math.ceil((settle + period) / 2))
        levels = {settings.trigger_line: trigger & (index < len(waves))}
        levels[settings.marker_line] = index == 0
        self.close()
        with self._zero_on_failure():
            analogue, digital = self._analogue(self._tasks), self._task(self._tasks)
            for line in filter(None, levels):
                digital.do_channels.add_do_chan(line)
            board = next(iter(settings.channels.values())).strip("/").split("/")[0]
            self._repeat(analogue, volts.shape[1])
            self._repeat(digital, volts.shape[1], clock=f"/{board}/ao/SampleClock")
            # The lines start first, and wait for the first tick of the analogue clock.
            self._start(digital, np.array([levels[line] for line in levels if line]))
            self._start(analogue, volts)
            self._clocked, self._samples = analogue, volts.shape[1]

    def close(self) -> None:
        """A stopped output holds its last voltage, which is DC: go to 0 V while it still runs."""
        task = self._clocked if self._steady is None else self._steady
        try:
            if task is not None and self._settings.load == "cell":
                with suppress(self._nidaqmx.errors.Error, DeviceError):
                    self._replace(task, np.zeros((len(self._volts), self._samples)))
        finally:
            self._stop()

    def _stop(self) -> None:
        self._steady = self._clocked = None
        with suppress(self._nidaqmx.errors.Error):  # A task that has failed says so once more.
            self._tasks.close()
        try:
            with ExitStack() as tasks:
                zeros = [0.0] * len(self._volts)
                self._analogue(tasks).write(zeros, timeout=self._settings.timeout_s)
        except self._nidaqmx.errors.Error as error:
            raise DeviceError(f"NI-DAQmx can't set the outputs to 0 V: {error}") from error

    def _begin_steady(self) -> None:
        if self._clocked is not None:
            self.close()
        self._steady, frequency = self._analogue(self._tasks), self._settings.frequency_hz
        rate = min(_STEADY_RATE, self._steady.timing.samp_clk_max_rate)
        self._repeats = max(1, int(rate / (2 * frequency)))
        periods = math.ceil(max(_STEADY_SAMPLES / (2 * self._repeats), _STEADY_S * frequency))
        self._samples = 2 * self._repeats * periods
        self._repeat(self._steady, self._samples, self._repeats)

    def _replace(self, task: Any, rows: NDArray[np.float64]) -> None:
        """Change the wave without stopping it, and wait until the old one has left the board."""
        stream, timeout_s = task.out_stream, self._settings.timeout_s
        self._write(task, rows)
        due = stream.total_samp_per_chan_generated + self._samples + stream.output_onbrd_buf_size
        deadline = time.monotonic() + timeout_s
        while stream.total_samp_per_chan_generated < due:
            if time.monotonic() > deadline:
                raise DeviceError(
                    f"the board didn't put out the new voltages within `timeout_s`, {timeout_s:g} s"
                )
            time.sleep(0.001)

    def _steady_wave(self, volts: State) -> NDArray[np.float64]:
        return np.repeat(self._wave(volts, self._samples // self._repeats), self._repeats, axis=1)

    def _wave(self, volts: State, samples: int) -> NDArray[np.float64]:
        signs = [1.0, -1.0] if self._settings.load == "cell" else [1.0, 1.0]
        return np.outer([volts[name] for name in self._volts], np.tile(signs, samples // 2))

    def _task(self, tasks: ExitStack) -> Any:
        return tasks.enter_context(self._nidaqmx.Task())

    def _analogue(self, tasks: ExitStack) -> Any:
        task = self._task(tasks)
        for output in self._settings.channels.values():
            task.ao_channels.add_ao_voltage_chan(output, min_val=-10.0, max_val=10.0)
        return task

    def _repeat(self, task: Any, samples: int, repeats: int = 1, clock: str = "") -> None:
        task.timing.cfg_samp_clk_timing(
            2 * self._settings.frequency_hz * repeats,
            source=clock,
            sample_mode=self._nidaqmx.constants.AcquisitionType.CONTINUOUS,
            samps_per_chan=samples,
        )

    def _write(self, task: Any, rows: NDArray[Any]) -> None:
        samples = rows if len(rows) > 1 else rows[0]
        task.write(samples, auto_start=False, timeout=self._settings.timeout_s)

    def _start(self, task: Any, rows: NDArray[Any]) -> None:
        self._write(task, rows)
        task.start()

    @contextmanager
    def _zero_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._stop()
            if isinstance(error, self._nidaqmx.errors.Error):
                raise DeviceError(f"NI-DAQmx: {error}") from error
            raise
