"""Fork-Net (Zeng et al., 2019): one trunk, and a head each for S0, DoLP and AoP."""

from abc import abstractmethod
from math import pi

import torch
from torch import Tensor, nn
from torch.nn import functional

from malus.learn.layers import (
    Network,
    cell_filter,
    convolution,
    inner,
    length,
    per_cell,
    stokes_maps,
)
from malus.learn.scenes import sampled
from malus.optics.mosaic import Layout
from malus.optics.stokes import analysed

_CONTRAST_FLOOR = (0.03 * pi / 2) ** 2
_HALF_OPEN = 0.002
"""The relative detail at which the heads have half their say."""


class _Fork(Network):
    patch, rate = 40, 1e-3

    def __init__(self, layout: Layout, inputs: int, angle_channels: int, last_gain: float) -> None:
        super().__init__(layout)
        self.trunk = nn.Sequential(
            convolution(inputs, 96, 5), nn.ReLU(), convolution(96, 48, 3), nn.ReLU()
        )
        self.branches = nn.ModuleList(
            nn.Sequential(convolution(48, 32, 3), nn.ReLU(), convolution(32, n, 5, last_gain))
            for n in (1, 1, angle_channels)
        )

    def heads(self, inputs: Tensor) -> list[Tensor]:
        shared = self.trunk(inputs.contiguous(memory_format=torch.channels_last))
        return [branch(shared).float().contiguous() for branch in self.branches]

    @abstractmethod
    def maps(self, mosaics: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """S0, DoLP and the angle."""

    @abstractmethod
    def compare_angles(self, angle: Tensor, s1: Tensor, s2: Tensor) -> tuple[Tensor, ...]:
        """The errors in radians, and the spreads of the predicted and the true angles."""

    def loss(self, mosaics: Tensor, truth: Tensor) -> Tensor:
        s0, dolp, angle = map(inner, self.maps(mosaics))
        true_s0, s1, s2 = stokes_maps(inner(truth))
        true_dolp = (length(s1, s2) / (true_s0 + 1e-8)).clamp(0, 1)
        errors, a, b = self.compare_angles(angle, s1, s2)
        contrast = (2 * a * b + _CONTRAST_FLOOR) / (a * a + b * b + _CONTRAST_FLOOR)
        each = 0.1 * (s0 - true_s0).abs() + (dolp - true_dolp).abs() + 0.05 * errors.abs()
        return each.mean() - 0.02 * contrast.log()


class PublishedForkNet(_Fork):
    """It can't tell which pixel is which, and folds angles modulo 90 degrees. For comparison."""

    reach = 6

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout, inputs=1, angle_channels=1, last_gain=1)

    def maps(self, mosaics: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        s0, dolp, angle = self.heads(mosaics)
        return s0, dolp, angle.atan() / 2 + pi / 4

    def compare_angles(self, angle: Tensor, s1: Tensor, s2: Tensor) -> tuple[Tensor, ...]:
        label = (s2 / (s1 + 1e-8)).atan() / 2 + pi / 4
        return angle - label, angle.std(), label.std()

    def forward(self, mosaics: Tensor) -> Tensor:
        s0, dolp, angle = self.maps(mosaics)
        twice, polarized = 2 * angle - pi / 2, s0 * dolp.abs()
        images = analysed(s0, polarized * twice.cos(), polarized * twice.sin())
        return functional.pixel_unshuffle(torch.cat(images, 1), 2)


class ForkNet(_Fork):
    """The same layers and loss, made fit to measure.

    The mosaic comes in as one channel for each analyser, which tells the phase, and relative to
    the local level. The angle is two channels, along the cosine and sine of twice the AoP. The
    heads correct bilinear's maps, and fall silent where the scene has no detail.
    """

    reach = 12

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout, inputs=6, angle_channels=2, last_gain=0.01)
        bilinear = cell_filter("bilinear", layout)
        places = sampled(torch.eye(4)[..., None, None].repeat(1, 1, 2, 2), layout)
        own = functional.pad(torch.diag_embed(places.reshape(4, 4)).reshape(16, 1, 2, 2), [2] * 4)
        filters = torch.cat([bilinear, cell_filter("difference", layout) - bilinear, own])
        self.register_buffer("filters", filters, persistent=False)
        self.register_buffer("places", places.reshape(1, 16, 1, 1), persistent=False)
        self.register_buffer("excess", torch.tensor([1.0, -1, 1, -1]).view(1, 4, 1, 1) / 2, False)

    def _parts(self, mosaics: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        plain, detail, own = per_cell(mosaics, self.filters).split(16, 1)
        phase = functional.pixel_shuffle(torch.ones_like(own) * self.places, 2)
        plain, detail, own = (functional.pixel_shuffle(x, 2) for x in (plain, detail, own))
        level, detail = (_around(x.abs().mean(1, keepdim=True)) for x in (plain, detail))
        level = level.clamp(min=1e-30)
        s0, s1, s2 = stokes_maps(plain)
        vector = torch.cat([s1, s2], 1) / torch.maximum(s0, 0.1 * level)
        changes = self.heads(torch.cat([4 * (own / level - phase), vector], 1))
        say = 0.2 * detail / (detail + _HALF_OPEN * level)
        dolp = length(*vector.split(1, 1)) + say * changes[1]
        return s0 + say * level * changes[0], dolp, vector + say * changes[2], plain

    def maps(self, mosaics: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self._parts(mosaics)[:3]

    def compare_angles(self, angle: Tensor, s1: Tensor, s2: Tensor) -> tuple[Tensor, ...]:
        (x, y), (u, v) = (_unit(*pair) for pair in (angle.split(1, 1), (s1, s2)))
        errors = torch.atan2(y * u - x * v, x * u + y * v + 1e-6) / 2
        return errors, *((a.var() + b.var() + 1e-8).sqrt() / 2 for a, b in ((x, y), (u, v)))

    def forward(self, mosaics: Tensor) -> Tensor:
        s0, dolp, angle, plain = self._parts(mosaics)
        x, y = _unit(*angle.split(1, 1))
        images = torch.cat(analysed(s0, s0 * dolp.abs() * x, s0 * dolp.abs() * y), 1)
        # What S0, S1 and S2 leave open: by how much the two crossed pairs' sums differ.
        images = images + self.excess * (self.excess * plain).sum(1, keepdim=True)
        return functional.pixel_unshuffle(images, 2)


def _around(image: Tensor) -> Tensor:
    return functional.avg_pool2d(image, 7, stride=1, padding=3)


def _unit(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return x / length(x, y), y / length(x, y)
