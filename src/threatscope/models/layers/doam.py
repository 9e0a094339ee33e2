"""The de-occlusion attention module, DOAM (Wei et al. 2020), which goes before a backbone at full resolution."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from threatscope.core.letterbox import PADDING

EDGE_WIDTHS = (1, 8, 16, 16, 8, 1)
MATERIAL_WIDTHS = (4, 8, 16, 32, 16, 8)
BLOCK_SIDES = (5, 10, 15)  # In pixels.
TINY = 1e-6


class DeOcclusionAttention(nn.Module):
    """Turns (B, 3, H, W) images into (B, 4, H, W): the image and its edges, weighted by a learnt attention map.

    It starts by passing both on unweighted.
    """

    def __init__(self, pixel_mean_and_std: tuple[Sequence[float], Sequence[float]] = ((0, 0, 0), (1, 1, 1))) -> None:
        """`pixel_mean_and_std` says how the images were standardised, so that their padding can be recognised."""
        super().__init__()
        width = MATERIAL_WIDTHS[-1]
        self.edge_branch = _convolutions(EDGE_WIDTHS)
        self.material_branch = _convolutions(MATERIAL_WIDTHS)
        self.regions = nn.ModuleList(_convolution(2 * width, width) for _ in BLOCK_SIDES)
        self.values = _convolution(len(BLOCK_SIDES) * width, width)
        self.gate = _convolution(len(BLOCK_SIDES) * width, width)
        self.norm = nn.BatchNorm2d(width)
        self.attention = _convolution(width + EDGE_WIDTHS[-1], 1)
        self.strength = nn.Parameter(torch.zeros(1))

        mean, std = (torch.tensor(values)[:, None, None] for values in pixel_mean_and_std)
        self.register_buffer("padding_colour", (PADDING / 255 - mean) / std, persistent=False)
        self.half_grey_level = 0.5 / 255 / float(std.max())

    def forward(self, images: Tensor) -> Tensor:
        edges = scaled_edges(images[:, :1], self._is_padding(images))
        image_and_edges = torch.cat([images, edges], 1)
        material = self.material_branch(image_and_edges)
        regions = [
            convolution(torch.cat([material, block_means(material, side)], 1))
            for convolution, side in zip(self.regions, BLOCK_SIDES, strict=True)
        ]
        joined = torch.cat(regions, 1)
        gated = self.norm(self.values(joined) * self.gate(joined).sigmoid())
        attention = self.attention(torch.cat([gated, self.edge_branch(edges)], 1)).sigmoid()
        return image_and_edges * (self.strength * attention + (1 - self.strength))

    def _is_padding(self, images: Tensor) -> Tensor:
        """Return (B, 1, H, W): 1 where a pixel has exactly the grey of letterbox padding, and 0 elsewhere."""
        distance = (images - self.padding_colour).abs().amax(1, keepdim=True)
        return (distance < self.half_grey_level).to(images.dtype)


def scaled_edges(channel: Tensor, is_padding: Tensor) -> Tensor:
    """Return the Sobel magnitude of a (B, 1, H, W) channel, scaled so that it spans as much as that channel does.

    The authors scale over the batch, and this scales each image by itself. Padding has no say in the scale, and
    the seam along it is no edge. Otherwise a scan's edges would depend on the shape that it was padded to.
    """
    padded = functional.pad(channel, (1, 1, 1, 1), mode="replicate")
    across = padded[..., 2:] - padded[..., :-2]
    down = padded[..., 2:, :] - padded[..., :-2, :]
    gradient_x = across[..., :-2, :] + 2 * across[..., 1:-1, :] + across[..., 2:, :]
    gradient_y = down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:]

    # Padding is a solid area. In a grey scan, single pixels have its colour by chance, and they are no padding.
    solid_padding = -functional.max_pool2d(-is_padding, 3, 1, 1)
    near_padding = functional.max_pool2d(solid_padding, 5, 1, 2) > 0
    magnitude = (gradient_x * gradient_x + gradient_y * gradient_y).sqrt().masked_fill(near_padding, 0)

    def largest(values: Tensor) -> Tensor:
        return values.amax((2, 3), keepdim=True)

    highest = largest(torch.where(near_padding, -largest(-channel), channel))
    lowest = -largest(-torch.where(near_padding, highest, channel))
    return magnitude * ((highest - lowest) / (largest(magnitude) + TINY))


def block_means(x: Tensor, side: int) -> Tensor:
    """Replace each value of (B, C, H, W) with the mean of its square block. The last blocks may be cut short."""
    means = functional.avg_pool2d(x, side, ceil_mode=True, count_include_pad=False)
    return functional.interpolate(means, scale_factor=float(side))[..., : x.shape[2], : x.shape[3]]


def add_edge_channel(convolution: nn.Conv2d) -> None:
    """Give a backbone's first convolution a fourth input, with weights of 0 so that its output stays the same."""
    convolution.weight = nn.Parameter(with_edge_channel(convolution.weight.detach()))
    convolution.in_channels += 1


def with_edge_channel(kernel: Tensor) -> Tensor:
    """Return a (C, 3, H, W) kernel as (C, 4, H, W), with zeros for the edges."""
    return torch.cat([kernel, torch.zeros_like(kernel[:, :1])], 1)


def _convolution(in_channels: int, out_channels: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, padding=1)


def _convolutions(widths: Sequence[int]) -> nn.Sequential:
    """Return a chain of convolutions. As in the authors' code, there is no activation between them."""
    return nn.Sequential(*(_convolution(*pair) for pair in pairwise(widths)))
