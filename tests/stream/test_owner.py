"""Without a key, only the publisher's own user may control it."""

import os
import shutil
import stat
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from malus import Control
from malus.errors import StreamError
from malus.stream import endpoints, keys, owner
from malus.stream.link import Link
from malus.stream.publisher import Publisher
from tests.stream.support import ANY_PORT, PLANES, python

PUBLISHER_SCRIPT = """
from malus.stream.publisher import Publisher
from tests.stream.support import ANY_PORT, PLANES
with Publisher(ANY_PORT, PLANES, commands={"statistics": dict}) as publisher:
    print(publisher.endpoint)
    input()
"""
# It imports as root, since the other user may be unable to read this checkout.
SECOND_USER_SCRIPT = """
import os, sys
from pathlib import Path
from malus import Control, MalusError
from malus.stream.publisher import Publisher
from tests.stream.support import ANY_PORT, PLANES
endpoint, key, token_path, temporary_directory = sys.argv[1:]
sys.modules["malus.stream.owner"]._SHARED_TEMPORARY_DIRECTORY = Path(temporary_directory)
def print_outcome(call):
    try:
        print(call())
    except (MalusError, OSError) as error:
        print(error)
os.setgroups([])
os.setgid(65534)
os.setuid(65534)
print_outcome(Control(endpoint).statistics)
print_outcome(Path(token_path).read_text)
print_outcome(Control(endpoint, key).statistics)
with Publisher(ANY_PORT, PLANES, commands={"statistics": lambda _: {"own": 1}}) as publisher:
    print_outcome(Control(publisher.endpoint).statistics)
    print(publisher.endpoint)
    input()
"""
posix_only = pytest.mark.skipif(os.name != "posix", reason="checks POSIX owners and modes")


@pytest.fixture(autouse=True)
def home(monkeypatch):
    """A home directory that every user can enter, as many systems have."""
    with tempfile.TemporaryDirectory() as name:
        (home := Path(name)).chmod(0o755)
        (home / "tmp").mkdir()
        (home / "tmp").chmod(0o1777)
        for variable in ("HOME", "USERPROFILE"):
            monkeypatch.setenv(variable, name)
        monkeypatch.setattr(owner, "_SHARED_TEMPORARY_DIRECTORY", home / "tmp")
        yield home


@pytest.fixture
def calls():
    return []


@pytest.fixture
def start_publisher(stack, calls):
    def start(**options):
        commands = {"statistics": lambda arguments: calls.append(arguments) or {"ok": 1}}
        return stack.enter_context(Publisher(ANY_PORT, PLANES, commands=commands, **options))

    return start


def list_token_files(home):
    return sorted(home.rglob("*.token"))


def send_control_request(endpoint, **fields):
    with closing(Link(endpoint)) as link:
        link.send("control", {"command": "statistics", "arguments": {}, **fields})
        while (kind := link.receive(5)[0]) == "working":
            pass
    return kind


def test_owner_needs_no_setup_and_token_file_is_private_and_removed(start_publisher, home):
    previous_umask = os.umask(0)
    try:
        publisher = start_publisher()
    finally:
        os.umask(previous_umask)
    port = endpoints.split(publisher.endpoint)[1]
    for host in ("127.0.0.1", "localhost"):
        assert Control(f"tcp://{host}:{port}").statistics() == {"ok": 1}
    (path,) = list_token_files(home)
    assert path.parent == home / ".malus-control"
    assert path.name.endswith(f"127.0.0.1-{port}.token")
    assert send_control_request(publisher.endpoint, token=path.read_text()) == "done"
    assert path.read_text() not in repr(Control(publisher.endpoint).describe())
    if os.name == "posix":
        assert [stat.S_IMODE(each.stat().st_mode) for each in (path.parent, path)] == [0o700, 0o600]
    publisher.close()
    assert not list_token_files(home)


@posix_only
@pytest.mark.parametrize("host", ["0.0.0.0", "LOCALHOST"])
def test_owner_needs_no_key_at_any_address_that_reaches_loopback(start_publisher, host):
    """A pipeline that binds `*` prints 0.0.0.0 as its endpoint."""
    port = endpoints.split(start_publisher().endpoint)[1]
    assert Control(f"tcp://{host}:{port}").statistics() == {"ok": 1}


def test_only_names_of_loopback_are_resolved(monkeypatch):
    addresses = {"here": "127.0.1.1", "there": "192.0.2.1"}
    monkeypatch.setattr(endpoints, "gethostbyname", addresses.get)
    resolved = [endpoints.resolve_loopback(f"tcp://{host}:7") for host in (*addresses, "[::]")]
    assert resolved == ["tcp://127.0.1.1:7", "tcp://there:7", "tcp://[::1]:7"]


def test_request_without_the_correct_token_is_refused(start_publisher, calls):
    publisher, other_publisher = start_publisher(), start_publisher()
    token = owner.read_owner_token(publisher.endpoint)
    wrong_tokens = [None, "", True, "é", token[:-1], token + "0", token.encode(), [token]]
    wrong_tokens.append(owner.read_owner_token(other_publisher.endpoint))
    for fields in ({}, *({"token": wrong_token} for wrong_token in wrong_tokens)):
        with pytest.raises(StreamError, match=r"another user takes a key.*malus keys"):
            send_control_request(publisher.endpoint, **fields)
    assert not calls


def test_client_that_cannot_read_the_token_needs_a_key(start_publisher, home, monkeypatch, calls):
    key = keys.make_keys(home / "keys", "colleague")
    publisher = start_publisher(keys=key.parent)
    monkeypatch.setattr(Path, "home", lambda: home / "colleague")
    with pytest.raises(StreamError, match="another user takes a key"):
        Control(publisher.endpoint).statistics()
    assert not calls
    assert list(Control(publisher.endpoint).describe()["planes"]) == list(PLANES)
    assert Control(publisher.endpoint, key).statistics() == {"ok": 1}


if os.name == "posix" and os.geteuid() == 0:  # Only root can become another user.

    def test_real_second_user_needs_a_key_and_owns_its_pipeline(start_publisher, home, calls):
        secret = keys.make_keys(home / "keys", "colleague")
        os.chown(key := shutil.move(secret, home / "colleague.secret"), 65534, 65534)
        publisher = start_publisher(keys=secret.parent)
        arguments = (publisher.endpoint, key, *list_token_files(home), home / "tmp")
        with python(SECOND_USER_SCRIPT, *arguments) as process:
            lines = [process.stdout.readline().strip() for _ in range(5)]
            assert "another user takes a key" in lines[0]
            assert "Permission denied" in lines[1]
            assert lines[2:4] == ["{'ok': 1}", "{'own': 1}"]
            with pytest.raises(StreamError, match="another user takes a key"):
                Control(lines[4]).statistics()
        assert len(calls) == 1


def test_token_is_read_only_for_the_address_that_it_was_written_for():
    with closing(owner.OwnerToken("tcp://127.0.0.1:7")) as token:
        assert token.matches(owner.read_owner_token("tcp://localhost:7"))
        for address in ("127.0.0.1:8", "127.0.0.2:7", "[::1]:7", "scope:7"):
            assert owner.read_owner_token(f"tcp://{address}") is None
    with closing(owner.OwnerToken("tcp://0.0.0.0:7")) as token:
        assert token.matches(owner.read_owner_token("tcp://127.0.0.1:7"))
        for address in ("[::1]:7", "192.0.2.1:7"):
            assert owner.read_owner_token(f"tcp://{address}") is None


def test_next_start_removes_token_files_of_crashed_publishers_only(start_publisher, home):
    running = start_publisher()
    with python(PUBLISHER_SCRIPT) as process:
        assert Control(process.stdout.readline().strip()).statistics() == {}
    assert len(list_token_files(home)) == 2
    start_publisher().close()
    assert len(list_token_files(home)) == 1
    assert Control(running.endpoint).statistics() == {"ok": 1}


@posix_only
@pytest.mark.parametrize("fault", ["file", "open mode", "link"])
def test_unusable_home_falls_back_to_the_temporary_directory(start_publisher, home, fault):
    directory = home / ".malus-control"
    if fault == "file":
        directory.touch()
    elif fault == "link":
        (home / "target").mkdir(0o700)
        directory.symlink_to(home / "target")
    else:
        directory.mkdir()
        directory.chmod(0o755)
    publisher = start_publisher()
    assert [path.parent.parent for path in list_token_files(home)] == [home / "tmp"]
    assert Control(publisher.endpoint).statistics() == {"ok": 1}


def test_without_a_token_directory_control_stays_closed(start_publisher, home, monkeypatch, caplog):
    monkeypatch.setattr(owner, "list_token_directories", lambda: [home / "absent" / "tokens"])
    publisher = start_publisher()
    assert "stream.keys" in caplog.text
    with pytest.raises(StreamError, match="takes a key"):
        Control(publisher.endpoint).statistics()
