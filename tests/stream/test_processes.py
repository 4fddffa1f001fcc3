"""Publishers and subscribers in processes of their own, which freeze and get killed."""

import os
import signal
import stat
import sys
import time
from pathlib import Path

import pytest

from malus.errors import StreamTimeoutError
from malus.stream.publisher import Publisher
from malus.stream.subscriber import Subscriber
from tests.stream.support import ANY_PORT, PLANES, Pins, intact, publish, python, wait_until

PUBLISHER = """
import sys, time
from malus.stream.publisher import Publisher
from tests.stream.support import PLANES, publish
with Publisher(sys.argv[1], PLANES) as publisher:
    print(publisher.endpoint)
    while count := int(input()):
        while count < 0:
            publish(publisher)
            time.sleep(0.01)
        publish(publisher, count)
    publisher.close(finished=True)
"""
SUBSCRIBER = """
import sys, malus
from tests.stream.support import intact
every_frame, shared = (word == "True" for word in sys.argv[2:])
with malus.Subscriber(sys.argv[1], every_frame=every_frame, shared_memory=shared) as frames:
    held = next(frames)
    print("holding")
    for frame in frames:
        assert intact(frame)
    print(frame.sequence, intact(held))
"""
linux = pytest.mark.skipif(sys.platform != "linux", reason="looks at /proc and sends signals")


def tell(process, line):
    print(line, file=process.stdin, flush=True)


def test_every_frame_of_a_process_that_has_already_exited(shared):
    with python(PUBLISHER, ANY_PORT) as process:
        endpoint = process.stdout.readline().strip()
        with Subscriber(endpoint, timeout=10, every_frame=True, shared_memory=shared) as frames:
            tell(process, "20\n0")
            assert process.wait(10) == 0
            assert [(f.sequence, intact(f)) for f in frames] == [(n, True) for n in range(20)]


def test_a_subscriber_outlives_a_crash_and_follows_the_restart():
    with python(PUBLISHER, ANY_PORT) as process:
        endpoint = process.stdout.readline().strip()
        frames = Subscriber(endpoint, timeout=10, every_frame=True)
        tell(process, 3)
        before = next(frames)
    with frames:
        frames.timeout = 0.3
        with pytest.raises(StreamTimeoutError):
            list(frames)
        frames.timeout = 20
        with python(PUBLISHER, endpoint) as process:
            tell(process, "2\n-1")
            after = next(frames)
    assert after.run != before.run
    assert after.skipped == after.sequence
    assert intact(before) and intact(after)


@linux
def test_memory_is_private_to_the_user_and_has_no_name_to_leave_behind():
    with python(PUBLISHER, ANY_PORT) as process:
        process.stdout.readline()
        lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
        shared = [line for line in lines if line.split()[1].startswith("rw-s")]
        assert shared and all("/memfd:malus-" in line for line in shared)
        files = Path(f"/proc/{process.pid}/fd").iterdir()
        modes = {stat.S_IMODE(f.stat().st_mode) for f in files if "memfd" in str(f.readlink())}
        assert modes == {0o400}


@linux
@pytest.mark.parametrize("every_frame", [False, True])
def test_a_frozen_subscriber_harms_nobody_and_carries_on_when_thawed(
    stack, subscribe, shared, every_frame
):
    pins = Pins()
    publisher = stack.enter_context(Publisher(ANY_PORT, PLANES, pin=pins))
    with python(SUBSCRIBER, publisher.endpoint, str(every_frame), str(shared)) as process:
        wait_until(lambda: publisher.subscribers == 1)
        publish(publisher)
        assert process.stdout.readline() == "holding\n"
        os.kill(process.pid, signal.SIGSTOP)
        healthy = subscribe(publisher)
        for number in range(1, 201):
            publish(publisher)
            while (frame := next(healthy)).sequence < number:
                pass
        assert intact(frame)
        assert len(pins.live) < (publisher.capacity if every_frame else 0) + 16
        os.kill(process.pid, signal.SIGCONT)
        wait_until(lambda: publisher.backlog == 0)
        publisher.close(finished=True)
        assert process.stdout.readline() == "200 True\n"


def test_a_killed_subscriber_stops_counting_and_its_buffers_are_freed(stack):
    pins = Pins()
    publisher = stack.enter_context(Publisher(ANY_PORT, PLANES, pin=pins))
    with python(SUBSCRIBER, publisher.endpoint, "True", "True") as process:
        wait_until(lambda: publisher.subscribers == 1)
        publish(publisher)
        process.stdout.readline()
    publish(publisher, 30)
    wait_until(lambda: publisher.subscribers == 0)
    assert publisher.backlog == 0
    wait_until(lambda: len(pins.live) <= 7)


@linux
def test_closing_does_not_wait_for_a_frozen_subscriber(publisher):
    with python(SUBSCRIBER, publisher.endpoint, "True", "False") as process:
        wait_until(lambda: publisher.subscribers == 1)
        os.kill(process.pid, signal.SIGSTOP)
        publish(publisher, 50)
        start = time.monotonic()
        publisher.close(finished=True)
        assert time.monotonic() - start < 2  # What Ctrl-C is promised.


def test_the_subscriber_imports_nothing_heavy():
    code = """
import sys
before = set(sys.modules)
from malus import Subscriber
print(*{name.split(".")[0] for name in set(sys.modules) - before} - set(sys.stdlib_module_names))
"""
    with python(code) as process:
        packages = {name for name in process.stdout.read().split() if "cython" not in name}
    assert {name for name in packages if name[0] != "_"} == {"malus", "numpy", "zmq", "cbor2"}


def test_the_example_in_the_manual(publisher):
    page = (Path(__file__).parents[2] / "docs" / "subscribing.md").read_text()
    example = page.split("```python")[1].split("```")[0]
    assert "tcp://127.0.0.1:5555" in example
    with python(example.replace("tcp://127.0.0.1:5555", publisher.endpoint)) as process:
        wait_until(lambda: publisher.subscribers == 1)
        publish(publisher)
        publisher.close(finished=True)
        assert process.stdout.read() == f"0 0 {PLANES['s0'].shape}\n"
        assert process.wait(10) == 0
