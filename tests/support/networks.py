"""Models for the `backend` fixture, and small scenes to train and score on."""

from importlib.util import find_spec

import cv2
import numpy as np
import pytest
from scipy import ndimage

from malus.processing import models
from tests.support import oracle

needs_runtime = pytest.mark.skipif(not find_spec("onnxruntime"), reason="needs the extra learned")


@pytest.fixture
def runtime(backend):
    """`backend`, with models that hold no device memory of another back end."""
    yield backend
    models._loaded.cache_clear()


def scene(seed, shape=(96, 112)):
    """By angle, the images of softened blocks that differ in brightness and polarization."""
    random = np.random.default_rng(seed)
    down, across = np.indices(shape)
    block = (down + 0.3 * across) // 13 % 8, (across - 0.2 * down) // 17 % 8
    s0, dolp, aop = (
        random.uniform(*span, (8, 8))[tuple(np.array(block, int))]
        for span in ((0.2, 1), (0.1, 0.4), (0, 180))
    )
    images = oracle.malus_law(s0, dolp, aop)
    return {angle: ndimage.gaussian_filter(image, 0.7) for angle, image in images.items()}


def write_scenes(folder, count=3):
    for seed in range(count):
        (path := folder / f"scene{seed}").mkdir(parents=True)
        for angle, image in scene(seed).items():
            cv2.imwrite(str(path / f"{angle}.png"), (image * 65535).astype(np.uint16))
    return folder


def scores(maps, images):
    """PSNR of S0 and DoLP and the mean AoP error, written apart from the product's."""
    i0, i45, i90, i135 = (images[angle].astype(float) for angle in (0, 45, 90, 135))
    s0, z = (i0 + i45 + i90 + i135) / 2, (i0 - i90) + 1j * (i45 - i135)
    dolp, inside = np.minimum(abs(z) / np.maximum(s0, 1e-30), 1), np.s_[8:-8, 8:-8]
    found = {name: np.nan_to_num(values) for name, values in maps.items()}
    turned = oracle.wrapped(found["aop"] - np.angle(z, deg=True) / 2)
    return (
        20 * np.log10(2 / np.sqrt(np.mean((found["s0"] - s0)[inside] ** 2))),
        20 * np.log10(1 / np.sqrt(np.mean((found["dolp"] - dolp)[inside] ** 2))),
        abs(turned)[inside][dolp[inside] > 0.1].mean(),
    )
