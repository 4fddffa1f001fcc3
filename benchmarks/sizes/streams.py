"""The live stream at its highest rate, to a subscriber in another process that takes every frame.

The source is a file in a loop. It copies each frame as a camera would, but waits for the pipeline.
"""

import time
from functools import partial

import numpy as np

import malus
from benchmarks.live import serving
from benchmarks.report import milliseconds
from benchmarks.sizes.data import Data

TITLE = "ms a frame of maps"
_SETTLE_S, _TIMED_S, _LONGEST_S = 0.1, 0.2, 0.6
_FRAMES = 10
"""More than the pipeline holds at once, so that its buffers have all been used."""


def _take(frames, seconds):
    """The mean time between frames in ms, and the last of them."""
    start = time.perf_counter()
    for count, frame in enumerate(frames, 1):
        if (passed := time.perf_counter() - start) > (seconds if count >= _FRAMES else _LONGEST_S):
            return 1e3 * passed / count, frame
    raise RuntimeError("the stream ended")


def _stream(name: str, d: Data, *flags: str, kind: str | None = None, **processing):
    source = {"type": "files", "path": str(d.file(name)), "loop": True}
    source |= {"kind": kind, "axes": "agyx"} if kind else {}
    processing |= {k: str(d.file(v)) for k, v in processing.items() if str(v).endswith(".h5")}
    with (
        serving({"source": source, "processing": processing, "device": "cpu"}, *flags) as run,
        malus.Subscriber(run.endpoint, timeout=60, every_frame=True) as subscriber,
    ):
        next(frames := iter(subscriber))
        _take(frames, _SETTLE_S)
        ours, frame = _take(frames, _TIMED_S)
        maps = np.ones(sum(frame[name].nbytes for name in frame), "u1")
    return ours, *milliseconds(partial(np.copyto, maps.copy(), maps), rounds=1, each_s=0.01)


_mono = partial(_stream, "mosaic.png")
_measure = partial(_stream, "B.npy", kind="intensities", calibration="calibration.h5")
_FEATURES = {
    "demosaic": _mono,
    "demosaic, learned": partial(_mono, method="learned"),
    "demosaic, Mono12p from a recording": partial(_stream, "packed.h5"),
    "demosaic, sensor calibration": partial(_mono, sensor="sensor.h5"),
    "demosaic and rotate": partial(_mono, transform={"rotate": 30}),
    "demosaic and flip": partial(_mono, transform={"flip": "left-right"}),
    "demosaic an average of 4": partial(_mono, average=4),
    "demosaic and record": lambda d: _mono(d, "--record", "run.h5"),
    "colour, with rgb": partial(_stream, "colour.png", colour="RGGB"),
    "measure": _measure,
    "decompose, binning 2": partial(_stream, "mueller.npy", kind="mueller", binning=2),
}
ROWS = [(name, "copy of the maps", work) for name, work in _FEATURES.items()]
