"""What the networks share: the fixed filters as convolutions, and Stokes maps of tensors."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from malus.learn.scenes import CHANNELS
from malus.optics.mosaic import Layout
from malus.optics.stokes import stokes
from malus.processing.dofp import demosaic


class Network(nn.Module, ABC):  # type: ignore[misc]
    """From mosaics (N, 1, H, W), with H and W even, to their four images, cell by cell.

    The result is (N, 16, H / 2, W / 2), which `pixel_shuffle` turns into (N, 4, H, W).
    """

    reach: int
    """How many pixels from a result its inputs can lie. Nearer the edge, it is not valid."""
    patch: int
    rate: float

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout = layout

    @abstractmethod
    def loss(self, mosaics: Tensor, truth: Tensor) -> Tensor: ...

    def images(self, mosaics: Tensor) -> Tensor:
        return functional.pixel_shuffle(self(mosaics), 2)


def cell_filter(method: str, layout: Layout) -> Tensor:
    """A method as (16, 1, 6, 6) weights, from around a cell to its 4x2x2 values."""
    weights = np.zeros((4, 2, 2, 6, 6), np.float32)
    for row, column in np.ndindex(6, 6):
        impulse = np.zeros((16, 16), np.float32)
        impulse[6 + row, 6 + column] = 1
        images = demosaic(impulse, CHANNELS, method, layout=layout, colour="mono")
        weights[..., row, column] = [images[name][8:10, 8:10] for name in CHANNELS]
    return torch.from_numpy(weights.reshape(16, 1, 6, 6))


def per_cell(mosaics: Tensor, weights: Tensor) -> Tensor:
    """In float32 always: a mosaic's detail is a small difference between large values."""
    with torch.autocast(mosaics.device.type, enabled=False):
        return functional.conv2d(mosaics, weights, stride=2, padding=weights.shape[-1] // 2 - 1)


def convolution(
    inputs: int, outputs: int, size: int, gain: float = 1, bias: bool = True
) -> nn.Conv2d:
    """With same padding, and He's initialisation times `gain`."""
    layer = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=bias)
    nn.init.normal_(layer.weight, std=gain * (2 / (inputs * size * size)) ** 0.5)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def stokes_maps(images: Tensor) -> list[Tensor]:
    return stokes(images.split(1, 1))


def length(x: Tensor, y: Tensor) -> Tensor:
    """Never quite 0. Adding the floor won't do: the exporter drops so small a term."""
    return (x * x + y * y).clamp(min=1e-14).sqrt()


def inner(maps: Tensor, edge: int = 6) -> Tensor:
    """Without the edge of a patch, where padding spoils the result."""
    return maps[..., edge:-edge, edge:-edge]
