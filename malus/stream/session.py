"""One subscription to one run of a publisher: the client's half of the ROUTER protocol."""

import math
import os
import time
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import numpy as np

from malus.errors import InputError, StreamError
from malus.stream import wire
from malus.stream.device_receiver import DeviceReceiver
from malus.stream.frame import Arrays, Assembly, Frame, Recycler
from malus.stream.leases import Leases
from malus.stream.link import Link, SessionLostError
from malus.stream.raw import ProcessingSetup, SetupDownload
from malus.stream.subscription import Subscription, Transport

_REPEAT_S = 0.25
_SETUP_REPEAT_S = 5.0
"""Longer than a piece takes on a slow link, which repeated answers would congest."""
_STALE_S = 0.05
_UNMAP_AFTER_SILENCE_S = 2.0
"""A publisher that misses four pings may be dead, and a mapping would keep its memory in use."""
_LAST_FRAMES_S = 1.0
_LEAVE_MS = 200


class MapComputer(Protocol):
    """Turns a run's raw frames into maps."""

    run: str | None
    """The run whose setup is loaded."""

    def load_setup(self, run: str, setup: ProcessingSetup) -> None: ...

    def compute_frame(self, frame: Frame) -> Frame: ...


class SessionOptions(NamedTuple):
    endpoint: str
    subscription: Subscription
    transports: tuple[Transport, ...]
    """In order of preference, with "tcp" last."""
    receiver: DeviceReceiver | None
    map_computer: MapComputer | None


class Position(NamedTuple):
    """Where a session left off, for the next one."""

    run: str
    after: int
    lost_total: int | None
    transports: tuple[Transport, ...]
    """Those that have not failed in this run."""


class Session:
    """Describes, subscribes, then asks for frames. Any wait can be taken up again later."""

    def __init__(self, options: SessionOptions, position: Position | None) -> None:
        self._options, self._position = options, position
        self._subscription, self._transports = options.subscription, options.transports
        self._link = Link(options.endpoint)
        self._handshake: tuple[str, wire.Header] = "describe", {}
        self._setup_download = SetupDownload()
        self._planes: dict[str, wire.Plane] = {}
        self._arrays: list[wire.Header] = []
        self._leases, self._recycler = Leases(), Recycler()
        self._lost_total: int | None = None
        self._heard_at = time.monotonic()
        self._incoming: tuple[wire.Header, Assembly] | None = None
        self._received = self._reported = self._published = 0
        self._window = 1
        self._asked_at = -float("inf")
        self._gave_up_at: float | None = None
        self._unreachable = False
        self._run = ""
        self._after = -1
        self.joined = self.stopped = self.finished = False

    @property
    def missing(self) -> int:
        """How many frames came after the last one received, once the publisher has stopped."""
        return max(self._published - 1 - self._after, 0)

    @property
    def position(self) -> Position | None:
        if not self.joined:
            return self._position
        transports = self._transports[1:] if self._unreachable else self._transports
        return Position(self._run, self._after, self._lost_total, transports or ("tcp",))

    @property
    def transport(self) -> Transport | None:
        return self._transports[0] if self.joined else None

    def join_while_answered(self, silence_s: float) -> None:
        """Join, unless one request of the handshake has no answer for about `silence_s`."""
        request = None
        while request is not self._handshake:
            request = self._handshake
            if self.join(time.monotonic() + silence_s):
                return

    def join(self, deadline: float) -> bool:
        while not self.joined:
            request_kind = self._handshake[0]
            repeat_s = _SETUP_REPEAT_S if request_kind == "setup" else _REPEAT_S
            if time.monotonic() - self._asked_at >= repeat_s:
                self._link.send(*self._handshake)
                self._asked_at = time.monotonic()
            if message := self._link.receive(min(deadline - time.monotonic(), _REPEAT_S)):
                kind, header, buffers = message
                if kind == "description" and request_kind == "describe":
                    self._choose(header)
                elif kind == request_kind == "setup":
                    self._receive_setup_piece(header, buffers)
                elif kind == "subscribed" and request_kind == "subscribe":
                    self._begin(header)
                elif kind == "stranger":
                    raise SessionLostError
            if time.monotonic() >= deadline:
                break
        return self.joined

    def next_frame(self, deadline: float) -> Frame | None:
        """The next frame, or None at the deadline or after a stopped publisher's last."""
        if not self.join(deadline):
            return None
        gave_up_at, self._gave_up_at = self._gave_up_at, None
        may_be_stale = gave_up_at and time.monotonic() - gave_up_at > _STALE_S
        if may_be_stale and not self._subscription.every_frame:
            # The answer to a request that timed out may have lain here for long.
            stale = self._wait(0)
            if stale is not None:
                newer = self._wait(deadline)
                if newer and self._options.map_computer and "checksums" in stale.header:
                    self._options.map_computer.compute_frame(stale)  # They are sent only once.
                return self._accept(newer or stale)
        return self._accept(self._wait(deadline))

    def close(self) -> None:
        if self.joined:
            with suppress(SessionLostError):
                self._ask("leave")
        self._link.close(_LEAVE_MS if self.joined else 0)
        self._leases, self._recycler = Leases(), Recycler()

    def _choose(self, description: wire.Header) -> None:
        planes = self._select_planes(description)
        self._run = wire.get(description, "run", str)
        if self._position and self._position.run == self._run:
            self._transports = self._position.transports
        while not self._try_transport(self._transports[0], description):
            self._transports = self._transports[1:]
        self._expect(planes)
        computer = self._options.map_computer
        if computer and computer.run != self._run:
            self._request_setup_piece()
        else:
            self._request_subscription()

    def _select_planes(self, description: wire.Header) -> dict[str, wire.Plane]:
        endpoint, raw_plane = self._options.endpoint, None
        features = wire.get_list(description, "features", str) if "features" in description else []
        if missing := [f for f in self._subscription.required_features if f not in features]:
            raise StreamError(
                f"the publisher does not support {', '.join(missing)}. Upgrade its Malus."
            )
        if "raw" in features:
            raw_offer = wire.get(description, "raw", dict)
            raw_plane = wire.read_planes(raw_offer).get(wire.RAW)
            if raw_plane is None and self._subscription.includes_raw:
                raise InputError(f"{endpoint}: {wire.get_text(raw_offer, 'refusal')}")
        try:
            return self._subscription.select_planes(wire.read_planes(description), raw_plane)
        except InputError as error:
            raise InputError(f"{endpoint}: {error}") from None

    def _try_transport(self, transport: Transport, description: wire.Header) -> bool:
        """Set up the leases for `transport`, and return whether it reaches the publisher."""
        probe, receiver = wire.get(description, "probe", dict), self._options.receiver
        self._leases = Leases(receiver if transport == "cuda" else None)
        if receiver and transport == "cuda":
            # CUDA does not let a process open its own handles.
            is_own_process = probe.get("pid") == os.getpid()
            if is_own_process or description.get("gpu") != receiver.device.pci_bus_id:
                return False
        return transport == "tcp" or self._leases.can_map(probe)

    def _request_setup_piece(self) -> None:
        self._handshake = "setup", {"run": self._run, "piece": self._setup_download.next_piece}
        self._asked_at = -math.inf

    def _receive_setup_piece(self, header: wire.Header, buffers: list[Any]) -> None:
        if wire.get(header, "piece", int) != self._setup_download.next_piece:
            return  # The answer to a repeated request.
        if (setup := self._setup_download.add_piece(header, buffers)) is None:
            self._request_setup_piece()
            return
        # If loading fails, the next call starts again, and fails alike.
        self._setup_download, self._handshake = SetupDownload(), ("describe", {})
        assert self._options.map_computer is not None
        self._options.map_computer.load_setup(self._run, setup)
        self._request_subscription()

    def _request_subscription(self) -> None:
        transport = self._transports[0]
        request = {"run": self._run, "shared": transport != "tcp", "cuda": transport == "cuda"}
        self._handshake = "subscribe", vars(self._subscription) | request
        self._asked_at = -math.inf

    def _expect(self, planes: dict[str, wire.Plane]) -> None:
        if not planes or set(self._subscription.outputs or planes) != set(planes):
            raise wire.malformed("the outputs are not those that were subscribed to")
        self._planes, self._arrays = planes, wire.write_planes(planes)
        self._recycler, self._incoming = Recycler(), None

    def _begin(self, reply: wire.Header) -> None:
        self._after = wire.get(reply, "first", int) - 1
        self._window = wire.get(reply, "window", int)
        self._lost_total = wire.get(reply, "lost_total", int) if "lost_total" in reply else None
        # What happened while it was away counts as skipped or lost.
        if self._position and self._position.run == self._run:
            self._after, self._lost_total = self._position.after, self._position.lost_total
        elif self._position:
            self._after, self._lost_total = -1, 0
        self.joined = True
        self._asked_at = -float("inf")

    def _ask(self, kind: str) -> None:
        release = self._leases.pop_returned()
        self._link.send(
            kind, {"received": self._received, "after": self._after, "release": release}
        )
        self._asked_at, self._reported = time.monotonic(), self._received

    def _wait(self, deadline: float) -> Frame | None:
        # Messages that are already here are read even past the deadline, but not without end.
        cutoff = max(deadline, time.monotonic()) + _REPEAT_S
        while not self.stopped:
            connected = self._keep_asking()
            message = self._link.receive(min(deadline - time.monotonic(), _REPEAT_S))
            if message:
                self._heard_at = time.monotonic()
            elif not connected:
                raise SessionLostError
            elif time.monotonic() - self._heard_at > _UNMAP_AFTER_SILENCE_S:
                self._leases.unmap_all()
            if message and (frame := self._read(*message)):
                return frame
            if time.monotonic() >= (cutoff if message else deadline) and not self.stopped:
                self._gave_up_at = time.monotonic()
                return None
        while self.missing and (message := self._link.receive(_LAST_FRAMES_S)):
            if frame := self._read(*message):
                return frame
            if time.monotonic() > cutoff + _LAST_FRAMES_S:
                break
        return None

    def _keep_asking(self) -> bool:
        """Ask if it is time to. The repeats are how a restarted publisher gets to hear of us."""
        if self._unreachable:
            return False
        half_used = 2 * (self._received - self._reported) >= self._window
        if half_used or time.monotonic() - self._asked_at >= _REPEAT_S:
            try:
                self._ask("next")
            except SessionLostError:
                return False
        return True

    def _read(self, kind: str, header: wire.Header, buffers: list[Any]) -> Frame | None:
        if kind == "stranger" and not self.stopped:
            raise SessionLostError
        if kind == "end":
            self._published = wire.get(header, "published", int)
            self.finished, self.stopped = wire.get(header, "finished", bool), True
        elif kind == "ping":
            self._leases.unmap_retired()
        elif kind == "outputs":
            self._expect(wire.read_planes(header))
            self._window = wire.get(header, "window", int)
        elif kind == "frame":
            self._incoming = None
            wire.check_frame(header, self._arrays)
            if "shared" in header:
                return self._borrow(header)
            self._incoming = header, Assembly(self._planes, buffers, self._recycler)
        if self._incoming and kind in ("frame", "piece"):
            (header, assembly), self._incoming = self._incoming, None
            if kind == "piece":
                assembly.add(buffers)
            if not assembly.gaps:
                return self._complete(header, assembly.arrays)
            self._incoming = header, assembly
        return None

    def _borrow(self, header: wire.Header) -> Frame | None:
        shared = wire.get(header, "shared", dict)
        del header["shared"]
        arrays = self._leases.read_arrays(self._planes, shared, self._recycler)
        self._unreachable |= arrays is None
        return None if arrays is None else self._complete(header, arrays)

    def _complete(self, header: wire.Header, arrays: Arrays) -> Frame | None:
        self._received += 1
        # Past a frame that was out of reach, only the copies that follow a goodbye are in order.
        if header["sequence"] <= self._after or (self._unreachable and not self.stopped):
            return None
        receiver, first_array = self._options.receiver, next(iter(arrays.values()))
        if receiver and isinstance(first_array, np.ndarray):
            arrays = receiver.copy_arrays(self._planes, arrays)
        lost = 0 if self._lost_total is None else max(header["lost_total"] - self._lost_total, 0)
        return Frame(arrays, header, header["sequence"] - self._after - 1, lost)

    def _accept(self, frame: Frame | None) -> Frame | None:
        if frame is not None:
            if self._options.map_computer:
                frame = self._options.map_computer.compute_frame(frame)
            self._after, self._lost_total = frame.sequence, frame.lost_total
        return frame
