"""Colour DoFP in float64, by masks and whole-image convolutions."""

import numpy as np
from scipy import ndimage

from malus.optics.colour_filters import RATIO_WEIGHTS
from tests.support.oracle import SONY

ANGLES = (0, 45, 90, 135)
_PAD = 12

_TENT = np.array([1, 2, 3, 4, 3, 2, 1]) / 4
_CATMULL_ROM = np.array([-3, -8, -9, 0, 29, 72, 111, 128, 111, 72, 29, 0, -9, -8, -3]) / 128
_BLUR = np.array([0, 0, 1, 2, 2, 2, 1, 0, 0]) / 8
_SHARPEN = np.outer([-1, 0, 0, 0, 2, 0, 0, 0, -1], [2, 0, -3, 3, 8, 3, -3, 0, 2]) / 128
_GUIDE = np.outer(_BLUR, _BLUR) + _SHARPEN + _SHARPEN.T


def filters(shape, order="RGGB", layout=SONY):
    """Each pixel's colour and analyser, as indices."""
    y, x = np.indices(shape)
    colours = np.array(["RGB".index(letter) for letter in order])[y // 2 % 2 * 2 + x // 2 % 2]
    return colours, np.array(layout)[y % 2, x % 2] // 45


def sample(channels, order="RGGB", layout=SONY):
    """The mosaic of (4 angles, 3 colours, H, W)."""
    colours, angles = filters(channels.shape[2:], order, layout)
    return channels[angles, colours, *np.indices(colours.shape)]


def _continued(image):
    for _ in range(_PAD // 4):
        image = np.vstack([image[:4], image, image[-4:]])
        image = np.hstack([image[:, :4], image, image[:, -4:]])
    return image


def _interpolate_ratio(image, order, layout):
    def correlate(values, column, row):
        return ndimage.correlate(values, np.outer(column, row))

    def interpolate(values, mask):
        return correlate(values * mask, _TENT, _TENT)

    w, root = RATIO_WEIGHTS, np.sqrt(np.abs(image))
    change, pairs = [-1, 0, 0, 0, 2, 0, 0, 0, -1], [abs(np.arange(-4, 5)) == d for d in range(5)]
    along_x = np.array([correlate(root, pair, change) for pair in pairs])
    along_y = np.array([correlate(root, change, pair) for pair in pairs])
    cross = np.outer(pairs[0], pairs[0] + pairs[2]) + np.outer(pairs[2], pairs[0]) * 1.0
    slope = np.array([[-1, 0, 0, 0, 1]])
    energy_x, energy_y = (
        ndimage.correlate(np.abs(ndimage.correlate(root, k)), cross) for k in (slope, slope.T)
    )
    vertical = (energy_x + 1e-300) / (energy_x + energy_y + 2e-300)  # The share of such an edge.
    blur, details = correlate(root, _BLUR, _BLUR), along_x + along_y
    oriented = np.tensordot([w.oriented_0, w.oriented_1], (along_x - along_y)[:2], 1)
    root_guide = (blur + np.tensordot(w[:5], details, 1) + (2 * vertical - 1) * oriented).clip(0)
    level = (0.8 * blur + 0.2 * root_guide) ** 2
    residual = (image - root_guide**2) / np.where(level == 0, 1, level)

    colours, angles = filters(image.shape, order, layout)
    y, x = np.indices(image.shape)
    cells = y // 2 % 2 * 2 + x // 2 % 2
    found = np.array(
        [[interpolate(residual, (cells == k) & (angles == a)) for a in range(4)] for k in range(4)]
    )
    green = found[[k for k in range(4) if order[k] == "G"]].mean(0)
    # What each cell sees above the mean green: in itself, or in the greens along the edge.
    aliased = np.array([
        found[k] - green if order[k] == "G"
        else vertical * found[k ^ 2] + (1 - vertical) * found[k ^ 1] - green
        for k in range(4)
    ])  # fmt: skip
    own = aliased[cells, angles, y, x]
    result = []
    for index, colour in enumerate("RGB"):
        k, mask = order.index(colour), colours == index
        if colour == "G":
            ratio, weights = green + own, (w.green_detail_1, w.green_own / 2, w.green_all)
        else:
            ratio = found[k] + (own - aliased[k]) / 2
            weights = w.red_blue_detail_1, w.red_blue_own, w.red_blue_all
        terms = details[1], interpolate(details[0], mask), interpolate(details[0], 1)
        other = (blur + np.tensordot(weights, terms, 1)).clip(0)
        result.append(np.where(mask, root_guide, other) ** 2 + level * ratio)
    return np.stack(result, 1)[..., _PAD:-_PAD, _PAD:-_PAD]


def channels(mosaic, method="ratio", order="RGGB", layout=SONY):
    """(4 angles, 3 colours, H, W)."""
    image = mosaic.astype(float) if method == "superpixel" else _continued(mosaic.astype(float))
    if method == "ratio":
        return _interpolate_ratio(image, order, layout)
    colours, angles = filters(image.shape, order, layout)
    guide = ndimage.correlate(image, _GUIDE) if method == "difference" else 0
    taps = _CATMULL_ROM if method == "bicubic" else _TENT
    height, width = (n // 4 for n in image.shape)

    def one(mask, samples):
        if method == "superpixel":
            blocks = (image * mask)[: 4 * height, : 4 * width].reshape(height, 4, width, 4)
            return blocks.sum((1, 3)) / samples
        spread = ndimage.correlate((image - guide) * mask, np.outer(taps, taps)) / samples
        return (guide + spread)[_PAD:-_PAD, _PAD:-_PAD]

    return np.array(
        [[one((colours == c) & (angles == a), 1 + c % 2) for c in range(3)] for a in range(4)]
    )


def maps(four):
    i0, i45, i90, i135 = four
    s0, s1, s2 = four.sum(0) / 2, i0 - i90, i45 - i135
    found = dict(zip(("i0", "i45", "i90", "i135"), four, strict=True))
    with np.errstate(all="ignore"):
        dolp = np.where(s0 > 0, np.hypot(s1, s2) / s0, np.nan).clip(0, 1)
    aop = np.degrees(np.arctan2(s2, s1)) / 2 % 180
    return found | {"s0": s0, "s1": s1, "s2": s2, "dolp": dolp, "aop": aop}


def srgb(share):
    share = np.clip(share, 0, 1)
    return np.where(share <= 0.0031308, 12.92 * share, 1.055 * share ** (1 / 2.4) - 0.055)


def uniform(shape, s0, dolp, aop):
    """The channels of a scene with these three values each."""
    twice = np.radians(2 * (np.array(ANGLES)[:, None] - aop))
    four = np.multiply(s0, 1 + np.multiply(dolp, np.cos(twice))) / 2
    return np.broadcast_to(four[..., None, None], (4, 3, *shape))
