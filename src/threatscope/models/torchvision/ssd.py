"""SSD300 (Liu et al. 2016) as a model, with torchvision's layers, default boxes and loss."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.ssd import SSD
from torchvision.ops import box_iou

from threatscope.config.networks import SSD_IMAGE_SIZE, Network
from threatscope.models.batch import Batch, Loss
from threatscope.models.candidates import CandidateBatch, best_classes, locate_candidate
from threatscope.models.layers.lim import LateralInhibition
from threatscope.models.protocol import Traits
from threatscope.models.torchvision.backbones import Backbone, VggBody
from threatscope.models.torchvision.base import TorchvisionModel, targets_by_image, total_loss
from threatscope.models.torchvision.pyramids import FeaturePyramid, PathAggregation
from threatscope.models.torchvision.weights import ClassRows

# These four are the paper's, by level.
MAP_SIDES = (38, 19, 10, 5, 3, 1)
STEPS = [8, 16, 32, 64, 100, 300]  # In pixels, from one cell to the next.
ASPECT_RATIOS = [[2], [2, 3], [2, 3], [2, 3], [2], [2]]
SCALES = [0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05]  # Shares of the image. Each level uses the next one's too.
PYRAMID_WIDTH = 256
NEGATIVES_OF_A_CLEAN_IMAGE = 16  # About as many as an image with one object gets.


class SsdModel(TorchvisionModel, SSD):
    """Default boxes on six maps of VGG-16. LIM, an FPN or a PANet may stand between the maps and the head."""

    def __init__(self, network: Network, class_count: int) -> None:
        body = VggBody()
        pyramid = _pyramid(network, body.channels)
        channels = [PYRAMID_WIDTH] * len(MAP_SIDES) if network.pyramid else body.channels
        generator = DefaultBoxGenerator(ASPECT_RATIOS, scales=SCALES, steps=STEPS)
        size = (SSD_IMAGE_SIZE, SSD_IMAGE_SIZE)
        super().__init__(Backbone(body, pyramid, channels, network.doam), generator, size, class_count + 1)

        images = ImageList(torch.empty(1, 3, *size), [size])
        (anchors,) = generator(images, [torch.empty(1, 1, side, side) for side in MAP_SIDES])
        self.register_buffer("anchors_xyxy", anchors, persistent=False)
        self.anchors_per_cell = generator.num_anchors_per_location()

    @classmethod
    def describe(cls, network: Network) -> Traits:
        return replace(super().describe(network), fixed_image_size=SSD_IMAGE_SIZE)

    def forward(self, images: Tensor) -> tuple[dict[str, Tensor], list[Tensor]]:
        """Return the head's outputs, each (B, anchors, values), and the maps that it read."""
        features = self.backbone(images)
        return self.head(features), features

    def loss(self, batch: Batch, forward: Callable[..., Any]) -> Loss:
        outputs, _ = forward(batch.images)
        targets = targets_by_image(batch, first_label=1)
        matches = [self._match_anchors(target["boxes"]) for target in targets]
        losses = self.compute_loss(targets, outputs, [self.anchors_xyxy] * len(targets), matches)
        logits = outputs["cls_logits"]
        parts = {
            "box_loss": losses["bbox_regression"],
            "cls_loss": losses["classification"] + _clean_image_loss(logits, torch.stack(matches)),
        }
        return total_loss(parts, batch)

    def candidates(self, images: Tensor) -> CandidateBatch:
        return self.candidates_and_features(images)[0]

    def candidates_and_features(self, images: Tensor) -> tuple[CandidateBatch, list[Tensor]]:
        outputs, features = self(images)
        scores, classes = best_classes(_scores(outputs["cls_logits"]), self.class_groups)
        offsets = outputs["bbox_regression"].float()
        boxes_xyxy = torch.stack([self.box_coder.decode_single(image, self.anchors_xyxy) for image in offsets])
        return CandidateBatch(torch.cat([boxes_xyxy] * len(self.class_groups), 1), scores, classes), features

    def class_logit(self, features: list[Tensor], candidate: int, class_id: int) -> tuple[Tensor, Tensor]:
        """The logit is the class's lead over the background, because a softmax heeds only differences."""
        level, place = locate_candidate(candidate, self._anchor_counts())
        cell, anchor = divmod(place, self.anchors_per_cell[level])
        feature_map = features[level].clone().requires_grad_()
        cell_logits = self.head.classification_head.module_list[level](feature_map)[0].flatten(1)[:, cell]
        logits = cell_logits.unflatten(0, (self.anchors_per_cell[level], -1))[anchor]
        return feature_map, logits[class_id + 1] - logits[0]

    def class_rows(self) -> list[ClassRows]:
        layers = zip(self.head.classification_head.module_list, self.anchors_per_cell, strict=True)
        return [ClassRows(layer, anchors, has_background=True) for layer, anchors in layers]

    def _anchor_counts(self) -> list[int]:
        return [side * side * anchors for side, anchors in zip(MAP_SIDES, self.anchors_per_cell, strict=True)]

    def _match_anchors(self, boxes_xyxy: Tensor) -> Tensor:
        """Return the index of each anchor's box, or -1 for the background."""
        if not len(boxes_xyxy):
            return torch.full((len(self.anchors_xyxy),), -1, device=boxes_xyxy.device)
        return self.proposal_matcher(box_iou(boxes_xyxy, self.anchors_xyxy))


def _pyramid(network: Network, channels: list[int]) -> nn.Module | None:
    """Return what stands between the backbone's maps and the head."""
    if network.pyramid == "fpn":
        return FeaturePyramid(channels, PYRAMID_WIDTH)
    # The last map has a third of the side of the one before, so the convolutions that lead to it must not pad.
    if network.pyramid == "panet":
        panet = PathAggregation(channels, PYRAMID_WIDTH)
        panet.downsamplers[-1][0].padding = (0, 0)
        return panet
    if network.lim:
        lim = LateralInhibition(channels, PYRAMID_WIDTH, network.lim_steps, sides_halve=False)
        for chain in lim.chains[:-1]:
            chain[-1].conv.padding = (0, 0)
        return lim
    return None


def _scores(logits: Tensor) -> Tensor:
    """Turn (..., 1 + classes) logits into the (..., classes) probabilities of all but the background."""
    return logits.float().softmax(-1)[..., 1:]


def _clean_image_loss(logits: Tensor, matches: Tensor) -> Tensor:
    """Return the loss of the worst false alarms in the images that have no box, scaled as SSD's own loss is.

    SSD mines three negatives for each positive of the same image, so it would learn nothing from a clean bag.
    """
    is_positive = matches >= 0
    background_losses = -logits[~is_positive.any(1)].log_softmax(2)[..., 0]
    return background_losses.topk(NEGATIVES_OF_A_CLEAN_IMAGE).values.sum() / is_positive.sum().clamp(min=1)
