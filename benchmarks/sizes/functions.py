"""The array functions. Each row gives the time of Malus and of what stands beside it."""

from functools import partial

import cv2
import numpy as np

import malus
from benchmarks import colour, dofp, inputs, mueller
from benchmarks.report import milliseconds
from benchmarks.sizes.data import DARK, Data, NotApplicableError

TITLE = "ms a call, with `out=` unless it says allocating"
_SLOW_PIXELS = 388 * 516
"""The most that forknet and muellerkit are given. Beyond that they take seconds."""
_STOKES = ("s0", "s1", "s2")


def _timed(*works):
    return milliseconds(*works, rounds=2, each_s=0.02, enough_s=0.1)


def _arrays(given):
    if isinstance(given, dict | tuple):
        parts = given.values() if isinstance(given, dict) else given
        return [array for part in parts for array in _arrays(part)]
    return [given] if isinstance(given, np.ndarray) else []


def _beside_copy(work, *read):
    """Beside a copy that reads and writes as many bytes in all, between arrays that exist."""
    nbytes = sum(array.nbytes for array in _arrays((work(), *read))) // 2
    return _timed(work, partial(np.copyto, np.ones(nbytes, "u1"), np.ones(nbytes, "u1")))


def _reusing(function, image, *arguments, also=(), **keywords):
    work = partial(function, image, *arguments, **keywords)
    return _beside_copy(partial(work, out=work()), image, also)


def _small(data):
    if np.prod(data.size) > _SLOW_PIXELS:
        raise NotApplicableError
    return data


def _whole(mosaic, side):
    """The peer needs whole cells."""
    return mosaic[: len(mosaic) // side * side, : mosaic.shape[1] // side * side]


def _demosaic(name="mosaic", **keywords):
    return lambda d: _reusing(malus.demosaic, getattr(d, name), **keywords)


def _mono(d: Data):
    return _timed(partial(malus.demosaic, d.mosaic), partial(dofp.peer, _whole(d.mosaic, 2)))


def _colour(d: Data):
    ours = partial(malus.demosaic, d.colour, colour.MAPS, colour="RGGB")
    return _timed(ours, partial(colour.peer, _whole(d.colour, 4)))


def _with_sensor(d: Data):
    return _reusing(malus.demosaic, d.words, sensor=d.sensor, also=np.empty((5, *d.size), "i2"))


def _measure(d: Data, **keywords):
    B, *matrices = d.triple
    return _reusing(d.calibration.measure, B, inputs.MAPS, also=tuple(matrices), **keywords)


def _decompose(d: Data):
    last = np.ascontiguousarray(np.moveaxis(_small(d).mueller, (0, 1), (2, 3)), float)
    return _timed(partial(malus.decompose, d.mueller), partial(mueller.peer_maps, last))


def _rotate(d: Data):
    M = d.mueller
    peer = partial(mueller.peer_rotation, M, np.empty((16, *d.size), "f4"), np.empty_like(M))
    return _timed(partial(malus.rotate, M, 30, out=np.empty_like(M))) + _timed(peer)


def _average(frame, binning=1):
    averager = malus.Averager(binning)

    def work():
        averager.add(frame)
        return averager.mean, averager.clipped

    return _beside_copy(work, frame, work())


def _angles(function, *arguments):
    return lambda d: _beside_copy(partial(function, d.maps["aop"], *arguments), d.maps["aop"])


def _augment(d: Data):
    augment = malus.Augment("mueller", rotate=1, seed=0)
    labels = (d.mueller[0, 0] > d.mueller[0, 0].mean()).astype(np.uint8)
    return _beside_copy(partial(augment, d.mueller, labels), d.mueller, labels)


def _ecm(d: Data):
    B = d.references
    samples = [malus.Polarizer(B[f"polarizer_{angle}"], angle) for angle in (0, 90)]
    samples.append(malus.Retarder(B["retarder_30"], 30, 90))
    H = np.random.default_rng(0).normal(size=(2000, 16, 16))
    ours, some = _timed(
        partial(malus.ecm, B["air"], samples, dark=DARK), partial(np.linalg.eigh, H @ H.mT)
    )
    return ours, some * np.prod(d.size) / len(H)


def _calibration(d: Data):
    _, A, W = d.triple
    some = np.moveaxis(A.reshape(4, 4, -1)[..., :2000], 2, 0).astype(float)
    ours, theirs = _timed(partial(malus.Calibration, A, W), partial(np.linalg.inv, some))
    return ours, theirs * 2 * np.prod(d.size) / len(some)


def _read(d: Data):
    recording = malus.open_recording(d.file("recording.h5"))
    return _beside_copy(lambda: recording[1].maps(), d.mosaic)


def _blur(d: Data):
    aop = d.maps["aop"]

    def peer():
        cos, sin = (cv2.blur(f(aop * (np.pi / 90)), (5, 5)) for f in (np.cos, np.sin))
        return np.sqrt(-np.log((cos * cos + sin * sin).clip(1e-12, 1))) * (90 / np.pi)

    return _timed(partial(malus.angle_spread, aop), peer)


ROWS = [
    ("demosaic, allocating", "polanalyser", _mono),
    *(
        (f"demosaic, {method}", "copy", _demosaic(method=method))
        for method in ("ratio", "difference", "bilinear", "bicubic", "superpixel", "learned")
    ),
    ("demosaic, forknet", "copy", lambda d: _demosaic(method="forknet")(_small(d))),
    ("demosaic, Mono12p", "copy", _demosaic("packed", packing="12p")),
    ("demosaic, sensor calibration", "copy", _with_sensor),
    ("demosaic, column-major", "copy", lambda d: _reusing(malus.demosaic, d.mosaic.T.copy().T)),
    ("colour, allocating", "polanalyser", _colour),
    ("colour, with rgb", "copy", _demosaic("colour", colour="RGGB")),
    ("Calibration(A, W)", "`inv`, scaled", _calibration),
    ("measure, five maps", "copy", _measure),
    ("measure, binning 2", "copy", partial(_measure, binning=2)),
    ("decompose, allocating", "muellerkit", _decompose),
    ("decompose", "copy", lambda d: _reusing(malus.decompose, d.mueller)),
    ("rotate M", "OpenCV", _rotate),
    ("rotate M, quarter turn", "copy", lambda d: _reusing(malus.rotate, d.mueller, 90)),
    (
        "rotate DoFP maps",
        "copy",
        lambda d: _reusing(malus.rotate, {n: d.maps[n] for n in _STOKES}, 30, outputs=colour.MAPS),
    ),
    ("flip M", "copy", lambda d: _reusing(malus.flip, d.mueller, "left-right")),
    ("average a mosaic", "copy", lambda d: _average(d.mosaic)),
    ("average B", "copy", lambda d: _average(d.triple[0])),
    ("average B, binning 4", "copy", lambda d: _average(d.triple[0], 4)),
    ("angle_difference", "copy", _angles(malus.angle_difference, np.float32(30))),
    ("angle_mean", "copy", _angles(malus.angle_mean)),
    ("angle_spread", "float32 OpenCV", _blur),
    ("augment M and labels, allocating", "copy", _augment),
    ("ecm", "`eigh`, scaled", _ecm),
    ("a recorded frame's maps, allocating", "copy", _read),
]
