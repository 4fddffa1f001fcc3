import time
from contextlib import closing

import pytest
from pydantic import ValidationError

from malus.acquisition.devices.base import Schedule
from malus.acquisition.devices.commands import SerialSettings
from malus.errors import DeviceError, InputError
from tests.support.controllers import Lcc25, Microcontroller
from tests.support.polarimeters import shipped

LCC25 = shipped("lc_lcc25")["source"]["devices"]["controller1"]
BOARD = shipped("dofp_retarder")["source"]["devices"]["board"] | {"boot_ms": 0}


def opened(example, controller, **changes):
    return closing(SerialSettings(**example | {"port": controller.port} | changes).open())


def test_the_lcc25_example_drives_the_output_and_switches_it_off(connect):
    lcc = connect(Lcc25)
    with opened(LCC25, lcc) as device:
        lcc.dribble = True
        for volts in (2.345, 25, 0.00001):
            device.set({"lc1": volts})
            assert lcc.volts == volts
        assert device.temperature_c() is None
    assert lcc.heard[-4:] == ["volt1=2.345", "volt1=25", "volt1=0.00001", "enable=0"]


def test_a_value_outside_the_limits_is_not_sent(connect):
    lcc = connect(Lcc25)
    with opened(LCC25, lcc) as device, pytest.raises(InputError, match="limits are 0 and 25"):
        device.set({"lc1": 25.1})
    assert not any("volt1" in command for command in lcc.heard)


def test_a_refusal_is_quoted(connect):
    with opened(LCC25, connect(Lcc25), limits=[0, 99]) as device:
        with pytest.raises(DeviceError, match=r"'volt1=30' was answered with .*CMD_ARG_INVALID"):
            device.set({"lc1": 30})
        device.set({"lc1": 3})


def test_a_failed_start_switches_the_output_off_again(connect):
    lcc = connect(Lcc25)
    with pytest.raises(DeviceError, match="CMD_NOT_DEFINED"):
        opened(LCC25, lcc, on_open=["enable=1", "nonsense"])
    assert lcc.values["enable"] == 0


def test_a_silent_controller_times_out_and_is_still_sent_every_closing_command(connect):
    lcc = connect(Lcc25)
    device = opened(LCC25, lcc, timeout_s=0.2, on_close=["volt1=0", "enable=0"]).thing
    lcc.silent = True
    with pytest.raises(DeviceError, match="no answer to 'volt1=1'"):
        device.set({"lc1": 1})
    with pytest.raises(DeviceError, match="output may still be on"):
        device.close()
    while "enable=0" not in lcc.heard:
        time.sleep(0.01)
    assert lcc.heard[-2:] == ["volt1=0", "enable=0"]


@pytest.mark.parametrize(
    ("answer", "message"),
    [(b"booting v1.2\n", "answered with 'booting"), (b"x" * 4200, "no answer"), (b"\n", "with ''")],
    ids=["restart", "flood", "blank"],
)
def test_only_the_expected_answer_is_success(connect, answer, message):
    board = connect(Microcontroller)
    with opened(BOARD, board, timeout_s=60) as device:
        board.faults.append(answer)
        with pytest.raises(DeviceError, match=message):
            device.set({"lc1": 5})


def test_the_microcontroller_example_steps_runs_and_tells_its_temperature(connect):
    board = connect(Microcontroller)
    with opened(BOARD, board) as device:
        device.set({"lc3": 4095.0, "lc1": 100.0})
        assert (board.outputs, device.temperature_c()) == ([100, 0, 4095], 23.5)
        board.faults += [b"nan\n", b"ERR\n"]
        for _ in range(2):
            with pytest.raises(DeviceError, match="not a temperature"):
                device.temperature_c()
        states = [{"lc3": 3, "lc2": 2, "lc1": 1}, {"lc1": 4, "lc2": 5, "lc3": 6}]
        device.run(Schedule(states, period_ms=20, settle_ms=12.5, pause_ms=10))
        assert board.table == {0: [1, 2, 3], 1: [4, 5, 6]}
        assert board.running == [2, 20_000, 12_500, 10_000]
    assert (board.outputs, board.running) == ([0, 0, 0], None)


@pytest.mark.parametrize(
    "changes",
    [
        {"channels": {"lc1": "SET 0"}, "clock": None},
        {"channels": {"lc1": "SET $value $"}, "clock": None},
        {"clock": {"store": "STATE $index $lc1 $lc2", "start": "RUN"}},
        {"clock": BOARD["clock"] | {"start": "RUN $period"}},
    ],
)
def test_placeholders_are_checked_before_anything_is_sent(changes):
    with pytest.raises(ValidationError, match="should be written with"):
        SerialSettings(**BOARD | changes)
