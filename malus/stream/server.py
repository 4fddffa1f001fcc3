"""The publisher's thread: answers requests, and hands published frames to whoever wants them."""

import math
import socket
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

import zmq

from malus.errors import MalusError, StreamError, unknown
from malus.stream import endpoints, wire
from malus.stream.delivery import (
    MAX_PENDING_FRAMES,
    MAX_PLAIN_QUEUE_FRAMES,
    Client,
    OutputGoneError,
    PlainOutlet,
    reply_to,
)
from malus.stream.desk import Commands, Desk
from malus.stream.endpoints import Socket
from malus.stream.owner import OwnerToken
from malus.stream.payloads import Item, Payload
from malus.stream.pool import Buffer, Claim, Layout, Pool, compute_capacity
from malus.stream.raw import RawData, RawOffer
from malus.stream.subscription import Subscription, Transport

MAX_SUBSCRIBERS = 32
_PING_S = 0.5
_BUSY_S = 0.005
_CATCH_UP_S = 0.1
_DISCONNECT_MS = 25
_REQUESTS_PER_TURN = 64
_FEATURES = ("region", "step", "max_fps", "raw")
_MAX_WORKERS = MAX_SUBSCRIBERS * MAX_PENDING_FRAMES + MAX_PLAIN_QUEUE_FRAMES
"""One for every job that can be pending, so that none waits for another. They start on demand."""

Reply = tuple[str, wire.Header] | None


class Server:
    """Only `run` touches the sockets. The other public methods are for any thread."""

    def __init__(
        self,
        router: Socket,
        pub: Socket,
        pool: Pool,
        about: wire.Header,
        commands: Commands,
        owner_token: OwnerToken | None,
        raw_offer: RawOffer,
    ) -> None:
        self._owner_token, self._raw_offer = owner_token, raw_offer
        self.needs_raw = False
        self._raw_capacity = compute_capacity(raw_offer.plane.nbytes if raw_offer.plane else 1)
        self._router, self._pub, self._pool, self._about = router, pub, pool, about
        self._desk = Desk(router, commands)
        self.run_id = uuid.uuid4().hex
        self._probe = Buffer(Layout({}), None, pool.device)
        self._workers = ThreadPoolExecutor(_MAX_WORKERS, "malus-prepare")
        self._handlers: dict[str, Callable[[bytes, wire.Header], Reply]] = {
            "describe": self._describe,
            "setup": self._send_setup_piece,
            "subscribe": self._subscribe,
            "next": self._next,
            "leave": self._leave,
            "control": self._desk.take,
        }
        self._plain = PlainOutlet(pub, self._submit_job)
        self._lock = threading.Lock()
        self._clients: dict[bytes, Client] = {}
        self._waiting: dict[bytes, Client] = {}
        self._history: deque[Item] = deque()
        self._published = 0
        self._lost_totals = deque([0, 0], maxlen=2)
        """Of the last two frames."""
        self._undelivered = {"skipped": 0, "overflow": 0}
        self._finished: bool | None = None
        self._bell, self._ringer = socket.socketpair()
        self._rung = False

    def add(self, header: wire.Header, claim: Claim, raw: RawData | None) -> None:
        with self._lock:
            header.update(run=self.run_id, sequence=self._published)
            self._history.append(Item(self._published, header, claim, raw))
            self._lost_totals.append(header["lost_total"])
            self._published += 1
            while self._overfull():
                self._history.popleft()
            # Older frames lose only their raw data: subscribers to their maps still need them.
            if (index := len(self._history) - self._raw_capacity - 1) >= 0:
                self._history[index] = replace(self._history[index], raw=None)
            self._ring()

    @property
    def capacity(self) -> int:
        capacity = self._pool.layout.capacity
        return min(capacity, self._raw_capacity) if self.needs_raw else capacity

    def stop(self, finished: bool) -> None:
        with self._lock:
            self._finished = finished
            self._ring()

    def backlog(self) -> int:
        with self._lock:
            cursors = [c.cursor for c in self._clients.values() if c.every_frame and not c.frozen]
            return min(self._published - min(cursors, default=self._published), len(self._history))

    def statistics(self) -> dict[str, Any]:
        with self._lock:
            return {
                "published": self._published,
                "subscribers": len(self._clients),
                "undelivered": dict(self._undelivered),
            }

    def run(self) -> None:
        self._poller = zmq.Poller()
        for source in (self._router, self._pub, self._bell.fileno()):
            self._poller.register(source, zmq.POLLIN)
        self._next_ping = time.monotonic() + _PING_S
        while self._finished is None:
            wake_at = min((client.wake_at for client in self._clients.values()), default=math.inf)
            timeout_s = _BUSY_S if self._waiting or self._desk.busy else _PING_S
            self._turn(min(timeout_s, max(wake_at - time.monotonic(), 0)))
        deadline = time.monotonic() + _CATCH_UP_S
        self._turn(0)
        while self.backlog() and time.monotonic() < deadline:
            self._turn(_BUSY_S)
        self._say_goodbye()
        self._desk.close()
        self._wait_for_disconnects()

    def _wait_for_disconnects(self) -> None:
        """Closing a socket while a peer disconnects in the middle of a message can hang ZeroMQ."""
        deadline = time.monotonic() + _CATCH_UP_S
        while time.monotonic() < deadline and self._router.poll(_DISCONNECT_MS):
            self._router.recv_multipart()

    def close(self) -> None:
        """Release what is left once `run` is over."""
        self._workers.shutdown(cancel_futures=True)
        for outlet in (self._plain, *self._clients.values()):
            outlet.abandon()
        with self._lock:
            self._rung = True
            self._clients.clear()
            self._history.clear()
        self._probe.retire()
        self._bell.close()
        self._ringer.close()

    def _submit_job(self, job: Callable[[], Payload]) -> Future[Payload]:
        future = self._workers.submit(job)
        future.add_done_callback(self._notify_job_done)
        return future

    def _notify_job_done(self, _: object) -> None:
        with self._lock:
            self._ring()

    def _overfull(self) -> bool:
        layout = self._history[-1].layout
        if self._history[0].layout is layout:
            return len(self._history) > layout.capacity
        # Room for both queues, so that a change to larger frames pushes no waiting frame out.
        return sum(1 / item.layout.capacity for item in self._history) > 2

    def _ring(self) -> None:
        if not self._rung:
            self._rung = True
            self._ringer.send(b"!")

    def _turn(self, timeout_s: float) -> None:
        ready = dict(self._poller.poll(math.ceil(timeout_s * 1000)))
        if self._bell.fileno() in ready:
            self._bell.recv(1)
            self._rung = False
        if self._pub in ready:
            self._plain.receive_subscription()
        if self._router in ready:
            with suppress(zmq.Again):
                for _ in range(_REQUESTS_PER_TURN):
                    self._answer(*self._receive())
        self._desk.tend()
        self._admit_waiting()
        self._deliver()

    def _deliver(self) -> None:
        with self._lock:
            history = list(self._history)
        if ping := time.monotonic() >= self._next_ping:
            self._next_ping = time.monotonic() + _PING_S
        for identity, client in list(self._clients.items()):
            try:
                missed = client.serve(history)
                self._undelivered["overflow" if client.every_frame else "skipped"] += missed
                if ping:  # A ROUTER learns that a peer is gone only by sending to it.
                    client.tell("ping", {})
            except zmq.ZMQError:
                self._drop(identity)
            except OutputGoneError as error:
                reply_to(self._router, identity, wire.encode("error", {"message": str(error)}))
                self._drop(identity)
        self._plain.serve(history)
        if not history:
            return
        cursors = [client.cursor for client in self._clients.values() if client.every_frame]
        oldest_needed = min([history[-1].sequence, *cursors])
        with self._lock:
            while self._history[0].sequence < oldest_needed:
                self._history.popleft()

    def _receive(self) -> tuple[bytes, list[Any]]:
        identity, parts = self._router.recv(zmq.NOBLOCK), [self._router.recv(copy=False)]
        while parts[-1].more:
            parts.append(self._router.recv(copy=False))
        return identity, parts

    def _answer(self, identity: bytes, parts: list[Any]) -> None:
        try:
            kind, request = wire.decode(parts, wire.MAX_REQUEST_BYTES)
            if kind == "control":
                self._authorize_control(parts[0].get("Peer-Address"), request.get("token"))
            if kind not in self._handlers:
                raise StreamError(unknown("request", kind, self._handlers))
            reply = self._handlers[kind](identity, request)
        except MalusError as error:
            reply = "error", {"message": str(error)}
        if reply:
            reply_to(self._router, identity, wire.encode(*reply))

    def _authorize_control(self, peer_address: str, token: object) -> None:
        if self._owner_token is None:
            raise StreamError(wire.CONTROL_DISABLED)
        is_local = endpoints.is_loopback(peer_address)
        if not (is_local and self._owner_token.matches(token)):
            raise StreamError(
                f"control {'by another user' if is_local else 'from another machine'} takes a key. "
                "Make one with `malus keys`, and set stream.keys in the pipeline's config."
                + (" The pipeline's own user needs none, with a current Malus." if is_local else "")
            )

    def _describe(self, identity: bytes, request: wire.Header) -> Reply:
        raw_plane = self._raw_offer.plane
        return "description", {
            **self._about,
            "arrays": wire.write_planes(self._pool.layout.planes),
            "run": self.run_id,
            "statistics": self.statistics(),
            "probe": self._probe.segment.address,
            "features": _FEATURES,
            "gpu": self._pool.device and self._pool.device.pci_bus_id,
            "raw": {
                "arrays": wire.write_planes({wire.RAW: raw_plane} if raw_plane else {}),
                "refusal": None if raw_plane else self._raw_offer.refusal,
            },
        }

    def _send_setup_piece(self, identity: bytes, request: wire.Header) -> Reply:
        if wire.get(request, "run", str) != self.run_id:
            return "stranger", {}
        header, buffers = self._raw_offer.read_setup_piece(request)
        # Without a copy, so that answers that are never read take no memory.
        parts = [zmq.Frame(buffer, copy=False) for buffer in buffers]
        reply_to(self._router, identity, wire.encode("setup", header) + parts)
        return None

    def _subscribe(self, identity: bytes, request: wire.Header) -> Reply:
        if wire.get(request, "run", str) != self.run_id:
            return "stranger", {}
        if identity not in self._clients and identity not in self._waiting:
            self._waiting[identity] = self._new_client(identity, request)
            self._size_pool()
        return None

    def _new_client(self, identity: bytes, request: wire.Header) -> Client:
        if len(self._clients) + len(self._waiting) >= MAX_SUBSCRIBERS:
            raise StreamError(f"it already has {MAX_SUBSCRIBERS} subscribers. Close one of them.")
        subscription = Subscription.from_request(request)
        if subscription.includes_raw and subscription.selects_pixels and self._raw_offer.is_packed:
            raise StreamError(
                "region and step cannot pick from packed raw frames. Omit them, or set an "
                "unpacked pixel format."
            )
        transport: Transport = "shared" if wire.get(request, "shared", bool) else "tcp"
        if subscription.includes_raw and transport != "tcp":
            raise StreamError("raw frames are sent over TCP only: 'shared' must be false")
        if request.get("cuda") is True:
            if transport == "tcp" or self._pool.device is None:
                raise StreamError("'cuda' needs 'shared', and a publisher that has a 'gpu'")
            transport = "cuda"
        return Client(
            self._router,
            identity,
            self._submit_job,
            subscription,
            transport,
            self._pool.layout,
            self._raw_offer.plane,
        )

    def _admit_waiting(self) -> None:
        for identity, client in list(self._waiting.items()):
            # A queue that filled faster than its buffers are made would hold the camera up.
            if client.every_frame and not self._pool.ready:
                if error := self._pool.allocation_error:
                    message = f"it has no memory for the queue of every_frame=True: {error}"
                    reply_to(self._router, identity, wire.encode("error", {"message": message}))
                    del self._waiting[identity]
                    self._size_pool()
                continue
            with self._lock:
                gets_last_frame = not (client.every_frame or client.subscription.includes_raw)
                first = max(self._published - gets_last_frame, 0)
                reply = {"first": first, "lost_total": self._lost_totals[-1 - gets_last_frame]}
                client.start_at(first)
                self._clients[identity] = self._waiting.pop(identity)
            with suppress(zmq.ZMQError):  # If it has left, the next ping finds out.
                client.tell("subscribed", reply | {"window": client.window})

    def _next(self, identity: bytes, request: wire.Header) -> Reply:
        if identity not in self._clients:
            return "stranger", {}
        self._clients[identity].ask(request)
        return None

    def _leave(self, identity: bytes, request: wire.Header) -> Reply:
        if identity in self._clients:
            self._clients[identity].ask(request)
            self._drop(identity)
        return None

    def _drop(self, identity: bytes) -> None:
        self._clients[identity].abandon()
        with self._lock:
            del self._clients[identity]
        self._size_pool()

    def _size_pool(self) -> None:
        clients = (*self._clients.values(), *self._waiting.values())
        self.needs_raw = any(client.subscription.includes_raw for client in clients)
        windows = [client.window for client in clients if client.every_frame]
        self._pool.expect(max(windows, default=0))

    def _say_goodbye(self) -> None:
        with self._lock:
            history = list(self._history)
        end = {"run": self.run_id, "finished": self._finished, "published": self._published}
        self._plain.send_end(end)
        for client in self._clients.values():
            with suppress(zmq.ZMQError, OutputGoneError):
                client.send_end(end, history)
