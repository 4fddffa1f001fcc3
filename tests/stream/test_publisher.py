import dataclasses
import threading
from pathlib import Path

import numpy as np
import pytest

from malus.errors import InputError, MalusError, StreamError
from malus.stream import endpoints, server
from malus.stream.frame import Frame
from malus.stream.publisher import Publisher
from malus.stream.subscriber import Subscriber
from malus.stream.wire import FrameInfo, Plane
from tests.stream.support import ANY_PORT, PLANES, Pins, intact, publish, wait_until

INFO = FrameInfo(frame_id=0, arrival_ns=0)


def test_drafts_are_aligned_separate_and_pinned():
    pins = Pins()
    with Publisher(ANY_PORT, PLANES, pin=pins) as publisher:
        drafts = [publisher.reserve() for _ in range(3)]
        spans = []
        for name, array in (item for draft in drafts for item in draft.arrays.items()):
            start, stop = array.ctypes.data, array.ctypes.data + array.nbytes
            assert (array.shape, array.dtype) == (PLANES[name].shape, PLANES[name].dtype)
            assert array.flags.c_contiguous and array.flags.writeable and start % 64 == 0
            assert any(at <= start and stop <= at + size for at, size in pins.live.items())
            spans += [(start, stop)]
        edges = np.ravel(sorted(spans))
        assert (np.diff(edges) >= 0).all()
    assert not pins.live


def test_a_draft_is_used_once(publisher):
    draft = publisher.reserve()
    publisher.publish(draft, INFO)
    with pytest.raises(InputError, match="already published"):
        publisher.publish(draft, INFO)
    publisher.close()
    with pytest.raises(StreamError, match="is closed"):
        publisher.reserve()


def test_publishing_from_another_thread_takes_a_snapshot_of_the_info(publisher, subscribe):
    frames, dropped = subscribe(publisher), {"camera": 1}
    thread = threading.Thread(target=publish, args=[publisher], kwargs={"dropped": dropped})
    thread.start()
    thread.join()
    dropped["camera"] = 2
    frame = next(frames)
    assert frame.dropped == {"camera": 1}
    assert intact(frame)


def test_a_frame_has_every_field_of_the_info():
    assert {field.name for field in dataclasses.fields(FrameInfo)} < set(Frame.__annotations__)


def test_a_failure_of_its_thread_is_raised_by_check(subscribe):
    with Publisher(ANY_PORT, PLANES) as publisher:
        subscribe(publisher, every_frame=True)
        publish(publisher, settings={"file": Path()})
        with pytest.raises(InputError, match="can't be sent"):
            wait_until(publisher.check)


def test_a_failure_to_pin_undoes_the_rest():
    pins = Pins()

    def pin(address, nbytes):
        if pins.made == 2:
            raise MemoryError
        return pins(address, nbytes)

    with pytest.raises(MemoryError):
        Publisher(ANY_PORT, PLANES, pin=pin)
    assert not pins.live


def test_a_port_in_use(publisher):
    with pytest.raises(StreamError, match=r"in use.*choose another"):
        Publisher(publisher.endpoint, PLANES)
    with pytest.raises(StreamError, match=publisher.pub_endpoint):
        Publisher(ANY_PORT, PLANES, pub_endpoint=publisher.pub_endpoint)


@pytest.mark.parametrize("endpoint", ["tcp://127.0.0.1:0", "tcp://localhost:*"])
def test_a_free_port_is_picked(endpoint):
    with Publisher(endpoint, PLANES) as publisher:
        (host, port), (_, pub_port) = map(
            endpoints.split, (publisher.endpoint, publisher.pub_endpoint)
        )
    assert host == "127.0.0.1"
    assert 0 != port != pub_port != 0


@pytest.mark.parametrize("host", ["*", "0.0.0.0", "[::]", "eth0", "192.0.2.1"])
def test_serving_beyond_loopback_takes_a_setting(host, monkeypatch):
    monkeypatch.setattr(endpoints, "bind", lambda *_: pytest.fail("it tried to bind"))
    with pytest.raises(StreamError, match=r"stream\.allow_remote"):
        Publisher(f"tcp://{host}:*", PLANES)
    with pytest.raises(StreamError, match=r"stream\.allow_remote"):
        Publisher(ANY_PORT, PLANES, pub_endpoint=f"tcp://{host}:*")


def test_a_wildcard_pub_address_is_given_as_the_client_reaches_it():
    assert endpoints.as_reached("tcp://0.0.0.0:7", "tcp://scope:5") == "tcp://scope:7"
    assert endpoints.as_reached("tcp://127.0.0.1:7", "tcp://scope:5") == "tcp://127.0.0.1:7"


@pytest.mark.parametrize("text", ["5555", "ipc://x", "tcp://127.0.0.1", "tcp://127.0.0.1:70000"])
def test_what_is_not_an_endpoint(text):
    with pytest.raises(StreamError, match="Write it like"):
        endpoints.split(text)


@pytest.mark.parametrize("options", [{"outputs": []}, {"timeout": -1}, {"timeout": np.nan}])
def test_bad_options_of_a_subscriber(publisher, options):
    with pytest.raises(InputError):
        Subscriber(publisher.endpoint, **options)


def test_what_a_stream_cannot_carry():
    for shape, dtype in [((2, 2), np.complex64), ((), bool), ((0, 2), bool)]:
        with pytest.raises(InputError):
            Plane(shape, dtype)
    for planes in [{"a": Plane((2, 2), np.float64)}, {"a": Plane((2,), np.uint8)}]:
        with pytest.raises(InputError, match="float32 or bool"):
            Publisher(ANY_PORT, planes)
    with pytest.raises(InputError, match="named 'raw'"):
        Publisher(ANY_PORT, {"raw": Plane((2,), bool)})
    for planes in [{}, {"huge": Plane((2**20, 2**20), bool)}]:
        with pytest.raises(InputError, match="4 GiB"):
            Publisher(ANY_PORT, planes)
    for description in [{"path": Path()}, {"text": "x" * 2**20}]:
        with pytest.raises(InputError):
            Publisher(ANY_PORT, PLANES, description=description)


def test_one_subscriber_too_many_is_told_so(publisher, subscribe, monkeypatch):
    monkeypatch.setattr(server, "MAX_SUBSCRIBERS", 1)
    subscribe(publisher)
    with pytest.raises(MalusError, match="already has 1 subscribers"):
        Subscriber(publisher.endpoint, timeout=5)


def test_memory_that_cannot_be_had_is_a_clear_error(monkeypatch):
    def refuse(*_, **__):
        raise OSError(12, "Cannot allocate memory")

    monkeypatch.setattr("mmap.mmap", refuse)
    with pytest.raises(StreamError, match="memory for frames: Cannot allocate"):
        Publisher(ANY_PORT, PLANES)
