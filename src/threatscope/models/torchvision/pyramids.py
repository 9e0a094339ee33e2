"""Feature pyramids. Each takes a list of maps, from fine to coarse, and returns another, all of one width."""

from torch import Tensor
from torchvision.ops import FeaturePyramidNetwork


class FeaturePyramid(FeaturePyramidNetwork):
    """torchvision's FPN (Lin et al. 2017), on lists instead of dictionaries."""

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        return list(super().forward({str(level): x for level, x in enumerate(features)}).values())
