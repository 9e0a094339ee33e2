"""The two modules that QAGA-Net (Song et al.) adds to an FPN.

They are a reading. All that could be learnt of them is that one has group convolutions and channel attention, and that
the other pools with dilated convolutions. Their widths, rates and places are ours.
"""

import torch
from torch import Tensor, nn
from torchvision.ops import SqueezeExcitation

GROUPS = 8
SQUEEZE_RATIO = 4
DILATIONS = (1, 3, 5)


class GlobalAttention(nn.Module):
    """Adds to a map what two group convolutions make of it, weighted by attention over the channels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1, groups=GROUPS),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=1, groups=GROUPS),
            SqueezeExcitation(width, width // SQUEEZE_RATIO),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


class DilatedPooling(nn.Module):
    """Adds to a map its context at several reaches, gathered by dilated convolutions side by side."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.narrow = nn.Conv2d(channels, width, 1)
        self.branches = nn.ModuleList(nn.Conv2d(width, width, 3, padding=rate, dilation=rate) for rate in DILATIONS)
        self.fuse = nn.Conv2d(len(DILATIONS) * width, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        narrowed = self.narrow(x)
        return x + self.fuse(torch.cat([branch(narrowed).relu() for branch in self.branches], 1))
