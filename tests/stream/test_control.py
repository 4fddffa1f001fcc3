"""The `control` request and its keys, against a publisher with made-up commands."""

import json
import os
import random
import socket
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import cbor2
import pytest
import zmq

from malus import Control
from malus.errors import DeviceError, FileError, InputError, StreamError, StreamTimeoutError
from malus.stream import desk, endpoints, keys
from malus.stream.link import Link
from malus.stream.owner import read_owner_token
from malus.stream.publisher import Publisher
from tests.stream.support import ANY_PORT, PLANES, intact, publish, wait_until


class Commands(dict):
    def __init__(self):
        self.seen, self.release = [], threading.Event()
        super().__init__(statistics=self.note, capture=self.block, adjust=self.fail)
        self["set_outputs"] = lambda _: 1 / 0

    def note(self, arguments):
        self.seen.append(arguments)
        return {"calls": len(self.seen)}

    def block(self, arguments):
        self.note(arguments)
        assert self.release.wait(20)
        return arguments

    def fail(self, arguments):
        raise DeviceError("too \x1b[31mbright")


@pytest.fixture
def commands():
    yield (commands := Commands())
    commands.release.set()


@pytest.fixture
def key(tmp_path):
    return keys.make_keys(tmp_path / "keys", "laptop")


@pytest.fixture
def publisher(commands, key):
    with Publisher(ANY_PORT, PLANES, commands=commands, keys=key.parent) as publisher:
        yield publisher
        publisher.check()


@pytest.fixture(params=["plain", "curve"])
def control(request, publisher, key):
    return Control(publisher.endpoint, key if request.param == "curve" else None)


def test_a_slow_request_holds_up_no_frame_and_no_other_client(
    publisher, control, commands, subscribe
):
    frames, control.timeout = subscribe(publisher), 1
    with ThreadPoolExecutor(desk.MAX_RUNNING) as pool:
        slow = [pool.submit(control.capture, f"n{i}") for i in range(desk.MAX_RUNNING)]
        wait_until(lambda: len(commands.seen) == desk.MAX_RUNNING)
        with pytest.raises(StreamError, match="under way"):
            control.capture("one too many")
        assert control.statistics() == {"calls": desk.MAX_RUNNING + 1}
        publish(publisher)
        assert intact(next(frames))
        with pytest.raises(TimeoutError):  # It outlasts the client's timeout, which is for silence.
            slow[0].result(1.3)
        commands.release.set()
        assert [call.result()["name"] for call in slow] == [f"n{i}" for i in range(len(slow))]


def test_failures_keep_their_kind_and_harm_nothing(control, caplog):
    with pytest.raises(DeviceError, match=r"^too  \[31mbright$"):
        control.adjust(gain_db=1)
    with pytest.raises(InputError, match="no control 'stop_recording'"):
        control.stop_recording()
    with pytest.raises(StreamError, match="ZeroDivisionError"):
        control.set_outputs("s0")
    assert "ZeroDivisionError" in caplog.text
    with pytest.raises(InputError, match="at most"):
        control.capture("a", meta={"note": "x" * 20_000})
    assert control.statistics() == {"calls": 1}


def test_a_request_cut_short_by_a_stop_is_told_so(publisher, control, commands):
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(control.capture, "a")
        wait_until(lambda: commands.seen)
        publisher.close()
        with pytest.raises(StreamError, match="stopped during capture"):
            slow.result()


def test_a_request_that_timed_out_never_reaches_a_later_publisher(commands):
    with Publisher(ANY_PORT, PLANES) as first:
        control = Control(first.endpoint, timeout=0.1)
    with pytest.raises(StreamTimeoutError, match="Start a publisher"):
        control.capture("late")
    with Publisher(first.endpoint, PLANES, commands=commands):
        threading.Event().wait(0.3)  # ZeroMQ would have reconnected by now.
        assert Control(first.endpoint).statistics() == {"calls": 1}


def test_damaged_requests_are_refused(publisher, key, commands):
    rng, odd = random.Random(0), [None, 1, "", "x" * 999, b"x", [], {1: 2}, 1.5]
    gate = Control(publisher.endpoint).describe()["control_endpoint"]
    for link in (Link(publisher.endpoint), Link(gate, keys.read_key(key))):
        with closing(link):
            for _ in range(50):
                request = {"command": rng.choice(odd), "arguments": rng.choice(odd)}
                request["token"] = rng.choice([*odd, *[read_owner_token(publisher.endpoint)] * 8])
                link.send(rng.choice(["control", "other"]), request)
                with suppress(StreamError):
                    assert link.receive(5)[0] == "failed"
    assert not commands.seen


def test_another_machine_can_watch_but_needs_a_key_to_control(
    publisher, key, commands, subscribe, monkeypatch
):
    asked, token = [], read_owner_token(publisher.endpoint)
    monkeypatch.setattr("malus.stream.control.read_owner_token", lambda _: token)
    monkeypatch.setattr(endpoints, "resolve_loopback", str)  # Only the publisher's check is noted.
    monkeypatch.setattr(endpoints, "is_loopback", asked.append)  # As if every peer were remote.
    with pytest.raises(StreamError, match="another machine takes a key"):
        Control(publisher.endpoint).statistics()
    assert (asked, commands.seen) == (["127.0.0.1"], [])
    assert Control(publisher.endpoint, key).statistics() == {"calls": 1}
    frames = subscribe(publisher)
    publish(publisher)
    assert intact(next(frames))


def test_which_peers_are_on_this_machine():
    assert all(map(endpoints.is_loopback, ["127.0.0.1", "::1", "[::1]", "::ffff:127.0.0.1"]))
    assert not any(map(endpoints.is_loopback, ["192.0.2.1", "::ffff:192.0.2.1", "fe80::1", ""]))


def test_unknown_and_revoked_keys_are_refused(publisher, key, commands, tmp_path):
    foreign = keys.make_keys(tmp_path / "other", "laptop")
    # One who knows the server's public key is still not let in.
    informed = tmp_path / "informed.secret"
    server = json.loads(key.read_text())["server"]
    informed.write_text(json.dumps(json.loads(foreign.read_text()) | {"server": server}))
    later = keys.make_keys(key.parent, "later")
    key.with_suffix(".public").unlink()
    for refused in (foreign, informed, key):
        with pytest.raises(StreamError, match="refused this key"):
            Control(publisher.endpoint, refused).statistics()
    with pytest.raises(StreamTimeoutError):
        gate = Control(publisher.endpoint).describe()["control_endpoint"]
        Control(gate, timeout=0.3).statistics()
    assert not commands.seen
    assert Control(publisher.endpoint, later).statistics() == {"calls": 1}


def test_what_remote_control_needs_is_said(key, commands, tmp_path, monkeypatch):
    with (
        Publisher(ANY_PORT, PLANES, commands=commands) as plain,
        pytest.raises(StreamError, match=r"stream\.keys"),
    ):
        Control(plain.endpoint, key).statistics()
    with pytest.raises(StreamError, match=r"needs stream\.keys"):
        Publisher(ANY_PORT, PLANES, control_endpoint=ANY_PORT)
    with pytest.raises(FileError, match="malus keys"):
        Publisher(ANY_PORT, PLANES, commands=commands, keys=tmp_path / "absent")
    monkeypatch.setattr(endpoints, "bind", lambda *_: pytest.fail("it tried to bind"))
    with pytest.raises(StreamError, match=r"stream\.allow_remote"):
        Publisher(ANY_PORT, PLANES, keys=key.parent, control_endpoint="tcp://*:*")


def test_secrets_are_private_and_never_overwritten(tmp_path):
    before = os.umask(0)
    try:
        key = keys.make_keys(tmp_path / "keys", "a")
    finally:
        os.umask(before)
    files = {path: path.read_bytes() for path in key.parent.iterdir()}
    if os.name == "posix":
        assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
        assert stat.S_IMODE(key.parent.stat().st_mode) == 0o700
    with pytest.raises(FileError, match="exists already"):
        keys.make_keys(key.parent, "a")
    for name in ("../a", "Server", "", "a.b"):
        with pytest.raises(InputError):
            keys.make_keys(key.parent, name)
    keys.make_keys(key.parent, "b")
    assert all(path.read_bytes() == content for path, content in files.items())


def test_a_file_that_is_no_key_is_refused(key):
    good = json.loads(key.read_text())
    texts = ["", "[]", "[" * 2000, key.with_suffix(".public").read_text()]
    texts += [json.dumps(good | {name: value}) for name in good for value in (1, "short", "é" * 20)]
    for text in texts:
        key.write_text(text, encoding="utf-8")
        with pytest.raises(FileError, match=r"is not a \.secret file"):
            Control(key=key)


def post_as_a_page_would(endpoint):
    """An HTTP request that also reads as ZMTP 1.0: 'P' is the length of a first part."""
    request = cbor2.dumps({"version": 1, "command": "statistics", "arguments": {}})
    head = b"POST / HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: text/plain\r\n\r\n".ljust(81)
    parts = [bytes([len(p) + 1, more]) + p for p, more in ((b"control", 1), (request, 0))]
    connection = socket.create_connection(endpoints.split(endpoint), timeout=5)
    connection.sendall(head + b"".join(parts))
    return connection


def test_a_web_page_cannot_send_requests(publisher, commands):
    with zmq.Context.instance().socket(zmq.ROUTER) as unguarded:
        unguarded.linger, unguarded.rcvtimeo = 0, 5000
        unguarded.bind(ANY_PORT)
        with post_as_a_page_would(unguarded.last_endpoint.decode()):
            assert b"control" in unguarded.recv_multipart()
    for endpoint in (publisher.endpoint, publisher.pub_endpoint):
        with post_as_a_page_would(endpoint) as connection, suppress(ConnectionError):
            while connection.recv(1000):  # It must hang up, rather than time out.
                pass
    assert Control(publisher.endpoint).statistics() == {"calls": 1}


def test_a_failure_that_names_a_path_in_no_known_encoding_is_still_answered():
    def fail(_):
        raise FileError("caf\udce9/run.h5: can't be written")

    with (
        Publisher(ANY_PORT, PLANES, commands={"start_recording": fail}) as publisher,
        pytest.raises(FileError, match=r"caf\\udce9/run\.h5: can't be written"),
    ):
        Control(publisher.endpoint).start_recording()
