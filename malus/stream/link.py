"""A client's connection to one of a publisher's ROUTER sockets."""

import uuid
from typing import Any

import zmq

from malus.errors import StreamError
from malus.stream import endpoints, wire
from malus.stream.keys import Key

_NOBLOCK = int(zmq.NOBLOCK)
_REFUSALS = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
)

Message = tuple[str, wire.Header, list[Any]]


class SessionLostError(Exception):
    """The publisher no longer knows this subscriber, which must join again."""


class Link:
    def __init__(self, endpoint: str, key: Key | None = None) -> None:
        socket: endpoints.Socket = zmq.Context.instance().socket(zmq.DEALER)
        self._endpoint, self._socket = endpoint, socket
        socket.linger, socket.sndhwm = 0, 64
        socket.maxmsgsize = wire.MAX_PART_BYTES  # ZeroMQ hangs up before it allocates for more.
        self._refusals = None
        if key:
            socket.curve_publickey, socket.curve_secretkey, socket.curve_serverkey = key
            self._refusals = socket.get_monitor_socket(_REFUSALS, f"inproc://{uuid.uuid4()}")
        try:
            endpoints.connect(socket, endpoint)
        except StreamError:
            self.close()
            raise

    @property
    def connected_endpoint(self) -> str:
        """The address that the socket connects to, as ZeroMQ reports it."""
        return self._socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def send(self, kind: str, header: wire.Header) -> None:
        try:
            self._socket.send_multipart(wire.encode(kind, header), _NOBLOCK)
        except zmq.Again:
            raise SessionLostError from None

    def receive(self, timeout_s: float) -> Message | None:
        timeout_ms = int(min(max(timeout_s, 0), 1e6) * 1000 + 0.999)
        if self._refusals and not self._has_message(self._refusals, timeout_ms):
            return None
        self._socket.set(zmq.RCVTIMEO, timeout_ms)
        try:
            parts = [self._socket.recv(copy=False)]
        except zmq.Again:
            return None
        while parts[-1].more:
            parts.append(self._socket.recv(copy=False))
        kind, header = wire.decode(parts)
        if kind == "error":
            raise StreamError(f"the publisher refused: {wire.get_text(header, 'message')}")
        return kind, header, parts[2:]

    def close(self, linger_ms: int = 0) -> None:
        if self._refusals:
            self._socket.disable_monitor()
            self._refusals.close(0)
        self._socket.close(linger_ms)

    def _has_message(self, refusals: endpoints.Socket, timeout_ms: int) -> bool:
        ready, _, _ = zmq.select([self._socket, refusals], [], [], timeout_ms / 1000)
        if ready == [refusals]:
            raise StreamError(
                f"{self._endpoint} refused this key. "
                "Make one for it by running `malus keys` on the folder in its stream.keys."
            )
        return bool(ready)
