"""Fit the weights of the colour method `ratio`: python scripts/fit_colour_ratio.py TRAIN_DIRECTORY

TRAIN_DIRECTORY holds one directory per scene, with RGB images 0.png, 45.png, 90.png and 135.png.
The fit maximises the mean over crops of a weighted sum of the PSNR of S0 and DoLP, and prints
`malus.optics.colour_filters.RATIO_WEIGHTS`. It runs the kernel that `demosaic` runs.

The public scenes are soft, pale and well registered. Each crop therefore gets what real frames
have: a finer scale, saturated regions with sharp outlines, chromatic aberration and shot noise.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from imagecodecs import imread
from numpy.typing import NDArray
from scipy import ndimage

from malus.kernels.launch import launch
from malus.kernels.program import Array
from malus.kernels.values import Value
from malus.optics.colour_filters import RatioWeights, interpolate_ratio
from malus.optics.mosaic import ANGLES, SONY, in_angle_order

CROP_SIZE = 128
BORDER = 8
BINNINGS = (1, 2, 3)
CROPS_PER_BINNING = 2
MAX_DEFOCUS_PX, SHIFT_SIGMA_PX = 0.8, 0.6
"""Of red and blue against green."""
MAX_NOISE = 0.03
"""At full scale: the shot noise of about 1,000 electrons."""
SCORE_WEIGHTS = (1, 2)
"""Of the PSNR of S0 and of DoLP."""
ITERATION_COUNT, DERIVATIVE_STEP, MAX_SLOPE = 7, 1e-3, 5.0

Image = NDArray[np.floating[Any]]


class Example(NamedTuple):
    mosaic: Image
    truth: Image
    """S0 and DoLP, as from `compute_scored_maps`."""


def read_scenes(directory: Path) -> Iterator[Image]:
    """Yield each RGB scene as (4 angles, 3 colours, H, W), from 0 to 1."""
    for scene in sorted(path for path in directory.iterdir() if path.is_dir()):
        images = np.array([imread((scene / f"{angle}.png").read_bytes()) for angle in ANGLES])
        if images.ndim == 4:
            yield np.moveaxis(images[..., :3], -1, 1) / np.iinfo(images.dtype).max


def bin_pixels(images: Image, factor: int) -> Image:
    height, width = (side // factor for side in images.shape[-2:])
    whole = images[..., : height * factor, : width * factor]
    return whole.reshape(*images.shape[:-2], height, factor, width, factor).mean((-3, -1))


def augment_crop(scene: Image, random: np.random.Generator) -> Image:
    top, left = (random.integers(side - CROP_SIZE + 1) for side in scene.shape[-2:])
    crop = scene[:, random.permutation(3), top : top + CROP_SIZE, left : left + CROP_SIZE]
    for _ in range(random.integers(3)):
        noise = random.normal(size=(2 * CROP_SIZE, 2 * CROP_SIZE))
        field = ndimage.gaussian_filter(noise, random.uniform(16, 40))
        region = (field > np.quantile(field, 0.65)).astype(float)
        coverage = bin_pixels(ndimage.gaussian_filter(region, random.uniform(0.5, 2)), 2)
        tint = random.uniform(0.1, 1, (3, 1, 1))
        crop = crop * (1 + coverage * (tint / tint.max() - 1))
    for colour in (0, 2):
        shift, sigma = random.normal(0, SHIFT_SIGMA_PX, 2), random.uniform(0, MAX_DEFOCUS_PX)
        shifted = ndimage.shift(crop[:, colour], (0, *shift), mode="mirror")
        crop[:, colour] = ndimage.gaussian_filter(shifted, (0, sigma, sigma))
    return random.normal(crop, random.uniform(0, MAX_NOISE) * np.sqrt(crop.clip(0) + 0.05)).clip(0)


def compute_scored_maps(channels: Image) -> Image:
    """Return S0 / 2 and DoLP, as (2, pixel count), from (4 angles, 3 colours, H, W)."""
    i0, i45, i90, i135 = channels[..., BORDER:-BORDER, BORDER:-BORDER].astype(float)
    s0 = (i0 + i45 + i90 + i135) / 2
    dolp = np.hypot(i0 - i90, i45 - i135) / np.where(s0 > 0, s0, np.inf)
    return np.array([s0 / 2, dolp.clip(0, 1)]).reshape(2, -1)


def build_examples(directory: Path) -> list[Example]:
    random, examples = np.random.default_rng(0), []
    y, x = np.indices((CROP_SIZE, CROP_SIZE))
    angle, colour = np.array(SONY)[y % 2, x % 2] // 45, y // 2 % 2 + x // 2 % 2
    for scene in read_scenes(directory):
        for binned in (bin_pixels(scene, factor) for factor in BINNINGS):
            for _ in range(CROPS_PER_BINNING * (min(binned.shape[-2:]) >= CROP_SIZE)):
                crop = augment_crop(binned, random)
                mosaic = crop[angle, colour, y, x].astype(np.float32)
                examples.append(Example(mosaic, compute_scored_maps(crop)))
    return examples


def trace_channels(mosaic: Array, **weights: Value) -> dict[str, Any]:
    cells = interpolate_ratio(mosaic.here(), "RGGB", RatioWeights(**weights))
    return {"channels": np.array([in_angle_order(cell, SONY) for cell in cells]).T}


def compute_errors(example: Example, weights: Image) -> Image:
    channels = np.empty((4, 3, *example.mosaic.shape), np.float32)
    inputs = dict(zip(RatioWeights._fields, weights.tolist(), strict=True))
    launch(trace_channels, (), {"mosaic": example.mosaic, **inputs}, {"channels": channels})
    return compute_scored_maps(channels) - example.truth


def fit_weights(examples: list[Example]) -> RatioWeights:
    """Minimise the sum of the logarithms of the squared errors by Gauss-Newton steps."""
    count = len(RatioWeights._fields)
    weights = np.zeros(count)
    for iteration in range(ITERATION_COUNT):
        normal_matrix, gradient, psnr = np.zeros((count, count)), np.zeros(count), []
        for example in examples:
            errors = compute_errors(example, weights)
            moved = [compute_errors(example, weights + s) for s in DERIVATIVE_STEP * np.eye(count)]
            jacobians = (np.stack(moved, axis=1) - errors[:, None]) / DERIVATIVE_STEP
            # Where S0 crosses 0, DoLP jumps, and its slope would stall the iteration.
            jacobians = jacobians.clip(-MAX_SLOPE, MAX_SLOPE)
            for share, error, jacobian in zip(SCORE_WEIGHTS, errors, jacobians, strict=True):
                normal_matrix += jacobian @ jacobian.T * (share / (error @ error))
                gradient += jacobian @ error * (share / (error @ error))
            psnr.append(-10 * np.log10(np.mean(errors**2, axis=1)))
        print("iteration {}: S0 {:.2f} dB, DoLP {:.2f} dB".format(iteration, *np.mean(psnr, 0)))
        weights -= np.linalg.solve(normal_matrix, gradient)
    return RatioWeights(*weights.round(4).tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train_directory", type=Path)
    directory = parser.parse_args().train_directory
    if not directory.is_dir() or not (examples := build_examples(directory)):
        parser.error(f"{directory} has no RGB scene of at least {CROP_SIZE}x{CROP_SIZE} pixels")
    print(fit_weights(examples))


if __name__ == "__main__":
    main()
