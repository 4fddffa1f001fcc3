"""Mueller maps beside muellerkit, and transforms beside OpenCV and NumPy."""

import sys
from functools import partial
from itertools import count

import cv2
import muellerkit
import numpy as np

import malus
from benchmarks import inputs
from benchmarks.layouts import time_layouts
from benchmarks.report import milliseconds, show
from malus.optics import elements

ANGLES = count(1, 37.3)


def peer_maps(M):
    factors = muellerkit.decompose_depolarizer_retarder_diattenuator(M)
    return muellerkit.extract_parameters(*factors)


def peer_rotation(M, warped, out):
    """At its fastest: into arrays that exist, with T M T^-1 as one 16x16 product."""
    angle, (height, width) = next(ANGLES), M.shape[2:]
    affine = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), angle, 1)
    for plane, target in zip(M.reshape(warped.shape), warped, strict=True):
        cv2.warpAffine(plane, affine, (width, height), dst=target)
    t = elements.rotator(angle).astype(np.float32)
    np.matmul(np.kron(t, t), warped.reshape(16, -1), out=out.reshape(16, -1))


def rotating(image, **keywords):
    out = malus.rotate(image, 1, **keywords)
    return lambda: malus.rotate(image, next(ANGLES), out=out, **keywords)


def rows(size):
    name, (B, A, W) = "{}x{}".format(*size), inputs.triple(size)
    calibration = malus.Calibration(A, W)
    M = calibration.measure(B, "mueller")["mueller"]
    last = np.ascontiguousarray(np.moveaxis(M, (0, 1), (2, 3)), float)
    theirs, ours = milliseconds(
        partial(peer_maps, last), partial(calibration.measure, B, inputs.MAPS), rounds=2
    )
    yield f"{name}: muellerkit, M to parameters, ms", theirs
    yield f"{name}: Malus, B to five maps, ms", ours
    yield f"{name}: times faster", theirs / ours, ">", 200
    for output in ("eigenvalues", "mueller_filtered"):
        yield f"{name}: {output}, ms", *milliseconds(partial(malus.decompose, M, output))

    stokes = malus.demosaic(inputs.mosaic()[: size[0], : size[1]], ("s0", "s1", "s2"))
    for label, compute in (
        ("B to M", partial(calibration.measure, B, "mueller")),
        ("B to five maps", partial(calibration.measure, B, inputs.MAPS)),
        ("rotation of M as a map", partial(malus.rotate, {"mueller": M}, 30)),
        ("rotation of DoFP maps", partial(malus.rotate, stokes, 30, outputs=("s0", "dolp", "aop"))),
    ):
        times, _ = time_layouts(compute, rounds=3, each_s=0.05)
        yield from ((f"{name}: {label}, {layout}, ms", ms) for layout, ms in times.items())
        spread = max(times.values()) / min(times.values())
        yield f"{name}: {label}, slowest over fastest layout", spread, "<", 1.5

    peer = partial(peer_rotation, M, np.empty((16, *size), np.float32), np.empty_like(M))
    [theirs] = milliseconds(peer)  # By itself, as BLAS's threads go on spinning after it.
    ours, new, raw = milliseconds(
        rotating(M), lambda: malus.rotate(M, next(ANGLES)), rotating((B, A, W))
    )
    yield f"{name}: rotation with OpenCV and NumPy, ms", theirs
    yield f"{name}: rotation with out=, ms", ours
    yield f"{name}: rotation allocating, ms", new
    yield f"{name}: times faster with out=", theirs / ours, ">", 3
    yield f"{name}: a raw triple, over the time for M", raw / ours, "<", 3.5
    yield f"{name}: bicubic rotation, ms", *milliseconds(rotating(M, interpolation="bicubic"))
    copy, *flips = milliseconds(
        M.copy, *(partial(malus.flip, M, way) for way in ("left-right", "up-down"))
    )
    yield f"{name}: the slower flip, over the time for a copy", max(flips) / copy, "<", 2


if __name__ == "__main__":
    sys.exit(show(row for size in ((388, 516), (1024, 1224)) for row in rows(size)))
