import time
from contextlib import closing

import numpy as np
import pytest
from pydantic import ValidationError

from malus.acquisition.devices.elliptec import ElliptecSettings
from malus.errors import DeviceError, InputError
from tests.support.controllers import ElliptecBus

MOUNTS = {"a": {"address": 0}, "b": {"address": 1, "zero": 12.5, "reversed": True}}


def settings(port, **changes):
    return ElliptecSettings(**{"port": port, "channels": MOUNTS, "settle_ms": 0} | changes)


@pytest.fixture
def bus(connect):
    return connect(ElliptecBus)


@pytest.fixture
def mounts(bus):
    with closing(settings(bus.port, timeout_s=0.5).open()) as device:
        yield device


def test_homes_and_sends_the_protocols_own_example(bus, mounts):
    mounts.set({"a": 45})
    assert bus.heard == ["0in", "1in", "0ho0", "1ho0", "0ma00004600"]


def test_any_angle_reaches_the_right_mount_with_its_zero_and_sense(bus, mounts):
    for a, b in [(359.9999, 12.5), *np.random.default_rng(0).uniform(-1000, 1000, (30, 2))]:
        mounts.set({"a": a, "b": b})
        errors = np.array([bus.degrees("0") - a, bus.degrees("1") - (12.5 - b)])
        assert np.abs((errors + 180) % 360 - 180).max() < 0.002


def test_split_answers_busy_reports_and_other_mounts_are_waited_through(bus, mounts):
    bus.dribble, bus.preamble = True, b"0GS09\r\n1PO00000000\r\n0GS00\r\n"
    mounts.set({"a": 90})
    assert bus.heard[4:] == ["0ma00008C00"]


def test_a_mount_that_stops_short_is_sent_again_and_then_reported(bus, mounts):
    bus.short_by += [3, 400]
    mounts.set({"a": 0})  # It answers with a negative position, within the tolerance.
    mounts.set({"a": 10})
    assert (len(bus.heard), bus.pulses["0"]) == (7, 3982)
    bus.short_by += [400] * 3
    with pytest.raises(DeviceError, match=r"mount a stopped 1\.00 degrees from 20 after 3 tries"):
        mounts.set({"a": 20})


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (b"0GS02\r\n", "mechanical time-out"),
        (b"0GS08\r\n", "too hot"),
        (b"0GS0D\r\n", "overcurrent"),
        (b"0PO0000\xff600\r\n", "not what an Elliptec rotation mount answers"),
        (b"0PO0000", r"no answer to '0ma00004600', only b'0PO0000'"),
        (b"0GS09\r\n", "no answer"),
    ],
)
def test_faults_are_reported_and_the_next_move_works(bus, mounts, answer, message):
    bus.faults.append(answer)
    with pytest.raises(DeviceError, match=f"{bus.port}: .*{message}"):
        mounts.set({"a": 45})
    mounts.set({"a": 90})
    assert bus.degrees("0") == 90


def test_an_unplugged_bus_is_an_error_at_once(bus, mounts):
    bus.unplug()
    start = time.monotonic()
    with pytest.raises(DeviceError, match="Check the cable"):
        mounts.set({"a": 45})
    assert time.monotonic() - start < 2


def test_a_linear_stage_or_an_absent_mount_is_refused_and_the_port_released(bus):
    bus.faults.append(b"0IN111140050920201501001C00000400\r\n")
    with pytest.raises(DeviceError, match="not what an Elliptec rotation mount answers"):
        settings(bus.port).open()
    with pytest.raises(DeviceError, match="no answer to '7in'"):
        settings(bus.port, channels={"a": {"address": 7}}, timeout_s=0.1).open()
    assert bus.heard == ["0in", "7in"]


def test_a_port_that_is_missing_or_taken_is_named(bus, mounts, tmp_path):
    for port in (str(tmp_path / "nothing"), bus.port):
        with pytest.raises(DeviceError, match=f"{port}: .*close any program"):
            settings(port).open()


def test_bad_values_never_reach_the_bus(bus, mounts):
    for state in ({"a": float("nan")}, {"c": 1}):
        with pytest.raises(InputError):
            mounts.set(state)
    assert len(bus.heard) == 4
    with pytest.raises(ValidationError, match="its own `address`"):
        settings("", channels={"a": {"address": 0}, "b": {"address": "0"}})
