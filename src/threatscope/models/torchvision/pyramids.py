"""Feature pyramids. Each takes a list of maps, from fine to coarse, and returns another, all of one width."""

from torch import Tensor, nn
from torchvision.ops import FeaturePyramidNetwork

from threatscope.models.layers.lim import LateralInhibition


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
