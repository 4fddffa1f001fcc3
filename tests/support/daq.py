"""An NI-DAQ board: the real nidaqmx package, with this in place of NI's C library."""

import itertools
from dataclasses import dataclass, field

import numpy as np
import pytest
from nidaqmx import DaqError, utils
from nidaqmx.constants import AcquisitionType, ChannelType


@dataclass
class _Task:
    channels: list = field(default_factory=list)
    kind: ChannelType = ChannelType.ANALOG_OUTPUT
    timing: tuple | None = None
    rows: np.ndarray | None = None
    running: bool = False
    generated: int = 0
    due: float = np.inf
    """The count from which rows that were written while it ran are on the outputs."""


class Board:
    def __init__(self):
        self.tasks, self._handles = {}, itertools.count(1)
        self.outputs = {}
        """The samples that each output repeats. One that is stopped holds a single value."""
        self.timing, self.started = {}, []
        self.failing_starts = 0
        self.held = []
        """The voltages that analogue outputs were left at when their task stopped."""
        self.max_rate, self.fifo, self.samples_per_poll = 900_000.0, 8191, 2000

    def create_task(self, name):
        self.tasks[handle := next(self._handles)] = _Task()
        return handle, True

    def get_task_attribute_string(self, handle, attribute):
        return ", ".join(self.tasks[handle].channels) if attribute == 0x1273 else f"task {handle}"

    def get_chan_attribute_int32(self, handle, name, attribute):
        return self.tasks[handle].kind.value

    def get_write_attribute_uint32(self, handle, attribute):
        return 1

    def get_timing_attribute_double(self, handle, attribute):
        assert attribute == 0x22C8
        return self.max_rate

    def get_buffer_attribute_uint32(self, handle, attribute):
        assert attribute == 0x230B
        return self.fifo

    def get_write_attribute_uint64(self, handle, attribute):
        """The samples generated so far. Time passes only when this is asked."""
        task = self.tasks[handle]
        assert attribute == 0x192B and task.running
        task.generated += self.samples_per_poll
        if task.generated >= task.due:
            self.outputs |= dict(zip(task.channels, task.rows, strict=True))
        return task.generated

    def internal_get_last_created_chan(self):
        return None

    def create_ao_voltage_chan(self, handle, channel, *_):
        if not channel.startswith("Dev1/"):
            raise DaqError("Device identifier is invalid.", -200220)
        self.tasks[handle].channels.append(channel)

    def create_do_chan(self, handle, line, *_):
        self.tasks[handle].kind = ChannelType.DIGITAL_OUTPUT
        self.tasks[handle].channels.append(line)

    def cfg_samp_clk_timing(self, handle, rate, source, edge, mode, samples):
        assert mode == AcquisitionType.CONTINUOUS.value
        assert rate <= self.max_rate
        self.tasks[handle].timing = rate, source

    def write_analog_f64(self, handle, samples, auto_start, timeout, layout, data):
        task = self.tasks[handle]
        assert data.flags.c_contiguous
        if task.running:  # The driver regenerates from its buffer, through the board's FIFO.
            assert samples == task.rows.shape[1]
            task.due = task.generated + samples + self.fifo
        task.rows = data.reshape(len(task.channels), samples).copy()
        if auto_start:
            self.start_task(handle)

    write_digital_lines = write_analog_f64

    def start_task(self, handle):
        task = self.tasks[handle]
        if any(t.running and set(t.channels) & set(task.channels) for t in self.tasks.values()):
            raise DaqError("The specified resource is reserved.", -50103)
        if self.failing_starts:
            self.failing_starts -= 1
            raise DaqError("The transfer did not complete.", -50405)
        task.running = True
        self.started.append(task.kind)
        self.outputs |= dict(zip(task.channels, task.rows, strict=True))
        self.timing |= dict.fromkeys(task.channels, task.timing)

    def stop_task(self, handle):
        task = self.tasks[handle]
        if task.running:
            self.outputs |= {channel: self.outputs[channel][:1] for channel in task.channels}
            self.held += [self.outputs[name][0] for name in task.channels if "ao" in name]
        task.running = False

    def clear_task(self, handle):
        self.stop_task(handle)
        del self.tasks[handle]


@pytest.fixture
def board(monkeypatch):
    board = Board()
    monkeypatch.setattr(utils, "_select_interpreter", lambda *_: board)
    yield board
    assert not board.tasks
