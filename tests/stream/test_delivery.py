import gc
import random
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from malus.errors import MalusError, StreamError, StreamTimeoutError
from malus.stream import delivery, memory
from malus.stream.publisher import Publisher
from malus.stream.subscriber import Subscriber, describe
from malus.stream.wire import FrameInfo, Plane
from tests.stream.support import ANY_PORT, PLANES, Pins, expected, intact, publish, wait_until

has_shared_memory = sys.platform in ("linux", "win32")
WINDOW = 4  # The frames of this size that an every-frame subscriber is sent ahead.


def test_a_frame_carries_its_arrays_and_all_that_is_known_of_it(publisher, subscribe, shared):
    frames = subscribe(publisher, shared_memory=shared)
    info = {
        "camera_timestamp_ns": 2**63 + 1,
        "exposure_us": np.float32(12.5),
        "gain_db": 3,
        "calibration": "abc",
        "calibrated": True,
        "dark_applied": np.True_,
        "saturated": np.int64(4),
        "dropped": {"camera": 2},
        "settings": {"angle": 30.5, "flip": "up-down"},
    }
    publish(publisher, **info)
    frame = next(frames)
    assert list(frame) == list(PLANES)
    assert intact(frame)
    assert {key: getattr(frame, key) for key in info} == info
    assert (frame.sequence, frame.skipped, frame.header["version"]) == (0, 0, 1)
    assert frame.arrival_ns <= frame.sent_ns <= time.time_ns()
    for name, array in frame.items():
        assert array.dtype == PLANES[name].dtype
        assert array.flags.aligned and not array.flags.writeable


def test_on_one_host_a_subscriber_sees_the_very_memory_that_was_written(publisher, subscribe):
    frames = subscribe(publisher)
    draft = publisher.reserve()
    publisher.discard(draft)
    publish(publisher)
    frame = next(frames)
    draft.arrays["s0"][0, 0] = -1
    assert (frame["s0"][0, 0] == -1) == has_shared_memory


def test_it_falls_back_to_tcp_where_memory_is_out_of_reach(publisher, subscribe, monkeypatch):
    monkeypatch.setattr(memory, "attach", lambda address: None)
    frames = subscribe(publisher)
    publish(publisher)
    assert intact(next(frames))


def test_it_falls_back_to_tcp_when_only_the_large_mappings_fail(publisher, subscribe, monkeypatch):
    attach = memory.attach
    monkeypatch.setattr(memory, "attach", lambda a: attach(a) if a["size"] < 1000 else None)
    frames = subscribe(publisher)
    publish(publisher)
    assert intact(next(frames))


def test_only_the_named_outputs_come(publisher, subscribe, shared):
    frames = subscribe(publisher, outputs=["mueller", "saturated"], shared_memory=shared)
    publish(publisher)
    frame = next(frames)
    assert list(frame) == ["mueller", "saturated"]
    assert intact(frame)
    with pytest.raises(KeyError, match="Choose from: mueller, saturated"):
        frame["s0"]


def test_an_unknown_output_gets_the_nearest_name(publisher):
    with pytest.raises(MalusError, match="Did you mean 'mueller'"):
        Subscriber(publisher.endpoint, outputs=["muller"], timeout=5)


def test_by_default_the_newest_frame_comes_with_a_count_of_the_rest(publisher, subscribe, shared):
    frames = subscribe(publisher, shared_memory=shared)
    publish(publisher, 5)
    first = next(frames)
    publish(publisher, 100)
    second = next(frames)
    assert [(f.sequence, f.skipped) for f in (first, second)] == [(4, 4), (104, 99)]
    wait_until(lambda: publisher.statistics()["undelivered"] == {"skipped": 103, "overflow": 0})


def test_the_answer_to_a_request_that_timed_out_is_not_served_stale(publisher, subscribe, shared):
    frames = subscribe(publisher, shared_memory=shared)
    for later in (5, 0):
        frames.timeout = 0.05
        with pytest.raises(StreamTimeoutError, match="no frame from"):
            next(frames)
        publish(publisher)
        time.sleep(0.1)
        publish(publisher, later)
        frames.timeout = 5
        frame = next(frames)
        assert (frame.sequence, frame.skipped) == (publisher.statistics()["published"] - 1, later)


def test_polling_with_no_timeout_at_all_gets_frames(publisher, stack):
    frames = stack.enter_context(Subscriber(publisher.endpoint, timeout=0))
    got = []

    def poll():
        publish(publisher)
        try:
            got.append(next(frames).sequence)
        except StreamTimeoutError:
            return False
        return len(got) == 5

    wait_until(poll)
    assert got == sorted(set(got))


def test_a_late_joiner_starts_at_the_present(publisher, subscribe):
    publish(publisher, 10)
    newest, every = subscribe(publisher), subscribe(publisher, every_frame=True)
    first = next(newest)
    publish(publisher)
    assert [(f.sequence, f.skipped) for f in (first, next(every))] == [(9, 0), (10, 0)]


def test_every_frame_loses_only_what_overflows_and_says_so(publisher, subscribe, shared):
    frames = subscribe(publisher, every_frame=True, shared_memory=shared)
    publish(publisher, 200)
    assert publisher.backlog == publisher.capacity
    publisher.close(finished=True)
    got = list(frames)
    assert [f.sequence for f in got[-publisher.capacity :]] == list(range(136, 200))
    assert len(got) + sum(f.skipped for f in got) == 200
    assert all(map(intact, got))
    assert publisher.statistics()["undelivered"]["overflow"] == 200 - len(got)


def test_a_replay_that_minds_the_backlog_loses_nothing(publisher, subscribe, shared):
    frames = subscribe(publisher, every_frame=True, shared_memory=shared)

    def replay():
        for _ in range(300):
            wait_until(lambda: publisher.backlog < 2)
            publish(publisher)
        publisher.close(finished=True)

    thread = threading.Thread(target=replay)
    thread.start()
    got = [(frame.sequence, frame.skipped, intact(frame)) for frame in frames]
    thread.join()
    assert got == [(n, 0, True) for n in range(300)]


def test_a_subscriber_that_stops_asking_stops_holding_a_replay_up(
    publisher, subscribe, monkeypatch
):
    subscribe(publisher, every_frame=True)
    publish(publisher, 30)
    wait_until(lambda: publisher.backlog == 30 - WINDOW)
    monkeypatch.setattr(delivery, "FROZEN_S", 0.05)
    wait_until(lambda: publisher.backlog == 0)


def test_arrays_stay_intact_however_many_are_held_and_whatever_closes(subscribe, shared):
    pins = Pins()
    with Publisher(ANY_PORT, PLANES, pin=pins) as publisher:
        frames = subscribe(publisher, shared_memory=shared)
        views = []
        for _ in range(100):
            publish(publisher)
            views.append(next(frames)["s0"][::2].T[5:])
        assert len(pins.live) < 12
        frames.close()
        del frames
        gc.collect()
        wait_until(lambda: publisher.subscribers == 0)
        drafts = [publisher.reserve() for _ in range(20)]
        for draft in drafts:
            draft.arrays["s0"].fill(-1)
    assert not pins.live
    for number, view in enumerate(views):
        assert np.array_equal(view, expected("s0", number)[::2].T[5:])


@pytest.mark.parametrize("seed", range(3))
def test_random_joining_holding_and_leaving_never_corrupts_a_frame(publisher, stack, seed):
    rng = random.Random(seed)
    readers, held = [], []
    for _ in range(250):
        action = rng.random()
        if action < 0.05 or not readers:
            options = {"every_frame": rng.random() < 0.5, "shared_memory": rng.random() < 0.8}
            reader = stack.enter_context(Subscriber(publisher.endpoint, timeout=5, **options))
            readers.append([reader, None])
        elif action < 0.1:
            readers.pop(rng.randrange(len(readers)))[0].close()
        elif action < 0.55 and held:
            assert intact(held.pop(rng.randrange(len(held))))
        else:
            publish(publisher, rng.randint(1, 3))
            entry = rng.choice(readers)
            frame = next(entry[0])
            assert entry[1] in (None, frame.sequence - frame.skipped - 1)
            entry[1] = frame.sequence
            held.append(frame)
    assert all(map(intact, held))


def test_the_queue_of_an_every_frame_subscriber_is_ready_before_it_joins(subscribe):
    pins = Pins()
    with Publisher(ANY_PORT, PLANES, pin=pins) as publisher:
        subscribe(publisher, every_frame=True)
        made = pins.made
        publish(publisher, 100)
        assert pins.made == made


def test_buffers_are_reused_in_a_steady_stream(subscribe):
    pins = Pins()
    with Publisher(ANY_PORT, PLANES, pin=pins) as publisher:
        frames, made = subscribe(publisher), pins.made
        for _ in range(100):
            publish(publisher)
            frame = next(frames)
        assert intact(frame)
        assert pins.made == made


@pytest.mark.parametrize("every_frame", [False, True])
def test_the_last_frames_arrive_after_the_publisher_is_gone(
    publisher, subscribe, shared, every_frame
):
    frames = subscribe(publisher, every_frame=every_frame, shared_memory=shared)
    publish(publisher, 30)
    publisher.close(finished=True)
    got = list(frames)
    assert [f.sequence for f in got] == (list(range(30)) if every_frame else [29])
    assert all(map(intact, got))


def test_last_frames_that_never_come_are_reported(publisher, subscribe, monkeypatch):
    monkeypatch.setattr(delivery.Client, "last_frames", lambda *_: [])
    frames = subscribe(publisher, every_frame=True, shared_memory=False)
    publish(publisher, 20)
    publisher.close(finished=True)
    with pytest.raises(StreamError, match=f"before its last {20 - WINDOW} frames"):
        list(frames)
    assert list(frames) == []


def test_after_a_clean_stop_it_waits_for_a_restart_then_ends_quietly(publisher, subscribe):
    frames = subscribe(publisher, outputs=["s0"])
    publish(publisher)
    first = next(frames)
    publisher.close()
    with Publisher(publisher.endpoint, {"s0": PLANES["s0"]}) as restarted:
        publish(restarted, 3)
        second = next(frames)
    assert (second.sequence, second.skipped) == (2, 2)
    assert second.run != first.run
    assert intact(first) and intact(second)
    frames.timeout = 0.2
    assert list(frames) == []


def test_a_subscriber_may_start_before_its_publisher(publisher, stack):
    publisher.close()
    frames = stack.enter_context(Subscriber(publisher.endpoint, timeout=0.05))
    with pytest.raises(StreamTimeoutError, match=r"no answer from .* Start a publisher"):
        next(frames)
    with pytest.raises(StreamTimeoutError):
        describe(publisher.endpoint, 0.05)
    frames.timeout = 5
    with Publisher(publisher.endpoint, PLANES) as late:
        publish(late)
        assert intact(next(frames))


def test_describe(publisher):
    publish(publisher, 2)
    about = describe(publisher.endpoint, 5)
    assert about["description"] == {"source": "test"}
    assert about["planes"] == PLANES
    assert about["pub_endpoint"] == publisher.pub_endpoint
    assert about["statistics"] == publisher.statistics()
    assert about["statistics"]["published"] == 2


def test_a_loop_interrupted_in_mid_frame_can_be_taken_up_again(publisher, subscribe, shared):
    def interrupt(*_):
        raise KeyboardInterrupt

    frames = subscribe(publisher, timeout=2, shared_memory=shared)
    publish(publisher)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("malus.stream.wire.check_frame", interrupt)
        next(frames)
    publish(publisher)
    frame = next(frames)
    assert (frame.sequence, frame.skipped, intact(frame)) == (1, 1, True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_subscriber_lets_go_of_memory_that_the_publisher_gave_up(publisher, subscribe):
    def mapped_for_reading():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return sum("memfd:malus" in line and " r--s " in line for line in lines)

    before, frames = mapped_for_reading(), subscribe(publisher, every_frame=True)
    publish(publisher, 30)
    assert all(intact(next(frames)) for _ in range(30))
    kept = [publisher.reserve() for _ in range(60)]  # Old buffers that outlive the change.
    publisher.set_planes({"saturated": PLANES["saturated"]})
    for number in range(150):
        if number == 20:
            kept.clear()
        publish(publisher)
        next(frames)
    assert mapped_for_reading() - before < 20


@pytest.mark.parametrize("extra", [0, 1], ids=["whole", "in pieces"])
def test_frames_either_side_of_the_largest_part_stay_intact_over_tcp(subscribe, extra):
    planes = {"odd": Plane((4 + extra,), bool), "large": Plane((2**21 - 1,), np.float32)}
    ramp, held = np.arange(2**21 - 1, dtype=np.float32), []
    with Publisher(ANY_PORT, planes) as publisher:
        frames = subscribe(publisher, shared_memory=False)
        for number in range(8):
            draft = publisher.reserve()
            draft.arrays["odd"][:], draft.arrays["large"][:] = True, ramp + number
            publisher.publish(draft, FrameInfo(frame_id=number, arrival_ns=0))
            view = next(frames)["large"][::2]
            held += [(number, view)] * (number % 2)
    for number, view in held:
        assert np.array_equal(view, ramp[::2] + number)
        assert view.flags.aligned and not view.flags.writeable
