"""Sync under faults. Each frame of the camera here shows the state and trigger it was taken in."""

import threading
import time
from collections import Counter, deque

import numpy as np
import pytest

from malus.acquisition.devices.bench import Bench
from malus.acquisition.polarimeter.instrument import Polarimeter
from malus.acquisition.polarimeter.settings import PolarimeterSettings
from malus.acquisition.source import Capture, SourceInfo
from malus.errors import DeviceError, InputError

PLACES = np.add.outer(np.arange(4), 10 * np.arange(4))
"""What belongs at B[a, g]."""
CLOCKED = {"type": "clocked", "period_ms": 20}
MARKED = CLOCKED | {"marker_bit": 2}
LOSSES = ["incomplete", "missing", "ignored", "unseen"]
"""The camera counts an ignored trigger, but not an unseen one. Neither takes a frame id."""


class Camera:
    info = SourceInfo("test camera", (1, 3), np.dtype(np.uint32), details={"serial": "7"})

    def __init__(self, stages, faults=None):
        self.stages, self.faults = stages, faults or {}
        self.lost, self.waiting, self.late = Counter(), deque(), None
        self.triggers = self.counter = self.next_id = self.missing = self.away = 0
        self.exposure_us, self.closed = 1000, False

    def expose(self, state, **witnesses):
        fault = self.faults.get(self.triggers)
        self.triggers += 1
        self.counter += fault != "unseen"
        if fault in ("ignored", "unseen"):
            return
        pixels = [[state["a"] + state["g"], self.triggers - 1, self.exposure_us]]
        capture = Capture(self.next_id, exposure_us=self.exposure_us, **witnesses)
        self.next_id += 1
        if fault == "late":  # It outlives even a restart, and comes just before the next frame.
            self.late = (None, pixels, capture)
        elif fault == "unplug":
            self.lost["disconnected"] += 1
            self.away = 30
        else:
            self.waiting += filter(None, [self.late, (fault, pixels, capture)])
            self.late = None

    def trigger(self):
        if not self.away:
            self.expose(self.stages[0].state)
        return not self.away

    def read(self, into, timeout_s):
        self.away = max(self.away - 1, 0)
        if not self.waiting:
            return None
        fault, pixels, capture = self.waiting.popleft()
        into[:] = pixels
        self.missing += fault == "missing"
        self.lost["incomplete"] += fault == "incomplete"
        if fault:
            return None
        self.lost["missing"] += self.missing  # Only the next id shows it.
        self.missing = 0
        return capture

    def adjust(self, *, exposure_us=None, gain_db=None):
        self.waiting.clear()
        self.missing, self.exposure_us = 0, exposure_us or self.exposure_us
        return not self.away

    def close(self):
        self.closed = True


class ClockedCamera(Camera):
    """Runs the schedule that the device was given, as fast as it is read, from mid-cycle."""

    def __init__(self, stages, faults=None, end=10**9, counts=True, distort=lambda seen: seen):
        super().__init__(stages, faults)
        self.end, self.counts, self.distort = end, counts, distort
        self.triggers, self.jitter = 5, np.random.default_rng(1)

    def read(self, into, timeout_s):
        schedule = self.stages[0].schedule
        while not self.waiting and self.triggers < self.end:
            cycle, place = divmod(self.triggers, len(schedule.states))
            ms = self.triggers * schedule.period_ms + cycle * schedule.pause_ms
            seen = {
                "camera_timestamp_ns": int(1.0001e6 * ms + self.jitter.uniform(-2e5, 2e5)),
                "trigger_count": (self.counter + 60_000) % 2**16 if self.counts else None,
                "line_status": 0b0001 | (place == 0) << 2,
            }
            self.expose(schedule.states[place], **self.distort(seen))
        return super().read(into, timeout_s)


class LaggingCamera(Camera):
    """Holds back the frames of some triggers, through any restart, until the next is taken."""

    def __init__(self, stages, held):
        super().__init__(stages)
        self.held, self.stuck = held, []

    def expose(self, state):
        super().expose(state, camera_timestamp_ns=time.perf_counter_ns() + 10**15)
        self.stuck.append(self.waiting.pop())
        while len(self.stuck) > (self.triggers - 1 in self.held):
            self.waiting.append(self.stuck.pop(0))


@pytest.fixture
def start(stages):
    opened = []

    def start(camera, sequencing=None, settle_ms=0, **changes):
        device = {"type": "plugin", "name": "stage", "channels": {"a": 0, "g": 1}}
        clocked = sequencing and sequencing["type"] == "clocked"
        settings = PolarimeterSettings(
            camera={"exposure_us": 1000, "trigger": "Line0" if clocked else "off"},
            devices={"stage": device | {"settle_ms": settle_ms}},
            generator={"states": {"g": [0, 10, 20, 30]}},
            analyser={"states": {"a": [0, 1, 2, 3]}},
            sequencing=sequencing or {"type": "stepped", "frame_timeout_ms": 0.01},
            **changes,
        )
        opened.append(Polarimeter(settings, camera, Bench(settings.devices)))
        return opened[-1]

    yield start
    for source in opened:
        source.close()


def take(source, timeout_s=10):
    """The triggers, exposures and Capture of the next B, which must be in order and of one run."""
    B = np.zeros(source.info.shape, source.info.dtype)
    if not (capture := source.read(B, timeout_s)):
        return None
    places, triggers, exposures = np.moveaxis(B[:, :, 0], -1, 0)
    np.testing.assert_array_equal(places, PLACES)
    assert sorted(triggers.ravel()) == list(range(triggers.min(), triggers.min() + 16))
    assert set(exposures.ravel()) == {capture.exposure_us}
    return int(triggers.min()), capture


def take_all(source, camera):
    taken = []
    while camera.triggers < camera.end or camera.waiting:
        taken += filter(None, [take(source, 0.01)])
    return taken


def random_faults(kinds, seed):
    rng = np.random.default_rng(seed)
    return {int(n): rng.choice(kinds) for n in np.flatnonzero(rng.random(11_000) < 0.05)}


@pytest.mark.parametrize("sliding", [False, True])
def test_stepped_with_5_percent_of_10_000_frames_lost_or_late(stages, start, sliding):
    camera = Camera(stages, random_faults([*LOSSES, "late"], seed=sliding))
    source, given = start(camera, sliding=sliding), 0
    while camera.triggers < 10_000:
        first, capture = take(source)
        assert not camera.faults.keys() & range(first, first + 16)
        assert capture.frame_id == given + sum(source.lost.values())
        given += 1
    assert given > (3000 if sliding else 300)
    faults = sum(n < camera.triggers for n in camera.faults)
    incomplete = sum(n < camera.triggers for n, f in camera.faults.items() if f == "incomplete")
    assert 0.85 * incomplete < source.lost["incomplete"] <= incomplete
    assert 0.85 * faults < sum(source.lost.values()) <= faults  # The rest hit trial triggers.


@pytest.mark.parametrize("sequencing", [CLOCKED, MARKED], ids=["pause", "line"])
@pytest.mark.parametrize("counts", [False, True])
@pytest.mark.parametrize("sliding", [False, True])
def test_clocked_with_5_percent_of_10_000_frames_lost(stages, start, sequencing, counts, sliding):
    faults = {n: f for n, f in random_faults(LOSSES, 2 * counts + sliding).items() if 64 < n < 9980}
    faults |= dict.fromkeys(range(5000, 5050), "incomplete")
    camera = ClockedCamera(stages, faults, end=10_000, counts=counts)
    source = start(camera, sequencing, sliding=sliding)
    firsts = [first for first, _ in take_all(source, camera)]
    windows = range(32, 10_000 - 15, 1 if sliding else 16)
    assert firsts == [n for n in windows if not faults.keys() & range(n, n + 16)]
    assert sum(source.lost.values()) == len({n // 16 for n in faults})
    assert set(source.lost) == {"incomplete", "missing", "trigger"}


@pytest.mark.parametrize("sequencing", [CLOCKED, MARKED], ids=["pause", "line"])
def test_clocked_finds_its_place_again_after_time_or_the_counter_jumps(stages, start, sequencing):
    def distort(seen):
        jumps_ms = {100: 7, 300: 60, 500: -(10**6), 700: 16 * 20 + 10, 900: 10}
        jumped = sum(ms for n, ms in jumps_ms.items() if camera.triggers >= n)
        seen["camera_timestamp_ns"] += jumped * 10**6
        seen["trigger_count"] += camera.triggers >= 1100
        return seen

    camera = ClockedCamera(stages, end=1200, distort=distort)
    source = start(camera, sequencing, sliding=True)
    firsts = {first for first, _ in take_all(source, camera)}
    for jump in (100, 300, 500, 700, 900, 1100):
        assert not firsts & set(range(jump - 15, jump))
        assert jump + 40 in firsts
    assert source.lost["sync"] == 6


def faster(seen):
    return seen | {"camera_timestamp_ns": seen["camera_timestamp_ns"] * 9 // 10}


def uniform(seen):
    return seen | {"camera_timestamp_ns": seen["trigger_count"] * 20 * 10**6}


def marked_every(frames):
    return lambda seen: seen | {"line_status": (seen["trigger_count"] % frames == 0) << 2}


@pytest.mark.parametrize(
    ("sequencing", "distort", "message"),
    [
        (CLOCKED, lambda seen: seen | {"camera_timestamp_ns": None}, "no timestamps"),
        (CLOCKED, uniform, "that the clock pauses"),
        (CLOCKED, lambda seen: seen | {"trigger_count": 2 * seen["trigger_count"]}, "counter"),
        (MARKED, faster, "doesn't fit 16 states of `period_ms`"),
        (MARKED, lambda seen: seen | {"line_status": None}, "no line status"),
        (MARKED, lambda seen: seen | {"line_status": 0}, "Check `marker_bit`"),
        (MARKED, lambda seen: seen | {"line_status": ~seen["line_status"]}, "polarity"),
        *((MARKED, marked_every(n), "one frame of every 16") for n in (1, 8, 17, 32)),
    ],
)
def test_clocked_without_sync_gives_nothing_and_says_why(
    stages, start, sequencing, distort, message
):
    source = start(ClockedCamera(stages, distort=distort), sequencing, sliding=True)
    with pytest.raises(DeviceError, match=f"test camera: no sync: .*{message}"):
        take(source)


def test_a_camera_that_becomes_too_slow_for_the_clock_stops_the_run(stages, start):
    camera = ClockedCamera(stages, dict.fromkeys(range(49, 9999, 2), "ignored"))
    source = start(camera, CLOCKED)
    assert take(source)[0] == 32
    with pytest.raises(DeviceError, match=r"50 cycles in a row .* raise `period_ms`"):
        take(source)


def test_dead_triggers_stop_the_run(stages, start):
    with pytest.raises(DeviceError, match="5 software triggers in a row"):
        take(start(Camera(stages, dict.fromkeys(range(999), "unseen"))))
    with pytest.raises(DeviceError, match="no whole frames arrive"):
        take(start(ClockedCamera(stages, end=0), CLOCKED | {"period_ms": 1}))


def test_an_unplugged_camera_is_waited_for_and_costs_one_cycle(stages, start):
    source = start(Camera(stages, {20: "unplug"}))
    assert [take(source)[1].frame_id for _ in range(2)] == [0, 2]
    assert source.lost == {"disconnected": 1}


def test_a_frame_that_nobody_triggered_is_not_used(stages, start):
    source = start(camera := Camera(stages))
    take(source)
    camera.trigger()
    take(source)
    assert source.lost == {"stray": 1}


@pytest.mark.parametrize("sliding", [False, True])
def test_a_late_frame_that_passes_for_a_late_trial_frame_shifts_nothing(stages, start, sliding):
    camera = LaggingCamera(stages, held=range(20, 40))
    source = start(camera, {"type": "stepped", "frame_timeout_ms": 40}, sliding=sliding)
    while camera.triggers < 60:
        first, _ = take(source)
        assert not set(camera.held) & set(range(first, first + 16))
    assert source.lost["stray"] >= 6


def test_a_read_returns_in_mid_cycle_and_the_next_carries_on(stages, start):
    source = start(camera := Camera(stages), settle_ms=15)
    begun, reads = time.perf_counter(), 1
    while not take(source, 0.01):
        reads += 1
    assert time.perf_counter() - begun >= 16 * 0.015
    assert (reads > 8, camera.triggers, source.lost) == (True, 16, {})


@pytest.mark.parametrize("sliding", [False, True])
@pytest.mark.parametrize("sequencing", [None, CLOCKED])
def test_no_b_mixes_exposures_that_another_thread_sets(stages, start, sequencing, sliding):
    camera = (ClockedCamera if sequencing else Camera)(stages)
    source, seen = start(camera, sequencing, sliding=sliding), set()
    for exposure_us in range(1001, 1011):
        timer = threading.Timer(0.002, source.adjust, kwargs={"exposure_us": exposure_us})
        timer.start()
        while timer.is_alive():
            take(source)
            timer.join(0.0002)
        seen.add(take(source)[1].exposure_us)
    assert seen == set(range(1001, 1011))
    assert set(source.lost) <= {"adjusting"}


def test_adjusting_in_mid_cycle_starts_afresh_and_is_counted(stages, start):
    source = start(camera := Camera(stages))
    while camera.triggers < 5:
        take(source, 0)
    assert source.adjust(exposure_us=2000)
    assert take(source)[0] == 5
    assert source.lost == {"adjusting": 1}


def test_an_exposure_may_not_run_into_the_next_clocked_state(stages, start):
    source = start(camera := ClockedCamera(stages), CLOCKED, settle_ms=15)
    with pytest.raises(InputError, match=r"15 ms of settling and 5\.1 ms of exposure"):
        source.adjust(exposure_us=5100)
    assert take(source)[1].exposure_us == 1000
    camera.exposure_us = 5040  # As a camera that rounds up would.
    B = np.empty(source.info.shape, source.info.dtype)
    with pytest.raises(InputError, match="don't fit"):
        source.read(B, 10)


def test_a_devices_fault_ends_the_read_and_closing_ends_all(stages, start):
    source = start(camera := Camera(stages))
    stages[0].on_set = lambda state: 1 / (state["a"] - 2)
    with pytest.raises(DeviceError, match=r"device stage: .*ZeroDivisionError"):
        take(source)
    stages[0].on_set = lambda state: None
    assert take(source)[0] == 2
    source.close()
    assert (camera.closed, stages[0].closed, source.lost) == (True, True, {"fault": 1})
    with pytest.raises(EOFError):
        take(source)
