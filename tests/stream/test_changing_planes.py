import random
import time

import cbor2
import numpy as np
import pytest
import zmq

from malus.errors import InputError, StreamError
from malus.stream import pool
from malus.stream.publisher import Publisher
from malus.stream.subscriber import Subscriber, describe
from malus.stream.wire import FrameInfo, Plane
from tests.stream.support import ANY_PORT, PLANES, Pins, expected, intact, publish, wait_until


def only(*names):
    return {name: PLANES[name] for name in names}


def test_who_named_a_vanished_output_is_told_and_others_carry_on(publisher, subscribe, shared):
    options = {"every_frame": True, "shared_memory": shared}
    everything, staying, leaving = (
        subscribe(publisher, outputs=outputs, **options) for outputs in (None, "mueller", "s0")
    )
    publish(publisher, 3)
    publisher.set_planes(only("mueller", "saturated"))
    publish(publisher, 2)
    assert [next(leaving).sequence for _ in range(3)] == [0, 1, 2]
    with pytest.raises(StreamError, match=r"no longer computes s0.*mueller, saturated"):
        next(leaving)
    with pytest.raises(InputError, match="unknown output 's0'"):
        next(leaving)
    for frames, names in (
        (everything, [list(PLANES)] * 3 + [["mueller", "saturated"]] * 2),
        (staying, [["mueller"]] * 5),
    ):
        got = [next(frames) for _ in range(5)]
        assert [list(frame) for frame in got] == names
        assert all(intact(frame) and not frame.skipped for frame in got)


def test_the_frames_before_an_output_vanished_still_arrive(subscribe):
    pins = Pins()
    with Publisher(ANY_PORT, PLANES, pin=pins) as publisher:
        frames = subscribe(publisher, outputs="s0", every_frame=True)
        publish(publisher, 2)
        publisher.set_planes(only("mueller"))
        publish(publisher)
        wait_until(lambda: sum(size > 2**20 for size in pins.live.values()) <= 2)
        time.sleep(0.1)  # For the publisher to free their memory too soon, if it is going to.
        assert [next(frames).sequence for _ in range(2)] == [0, 1]
        with pytest.raises(StreamError, match="no longer computes s0"):
            next(frames)


@pytest.mark.parametrize("outputs", [None, ["s0"]])
def test_a_newcomer_gets_no_frame_from_before_the_change(stack, subscribe, outputs):
    publisher = stack.enter_context(Publisher(ANY_PORT, only("mueller")))
    early = publisher.reserve()
    publisher.set_planes(only("s0"))
    assert list(describe(publisher.endpoint)["planes"]) == ["s0"]
    frames = subscribe(publisher, outputs=outputs, every_frame=True)
    publisher.publish(early, FrameInfo(frame_id=0, arrival_ns=0))
    publish(publisher)
    assert np.array_equal(next(frames)["s0"], expected("s0", 1))


@pytest.mark.parametrize("seed", range(2))
def test_random_changes_lose_nothing_and_free_the_old_buffers(subscribe, shared, seed):
    rng, pins, held = random.Random(seed), Pins(), []
    with Publisher(ANY_PORT, PLANES, pin=pins) as publisher:
        frames = subscribe(publisher, every_frame=True, shared_memory=shared)
        for _ in range(8):
            names = rng.sample(list(PLANES), rng.randint(1, 3))
            publisher.set_planes(only(*names))
            publish(publisher, count := rng.randint(1, 20))
            held += [next(frames) for _ in range(count)]
            assert list(held[-1]) == names
        assert [frame.sequence for frame in held] == list(range(len(held)))
        assert all(map(intact, held))
        held.clear()
        publisher.set_planes(only("saturated"))
        wait_until(lambda: (publish(publisher), next(frames), len({*pins.live.values()}) == 1)[2])
    assert not pins.live


def test_a_change_to_larger_frames_keeps_the_queue_and_bounds_it(stack, subscribe, monkeypatch):
    monkeypatch.setattr(pool, "QUEUE_BYTES", 2**20)
    publisher = stack.enter_context(Publisher(ANY_PORT, only("mueller")))
    frames, _ = (subscribe(publisher, every_frame=True) for _ in range(2))
    publish(publisher, 60)
    publisher.set_planes(PLANES)
    publish(publisher, publisher.capacity)
    assert [next(frames).sequence for _ in range(64)] == list(range(64))
    publish(publisher, 10)
    assert publisher.backlog == publisher.capacity == 4


def test_a_frozen_plain_reader_ties_up_few_buffers_after_frames_grow(stack):
    pins = Pins()
    publisher = stack.enter_context(Publisher(ANY_PORT, only("saturated"), pin=pins))
    reader = stack.enter_context(zmq.Context.instance().socket(zmq.SUB))
    reader.linger, reader.rcvhwm = 0, 1
    reader.subscribe(b"")
    reader.connect(publisher.pub_endpoint)
    wait_until(lambda: (publish(publisher), reader.poll(10))[1])
    publisher.set_planes({"large": Plane((2**12, 2**13), bool)})
    witness = stack.enter_context(Subscriber(publisher.endpoint, timeout=5))
    for number in range(20):
        publisher.publish(publisher.reserve(), FrameInfo(frame_id=number, arrival_ns=0))
        next(witness)
    assert sum(size > 2**20 for size in pins.live.values()) <= 12
    while len((parts := reader.recv_multipart())[2]) < 2**20:
        pass
    assert [array["name"] for array in cbor2.loads(parts[1])["arrays"]] == ["large"]
