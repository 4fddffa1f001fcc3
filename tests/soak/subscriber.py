"""A process that checks every frame that it gets. It ends, with the reason, at a wrong one."""

import os
import threading
import time
import traceback
from collections import deque

import cbor2
import numpy as np
import zmq

import malus
from tests.soak import scene
from tests.soak.child import serve, usage


def _subscribed(endpoint, **options):
    while True:
        try:
            with malus.Subscriber(endpoint, **options) as frames:
                for frame in frames:
                    yield frame.header, frame, frame.skipped
        except malus.MalusError as error:  # Of the outputs that are named, only this one goes.
            assert options.pop("outputs") == ["dolp"] and "dolp" in str(error), error


def _plain(endpoint):
    socket = zmq.Context.instance().socket(zmq.SUB)
    socket.rcvhwm = 2
    socket.subscribe(b"frame")
    socket.connect(endpoint)
    while True:
        _, encoded, *buffers = socket.recv_multipart(copy=False)
        header = cbor2.loads(encoded.bytes)
        arrays = zip(header["arrays"], buffers, strict=True)
        yield header, {a["name"]: np.frombuffer(b, "<f4").reshape(a["shape"]) for a, b in arrays}, 0


class Reader:
    """It keeps its last `hold` frames, and checks each again as it lets go."""

    def __init__(self, endpoint, plain=False, hold=0, **options):
        self._frames = _plain(endpoint) if plain else _subscribed(endpoint, **options)
        self._all_outputs, self._hold = not options.get("outputs"), hold
        self._counts = {"received": 0, "skipped": 0, "sequence": -1, "frame_id": -1, "ahead": 0}
        self._nap_s = 0
        threading.Thread(target=self._run, daemon=True).start()

    def usage(self):
        return usage()

    def counts(self):
        """`ahead` is how far the last frame's id is past the camera's number for it."""
        return self._counts

    def nap(self, seconds):
        """Stop asking for frames, as a busy program does."""
        self._nap_s = seconds

    def _run(self):
        try:
            held = deque()
            for header, maps, skipped in self._frames:
                self._check(header, maps)
                self._count(header, skipped)
                held.append((header, maps))
                nap_s, self._nap_s = self._nap_s, 0
                time.sleep(nap_s)
                if len(held) > self._hold:
                    oldest = held.popleft()
                    if self._hold or nap_s:
                        self._check(*oldest)
                    del oldest
        except BaseException:
            traceback.print_exc()
        os._exit(1)

    def _check(self, header, maps):
        settings = header["settings"]
        assert not self._all_outputs or list(maps) == settings["outputs"].split(","), header
        number = header["camera_timestamp_ns"]
        scene.check_maps(maps, [number], header["exposure_us"], settings["rotate"])

    def _count(self, header, skipped):
        before = self._counts
        now = {
            "received": before["received"] + 1,
            "skipped": before["skipped"] + skipped,
            "sequence": header["sequence"],
            "frame_id": header["frame_id"],
            "ahead": header["frame_id"] - header["camera_timestamp_ns"],
        }
        rising = all(now[key] > before[key] for key in ("sequence", "frame_id"))
        assert rising and now["ahead"] >= before["ahead"], f"out of order: {before}, then {now}"
        self._counts = now


if __name__ == "__main__":
    serve(Reader)
