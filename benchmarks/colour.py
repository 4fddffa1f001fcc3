"""From a colour mosaic to S0, DoLP and AoP of each colour, beside polanalyser's colour chain."""

import sys
from functools import partial

import cv2
import numpy as np
import polanalyser

import malus
from benchmarks import inputs
from benchmarks.dofp import reusing, stokes_chain
from benchmarks.layouts import compare_layouts
from benchmarks.report import milliseconds, show
from malus.optics.mosaic import ANGLES, SONY

MAPS = ("s0", "dolp", "aop")
BORDER = np.s_[:, 8:-8, 8:-8]


def peer(mosaic):
    return stokes_chain(polanalyser.demosaicing(mosaic, polanalyser.COLOR_PolarRGB))


def in_our_form(maps):
    """From (H, W, BGR) and radians."""
    s0, dolp, aop = (np.moveaxis(values, -1, 0)[::-1] for values in maps)
    return s0, dolp.clip(0, 1), np.degrees(aop)


def scenes():
    """Each RGB test scene as a 16-bit RGGB mosaic, which spares the peer rounding, and its maps."""
    for folder in sorted((inputs.DATA / "scenes" / "test").glob("*")):
        four = np.array(
            [cv2.imread(str(folder / f"{a}.png"), cv2.IMREAD_UNCHANGED) for a in ANGLES]
        )
        if four.ndim == 4:
            four = four[..., :3].astype(np.uint16) * (257 if four.dtype == np.uint8 else 1)
            y, x = np.indices(four.shape[1:3])
            angle, bgr = np.array(SONY)[y % 2, x % 2] // 45, 2 - y // 2 % 2 - x // 2 % 2
            yield four[angle, y, x, bgr], in_our_form(stokes_chain(four.astype(float)))


def scores(found, truth):
    (s0, dolp, aop), true = ([np.nan_to_num(m[BORDER]) for m in maps] for maps in (found, truth))
    return (
        -10 * np.log10(np.mean(((s0 - true[0]) / (2 * 65535)) ** 2)),
        -10 * np.log10(np.mean((dolp - true[1]) ** 2)),
        np.abs((aop - true[2] + 90) % 180 - 90)[true[1] > 0.1].mean(),
    )


def quality():
    """Clipped pixels count as measured, since the peer and the truth take them so."""
    if not (pairs := list(scenes())):
        print(f"{inputs.DATA} has no RGB test scenes, so quality is not scored")
        return

    def ours(method, mosaic):
        return malus.demosaic(mosaic, MAPS, method, colour="RGGB", saturation=np.inf).values()

    methods = {"polanalyser": lambda mosaic: in_our_form(peer(mosaic))}
    methods |= {
        name: partial(ours, name) for name in ("ratio", "difference", "bicubic", "bilinear")
    }
    means = {}
    for name, method in methods.items():
        means[name] = np.mean([scores(method(mosaic), truth) for mosaic, truth in pairs], axis=0)
        labels = (f"{name}: {score}" for score in ("S0, dB", "DoLP, dB", "AoP error, degrees"))
        yield from zip(labels, means[name], strict=True)
    s0, dolp, aop = means["ratio"]
    yield "the default's S0, dB", s0, ">", 37.5
    yield "the default's DoLP, dB", dolp, ">", 30.3
    yield "the default's AoP error, degrees", aop, "<", means["polanalyser"][2]


def speed():
    frame = inputs.colour_mosaic()
    maps = {"outputs": MAPS, "colour": "RGGB"}
    for name, mosaic in (("8-bit", frame), ("16-bit", frame.astype(np.uint16) * 16)):
        compute = partial(malus.demosaic, mosaic, **maps)
        yield from compare_layouts(f"2448x2048, {name}", compute, partial(peer, mosaic), 30)
    yield "with rgb too, with out=, ms", *milliseconds(reusing(frame, colour="RGGB"))
    for method in ("difference", "bilinear", "bicubic", "superpixel"):
        yield f"{method} with out=, ms", *milliseconds(reusing(frame, method=method, **maps))


if __name__ == "__main__":
    np.seterr(all="ignore")
    sys.exit(show(quality()) | show(speed()))
