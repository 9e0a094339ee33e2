"""Efficient multi-scale attention, as GEMA uses it (Ouyang et al. 2023).

Its usual short name, EMA, also means the moving average of weights, so it is not used here.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional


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
        # Each group of channels becomes an image z of its own. u is z gated by its row and column profiles, and v
        # is a 3x3 convolution of z. Means stand in for adaptive pooling, which is not deterministic on CUDA.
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
    """Return the softmax, over the channels, of their means."""
    return x.mean((2, 3), keepdim=True).softmax(1)


class FoldedAttention(nn.Module):
    """A trained `MultiScaleAttention` for export, on one image's whole maps, with no groups moved into the batch.

    The mean of u is the norm's bias, so its channel shares are constant and fold into the 3x3 convolution. Of v, only
    the mean is then needed, and that follows from the sums of z's rows and columns.
    """

    @torch.no_grad()
    def __init__(self, source: MultiScaleAttention) -> None:
        super().__init__()
        self.groups = groups = source.groups
        self.width = width = source.local.in_channels
        self.eps = source.norm.eps

        def across_groups(weight: Tensor) -> Tensor:
            """Return the 1x1 kernel that applies one matrix to each group of channels."""
            return torch.block_diag(*[weight] * groups)[..., None, None]

        shares = source.norm.bias.softmax(0)
        # Each pair is a weight and a bias.
        self.profile = across_groups(source.profile.weight[..., 0, 0]), source.profile.bias.repeat(groups)
        self.norm = source.norm.weight.repeat(groups), source.norm.bias.repeat(groups)
        self.local = source.local.weight.repeat(groups, 1, 1, 1), source.local.bias.repeat(groups)
        self.folded = torch.einsum("o,oihw->ihw", shares, source.local.weight).repeat(groups, 1, 1)[:, None]
        self.total = across_groups(torch.ones(width, width)), (shares @ source.local.bias).repeat(groups * width)

    def forward(self, z: Tensor) -> Tensor:
        groups, width = self.groups, self.width
        row_gates = functional.conv2d(z.mean(3, keepdim=True), *self.profile).sigmoid()
        column_gates = functional.conv2d(z.mean(2, keepdim=True), *self.profile).sigmoid()
        u = functional.instance_norm(z * row_gates * column_gates, None, None, *self.norm, eps=self.eps)
        tap_means = _tap_sums(_tap_sums(z, 3), 2) / (z.shape[2] * z.shape[3])
        v_mean = functional.conv2d(tap_means, *self.local, groups=groups)
        shares = v_mean.reshape(groups, width).softmax(1).reshape(1, groups * width, 1, 1)
        mixed = functional.conv2d(z, self.folded, padding=1, groups=groups * width) + shares * u
        return z * functional.conv2d(mixed, *self.total).sigmoid()


def _tap_sums(x: Tensor, dim: int) -> Tensor:
    """Sum what each of a padded kernel's three taps sees along `dim`: all but the last, all, and all but the first."""
    total = x.sum(dim, keepdim=True)
    return torch.cat([total - x.select(dim, -1).unsqueeze(dim), total, total - x.narrow(dim, 0, 1)], dim)
