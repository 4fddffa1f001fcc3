"""Kernels beside the card's copy bandwidth, without Python's time to launch them."""

from collections.abc import Callable, Iterator
from functools import partial

import cupy
import numpy as np

import malus
from benchmarks import inputs
from benchmarks.gpu.timing import time_graph_ms

BUFFER_COUNT = 4
"""Calls take turns on this many inputs and outputs, which together exceed the card's cache."""
TARGET = ">", 80


def measure_copy_bandwidth() -> float:
    """Return the bytes read plus written in a millisecond by a copy on the card."""
    source, target = cupy.ones((2, 1 << 28), np.uint8)
    copy = partial(target.data.copy_from_device_async, source.data, source.nbytes)
    return 2 * source.nbytes / time_graph_ms([copy])


def list_cases() -> Iterator[tuple[str, np.ndarray, int, Callable]]:
    """Yield a name, the input, the bytes of calibration that are read too, and the call."""
    mosaic = inputs.mosaic()
    words, sensor = mosaic.astype(np.uint16), inputs.sensor(mosaic.shape)
    demosaic = partial(malus.demosaic, colour="mono")
    yield "demosaic, 8-bit", mosaic, 0, demosaic
    yield "demosaic, 16-bit", words, 0, demosaic
    for method in ("difference", "bilinear"):
        yield f"demosaic, {method}", mosaic, 0, partial(demosaic, method=method)
    yield "demosaic, calibrated", words, 5 * words.nbytes, partial(demosaic, sensor=sensor)
    yield "demosaic, colour", inputs.colour_mosaic(), 0, partial(demosaic, colour="RGGB")

    B, A, W = inputs.triple((1024, 1224))
    measure = malus.Calibration(A, W).measure
    M = measure(cupy.asarray(B), "mueller")["mueller"].get()
    yield "B to five maps", B, 2 * B.nbytes, partial(measure, outputs=inputs.MAPS)
    yield "rotation of M", M, 0, partial(malus.rotate, angle=30)
    yield "flip of M", M, 0, lambda image, out: malus.flip(image, "left-right", out=out)


def measure_rows() -> Iterator[tuple]:
    bandwidth = measure_copy_bandwidth()
    yield "copy on the card, GB/s read and written", bandwidth / 1e6
    for name, array, calibration_bytes, call in list_cases():
        images = [cupy.asarray(array) for _ in range(BUFFER_COUNT)]
        calls = [partial(call, image, out=call(image, out=None)) for image in images]
        out = calls[0].keywords["out"]
        written_bytes = sum(a.nbytes for a in out.values()) if isinstance(out, dict) else out.nbytes
        time_ms = time_graph_ms(calls)
        rate = (array.nbytes + calibration_bytes + written_bytes) / time_ms
        yield f"{name}: us", 1e3 * time_ms
        yield f"{name}: % of the copy bandwidth", 100 * rate / bandwidth, *TARGET
