"""Checking, binding and connecting `tcp://HOST:PORT` addresses."""

import ipaddress
import re
from contextlib import suppress
from socket import gethostbyname
from typing import Any

import zmq

from malus.errors import StreamError

Socket = zmq.Socket[Any]
_ENDPOINT = re.compile(r"tcp://(\*|[\w.-]+|\[[0-9a-f:.]+\]):(\*|\d{1,5})", re.ASCII | re.IGNORECASE)


def split(endpoint: str) -> tuple[str, int]:
    """The host and port, where port 0 stands for any free one."""
    match = _ENDPOINT.fullmatch(endpoint)
    if not match or (port := int(match[2].replace("*", "0"))) > 65535:
        raise StreamError(f"{endpoint!r} is not an endpoint. Write it like tcp://127.0.0.1:5555")
    return "127.0.0.1" if match[1] == "localhost" else match[1], port


def is_loopback(host: str) -> bool:
    try:  # A socket that serves IPv6 sees IPv4 peers as ::ffff:a.b.c.d.
        return ipaddress.ip_address(host.strip("[]").removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False


def resolve_loopback(endpoint: str) -> str:
    """Return `endpoint` with a numeric host if it connects over loopback, else unchanged."""
    host, port = split(endpoint)
    if not host.startswith("[") and not is_loopback(host):
        with suppress(OSError, UnicodeError):  # As in `connect`, a name stands for IPv4.
            host = gethostbyname(host)
    host = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}.get(host, host)
    return f"tcp://{host}:{port}" if is_loopback(host) else endpoint


def require_loopback(endpoint: str) -> None:
    if not is_loopback(split(endpoint)[0]):
        raise StreamError(
            f"{endpoint} would let other machines read the stream, unencrypted. "
            "Use 127.0.0.1, or set stream.allow_remote to true."
        )


def bind(socket: Socket, endpoint: str) -> str:
    """Bind, and return the address with the port that was taken."""
    host, port = split(endpoint)
    socket.ipv6 = host.startswith("[")
    # Without a domain, ZeroMQ takes any bytes for ZMTP 1.0, even a web page's HTTP request.
    socket.zap_domain = b"malus"
    try:
        socket.bind(f"tcp://{host}:{port or '*'}")
    except zmq.ZMQError as error:
        advice = (
            "Stop the program that has the port, or choose another."
            if error.errno == zmq.EADDRINUSE
            else "Name an address of this machine and a port that you may use."
        )
        reason = zmq.strerror(error.errno or 0).lower()
        raise StreamError(f"can't serve on {endpoint}: {reason}. {advice}") from None
    return socket.getsockopt_string(zmq.LAST_ENDPOINT)


def connect(socket: Socket, endpoint: str) -> None:
    host, port = split(endpoint)
    if host == "*" or not port:
        raise StreamError(f"can't connect to {endpoint}. Name the publisher's host and port.")
    socket.ipv6 = host.startswith("[")
    try:
        socket.connect(f"tcp://{host}:{port}")
    except zmq.ZMQError as error:
        raise StreamError(
            f"can't connect to {endpoint}: {zmq.strerror(error.errno or 0)}"
        ) from None


def as_reached(endpoint: str, through: str) -> str:
    """`endpoint`, with a wildcard host replaced by the host of the address `through`."""
    host, port = split(endpoint)
    return f"tcp://{split(through)[0] if host in ('0.0.0.0', '[::]') else host}:{port}"
