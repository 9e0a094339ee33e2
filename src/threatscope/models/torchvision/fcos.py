"""FCOS (Tian et al. 2019) as a model, with torchvision's head, assignment and loss."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.fcos import FCOS, FCOSClassificationHead, FCOSRegressionHead
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from threatscope.config.networks import Network
from threatscope.models.batch import Batch, Loss
from threatscope.models.candidates import CandidateBatch, best_classes, locate_candidate
from threatscope.models.torchvision.backbones import Backbone, resnet_or_timm_body
from threatscope.models.torchvision.base import (
    TorchvisionModel,
    grid_anchors,
    targets_by_image,
    total_loss,
)
from threatscope.models.torchvision.pyramids import FeaturePyramid, LimPyramid
from threatscope.models.torchvision.weights import ClassRows

STRIDES = (8, 16, 32, 64, 128)
# By size: the channels of the pyramid and the head, and the convolutions in each of the head's two branches.
WIDTHS = {"n": 64, "m": 256}
HEAD_DEPTHS = {"n": 2, "m": 4}
CHANNELS_PER_NORM_GROUP = 8
FIRST_DISTANCE = 1.0  # From a cell to each side of its box before training, in strides.


class FcosModel(TorchvisionModel, FCOS):
    """A box for each cell of five levels. A score is the geometric mean of a class's probability and centre-ness."""

    def __init__(self, network: Network, class_count: int) -> None:
        width = WIDTHS[network.size]
        body = resnet_or_timm_body(network, STRIDES[:3])
        coarse_levels = LastLevelP6P7(width, width)
        if network.lim:
            pyramid = LimPyramid(body.channels, width, network.lim_steps, coarse_levels)
        else:
            pyramid = FeaturePyramid(body.channels, width, coarse_levels)
        super().__init__(Backbone(body, pyramid, width, network.doam), class_count)

        depth = HEAD_DEPTHS[network.size]
        norm = partial(nn.GroupNorm, width // CHANNELS_PER_NORM_GROUP)
        self.head.classification_head = FCOSClassificationHead(width, 1, class_count, depth, norm_layer=norm)
        self.head.regression_head = FCOSRegressionHead(width, 1, depth, norm_layer=norm)
        # The distances pass through a ReLU. From torchvision's start at 0, half of them would have no gradient.
        nn.init.constant_(self.head.regression_head.bbox_reg.bias, FIRST_DISTANCE)

    def forward(self, images: Tensor) -> tuple[dict[str, Tensor], list[Tensor]]:
        """Return the head's outputs, each (B, cells, values), and the maps that it read."""
        features = self.backbone(images)
        return self.head(features), features

    def loss(self, batch: Batch, forward: Callable[..., Any]) -> Loss:
        outputs, features = forward(batch.images)
        anchors = [_anchors(features)] * len(batch.images)
        cell_counts = _cell_counts(features)
        losses = self.compute_loss(targets_by_image(batch, first_label=0), outputs, anchors, cell_counts)
        parts = {
            "box_loss": losses["bbox_regression"],
            "cls_loss": losses["classification"],
            "centreness_loss": losses["bbox_ctrness"],
        }
        return total_loss(parts, batch)

    def candidates(self, images: Tensor) -> CandidateBatch:
        return self.candidates_and_features(images)[0]

    def candidates_and_features(self, images: Tensor) -> tuple[CandidateBatch, list[Tensor]]:
        outputs, features = self(images)
        scores, classes = best_classes(_scores(outputs), self.class_groups)
        boxes_xyxy = self.box_coder.decode(outputs["bbox_regression"].float(), _anchors(features))
        return CandidateBatch(torch.cat([boxes_xyxy] * len(self.class_groups), 1), scores, classes), features

    def class_logit(self, features: list[Tensor], candidate: int, class_id: int) -> tuple[Tensor, Tensor]:
        level, cell = locate_candidate(candidate, _cell_counts(features))
        feature_map = features[level].clone().requires_grad_()
        return feature_map, self.head.classification_head([feature_map])[0, cell, class_id]

    def class_rows(self) -> list[ClassRows]:
        return [ClassRows(self.head.classification_head.cls_logits)]


def _scores(outputs: dict[str, Tensor]) -> Tensor:
    """Return (B, cells, classes) scores."""
    return (outputs["cls_logits"].float().sigmoid() * outputs["bbox_ctrness"].float().sigmoid()).sqrt()


def _anchors(features: list[Tensor]) -> Tensor:
    """Return (cells, 4) squares, each as wide as its level's stride. A box is measured from its square's centre."""
    unit_square = torch.tensor([[-0.5, -0.5, 0.5, 0.5]], device=features[0].device)
    return torch.cat(
        [grid_anchors(x, stride, unit_square * stride) for x, stride in zip(features, STRIDES, strict=True)]
    )


def _cell_counts(features: list[Tensor]) -> list[int]:
    return [feature_map.shape[2:].numel() for feature_map in features]
