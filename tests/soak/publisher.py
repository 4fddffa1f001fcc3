"""The process under test: a pipeline on a GenTL camera that runs as fast as it is read."""

import math
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import numpy as np

from malus.acquisition.genicam import camera
from malus.acquisition.genicam.stream import BUFFERS
from malus.kernels import memory as results
from malus.pipeline.config import load_config
from malus.pipeline.live import Pipeline
from tests.soak import scene
from tests.soak.child import serve, usage
from tests.support.gentl import CACHE, Rig
from tests.support.running import write_config


class CountingRig(Rig):
    def __init__(self, folder, shape):
        super().__init__(CACHE / "shim.cti", folder)
        self.show(np.zeros(shape, np.uint8))
        self.has_begun = lambda: False
        self.sent = Counter()
        """By fault, since the run began."""
        self.taken = 0
        """The next frame's number."""

    def _queued(self, buffer):
        self._taken_with.pop(buffer, None)
        super()._queued(buffer)
        if len(self._taken_with) > BUFFERS:  # Each restart has new ones, and the rig mustn't leak.
            del self._taken_with[next(iter(self._taken_with))]

    def _paint(self, buffer, memory, size):
        fault = self.faults.popleft() if self.faults else "good"
        self._damaged = fault != "good"
        self.faults.appendleft(fault)
        self.buffer_info["TIMESTAMP_NS"] = self.taken
        delivered = super()._paint(buffer, memory, size)
        self.taken += 1
        self.sent[fault] += self.has_begun()
        return delivered

    def _payload(self, values):
        height, width = self.shape
        rows = scene.two_rows(self.taken, values["ExposureTime"], width).tobytes()
        return rows * (height // 2 - 1) + (bytes(len(rows)) if self._damaged else rows)


class Station:
    def __init__(self, folder, shape, outputs):
        camera.STALL_S = math.inf  # A pause for counting must not pass for a hung camera.
        self._rig = rig = CountingRig(Path(folder), shape)
        source, stream = rig.config(exposure_us=5000), {"wait_for_subscribers": 1}
        config = write_config(Path(folder), source=source, outputs=outputs, stream=stream)
        self._pipeline = Pipeline(load_config(config))
        rig.has_begun = self._pipeline._ready.is_set
        self.pause, self.resume, self.unplug = rig.stall, rig.plug_in, rig.unplug

    def endpoints(self):
        return self._pipeline.publisher.endpoint, self._pipeline.publisher.pub_endpoint

    def inject(self, faults):
        self._rig.faults += faults

    def counts(self):
        self._pipeline.wait(0)
        with self._pipeline.source._lock:  # So that no frame is half way out of the producer.
            rig = {"sent": dict(self._rig.sent), "taken": self._rig.taken}
            rig |= {"flushed": self._rig.flushed, "faults_left": len(self._rig.faults)}
        return rig | asdict(self._pipeline.statistics()) | self._pipeline.publisher.statistics()

    def usage(self):
        """Without the spare results, which come and go below a limit of their own."""
        now, spare = usage(), sum(map(len, results._spare.copy()))
        assert spare <= results.MAX_SPARE_BYTES
        return now | {key: now[key] - spare / 1e6 for key in ("resident MB", "allocated MB")}

    def close(self):
        self._pipeline.close()
        return self.counts()


if __name__ == "__main__":
    serve(Station)
