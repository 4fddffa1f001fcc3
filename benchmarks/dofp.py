"""From a mosaic to S0, DoLP and AoP, beside polanalyser's bilinear chain."""

import subprocess
import sys
from functools import partial

import numpy as np
import polanalyser

import malus
from benchmarks import inputs
from benchmarks.layouts import compare_layouts
from benchmarks.report import milliseconds, show

FIRST_CALL = """
import time, numpy, malus
mosaic = numpy.ones((2048, 2448), "u1")
start = time.perf_counter()
malus.demosaic(mosaic)
print(time.perf_counter() - start)
"""


def stokes_chain(channels):
    stokes = polanalyser.calcStokes(channels, np.radians([0, 45, 90, 135]))
    return stokes[..., 0], polanalyser.cvtStokesToDoLP(stokes), polanalyser.cvtStokesToAoLP(stokes)


def peer(mosaic):
    return stokes_chain(polanalyser.demosaicing(mosaic, polanalyser.COLOR_PolarMono))


def reusing(mosaic, **keywords):
    return partial(malus.demosaic, mosaic, out=malus.demosaic(mosaic, **keywords), **keywords)


def rows():
    np.seterr(all="ignore")
    frame = inputs.mosaic()
    words = frame.astype(np.uint16) * 16
    for name, mosaic, min_speedup in (
        ("2448x2048, 8-bit", frame, 30),
        ("2448x2048, 16-bit", words, 30),
        ("1001x750", frame[:750, :1001].copy(), None),
        ("4096x3000", np.tile(frame, (2, 2))[:3000, :4096].copy(), None),
    ):
        even = mosaic[:, : mosaic.shape[1] // 2 * 2]  # The peer needs that.
        compute = partial(malus.demosaic, mosaic)
        yield from compare_layouts(name, compute, partial(peer, even), min_speedup)
    for method in ("difference", "bilinear", "bicubic", "superpixel"):
        yield f"{method} with out=, ms", *milliseconds(reusing(frame, method=method))

    packed, sensor = inputs.packed(words), inputs.sensor(frame.shape)
    plain, unpacking, calibrated = milliseconds(
        reusing(words), reusing(packed, packing="12p"), reusing(words, sensor=sensor)
    )
    yield "Mono12p, over the time for Mono16", unpacking / plain, "<", 1.3
    yield "with a sensor calibration, over the time without", calibrated / plain, "<", 2
    yield "64x64, ms", *milliseconds(partial(malus.demosaic, frame[:64, :64].copy())), "<", 0.2
    yield (
        "first call in a new process, s",
        float(subprocess.check_output([sys.executable, "-c", FIRST_CALL])),
        "<",
        1,
    )


if __name__ == "__main__":
    sys.exit(show(rows()))
