"""`Augment.batch` on Mueller images, beside batched `grid_sample` and a matrix product."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch.nn.functional import affine_grid, grid_sample

import malus
from benchmarks.gpu.timing import time_call_ms

BATCHES = [(4, (128, 128)), (256, (128, 128)), (4, (1024, 1024)), (32, (388, 516))]
"""The sample count, and the height and width."""


def rotate_in_torch(images: torch.Tensor, degrees: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    """Return (N, 16, H, W) Mueller images rotated by an angle each, and the sampling grid."""
    sample_count, _, height, width = images.shape
    radians, aspect = np.radians(degrees), (height - 1) / (width - 1)
    cos, sin, cos2, sin2 = (f(k * radians) for k in (1, 2) for f in (np.cos, np.sin))
    zero, one = np.zeros(sample_count), np.ones(sample_count)
    affine = [cos, -sin * aspect, zero, sin / aspect, cos, zero]
    rotator = [one, *[zero] * 4, cos2, -sin2, zero, zero, sin2, cos2, *[zero] * 4, one]
    table = torch.from_numpy(np.array(affine + rotator, np.float32).T.copy())
    table = table.to(images.device, non_blocking=True)
    grid = affine_grid(table[:, :6].view(-1, 2, 3), images.shape, align_corners=True)
    t = table[:, 6:].view(-1, 4, 4)
    basis_change = (t[:, :, None, :, None] * t[:, None, :, None, :]).view(-1, 16, 16)
    moved = grid_sample(images, grid, align_corners=True)
    return (basis_change @ moved.flatten(2)).view(images.shape), grid


def augment_in_torch(
    images: torch.Tensor, labels: torch.Tensor, degrees: np.ndarray
) -> dict[str, torch.Tensor]:
    """Return the image, mask and labels that `Augment.batch` returns for these rotations."""
    rotated, grid = rotate_in_torch(images, degrees)
    valid = (grid.abs() <= 1).all(-1) & rotated.isfinite().all(1)
    identity = torch.eye(4, device=images.device).view(16, 1, 1)
    nearest = grid_sample(labels[:, None].float(), grid, "nearest", align_corners=True)[:, 0]
    image, classes = rotated.where(valid[:, None], identity), nearest.long().where(valid, -100)
    return {"image": image, "valid": valid, "labels": classes}


def measure_batch(sample_count: int, size: tuple[int, int], device: str) -> Iterator[tuple]:
    name = f"Augment.batch, {sample_count} of {size[0]}x{size[1]}"
    images = torch.rand(sample_count, 16, *size, device=device)
    labels = (4 * images[:, 0]).to(torch.uint8)
    augment = malus.Augment("mueller", rotate=1, flip_left_right=0, flip_up_down=0, seed=0)
    draw_angles = partial(np.random.default_rng(0).uniform, -45, 45, sample_count)

    call_ms = time_call_ms(lambda: augment.batch(images))
    peer_ms = time_call_ms(lambda: rotate_in_torch(images, draw_angles()))
    yield f"{name}: ms", call_ms
    yield f"{name}: x grid_sample and a product", peer_ms / call_ms, ">", 2
    call_ms = time_call_ms(lambda: augment.batch(images, labels))
    peer_ms = time_call_ms(lambda: augment_in_torch(images, labels, draw_angles()))
    yield f"{name}: with labels, ms", call_ms
    yield f"{name}: x torch with mask and labels", peer_ms / call_ms, ">", 2

    actual = augment.batch(images, labels)
    expected = augment_in_torch(images, labels, actual["angle"].cpu().numpy())
    errors = (
        (actual["image"] - expected["image"]).abs().amax(1)[actual["valid"] & expected["valid"]]
    )
    yield f"{name}: largest difference from torch", errors.max().item(), "<", 2e-3


def measure_rows() -> Iterator[tuple]:
    for sample_count, size in BATCHES:
        yield from measure_batch(sample_count, size, "cuda")
