"""Frames whose every value follows from their number, and ways to watch a publisher."""

import select
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np

from malus.stream import endpoints
from malus.stream.wire import FrameInfo, Plane

ANY_PORT = "tcp://127.0.0.1:*"
PLANES = {
    "s0": Plane((601, 557), np.float32, "counts"),
    "saturated": Plane((3, 5), bool),
    "mueller": Plane((4, 4, 3, 5), np.float32, "", (-1, 1), "coolwarm"),
}


def expected(name, number):
    plane = PLANES[name]
    ramp = np.arange(np.prod(plane.shape)).reshape(plane.shape) + 7 * number + len(name)
    return ramp % 3 == 0 if plane.dtype == bool else ramp.astype(np.float32)


def write_array(array, values):
    """Fill a NumPy or a CuPy array, and wait until that is done."""
    if isinstance(array, np.ndarray):
        array[...] = values
    else:
        array.set(values, stream := sys.modules["cupy"].cuda.get_current_stream())
        stream.synchronize()


def to_host(array):
    return array if isinstance(array, np.ndarray) else array.get()


def publish(publisher, count=1, **info):
    for _ in range(count):
        number = publisher.statistics()["published"]
        draft = publisher.reserve()
        for name, array in draft.arrays.items():
            write_array(array, expected(name, number))
        publisher.publish(draft, FrameInfo(frame_id=number, arrival_ns=time.time_ns(), **info))


def intact(frame, index=...):
    return all(
        np.array_equal(to_host(array), expected(name, frame.sequence)[index])
        for name, array in frame.items()
    )


def wait_until(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class CountingProxy(ExitStack):
    """Forwards loopback TCP connections to `target`, and counts the bytes that come back."""

    def __init__(self, target):
        super().__init__()
        self._target, self._is_closing, self.received_bytes = endpoints.split(target), False, 0
        self._listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.endpoint = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        thread = threading.Thread(target=self._forward_connections)
        thread.start()
        self.callback(thread.join)
        self.callback(setattr, self, "_is_closing", True)

    def _forward_connections(self):
        peers, upstream_sockets = {}, set()
        while not self._is_closing:
            for source in select.select([self._listener, *peers], [], [], 0.02)[0]:
                if source is self._listener:
                    client, server = source.accept()[0], socket.create_connection(self._target)
                    peers |= {client: server, server: client}
                    upstream_sockets.add(server)
                elif source in peers and not self._forward_data(source, peers, upstream_sockets):
                    peers.pop(peers.pop(source)).close()
        for connection in peers:
            connection.close()

    def _forward_data(self, source, peers, upstream_sockets):
        with suppress(ConnectionError):
            if data := source.recv(2**20):
                self.received_bytes += len(data) * (source in upstream_sockets)
                peers[source].sendall(data)
                return True
        peers[source].close()
        return False


class Pins:
    """Counts the buffers that a publisher has."""

    def __init__(self):
        self.live = {}
        self.made = 0

    def __call__(self, address, nbytes):
        assert address not in self.live
        self.live[address] = nbytes
        self.made += 1
        return lambda: self.live.pop(address)


@contextmanager
def running(*command, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def python(code, *arguments):
    return running(sys.executable, "-u", "-c", code, *arguments)
