"""The encrypted socket through which holders of a known key control a pipeline."""

import threading
from contextlib import ExitStack
from pathlib import Path

import zmq
from zmq.utils import z85

from malus.errors import StreamError
from malus.stream import endpoints, keys, wire
from malus.stream.delivery import reply_to
from malus.stream.desk import Commands, Desk

_IDLE_S, _BUSY_S = 0.05, 0.005
_LINGER_MS = 50


class Gate:
    """Has a context of its own, so that handshakes and ciphers never hold a frame up."""

    def __init__(self, endpoint: str, folder: Path, commands: Commands) -> None:
        self._folder, own = folder, keys.server_key(folder)
        self._closing = threading.Event()
        self.failure: Exception | None = None
        with ExitStack() as stack:
            context = stack.enter_context(zmq.Context())
            # Without this socket ZeroMQ lets any key in, so it outlives the other.
            self._zap = stack.enter_context(context.socket(zmq.REP))
            self._zap.linger = 0
            self._zap.bind("inproc://zeromq.zap.01")
            self._socket = stack.enter_context(context.socket(zmq.ROUTER))
            self._socket.linger, self._socket.maxmsgsize = _LINGER_MS, 2 * wire.MAX_REQUEST_BYTES
            self._socket.rcvhwm = self._socket.sndhwm = 64
            self._socket.curve_server, self._socket.curve_secretkey = True, own.secret
            self.endpoint = endpoints.bind(self._socket, endpoint)
            self._desk = Desk(self._socket, commands)
            self._thread = threading.Thread(target=self._run, name="malus-gate", daemon=True)
            self._thread.start()
            self._resources = stack.pop_all()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._resources.close()

    def _run(self) -> None:
        try:
            while not self._closing.is_set():
                timeout_s = _BUSY_S if self._desk.busy else _IDLE_S
                ready, _, _ = zmq.select([self._zap, self._socket], [], [], timeout_s)
                if self._zap in ready:
                    self._authenticate()
                if self._socket in ready:
                    self._answer(*self._socket.recv_multipart())
                self._desk.tend()
            self._desk.close()
        except Exception as error:
            self.failure = error

    def _authenticate(self) -> None:
        """ZeroMQ RFC 27. pyzmq's authenticator needs an event loop that Windows doesn't give it."""
        version, request, *_, mechanism, key = self._zap.recv_multipart()
        known = mechanism == b"CURVE" and keys.is_known(self._folder, z85.encode(key))
        self._zap.send_multipart([version, request, b"200" if known else b"400", b"", b"", b""])

    def _answer(self, identity: bytes, *parts: bytes) -> None:
        try:
            kind, request = wire.decode(parts, wire.MAX_REQUEST_BYTES)
            if kind != "control":
                raise StreamError("this socket takes only `control` requests")
            self._desk.take(identity, request)
        except StreamError as error:
            reply_to(self._socket, identity, wire.encode("error", {"message": str(error)}))
