"""The `learned` network, which works on cells and corrects the `difference` method.

The correction is a sum of linear filters, whose weights the network chooses for each cell. Each
filter weighs the four analysers equally, so it can't see polarization that is uniform, and so can't
distort it. The choice rests on ratios alone, so the result scales with the exposure.
"""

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
from malus.optics.mosaic import Layout

_WIDTH, _WIDE, _BLOCKS, _FILTERS, _SIDE = 16, 64, 3, 32, 8
_FAINT = 0.01
"""Detail below this share of the level is not amplified further."""
_POLARIZATION_GAIN, _OUTPUT_GAIN = 3, 0.3


class Learned(Network):
    reach, patch, rate = _SIDE // 2 + 2 + 2 * _BLOCKS, 64, 4e-3

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self.register_buffer("difference", cell_filter("difference", layout), persistent=False)
        analysers = cell_filter("bilinear", layout).unflatten(0, (4, 4)).mean(1)
        self.register_buffer("analysers", analysers, persistent=False)
        self.detail = nn.Parameter(torch.randn(_WIDTH, 1, _SIDE, _SIDE) / _SIDE)
        self.context = convolution(5, _WIDTH, 1, 0.3)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                convolution(_WIDTH, _WIDE, 3), nn.ReLU(), convolution(_WIDE, _WIDTH, 1, 0.3)
            )
            for _ in range(_BLOCKS)
        )
        self.choice = convolution(_WIDTH, _FILTERS, 1, 0.5)
        self.filters = nn.Parameter(torch.randn(_FILTERS, 1, _SIDE, _SIDE) / _SIDE)
        self.last = convolution(_FILTERS, 16, 1, 0.1, bias=False)

    def forward(self, mosaics: Tensor) -> Tensor:
        features = self._ratios(mosaics).contiguous(memory_format=torch.channels_last)
        if not self.training:
            # ONNX Runtime fuses the sums below into convolutions only if this is one's result too.
            features = functional.conv2d(
                features, features.new_ones(_WIDTH, 1, 1, 1), groups=_WIDTH
            )
        for block in self.blocks:
            features = features + block(features)
        chosen = self.choice(features) * per_cell(mosaics, _blind(self.filters))
        change = functional.conv2d(chosen, _OUTPUT_GAIN * self.last.weight)
        return per_cell(mosaics, self.difference) + change

    def _ratios(self, mosaics: Tensor) -> Tensor:
        """The detail's shape, its contrast, and the polarization around it. All are bounded."""
        detail = per_cell(mosaics, _blind(self.detail))
        local = torch.cat([_mean_square(detail), per_cell(mosaics, self.analysers)], 1)
        energy, four = functional.avg_pool2d(local, 3, stride=1, padding=1).split([1, 4], 1)
        level = (_mean_square(four) + energy).clamp(min=1e-30)
        scale, level = (energy + _FAINT**2 * level).sqrt(), level.sqrt()
        polarization = (four - _mean(four)) * (_POLARIZATION_GAIN / level)
        return detail / scale + self.context(torch.cat([polarization, _FAINT * level / scale], 1))

    def loss(self, mosaics: Tensor, truth: Tensor) -> Tensor:
        """Logarithms of each patch's squared errors, as scores are in decibels."""
        images, truth = inner(self.images(mosaics)), inner(truth)

        def maps(four: Tensor) -> list[Tensor]:
            s0, s1, s2 = stokes_maps(four)
            q, u = (s / (s0.abs() + 0.01) for s in (s1, s2))
            return [s0, length(q, u), q, u]

        def mean_square(errors: Tensor) -> Tensor:
            return errors.square().mean((1, 2, 3))

        s0, dolp, q, u = (
            mean_square(a - b) for a, b in zip(maps(images), maps(truth), strict=True)
        )
        terms = (
            (s0 + 0.1 * mean_square(images - truth) + 0.003**2).log()
            + 0.5 * (dolp + 0.008**2).log()
            + 0.35 * (q + u + 0.012**2).log()
        )
        return terms.mean()


def _blind(filters: Tensor) -> Tensor:
    """With each analyser's weights summing to zero."""
    by_analyser = filters.reshape(-1, _SIDE // 2, 2, _SIDE // 2, 2)
    return (by_analyser - by_analyser.mean((1, 3), keepdim=True)).reshape(filters.shape)


def _mean_square(channels: Tensor) -> Tensor:
    return _mean(channels * channels)


def _mean(channels: Tensor) -> Tensor:
    """As a product, since ONNX Runtime is slow to reduce any axis but the last."""
    weights = channels.new_full((1, channels.shape[1]), 1 / channels.shape[1])
    with torch.autocast(channels.device.type, enabled=False):
        return (weights @ channels.flatten(2)).unflatten(2, channels.shape[2:])
