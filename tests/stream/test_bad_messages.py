"""Damaged messages, both ways, between sockets that speak docs/protocol.md by themselves."""

import copy
import random
import threading
import tracemalloc

import cbor2
import pytest
import zmq

from malus.errors import StreamError, StreamTimeoutError
from malus.stream import memory, wire
from malus.stream.frame import Recycler
from malus.stream.leases import Leases
from malus.stream.subscriber import Subscriber, describe
from tests.stream.support import ANY_PORT, expected, intact, publish

ODD_VALUES = [None, True, -1, 0, 3, 2**63, 1.5, "", "s0", "x" * 999, b"x", [], [[]], [-1], {}]
ARRAY = {"name": "a", "dtype": "float32", "shape": [2], "unit": "", "limits": None, "colormap": ""}
NOWHERE = {"token": "0" * 32, "pid": -1, "fd": -1, "size": 64}
DESCRIPTION = {"run": "r", "arrays": [ARRAY], "probe": NOWHERE}
FRAME = {
    **vars(wire.FrameInfo(frame_id=0, arrival_ns=0)),
    **{"run": "r", "sequence": 0, "sent_ns": 0, "arrays": [ARRAY]},
}


def message(kind, header, *buffers):
    return [kind.encode(), cbor2.dumps({"version": 1, **header}), *buffers]


def with_odd_value(rng, header):
    inner = header = copy.deepcopy(header)
    while True:
        key = rng.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
        if not (isinstance(inner[key], dict | list) and inner[key] and rng.random() < 0.8):
            inner[key] = rng.choice(ODD_VALUES)
            return header
        inner = inner[key]


def damaged(rng, kind, header, *buffers):
    if rng.random() < 0.5:
        return message(kind, with_odd_value(rng, header), *buffers)
    parts = message(kind, header, *buffers)
    index = rng.randrange(len(parts))
    part = bytearray(parts[index])
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(part) + 1)
        part[at : at + rng.randint(0, 2)] = rng.randbytes(rng.randint(0, 2))
    parts[index] = bytes(part)
    return parts[: rng.choice([1, 2, 9, 9, 9, 9])]


@pytest.fixture
def dealer(publisher):
    with zmq.Context.instance().socket(zmq.DEALER) as socket:
        socket.linger, socket.rcvtimeo = 0, 5000
        socket.connect(publisher.endpoint)
        yield socket


def receive(socket, wanted):
    while (parts := socket.recv_multipart())[0] != wanted.encode():
        pass
    return cbor2.loads(parts[1]), parts[2:]


def join(dealer, **options):
    dealer.send_multipart(message("describe", {}))
    run = receive(dealer, "description")[0]["run"]
    request = {"run": run, "outputs": ["s0"], "every_frame": True, "shared": True, **options}
    dealer.send_multipart(message("subscribe", request))
    receive(dealer, "subscribed")
    return request


@pytest.fixture
def mock_publisher(stack):
    """Starts a publisher that answers each `next` with the next of some messages."""

    def start(answers, description=DESCRIPTION):
        socket, stop = zmq.Context.instance().socket(zmq.ROUTER), threading.Event()
        socket.linger = 0
        socket.bind(ANY_PORT)
        endpoint = socket.last_endpoint.decode()
        replies = {
            b"describe": [message("description", description)],
            b"subscribe": [message("subscribed", {"first": 0, "window": 1})],
        }

        def serve():
            with socket:
                while not stop.is_set():
                    if socket.poll(10):
                        identity, kind, _ = socket.recv_multipart()
                        for parts in replies.get(kind, answers):
                            socket.send_multipart([identity, *parts])
                        replies.setdefault(kind, [])

        thread = threading.Thread(target=serve)
        thread.start()
        stack.callback(thread.join)
        stack.callback(stop.set)
        return endpoint

    return start


@pytest.mark.parametrize(
    "header",
    [
        b"\x5b\x00\x00\x00\x10\x00\x00\x00\x00",  # 64 GB of bytes
        b"\x7a\x7f\xff\xff\xff",  # 2 GB of text
        b"\x9a\x7f\xff\xff\xff",  # a list as long
        b"\xba\x7f\xff\xff\xff",  # a map as long
        b"\x81" * 100_000,
        cbor2.dumps({"version": 1, "x": cbor2.CBORTag(35, "(a*)*")}),
        cbor2.dumps({"version": 1, "x": 2**99}),
        cbor2.dumps({"version": 1, "x": "x" * 2**18}),
        cbor2.dumps({"version": True}),
        cbor2.dumps([1]),
        b"",
    ],
    ids=lambda header: header[:12].hex(),
)
def test_bad_headers_are_refused_in_little_memory(header):
    tracemalloc.start()
    try:
        with pytest.raises(StreamError, match="malformed"):
            wire.decode([b"frame", header])
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_the_decoders_raise_nothing_but_stream_errors():
    rng, refused = random.Random(0), 0
    for _ in range(10_000):
        try:
            _, header = wire.decode(damaged(rng, "frame", FRAME))
            wire.check_frame(header, wire.write_planes(wire.read_planes(header)))
        except StreamError:
            refused += 1
    assert 5_000 < refused < 10_000


@pytest.mark.parametrize("fields", [{}, {"strides": [[1]]}], ids=["contiguous", "strided"])
def test_damaged_leases_never_give_arrays_outside_the_memory(fields):
    rng, segment = random.Random(1), memory.Segment(128)
    segment.memory[64:72] = bytes([1] * 8)
    lease = {**segment.address, "lease": 0, "offsets": [64], **fields}
    planes, outcomes = {"a": wire.Plane((8,), bool)}, set()
    for _ in range(1000):
        # The pid and fd stay as they are, so that only this test's own memory is looked at.
        odd = {**with_odd_value(rng, lease), "pid": lease["pid"], "fd": lease["fd"]}
        try:
            arrays = Leases().read_arrays(planes, odd, Recycler())
        except StreamError:
            outcomes.add("refused")
        else:
            content, step = segment.memory[:], odd.get("strides", [[1]])[0][0] if arrays else 1
            picks = (content[start::step][:8] for start in range(len(content)))
            outcomes.add(arrays and arrays["a"].tobytes() in picks)
    segment.retire()
    assert "refused" in outcomes and False not in outcomes
    assert memory.attach(segment.address) is None


def test_a_file_that_is_not_the_publishers_memory_is_not_mapped(tmp_path):
    segment = memory.Segment(64)
    (tmp_path / "lookalike").write_bytes(segment.memory[:])
    segment.retire()
    with (tmp_path / "lookalike").open("rb") as file:
        assert memory.attach({**segment.address, "fd": file.fileno()}) is None


def test_a_publisher_serves_on_through_damaged_requests(publisher, dealer, subscribe):
    rng, frames, request = random.Random(2), subscribe(publisher), join(dealer)
    progress = {"received": 0, "after": -1, "release": [0]}
    requests = [("subscribe", request), ("next", progress), ("leave", progress)]
    for _ in range(40):
        for _ in range(50):
            dealer.send_multipart(damaged(rng, *rng.choice(requests)))
        dealer.send_multipart(message("describe", {}))
        receive(dealer, "description")
        publish(publisher)
        assert intact(next(frames))


@pytest.mark.parametrize(
    ("parts", "said"),
    [
        (message("describ", {}), "Did you mean 'describe'"),
        (message("describe", {"version": 2}), "got stream format 2"),
        ([b"describe"], "malformed"),
    ],
)
def test_a_refusal_says_why(dealer, parts, said):
    dealer.send_multipart(parts)
    assert said in receive(dealer, "error")[0]["message"]


def test_an_oversized_request_is_cut_off(publisher, dealer):
    with dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
        dealer.send_multipart(message("describe", {"padding": bytes(2**20)}))
        assert monitor.poll(5000)
        dealer.disable_monitor()
    assert describe(publisher.endpoint, 5)["statistics"]["published"] == 0


def test_a_client_that_never_returns_its_leases_gets_copies_in_pieces(
    publisher, dealer, monkeypatch
):
    monkeypatch.setattr(wire, "MAX_PART_BYTES", 2**20)
    join(dealer, every_frame=False)
    for number in range(5):
        publish(publisher)
        dealer.send_multipart(
            message("next", {"received": number, "after": number - 1, "release": []})
        )
        header, buffers = receive(dealer, "frame")
    assert "shared" not in header and buffers == [b""]
    pieces = [receive(dealer, "piece")[1][0] for _ in range(2)]
    assert len(pieces[0]) == 2**20
    assert b"".join(pieces) == expected("s0", 4).tobytes()


def test_a_subscriber_reads_on_through_damaged_frames(mock_publisher):
    rng = random.Random(3)
    answers = [damaged(rng, "frame", FRAME, bytes(8)) for _ in range(500)]
    answers.append(message("frame", {**FRAME, "sequence": 2**64 - 1}, b"\0\0\x80\x3f" * 2))
    refused, frame = 0, None
    with Subscriber(mock_publisher(answers), timeout=5) as frames:
        while frame is None or frame.sequence < 2**64 - 1:
            try:
                frame = next(frames)
            except StreamTimeoutError:
                raise
            except StreamError:
                refused += 1
    assert refused > 250
    assert frame["a"].tolist() == [1, 1]


def test_a_piece_of_the_wrong_size_never_makes_a_frame(mock_publisher):
    arrays = [{**ARRAY, "shape": [2**18 + 1]}]
    answers = [message("frame", {**FRAME, "arrays": arrays}, b"")]
    answers += [message("piece", {}, bytes(size)) for size in (8, 2**20, 4)]
    with Subscriber(mock_publisher(answers, {**DESCRIPTION, "arrays": arrays})) as frames:
        with pytest.raises(StreamError, match="wrong size"):
            next(frames)
        frames.timeout = 0.1
        with pytest.raises(StreamTimeoutError):
            next(frames)


def test_an_oversized_buffer_never_reaches_the_subscriber(mock_publisher):
    endpoint = mock_publisher([message("frame", FRAME, bytes(2**23 + 1))])
    with Subscriber(endpoint, timeout=0.5) as frames, pytest.raises(StreamTimeoutError):
        next(frames)


def test_a_stream_of_absurd_frames_is_refused_at_once(mock_publisher):
    description = {**DESCRIPTION, "arrays": [{**ARRAY, "shape": [2**30, 2**30]}]}
    with pytest.raises(StreamError, match="larger than"):
        Subscriber(mock_publisher([], description), timeout=5)
