"""Any of timm's image classifiers as a detector's backbone."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class TimmBackbone(nn.Module):
    """Turns (B, 3, H, W) RGB from 0 to 1 into feature maps at `strides`. `channels` holds their widths."""

    def __init__(self, name: str, strides: Sequence[int]) -> None:
        import timm  # It takes seconds to load, and most networks do not need it.

        super().__init__()
        self.body = timm.create_model(name, features_only=True)
        reductions = self.body.feature_info.reduction()
        self.indices = [reductions.index(stride) for stride in strides]
        self.channels = [self.body.feature_info.channels()[index] for index in self.indices]
        self.register_buffer("mean", torch.tensor(self.body.pretrained_cfg["mean"])[:, None, None])
        self.register_buffer("std", torch.tensor(self.body.pretrained_cfg["std"])[:, None, None])

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.body((images - self.mean) / self.std)
        return [maps[index] for index in self.indices]

    def load_classifier(self, name: str, tensors: dict[str, Tensor]) -> None:
        """Take the weights of the whole classifier, as timm publishes them."""
        import timm

        loaded = timm.create_model(
            name, features_only=True, pretrained=True, pretrained_cfg_overlay={"state_dict": tensors}
        )
        self.body.load_state_dict(loaded.state_dict())
