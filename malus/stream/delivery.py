"""What the publisher has sent to whom, and which buffers that ties up."""

import math
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

import zmq
from numpy.typing import NDArray

from malus.errors import InputError
from malus.stream import wire
from malus.stream.endpoints import Socket
from malus.stream.payloads import Item, Payload, Selection
from malus.stream.pool import Layout
from malus.stream.subscription import Subscription, Transport

FROZEN_S = 10.0
"""How long an every-frame subscriber can leave a frame untaken and still be waited for."""
MAX_PENDING_FRAMES = 4
"""Of one subscriber, that worker threads prepare at one time."""
MAX_PLAIN_QUEUE_FRAMES = 64
_PLAIN_QUEUE_BYTES = 64 * 2**20
_RATE_SLACK_S = 0.002
"""A frame that leaves up to this late does not delay the next. The poll timeout is in whole ms."""
_COPY_BELOW_BYTES = 256 * 2**10
_WINDOW_BYTES = 6 * 2**20
_MORE = int(zmq.NOBLOCK | zmq.SNDMORE)
_LAST = int(zmq.NOBLOCK)
_PIECE = wire.encode("piece", {})

SubmitJob = Callable[[Callable[[], Payload]], Future[Payload]]
"""Runs a job on a worker thread, and wakes the publisher's thread when it is done."""


class OutputGoneError(Exception):
    """A frame lacks an output, or a region, that its subscriber named."""


def send(socket: Socket, parts: Sequence[Any]) -> None:
    """Send without waiting, at half the cost of `send_multipart`."""
    for part in parts[:-1]:
        socket.send(part, _MORE)
    socket.send(parts[-1], _LAST)


def reply_to(socket: Socket, identity: bytes, parts: Sequence[Any]) -> None:
    with suppress(zmq.ZMQError):  # It has left, or doesn't read its replies.
        send(socket, [identity, *parts])


def _part(array: NDArray[Any]) -> Any:
    return array if array.nbytes < _COPY_BELOW_BYTES else zmq.Frame(array, track=True, copy=False)


class Outlet:
    """Sends frames in order. What takes time, such as a download, is left to worker threads."""

    def __init__(self, socket: Socket, route: list[bytes], submit_job: SubmitJob) -> None:
        self._socket, self._route, self._submit_job = socket, route, submit_job
        self._pending: deque[tuple[Item, Future[Payload]]] = deque()
        self._in_flight: list[tuple[zmq.MessageTracker, Item]] = []

    def tell(self, kind: str, header: wire.Header) -> None:
        send(self._socket, self._route + wire.encode(kind, header))

    def abandon(self) -> None:
        self._release_sent_frames()
        for _, item in self._in_flight:
            item.claim.buffer.reusable = False
        self._in_flight.clear()
        self._pending.clear()

    def _enqueue_frame(
        self, selection: Selection, item: Item, transport: Transport, checksums: bool = False
    ) -> None:
        if self._pending or checksums or not selection.is_ready(item, transport):
            job = partial(selection.prepare_payload, item, transport, checksums)
            self._pending.append((item, self._submit_job(job)))
        else:
            self._send_payload(selection.prepare_payload(item, transport))

    def _send_prepared_frames(self, wait: bool = False) -> None:
        while self._pending and (wait or self._pending[0][1].done()):
            self._send_payload(self._pending.popleft()[1].result())

    def _send_payload(self, payload: Payload) -> None:
        self._send_inline(payload, in_pieces=False)

    def _send_inline(self, payload: Payload, in_pieces: bool) -> None:
        buffers: list[Any] = []
        pieces: list[Any] = []
        in_pieces &= sum(array.nbytes for array in payload.arrays) > wire.MAX_PART_BYTES
        for array in payload.arrays:
            if in_pieces and array.nbytes > wire.PIECE_BYTES:
                buffers.append(b"")
                pieces += map(_part, wire.pieces(array))
            else:
                buffers.append(_part(array))
        # Each part needs its own tracker: `send_multipart` would track only the last.
        if lent := [part for part in buffers + pieces if isinstance(part, zmq.Frame)]:
            self._in_flight.append((zmq.MessageTracker(*lent), payload.item))
        payload.header["sent_ns"] = time.time_ns()
        send(self._socket, self._route + wire.encode("frame", payload.header) + buffers)
        for piece in pieces:
            send(self._socket, [*self._route, *_PIECE, piece])

    def _release_sent_frames(self) -> None:
        """Release the frames that ZeroMQ has finished reading."""
        self._in_flight = [entry for entry in self._in_flight if not entry[0].done]


class PlainOutlet(Outlet):
    """The PUB socket: every output of every frame, for as long as a reader is subscribed."""

    def __init__(self, socket: Socket, submit_job: SubmitJob) -> None:
        super().__init__(socket, [], submit_job)
        self._selection: Selection | None = None
        self._topics: set[bytes] = set()
        self._cursor = self._queue_length = 0

    def receive_subscription(self) -> None:
        """Read one message of the XPUB socket: a reader's topic has come or gone."""
        message = self._socket.recv()
        action, topic = message[:1], message[1:]
        if action == b"\1" and b"frame".startswith(topic):
            self._topics.add(topic)
            self._selection = None  # A new connection has the queue limit of the time of bind.
        elif action == b"\0":
            self._topics.discard(topic)

    def serve(self, history: Sequence[Item]) -> None:
        self._release_sent_frames()
        self._send_prepared_frames()
        if not history:
            return
        for item in history[max(self._cursor - history[0].sequence, 0) :] if self._topics else ():
            if self._selection is None or self._selection.layout is not item.layout:
                self._selection = Selection(Subscription(), item.layout, None)
                frame_count = _PLAIN_QUEUE_BYTES // item.layout.nbytes
                self._queue_length = min(max(frame_count, 2), MAX_PLAIN_QUEUE_FRAMES)
                self._socket.sndhwm = self._queue_length
            # Frames that come faster than they are downloaded are dropped, as for a slow reader.
            if len(self._pending) < max(self._queue_length, MAX_PENDING_FRAMES):
                self._enqueue_frame(self._selection, item, "tcp")
        self._cursor = history[-1].sequence + 1

    def send_end(self, end: wire.Header) -> None:
        self._send_prepared_frames(wait=True)
        self.tell("end", end)


class Client(Outlet):
    """One subscriber. It is sent frames only as it asks, so it ties up a bounded number."""

    def __init__(
        self,
        socket: Socket,
        identity: bytes,
        submit_job: SubmitJob,
        subscription: Subscription,
        transport: Transport,
        layout: Layout,
        raw_plane: wire.Plane | None,
    ) -> None:
        super().__init__(socket, [identity], submit_job)
        self.subscription, self.every_frame = subscription, subscription.every_frame
        self._transport: Transport = transport
        self._raw_plane, self._needs_raw = raw_plane, subscription.includes_raw
        self._first_layout = layout.number
        self._selection = Selection(subscription, layout, raw_plane)
        self._is_announced = False
        self.cursor = self._next = 0
        """`cursor` is the sequence after the highest one sent, being prepared or lost."""
        self.window = self._choose_window()
        self.wake_at = math.inf
        """The `time.monotonic()` at which a frame that `max_fps` holds back is due."""
        self._next_send_at = -math.inf
        self._checked_state: Hashable = object()
        self._sent = 0
        self._credit = self.window if self.every_frame else 0
        self._unconfirmed: deque[Item] = deque()
        self._leases: dict[int, Item] = {}
        self._awaited_since = time.monotonic()

    @property
    def frozen(self) -> bool:
        return self._sent >= self._credit and time.monotonic() - self._awaited_since > FROZEN_S

    def start_at(self, sequence: int) -> None:
        self.cursor = self._next = sequence

    def ask(self, request: wire.Header) -> None:
        """Take note of a `next` request."""
        received, after = wire.get(request, "received", int), wire.get(request, "after", int)
        if not 0 <= received <= self._sent:
            raise wire.malformed("'received' is not a number of frames that were sent")
        for lease in wire.get_list(request, "release", int):
            self._leases.pop(lease, None)
        while len(self._unconfirmed) > self._sent - received:
            self._unconfirmed.popleft()
        self._credit = received + self.window
        self._awaited_since = time.monotonic()
        if not self.every_frame:
            self._next = max(after + 1, self.cursor if self._pending else 0)

    def serve(self, history: Sequence[Item]) -> int:
        """Send what was asked for, and return how many frames were passed over."""
        self._release_sent_frames()
        self._send_prepared_frames()
        self.wake_at, missed = math.inf, 0
        if self.every_frame and history and history[0].sequence > self.cursor:
            missed = history[0].sequence - self.cursor
            self.start_at(history[0].sequence)
        for item in self._list_owed_frames(history):
            if self._is_eligible(item):
                if not self._try_to_enqueue(item):
                    break
            elif self.every_frame:
                missed += 1
            else:
                break
            missed += max(item.sequence - self.cursor, 0)
            self.start_at(item.sequence + 1)
        return missed

    def last_frames(self, history: Sequence[Item]) -> list[Item]:
        """What must go over TCP at the end: memory that it hasn't opened yet dies with us."""
        leased = {item.sequence for item in self._leases.values()}
        owed = [item for item, _ in self._pending]
        owed += filter(self._is_eligible, self._list_owed_frames(history))
        doubtful = [item for item in self._unconfirmed if item.sequence in leased]
        if self.every_frame:
            return [*self._unconfirmed, *owed] if doubtful else owed
        return owed[-1:] or doubtful

    def send_end(self, end: wire.Header, history: Sequence[Item]) -> None:
        # `end` goes first, so that it arrives even if time runs out for the frames.
        self.tell("end", end)
        if self._pending:  # Their checksums, if any, have not been sent.
            self._checked_state = object()
        for item in self.last_frames(history):
            self._switch_layout(item.layout)
            payload = self._selection.prepare_payload(item, "tcp", self._needs_checksums(item))
            self._send_inline(payload, in_pieces=True)

    def abandon(self) -> None:
        super().abandon()
        for item in self._leases.values():
            item.claim.buffer.reusable = False
        self._leases.clear()

    def _list_owed_frames(self, history: Sequence[Item]) -> Sequence[Item]:
        if not history:
            return history
        unsent = history[max(self._next - history[0].sequence, 0) :]
        return unsent if self.every_frame else unsent[-1:]

    def _is_eligible(self, item: Item) -> bool:
        """A frame can lack raw data, or have the outputs from before this subscription."""
        has_raw = item.raw is not None or not self._needs_raw
        return has_raw and item.layout.number >= self._first_layout

    def _try_to_enqueue(self, item: Item) -> bool:
        pending_count = len(self._pending)
        if self._sent + pending_count >= self._credit or pending_count >= MAX_PENDING_FRAMES:
            return False
        if len(self._in_flight) > 2 * self.window + 1:  # It confirms frames that it never reads.
            return False
        # Dropping it for a vanished output would free memory that it has yet to open.
        if item.layout is not self._selection.layout and (
            pending_count or (self._unconfirmed and self._list_missing_outputs(item.layout))
        ):
            return False
        if max_fps := self.subscription.max_fps:
            if (now := time.monotonic()) < self._next_send_at:
                self.wake_at = self._next_send_at
                return False
            self._next_send_at = max(self._next_send_at, now - _RATE_SLACK_S) + 1 / max_fps
        self._switch_layout(item.layout)
        may_lease = len(self._leases) + pending_count < wire.MAX_HELD + self.window
        transport = self._transport if may_lease else "tcp"
        self._enqueue_frame(self._selection, item, transport, self._needs_checksums(item))
        return True

    def _needs_checksums(self, item: Item) -> bool:
        """Return whether `item` is the first frame of its processing state, and note that state."""
        if not (self.subscription.checksums and item.raw):
            return False
        previous_state, self._checked_state = self._checked_state, item.raw.processing_state
        return previous_state != self._checked_state

    def _list_missing_outputs(self, layout: Layout) -> list[str]:
        names = self.subscription.outputs or ()
        return [name for name in names if name not in layout.planes and name != wire.RAW]

    def _switch_layout(self, layout: Layout) -> None:
        if layout is not self._selection.layout:
            if missing := self._list_missing_outputs(layout):
                raise OutputGoneError(
                    f"it no longer computes {', '.join(missing)}. Its outputs were changed to "
                    f"{', '.join(layout.planes)}."
                )
            try:
                self._selection = Selection(self.subscription, layout, self._raw_plane)
            except InputError as error:
                raise OutputGoneError(f"its outputs were changed: {error}") from None
            self._is_announced = False
        if not self._is_announced:
            self._is_announced, window = True, self._choose_window()
            self._credit, self.window = self._credit + window - self.window, window
            self.tell("outputs", {"arrays": self._selection.arrays_field, "window": window})

    def _choose_window(self) -> int:
        nbytes = self._selection.nbytes
        is_quick = nbytes <= wire.MAX_PART_BYTES or self._transport == "cuda"
        least = 4 if is_quick else 2  # Enough to cover a request's way back.
        # However few of its pixels are sent, an unconfirmed frame retains its whole buffer.
        most = min(max(self._selection.layout.capacity // 2, 4), 16)
        return min(max(_WINDOW_BYTES // nbytes, least), most) if self.every_frame else 1

    def _send_payload(self, payload: Payload) -> None:
        if payload.transport == "tcp":
            self._send_inline(payload, in_pieces=True)
        else:
            self._leases[self._sent] = payload.item
            payload.header["shared"] = {
                **payload.item.claim.buffer.segment.address,
                **self._selection.location_fields,
                "lease": self._sent,
            }
            payload.header["sent_ns"] = time.time_ns()
            self.tell("frame", payload.header)
        self._sent += 1
        self._unconfirmed.append(payload.item)
        self._awaited_since = time.monotonic()
