import threading
import time
from contextlib import closing

import pytest
from pydantic import ValidationError

from malus.acquisition.devices.bench import Bench
from malus.acquisition.devices.commands import SerialSettings
from malus.acquisition.devices.plugin import PluginSettings
from malus.errors import DeviceError, InputError
from tests.support.controllers import Lcc25
from tests.support.polarimeters import shipped


def stage(*channels, settle_ms=0, timeout_s=5, **options):
    return PluginSettings(
        name="stage",
        channels=dict.fromkeys(channels, "axis"),
        options=options,
        settle_ms=settle_ms,
        timeout_s=timeout_s,
    )


def lcc25(controller):
    example = shipped("lc_lcc25")["source"]["devices"]["controller1"]
    return SerialSettings(**example | {"port": controller.port, "timeout_s": 60, "settle_ms": 0})


def test_devices_move_together_and_get_only_their_own_changes(stages):
    both, told = threading.Barrier(2, timeout=5), []
    devices = {
        "one": stage("a", "b", on_set=lambda state: (told.append(state), both.wait())),
        "two": stage("c", on_set=lambda state: both.wait(), degrees=31),
    }
    with closing(Bench(devices)) as bench:
        bench.set({"a": 1, "b": 2, "c": 3})
        bench.set({"a": 1, "b": 4, "c": 5})
        assert told == [{"a": 1, "b": 2}, {"b": 4}]
        assert (stages[1].state, stages[1].channels) == ({"c": 5}, {"c": "axis"})
        assert bench.temperatures_c() == {"two": 31}
        with pytest.raises(InputError, match="unknown channel 'd'"):
            bench.set({"d": 1})
    assert [each.closed for each in stages] == [True, True]


def test_settling_starts_when_the_device_is_done_and_only_for_one_that_moved(stages):
    slow = stage("a", settle_ms=100, on_set=lambda state: time.sleep(0.1))
    with closing(Bench({"slow": slow})) as bench:
        start = time.perf_counter()
        bench.set({"a": 1})
        assert time.perf_counter() - start >= 0.2
        bench.start({"a": 1})
        assert bench.settled()


def test_after_a_fault_the_same_value_is_sent_again(connect):
    lcc = connect(Lcc25)
    with closing(Bench({"cell": lcc25(lcc)})) as bench:
        lcc.faults.append(b"Command error\r> ")
        with pytest.raises(DeviceError, match=f"^device cell: {lcc.port}: "):
            bench.set({"lc1": 3})
        bench.set({"lc1": 3})
        assert lcc.volts == 3


def test_closing_ends_a_long_wait_and_switches_off(connect):
    lcc = connect(Lcc25)
    bench = Bench({"cell": lcc25(lcc)})
    lcc.faults.append(b"")
    bench.start({"lc1": 3})
    while lcc.faults:
        assert not bench.settled()
    start = time.monotonic()
    bench.close()
    bench.close()
    assert time.monotonic() - start < 2
    assert lcc.values["enable"] == 0


def test_a_dead_device_does_not_keep_the_others_on(connect, stages, caplog):
    lcc = connect(Lcc25)
    bench = Bench({"cell": lcc25(lcc), "stage": stage("a")})
    lcc.unplug()
    bench.close()
    assert stages[0].closed
    assert "device cell" in caplog.text
    assert "may still be on" in caplog.text


def test_a_device_that_cannot_open_closes_those_before_it(stages):
    with pytest.raises(DeviceError, match="device two: plugin stage: opening raised TypeError"):
        Bench({"one": stage("a"), "two": stage("b", speed=3)})
    assert stages[0].closed


def test_a_plugin_that_raises_or_hangs_is_reported_and_closed(stages):
    release = threading.Event()
    hanging = stage("a", timeout_s=0.2, on_set=lambda state: 1 / state["a"] and release.wait())
    with closing(Bench({"mine": hanging})) as bench:
        with pytest.raises(DeviceError, match="set raised ZeroDivisionError"):
            bench.set({"a": 0})
        with pytest.raises(DeviceError, match=r"set didn't return within 0\.2 s"):
            bench.set({"a": 1})
    assert stages[0].closed
    release.set()


def test_a_config_can_name_only_installed_plugins_and_must_give_a_settling_time(stages):
    with pytest.raises(ValidationError, match=r"unknown plugin 'stag'\. Did you mean 'stage'"):
        PluginSettings(name="stag", channels={"a": 1}, settle_ms=0)
    with pytest.raises(ValidationError, match=r"settle_ms\s+Field required"):
        PluginSettings(name="stage", channels={"a": 1})
