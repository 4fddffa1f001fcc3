"""Accuracy, time and memory of the eigenvalue calibration. Its 5 MP case needs about 6 GB."""

import sys
import time
import tracemalloc
from dataclasses import replace

import cv2
import numpy as np

import malus
from benchmarks.report import milliseconds, show
from tests.calibration.bench import BARE, CLASSIC, SIX, Bench, element

SIZE, SMALL, LARGE = (388, 516), (194, 258), (2048, 2448)
EACH_ARM = CLASSIC + [(*entry, "analyser") for entry in CLASSIC]
INSTRUMENTS = {
    "classic four": ({}, {}),
    "states varying by 0.3": ({"variation": 0.3}, {}),
    "leaky polarizers, shot noise": ({}, {"leak": 0.01, "shot": True}),
    "six references, 6x6 states": ({"analyser": 6, "ng": 6}, {"design": SIX}),
    "switched DoFP": ({"analyser": "switched"}, {}),
    "bare DoFP": ({"analyser": "bare"}, {"design": BARE}),
    "mirror, each arm": ({}, {"design": EACH_ARM, "mirror": element(3, 12, 0.95)}),
    "mirror, double pass": ({}, {"design": [(*entry, "both", 45) for entry in CLASSIC]}),
}


def accuracy():
    for seed, (name, (build, run)) in enumerate(INSTRUMENTS.items(), 7000):
        bench = Bench(seed, SMALL, **build)
        for snr, limit in (100, 1e-3), (None, 1e-5):
            error = bench.error(malus.ecm(*bench.run(snr=snr, **run)))
            yield f"RMS error, {name}, " + ("SNR 100" if snr else "no noise"), error, "<", limit


def counts(size):
    """A run of the classic set at SNR 100, as a 16-bit camera gives it."""
    bench = Bench(7100, SIZE)
    bench.A, bench.W = (
        np.array([[cv2.resize(plane, size[::-1]) for plane in row] for row in m.astype("f4")])
        for m in (bench.A, bench.W)
    )
    air, references = bench.run(snr=100)

    def digitised(B):
        return np.rint(10 * B + 1000).astype(np.uint16)

    return digitised(air), [replace(r, B=digitised(r.B)) for r in references]


def speed():
    data = counts(SIZE)
    H = np.random.default_rng(0).normal(size=(SIZE[0] * SIZE[1], 16, 16))
    H = H @ H.mT
    times = milliseconds(lambda: malus.ecm(*data, dark=1000), lambda: np.linalg.eigh(H), rounds=2)
    ours, eigh = np.divide(times, 1e3)
    yield "seconds at 388x516", ours
    yield "seconds for a batched 16x16 eigh", eigh
    yield "times faster than eigh", eigh / ours, ">", 5
    data = counts(LARGE)
    tracemalloc.start()
    start = time.perf_counter()
    malus.ecm(*data, dark=1000)
    large, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    yield "seconds at 2048x2448 (one run)", large
    yield (
        "its time a pixel, over 388x516's",
        large / ours / np.prod(np.divide(LARGE, SIZE)),
        "<",
        1.5,
    )
    yield "its peak memory, over the 16-bit input", peak / (4 * data[0].nbytes), "<", 3


if __name__ == "__main__":
    sys.exit(show(speed()) | show(accuracy()))
