"""Efficient multi-scale attention, as GEMA uses it (Ouyang et al. 2023).

Its usual short name, EMA, means weight averaging in Ultralytics, so it is not used here.
"""

import torch
from torch import Tensor, nn


class MultiScaleAttention(nn.Module):
    """Weights each pixel of each channel group. (B, C, H, W) in and out."""

    def __init__(self, channels: int, groups: int = 32) -> None:
        super().__init__()
        # Size x has widths, such as 80, that 32 does not divide.
        self.groups = max(count for count in range(1, groups + 1) if channels % count == 0)
        width = channels // self.groups
        self.profile = nn.Conv2d(width, width, 1)
        self.local = nn.Conv2d(width, width, 3, padding=1)
        self.norm = nn.GroupNorm(width, width)

    def forward(self, x: Tensor) -> Tensor:
        # Means, because adaptive pooling is not deterministic on CUDA.
        z = x.reshape(-1, x.shape[1] // self.groups, *x.shape[2:])
        rows = self.profile(z.mean(3, keepdim=True)).sigmoid()
        columns = self.profile(z.mean(2, keepdim=True)).sigmoid()
        u = self.norm(z * rows * columns)
        v = self.local(z)
        weight = _channel_shares(u) * v + _channel_shares(v) * u
        return (z * weight.sum(1, keepdim=True).sigmoid()).reshape(x.shape)

    @torch.no_grad()
    def start_as_identity(self) -> None:
        """Scale every pixel by sigmoid(4) = 0.98, so that pretrained layers downstream keep working."""
        self.local.weight.zero_()
        self.local.bias.zero_()
        self.norm.weight.zero_()
        self.norm.bias.fill_(4.0)


def _channel_shares(x: Tensor) -> Tensor:
    return x.mean((2, 3), keepdim=True).softmax(1)
