"""`Augment` beside plain torch, for a sample with labels, on one thread as in a loader's worker."""

import math
import os
import sys
from functools import partial

import numpy as np

import malus
from benchmarks import inputs
from benchmarks.report import milliseconds, show
from malus.acquisition.simulated.scenes import fibrous_tissue
from malus.optics import elements

try:
    import torch
    from torch.nn.functional import affine_grid, grid_sample
except ImportError:
    torch = None


def peer(M, labels, angle):
    """The same image, mask and labels, except that it doesn't look for NaN."""
    (height, width), cos, sin = (
        labels.shape,
        *(f(math.radians(angle)) for f in (math.cos, math.sin)),
    )
    aspect = (height - 1) / (width - 1)
    affine = torch.tensor([[[cos, -sin * aspect, 0], [sin / aspect, cos, 0]]])
    grid = affine_grid(affine, [1, 1, height, width], align_corners=True)
    valid = (grid[0].abs() <= 1).all(-1)
    moved = grid_sample(M.view(1, 16, height, width), grid, align_corners=True).view(M.shape)
    t = torch.from_numpy(elements.rotator(angle)).float()
    turned = torch.einsum("iljk,jkyx->ilyx", torch.einsum("ij,lk->iljk", t, t), moved)
    near = grid_sample(labels[None, None].float(), grid, "nearest", align_corners=True)[0, 0]
    return turned.where(valid, torch.eye(4)[..., None, None]), valid, near.long().where(valid, -100)


def agreement(name, M, labels, ours):
    image, valid, classes = peer(M, labels, ours["angle"])
    difference = (image - ours["image"])[..., valid & ours["valid"]].abs().max()
    yield f"{name}: largest difference from torch", difference, "<", 1e-3
    differing = (classes != ours["labels"]).float().mean()
    yield f"{name}: share of labels that differ", differing, "<", 1e-3


def rows(size):
    name, M = "{}x{}".format(*size), fibrous_tissue(size).astype(np.float32)
    labels, random = (M[0, 0] * 4).astype(np.uint8), np.random.default_rng(0)
    batch = [np.stack([each] * 8) for each in (M, labels)]
    if torch:
        M, labels, *batch = map(torch.from_numpy, (M, labels, *batch))
    turning = {"rotate": 1, "flip_left_right": 0, "flip_up_down": 0, "seed": 0}
    turn = partial(malus.Augment("mueller", **turning), M, labels)
    turned, default, raw, *theirs = milliseconds(
        turn,
        partial(malus.Augment("mueller", seed=0).batch, *batch),
        partial(malus.Augment("raw", **turning), inputs.triple(size), labels),
        *[lambda: peer(M, labels, random.uniform(-45, 45))] * bool(torch),
    )
    yield f"{name}: a turn with Augment, ms", turned
    yield f"{name}: the default draws, in batches of 8, ms a sample", default / 8
    yield f"{name}: a turn of raw B with per-pixel A and W, ms", raw
    if torch:
        yield f"{name}: a turn with grid_sample and einsum, ms", *theirs
        yield f"{name}: times faster", theirs[0] / turned, ">", 1.5
        yield from agreement(name, M, labels, turn())


if __name__ == "__main__":
    os.environ["MALUS_THREADS"] = "1"
    if torch:
        torch.set_num_threads(1)
    else:
        print("torch is not installed, so Malus is timed alone, on NumPy arrays")
    sys.exit(show(row for size in ((128, 128), (388, 516)) for row in rows(size)))
