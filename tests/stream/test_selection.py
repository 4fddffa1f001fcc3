"""Regions, steps, rates and the count of lost frames."""

import random
import threading
import time
from itertools import islice, pairwise

import numpy as np
import pytest

from malus.errors import InputError, StreamError, StreamTimeoutError
from malus.stream import payloads, pool
from malus.stream.publisher import Publisher
from malus.stream.raw import RawData, RawOffer
from malus.stream.subscriber import Subscriber
from malus.stream.wire import FrameInfo, Plane
from tests.stream.support import (
    ANY_PORT,
    PLANES,
    CountingProxy,
    Pins,
    intact,
    publish,
    wait_until,
)

HEADER_ALLOWANCE_BYTES = 2000


def pick_pixels(array, region, step):
    """The oracle: gathers by coordinate lists, and shares no slice with the product."""
    x, y, width, height = region
    rows = [row for row in range(y, y + height) if (row - y) % step == 0]
    columns = [column for column in range(x, x + width) if (column - x) % step == 0]
    return array.take(rows, axis=-2).take(columns, axis=-1)


def publish_random_frame(publisher, generator):
    draft = publisher.reserve()
    for array in draft.arrays.values():
        array[...] = generator.integers(0, 2 if array.dtype == bool else 2**24, array.shape)
    contents = {name: array.copy() for name, array in draft.arrays.items()}
    publisher.publish(draft, FrameInfo(frame_id=0, arrival_ns=0))
    return contents


@pytest.mark.parametrize("every_frame", [False, True])
def test_random_regions_and_steps_pick_the_expected_pixels(stack, shared, every_frame):
    planes = {
        "aop": Plane((37, 53), np.float32, "deg", (0, 180), "twilight"),
        "valid": Plane((37, 53), bool),
        "rgb": Plane((3, 37, 53), np.float32),
        "mueller": Plane((4, 4, 37, 53), np.float32),
    }
    publisher = stack.enter_context(Publisher(ANY_PORT, planes))
    rng, generator = random.Random(0), np.random.default_rng(0)
    cases = [((0, 0, 53, 37), 1), ((52, 36, 1, 1), 1), ((0, 3, 53, 2), 1), (None, 2**31 - 1)]
    for _ in range(25):
        x, y = rng.randrange(53), rng.randrange(37)
        region = x, y, rng.randint(1, 53 - x), rng.randint(1, 37 - y)
        cases.append((rng.choice([None, region, region]), rng.choice([1, 2, 3, 4, 7, 60])))
    for region, step in cases:
        options = {"region": region, "step": step, "shared_memory": shared}
        with Subscriber(publisher.endpoint, None, 5, every_frame, **options) as frames:
            contents = publish_random_frame(publisher, generator)
            frame = next(frames)
        for entry, (name, array) in zip(frame.header["arrays"], frame.items(), strict=True):
            expected = pick_pixels(contents[name], region or (0, 0, 53, 37), step)
            np.testing.assert_array_equal(array, expected, strict=True)
            assert array.flags.c_contiguous and not array.flags.writeable
            assert (entry["shape"], entry["unit"]) == (list(expected.shape), planes[name].unit)


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"step": 4}, (512, 612)),
        ({"region": (100, 200, 640, 480)}, (480, 640)),
        ({"region": (1, 1, 2447, 2047)}, (2047, 2447)),
    ],
)
def test_only_the_selected_bytes_cross_the_link(stack, options, shape):
    planes = dict.fromkeys(["s0", "dolp", "aop"], Plane((2048, 2448), np.float32))
    publisher = stack.enter_context(Publisher(ANY_PORT, planes))
    proxy = stack.enter_context(CountingProxy(publisher.endpoint))
    with Subscriber(proxy.endpoint, ["aop"], 10, shared_memory=False, **options) as frames:
        for _ in range(2):  # The first frame follows the handshake.
            contents = publish_random_frame(publisher, np.random.default_rng(0))
            bytes_before = proxy.received_bytes
            array = next(frames)["aop"]
    assert array.shape == shape
    assert 0 < proxy.received_bytes - bytes_before - array.nbytes < HEADER_ALLOWANCE_BYTES
    region, step = options.get("region", (0, 0, 2448, 2048)), options.get("step", 1)
    np.testing.assert_array_equal(array, pick_pixels(contents["aop"], region, step))


def test_held_selections_stay_intact_and_the_last_frames_arrive(publisher, subscribe, shared):
    frames = subscribe(publisher, outputs="s0", step=3, every_frame=True, shared_memory=shared)
    publish(publisher, 30)
    held = list(islice(frames, 10))
    publish(publisher, 10)
    publisher.close(finished=True)
    held += frames
    assert [frame.sequence for frame in held] == list(range(40))
    assert all(intact(frame, np.s_[::3, ::3]) for frame in held)


def test_slow_selection_delays_no_other_subscriber(publisher, subscribe, monkeypatch):
    is_released, prepare_payload = threading.Event(), payloads.Selection.prepare_payload

    def block_selections(selection, *arguments):
        assert "strides" not in selection.location_fields or is_released.wait(20)
        return prepare_payload(selection, *arguments)

    monkeypatch.setattr(payloads.Selection, "prepare_payload", block_selections)
    slow = subscribe(publisher, step=2, every_frame=True, shared_memory=False)
    other = subscribe(publisher, shared_memory=False)
    for number in range(10):
        publish(publisher)
        assert next(other).sequence == number
    is_released.set()
    received = list(islice(slow, 10))
    assert [frame.sequence for frame in received] == list(range(10))
    assert all(intact(frame, np.s_[..., ::2, ::2]) for frame in received)


def test_selection_follows_a_change_of_outputs(stack, subscribe, shared):
    publisher = stack.enter_context(Publisher(ANY_PORT, {"s0": PLANES["s0"]}))
    options = {"every_frame": True, "shared_memory": shared}
    fitting = subscribe(publisher, region=(1, 1, 4, 2), **options)
    too_large = subscribe(publisher, region=(0, 0, 100, 100), **options)
    publish(publisher, 3)
    assert all(intact(frame, np.s_[:100, :100]) for frame in islice(too_large, 3))
    publisher.set_planes(PLANES)
    publish(publisher, 3)
    received = list(islice(fitting, 6))
    assert [len(frame) for frame in received] == [1, 1, 1, 3, 3, 3]
    assert all(intact(frame, np.s_[..., 1:3, 1:5]) for frame in received)
    with pytest.raises(StreamError, match="does not lie inside saturated"):
        next(too_large)


def test_max_fps_spaces_the_frames_that_are_sent(publisher, stack, shared):
    proxy = stack.enter_context(CountingProxy(publisher.endpoint))
    options = {"max_fps": 20, "shared_memory": shared}
    frames = stack.enter_context(Subscriber(proxy.endpoint, "s0", 10, **options))
    received, start_ns = [], time.time_ns()
    for _ in range(6):
        publish(publisher, 3)
        received.append(next(frames))
    # Only lower bounds, which a busy machine cannot break.
    assert all(f.sent_ns - start_ns > index * 50e6 - 3e6 for index, f in enumerate(received))
    assert [(f.sequence, f.skipped) for f in received] == [(3 * n + 2, 2) for n in range(6)]
    assert proxy.received_bytes < 6 * (PLANES["s0"].nbytes + HEADER_ALLOWANCE_BYTES)


def test_frame_that_max_fps_holds_back_is_replaced_by_newer_ones(publisher, subscribe):
    frames = subscribe(publisher, max_fps=1e-3)
    publish(publisher)
    assert next(frames).sequence == 0
    frames.timeout = 0.1
    for _ in range(2):
        publish(publisher)
        with pytest.raises(StreamTimeoutError):
            next(frames)
    publisher.close(finished=True)
    frames.timeout = 5
    assert [frame.sequence for frame in frames] == [2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"step": step}, "step must be") for step in (0, -1, 1.5, "2", True, None, 2**31)),
        *(({"max_fps": fps}, "max_fps must be") for fps in (0, -1, np.nan, np.inf, "5", True)),
        *(
            ({"region": region}, r"region must be four integers \(x, y, width, height\)")
            for region in (
                (0, 0, 1),
                (-1, 0, 1, 1),
                (0, 0, 0, 1),
                (0, 0, 1.0, 1),
                "0011",
                np.s_[:2, :2],
            )
        ),
        (
            {"outputs": "s0", "region": (1, 0, 557, 601)},
            r"x=1.*inside s0.*width=557 and height=601",
        ),
        ({"outputs": "s0", "region": (0, 0, 557, 602)}, "does not lie inside"),
        ({"max_fps": 5, "every_frame": True}, "max_fps=5.*every_frame"),
        ({"device": "gpu"}, "device must be"),
        ({"outputs": [1]}, "outputs must be names"),
        ({"outputs": 5}, "outputs must be names"),
        ({"max_fps": 10**400}, "max_fps must be"),
        ({"timeout": "5"}, "timeout must be"),
        ({"outputs": "raw"}, "has no raw frames"),
    ],
)
def test_bad_option_error_names_the_parameter(publisher, options, message):
    with pytest.raises(InputError, match=message):
        Subscriber(publisher.endpoint, **{"timeout": 5} | options)


def test_lost_counts_the_losses_since_the_previous_frame_received(publisher, subscribe, shared):
    publish(publisher, lost_total=100)
    publish(publisher, lost_total=103)
    newest, every = (
        subscribe(publisher, every_frame=every_frame, shared_memory=shared)
        for every_frame in (False, True)
    )
    assert next(newest).lost == 3  # Not the 100 from before it joined.
    totals = [104, 104, 110, 111]
    for total in totals:
        publish(publisher, lost_total=total)
    assert [f.lost for f in islice(every, 4)] == [b - a for a, b in pairwise([103, *totals])]
    frame = next(newest)
    assert (frame.lost, frame.skipped, frame.lost_total) == (8, 3, 111)
    publisher.close()
    with Publisher(publisher.endpoint, PLANES) as restarted:
        publish(restarted, dropped={"busy": 2, "overrun": 3})
        assert next(newest).lost == 5
        wait_until(lambda: restarted.subscribers == 1)


def test_raw_subscriber_does_not_shorten_the_queue_of_another(stack, subscribe, monkeypatch):
    raw_plane = Plane((1024, 4096), np.uint8)
    monkeypatch.setattr(pool, "QUEUE_BYTES", 4 * raw_plane.nbytes)
    planes = {"mueller": PLANES["mueller"]}
    publisher = stack.enter_context(Publisher(ANY_PORT, planes, raw_offer=RawOffer(raw_plane)))
    map_frames = subscribe(publisher, every_frame=True)
    publish(publisher, 30)
    raw_frames = subscribe(publisher, outputs="raw", every_frame=True)
    for sequence in range(30, 50):
        raw = RawData(np.full(raw_plane.shape, sequence, np.uint8), [], None)
        publisher.publish(publisher.reserve(), FrameInfo(frame_id=sequence, arrival_ns=0), raw)
    assert [frame.sequence for frame in islice(map_frames, 50)] == list(range(50))
    received = [next(raw_frames)]
    while received[-1].sequence < 49:
        received.append(next(raw_frames))
    assert all((frame["raw"] == frame.sequence).all() for frame in received)
    assert [frame.sequence for frame in received[-4:]] == [46, 47, 48, 49]
    assert len(received) <= 8  # A window of 4, and a queue of 4.
    assert sum(frame.skipped + 1 for frame in received) == 20


def test_small_selection_needs_no_more_buffers_than_whole_frames(stack, subscribe, monkeypatch):
    monkeypatch.setattr(pool, "QUEUE_BYTES", 8 * PLANES["s0"].nbytes)  # As for three 5 MP maps.
    buffer_counts = []
    for step in (1, 16):
        pins = Pins()
        publisher = stack.enter_context(Publisher(ANY_PORT, {"s0": PLANES["s0"]}, pin=pins))
        subscribe(publisher, step=step, every_frame=True)
        buffer_counts.append(pins.made)
    assert buffer_counts[1] == buffer_counts[0]
