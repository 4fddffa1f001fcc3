import sys
from contextlib import closing

import numpy as np
import pytest
from nidaqmx.constants import ChannelType

from malus.acquisition.devices.base import Schedule
from malus.acquisition.devices.nidaq import NidaqSettings
from malus.errors import DeviceError, InputError

TRIGGER, MARKER = "Dev1/port0/line0", "Dev1/port0/line1"
STATES = [{"a": 1, "b": 5}, {"b": 6, "a": 2}, {"a": 3, "b": 7}]


def settings(**changes):
    usual = {"channels": {"a": "Dev1/ao0", "b": "Dev1/ao1"}, "settle_ms": 0, "max_volts": 8}
    return NidaqSettings(**usual | {"trigger_line": TRIGGER} | changes)


def at_zero(board):
    return {tuple(board.outputs[name]) for name in board.outputs if "ao" in name} == {(0,)}


@pytest.mark.parametrize("max_rate", [5000.0, 25_000.0, 900_000.0])
def test_cells_get_a_square_wave_of_zero_mean_that_never_stops_at_a_voltage(board, max_rate):
    board.max_rate = max_rate
    with closing(settings().open()) as device:
        assert at_zero(board)
        device.set({"b": 1.5, "a": 8})
        device.set({"a": 2.5})
        for output, volts in (("Dev1/ao0", 2.5), ("Dev1/ao1", 1.5)):
            wave, (rate, _) = board.outputs[output], board.timing[output]
            spectrum = np.abs(np.fft.rfft(wave))
            assert (wave.sum(), set(np.abs(wave))) == (0, {volts})
            assert np.fft.rfftfreq(len(wave), 1 / rate)[spectrum.argmax()] == pytest.approx(2000)
    assert at_zero(board)
    assert set(board.held) == {0}


def test_only_a_controller_gets_dc(board):
    with closing(settings(load="controller", channels={"a": "Dev1/ao0"}).open()) as device:
        device.set({"a": 2})
        assert set(board.outputs["Dev1/ao0"]) == {2}
    assert at_zero(board)


def test_a_fault_leaves_no_dc(board):
    with closing(settings(timeout_s=0.5).open()) as device:
        with pytest.raises(InputError, match="limits are -8 and 8"):
            device.set({"a": 8.5})
        board.failing_starts = 1
        with pytest.raises(DeviceError, match="transfer did not complete"):
            device.set({"a": 4})
        assert at_zero(board)
        device.set({"a": 5})
        assert board.outputs["Dev1/ao0"].max() == 5
        board.samples_per_poll = 0
        with pytest.raises(DeviceError, match="didn't put out the new voltages"):
            device.set({"a": 6})
        assert at_zero(board)


@pytest.mark.parametrize(("pause_ms", "marker"), [(10, None), (0, MARKER)])
def test_a_clocked_cycle_triggers_once_in_each_settled_state(board, pause_ms, marker):
    with closing(settings(marker_line=marker).open()) as device:
        device.set({"a": 1})
        device.run(Schedule(STATES, period_ms=20, settle_ms=12, pause_ms=pause_ms))
        assert board.started[-2:] == [ChannelType.DIGITAL_OUTPUT, ChannelType.ANALOG_OUTPUT]
        assert board.timing[TRIGGER] == (4000, "/Dev1/ao/SampleClock")
        trigger, a, b = (board.outputs[name] for name in (TRIGGER, "Dev1/ao0", "Dev1/ao1"))
        assert len(trigger) == len(a) == 4 * (60 + pause_ms)
        rising = np.flatnonzero(trigger & ~np.roll(trigger, 1))
        assert list(rising / 4) == [12, 32, 52]
        for edge, state in zip(rising, STATES, strict=True):
            for wave, volts in ((a, state["a"]), (b, state["b"])):
                during = wave[edge - 48 : edge + 32]
                assert (during.sum(), set(np.abs(during))) == (0, {volts})
        assert a.sum() == b.sum() == 0
        if marker:
            assert list(np.flatnonzero(board.outputs[MARKER])) == list(range(80))
    assert at_zero(board)
    assert set(board.held) == {0}


def test_no_voltage_is_held_between_a_clocked_cycle_and_the_next_setting(board):
    with closing(settings().open()) as device:
        for _ in range(2):
            device.run(Schedule(STATES, period_ms=20, settle_ms=12, pause_ms=10))
        device.set({"a": 3})
        assert set(board.outputs["Dev1/ao0"]) == {3, -3}
    assert set(board.held) == {0}


@pytest.mark.parametrize(
    ("times_ms", "message"),
    [
        ((20.5, 10, 10.25), "multiple of 1,"),
        ((20, 10.1, 10), "`settle_ms` must be a multiple of 0.25"),
        ((20, 19.75, 10), "`settle_ms`"),
        ((20, 10, 0), "marker_line"),
        ((10**7, 10, 10), "samples"),
    ],
)
def test_times_that_the_samples_cannot_keep_are_refused(board, times_ms, message):
    with closing(settings().open()) as device, pytest.raises(InputError, match=message):
        device.run(Schedule(STATES, *times_ms))


def test_a_missing_board_or_package_is_explained(board, monkeypatch):
    with pytest.raises(DeviceError, match="identifier is invalid"):
        settings(channels={"a": "Dev9/ao0"}).open()
    monkeypatch.setitem(sys.modules, "nidaqmx", None)
    with pytest.raises(DeviceError, match=r"pip install malus\[nidaq\]"):
        settings().open()
