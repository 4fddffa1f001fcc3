"""The sending end of a stream."""

import threading
import time
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import zmq
from numpy.typing import NDArray

from malus.errors import InputError, StreamError
from malus.stream import endpoints, wire
from malus.stream.desk import Commands
from malus.stream.device_buffers import CudaDevice
from malus.stream.gate import Gate
from malus.stream.owner import OwnerToken
from malus.stream.pool import BASE_BUFFERS, QUEUE_BYTES, Claim, Layout, Pin, Pool
from malus.stream.raw import RawData, RawOffer
from malus.stream.server import Server
from malus.stream.wire import FrameInfo, Plane

_LOOPBACK_BUFFER_BYTES = 512 * 2**10
"""Keeps bytes in transit within the cache. A network needs the system's own, larger choice."""
_DESTROY_TIMEOUT_S = 0.5
"""How long ZeroMQ is waited for after its linger period."""
_FLUSH_S = 0.55
"""Of the second that closing may take. Freeing a gigabyte of buffers needs the rest."""


class Draft:
    """A frame being computed. `arrays` start with stale values, so write every element.

    They are CuPy arrays if the publisher has a device, else NumPy arrays.
    """

    def __init__(self, claim: Claim) -> None:
        self.arrays = claim.buffer.begin_frame()
        self._claim: Claim | None = claim

    def read_planes(self, names: Collection[str]) -> dict[str, NDArray[Any]]:
        """Return these planes in host memory. Their kernels must have finished."""
        return self._get_claim().buffer.read_planes(names)

    def _get_claim(self) -> Claim:
        if self._claim is None:
            raise InputError("this draft was already published or discarded")
        return self._claim

    def _surrender(self) -> Claim:
        claim, self._claim = self._get_claim(), None
        return claim


class Publisher:
    """Serves frames to subscribers and plain SUB sockets, and never waits for any of them.

    `pin(address, nbytes)` is called once for each buffer, from any thread, and returns a
    function to call before that buffer is unmapped. With a `device`, frames are computed into its
    memory, and a plane is downloaded only for a frame that goes to a sink on the host.
    `raw_offer` describes the raw frames that `publish` is given while `needs_raw`.
    `initial_buffer_count` buffers are made before this returns, and the rest in the background.

    Programs of this user on this host can run `commands`. With a directory of `keys`, so can the
    holders of its keys, through `control_endpoint`. Without `commands`, control is off for all.
    """

    def __init__(
        self,
        endpoint: str,
        planes: Mapping[str, Plane],
        *,
        description: Mapping[str, Any] = MappingProxyType({}),
        pub_endpoint: str | None = None,
        allow_remote: bool = False,
        pin: Pin | None = None,
        device: CudaDevice | None = None,
        raw_offer: RawOffer | None = None,
        initial_buffer_count: int = BASE_BUFFERS,
        commands: Commands | None = None,
        keys: Path | None = None,
        control_endpoint: str | None = None,
    ) -> None:
        layout = _layout(planes, 0)
        any_port = f"tcp://{endpoints.split(endpoint)[0]}:*"
        if control_endpoint and not keys:
            raise StreamError("stream.control_endpoint needs stream.keys. `malus keys` makes them.")
        pub_endpoint, control_endpoint = pub_endpoint or any_port, control_endpoint or any_port
        for address in () if allow_remote else (endpoint, pub_endpoint, control_endpoint):
            endpoints.require_loopback(address)
        self._switching = threading.Lock()
        self._gate: Gate | None = None
        self._owner_token: OwnerToken | None = None
        self._failure: Exception | None = None
        self._closed, self._flush_until = False, 0.0
        with ExitStack() as undo:
            self._context = zmq.Context()
            undo.callback(self._context.destroy, linger=0)
            self._context.setsockopt(zmq.MAXMSGSIZE, wire.MAX_REQUEST_BYTES)
            router, pub = self._context.socket(zmq.ROUTER), self._context.socket(zmq.XPUB)
            router.router_mandatory = True
            # Room for all that a subscriber can be owed, so that only a deaf one overflows.
            router.sndhwm = 256 + 4 * max(QUEUE_BYTES, 4 * layout.nbytes) // wire.PIECE_BYTES
            if endpoints.is_loopback(endpoints.split(endpoint)[0]):
                router.sndbuf = _LOOPBACK_BUFFER_BYTES
            router.rcvhwm = pub.rcvhwm = 64
            pub.sndhwm, pub.xpub_verbose = 2, True
            self.endpoint = endpoints.bind(router, endpoint)
            self.pub_endpoint = endpoints.bind(pub, pub_endpoint)
            if commands:
                self._owner_token = OwnerToken(self.endpoint)
                undo.callback(self._owner_token.close)
            if keys and commands:
                self._gate = Gate(control_endpoint, keys, commands)
                undo.callback(self._gate.close)
            about = {
                "description": dict(description),
                "pub_endpoint": self.pub_endpoint,
                "control_endpoint": self._gate and self._gate.endpoint,
                "control": bool(commands),
            }
            _check_readable({**about, "arrays": wire.write_planes(planes)})
            self._pool = Pool(layout, pin, device, initial_buffer_count)
            undo.callback(self._pool.close)
            self._server = Server(
                router,
                pub,
                self._pool,
                about,
                commands or {},
                self._owner_token,
                raw_offer or RawOffer(),
            )
            undo.pop_all()
        self._thread = threading.Thread(target=self._run, name="malus-publisher", daemon=True)
        self._thread.start()

    def set_planes(self, planes: Mapping[str, Plane]) -> None:
        """Give later drafts these planes. Takes as long as making their buffers does.

        Subscribers that named a plane which is gone are told so, and the others lose nothing.
        """
        with self._switching:
            self._require_open()
            self._pool.switch(_layout(planes, self._pool.layout.number + 1))

    def reserve(self) -> Draft:
        """Arrays to compute the next frame into."""
        self._require_open()
        return Draft(self._pool.take())

    def poll_free_buffer(self) -> bool:
        """Return whether `reserve` would allocate nothing, and so cannot run out of memory."""
        return self._pool.poll_free_buffer()

    def publish(self, draft: Draft, info: FrameInfo, raw: RawData | None = None) -> None:
        """Hand the draft over. Its kernels must have finished, and must not write to it again."""
        self._require_open()
        header = {**vars(info), "dropped": dict(info.dropped), "settings": dict(info.settings)}
        if info.lost_total is None:
            header["lost_total"] = sum(info.dropped.values())
        self._server.add(header, draft._surrender(), raw)

    @property
    def needs_raw(self) -> bool:
        """Whether a subscriber has asked for raw frames. It gets only frames that have them."""
        return self._server.needs_raw

    def discard(self, draft: Draft) -> None:
        draft._surrender()

    @property
    def subscribers(self) -> int:
        """How many subscribers are connected, not counting plain SUB sockets."""
        return int(self.statistics()["subscribers"])

    @property
    def capacity(self) -> int:
        """The backlog past which an every-frame subscriber loses its oldest frames."""
        return self._server.capacity

    @property
    def backlog(self) -> int:
        """The most frames that any responsive every-frame subscriber has yet to be sent."""
        return self._server.backlog()

    def statistics(self) -> dict[str, Any]:
        """`published`, `subscribers`, and `undelivered`: frames by cause, summed over subscribers.

        The causes are `skipped` (it wanted only the newest) and `overflow` (it wanted every
        frame, but fell more than `capacity` behind).
        """
        return self._server.statistics()

    def check(self) -> None:
        """Raise whatever stopped one of the publisher's threads."""
        if failure := self._failure or self._pool.failure or (self._gate and self._gate.failure):
            raise failure

    def close(self, finished: bool = False) -> None:
        """Stop within a second. `finished` tells subscribers not to wait for a restart."""
        if not self._closed:
            self._closed, self._flush_until = True, time.monotonic() + _FLUSH_S
            self._server.stop(finished)
            if self._gate:
                self._gate.close()
            self._thread.join()
            with self._switching:
                self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if self._closed:
            raise StreamError(f"the publisher on {self.endpoint} is closed")

    def _run(self) -> None:
        try:
            self._server.run()
        except Exception as error:
            self._failure = error
        finally:
            if self._owner_token:
                self._owner_token.close()
            self._destroy_context(max(self._flush_until - time.monotonic(), 0))
            self._server.close()

    def _destroy_context(self, linger_s: float) -> None:
        """ZeroMQ can block here for ever, past `linger_s`, if a peer is disconnecting meanwhile."""
        arguments = (int(1000 * linger_s),)
        thread = threading.Thread(
            None, self._context.destroy, "malus-close", arguments, daemon=True
        )
        thread.start()
        thread.join(linger_s + _DESTROY_TIMEOUT_S)


def _layout(planes: Mapping[str, Plane], number: int) -> Layout:
    layout = Layout(dict(planes), number)
    for name, plane in planes.items():
        if plane.dtype not in wire.MAP_DTYPES:
            raise InputError(f"an output must be float32 or bool, but {name} is {plane.dtype}")
    if wire.RAW in planes:
        raise InputError(f"no output may be named {wire.RAW!r}, which stands for the raw frame")
    if not 0 < layout.nbytes <= wire.MAX_FRAME_BYTES:
        raise InputError(f"a frame must hold between 1 byte and 4 GiB, not {layout.nbytes} bytes")
    return layout


def _check_readable(about: wire.Header) -> None:
    """Fail now, rather than in every subscriber."""
    try:
        wire.decode(wire.encode("description", about), wire.MAX_HEADER_BYTES // 2)
    except StreamError as error:
        raise InputError(f"the stream's description must be small, plain data: {error}") from None
