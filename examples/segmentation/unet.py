"""A small U-Net from Mueller images to a score for each class."""

import torch
from tissue import CLASSES
from torch import nn


def normalized(M: torch.Tensor) -> torch.Tensor:
    """(N, 4, 4, H, W) as 16 channels that don't depend on the brightness."""
    return (M / M[:, :1, :1]).flatten(1, 2)


def _block(inputs: int, outputs: int) -> nn.Sequential:
    layers = []
    for n in (inputs, outputs):
        layers += [nn.Conv2d(n, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)]
        layers += [nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList([_block(16, 16), _block(16, 32), _block(32, 32)])
        self.up = nn.ModuleList([_block(32 + 32, 16), _block(16 + 16, 16)])
        self.head = nn.Conv2d(16, len(CLASSES), 1)
        self.to(memory_format=torch.channels_last)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x, skips = self.down[0](x.contiguous(memory_format=torch.channels_last)), []
        for block in self.down[1:]:
            skips.append(x)
            x = block(nn.functional.max_pool2d(x, 2))
        for block, skip in zip(self.up, reversed(skips), strict=True):
            x = block(torch.cat([nn.functional.interpolate(x, skip.shape[2:]), skip], 1))
        return self.head(x)

    @torch.no_grad()
    def segment(self, M: torch.Tensor) -> torch.Tensor:
        """The class of each pixel of (N, 4, 4, H, W)."""
        return self.eval()(normalized(M)).argmax(1)
