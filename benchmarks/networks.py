"""`learned` beside `forknet`, and beside EARI if `pip install eari-demosaic` has been run."""

import sys
from functools import partial

import numpy as np

import malus
from benchmarks import inputs
from benchmarks.dofp import stokes_chain
from benchmarks.report import milliseconds, show
from malus.learn.evaluation import evaluate
from malus.learn.scenes import find_scenes

try:
    from pyeari import MEARI
except ImportError:
    MEARI = None


BICUBIC, EARI = (44.20, 33.18, 6.58), (46.69, 35.62, 5.08)
"""On the test scenes: S0 and DoLP in dB, and the AoP error in degrees."""


def quality():
    if not (folder := inputs.DATA / "scenes" / "test").is_dir():
        print(f"{inputs.DATA} has no test scenes, so quality is not scored")
        return
    found = evaluate(find_scenes(folder), {m: m for m in ("learned", "forknet")}, lambda: None)
    for method, peer, base, margins in (
        ("learned", "EARI", EARI, (2, 1)),
        ("forknet", "bicubic", BICUBIC, (0, 0)),
    ):
        s0, dolp, aop = np.subtract(found[method].scores, base)
        yield f"{method}: gain over {peer} in S0, dB", s0, ">", margins[0]
        yield f"{method}: gain over {peer} in DoLP, dB", dolp, ">", margins[1]
        yield f"{method}: change of the AoP error, degrees", aop, "<", 0


def speed():
    frame = inputs.mosaic()
    if MEARI is None:
        print("eari-demosaic is not installed, so EARI is not timed")
    for mosaic, rounds in ((frame[:512, :512].copy(), 9), (frame, 3)):
        name = "{1}x{0}".format(*mosaic.shape)
        works = {m: partial(malus.demosaic, mosaic, method=m) for m in ("learned", "forknet")}
        if MEARI is not None:
            works["EARI"] = lambda mosaic=mosaic: stokes_chain(MEARI(mosaic))
        times = dict(zip(works, milliseconds(*works.values(), rounds=rounds), strict=True))
        yield from ((f"{name}: {method}, ms", ms) for method, ms in times.items())
        ours = times.pop("learned")
        for method, ms in times.items():
            yield f"{name}: times faster than {method}", ms / ours, ">" * (method == "forknet"), 10


if __name__ == "__main__":
    np.seterr(all="ignore")
    sys.exit(show(quality()) | show(speed()))
