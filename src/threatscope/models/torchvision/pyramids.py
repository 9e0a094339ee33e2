"""Feature pyramids. Each takes a list of maps, from fine to coarse, and returns another, all of one width."""

from functools import partial

from torch import Tensor, nn
from torchvision.ops import Conv2dNormActivation, FeaturePyramidNetwork

from threatscope.models.layers.lim import LateralInhibition
from threatscope.models.layers.qaga import DilatedPooling, GlobalAttention


class FeaturePyramid(FeaturePyramidNetwork):
    """torchvision's FPN (Lin et al. 2017), on lists instead of dictionaries."""

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        return list(super().forward({str(level): x for level, x in enumerate(features)}).values())


class LimPyramid(nn.Module):
    """LIM in the place of FCOS's FPN.

    LIM keeps the width of each map, but FCOS has one head for all levels. So the maps are first projected to one
    width, as the FPN does too.
    """

    def __init__(self, channels: list[int], width: int, steps: str, extra_blocks: nn.Module) -> None:
        """`extra_blocks` adds the coarser levels, as in torchvision's FPN."""
        super().__init__()
        self.inner_blocks = nn.ModuleList(nn.Sequential(nn.Conv2d(count, width, 1)) for count in channels)
        self.lim = LateralInhibition([width] * len(channels), width, steps)
        self.extra_blocks = extra_blocks

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        maps = self.lim([project(x) for project, x in zip(self.inner_blocks, features, strict=True)])
        return self.extra_blocks(maps, features, [])[0]


class PathAggregation(FeaturePyramid):
    """PANet's pyramid (Liu et al. 2018): an FPN, and then a path from the finest level back to the coarsest."""

    def __init__(self, channels: list[int], width: int) -> None:
        super().__init__(channels, width)
        convolution = partial(Conv2dNormActivation, width, width, norm_layer=None)
        self.downsamplers = nn.ModuleList(convolution(stride=2) for _ in channels[1:])
        self.mergers = nn.ModuleList(convolution() for _ in channels[1:])

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        maps = super().forward(features)
        for level, (downsample, merge) in enumerate(zip(self.downsamplers, self.mergers, strict=True), 1):
            maps[level] = merge(maps[level] + downsample(maps[level - 1]))
        return maps


class QagaPyramid(FeaturePyramid):
    """Our reading of QAGA-Net's pyramid: dilated pooling on the coarsest map, an FPN, and attention on each level."""

    def __init__(self, channels: list[int], width: int, extra_blocks: nn.Module) -> None:
        """`extra_blocks` adds one coarser level."""
        super().__init__(channels, width, extra_blocks)
        self.pooling = DilatedPooling(channels[-1], width)
        self.attention = nn.ModuleList(GlobalAttention(width) for _ in range(len(channels) + 1))

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        maps = super().forward([*features[:-1], self.pooling(features[-1])])
        return [attend(x) for attend, x in zip(self.attention, maps, strict=True)]
