"""Faster R-CNN with an FPN as a model, and our reading of QAGA-Net, which differs only in its backbone and pyramid."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FasterRCNN, FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.roi_heads import fastrcnn_loss
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool
from torchvision.ops.poolers import LevelMapper

from threatscope.config.networks import Network
from threatscope.models.batch import Batch, Loss
from threatscope.models.candidates import CandidateBatch
from threatscope.models.torchvision.backbones import Backbone, SwinBody, resnet_or_timm_body
from threatscope.models.torchvision.base import TorchvisionModel, grid_anchors, targets_by_image, total_loss
from threatscope.models.torchvision.proposals import (
    ASPECT_RATIOS,
    ClassAwareRpnHead,
    proposal_losses,
    select_proposals,
)
from threatscope.models.torchvision.pyramids import FeaturePyramid, QagaPyramid
from threatscope.models.torchvision.weights import ClassRows

STRIDES = (4, 8, 16, 32, 64)
POOLED_LEVELS = 4  # The coarsest level gives proposals only.
POOLED_SIDE = 7


class Dimensions(NamedTuple):
    """What a size of Faster R-CNN decides, besides its backbone."""

    pyramid_width: int
    box_head_width: int
    anchor_strides: int  # The side of a square anchor, in strides of its level.
    proposals: int  # For each group of classes in an image. Twice as many are made in training.
    sampled_proposals: int  # Of an image's proposals, so many are trained on.


DIMENSIONS = {"n": Dimensions(64, 256, 4, 150, 128), "m": Dimensions(256, 1024, 8, 1000, 512)}
BOXES_BEFORE_NMS_PER_PROPOSAL = 4


class FasterRcnnModel(TorchvisionModel, FasterRCNN):
    """A first stage proposes boxes. A second pools the features in each, classifies it, and refines it."""

    def __init__(self, network: Network, class_count: int) -> None:
        dimensions = DIMENSIONS[network.size]
        width = dimensions.pyramid_width
        anchor_sizes = [(stride * dimensions.anchor_strides,) for stride in STRIDES]
        super().__init__(
            _backbone(network, width),
            rpn_anchor_generator=AnchorGenerator(anchor_sizes, [ASPECT_RATIOS] * len(STRIDES)),
            rpn_head=ClassAwareRpnHead(width, class_count),
            rpn_pre_nms_top_n_train=2 * dimensions.proposals * BOXES_BEFORE_NMS_PER_PROPOSAL,
            rpn_pre_nms_top_n_test=dimensions.proposals * BOXES_BEFORE_NMS_PER_PROPOSAL,
            rpn_post_nms_top_n_train=2 * dimensions.proposals,
            rpn_post_nms_top_n_test=dimensions.proposals,
            box_head=TwoMLPHead(width * POOLED_SIDE**2, dimensions.box_head_width),
            box_predictor=FastRCNNPredictor(dimensions.box_head_width, class_count + 1),
            box_batch_size_per_image=dimensions.sampled_proposals,
        )
        # Left alone, the pooler would infer these from the first image that it sees.
        self.roi_heads.box_roi_pool.scales = [1 / stride for stride in STRIDES[:POOLED_LEVELS]]
        self.roi_heads.box_roi_pool.map_levels = LevelMapper(k_min=2, k_max=POOLED_LEVELS + 1)

    def forward(self, images: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
        """Run the first stage. Return the pyramid's maps, and the RPN's logits and offsets for all anchors."""
        features = self.backbone(images)
        return features, *self.rpn.head(features)

    def loss(self, batch: Batch, forward: Callable[..., Any]) -> Loss:
        features, logits, offsets = forward(batch.images)
        anchors = self._anchors(features)
        targets = targets_by_image(batch, first_label=1)
        objectness_loss, proposal_box_loss = proposal_losses(self.rpn, logits, offsets, anchors, targets)

        # The labelled boxes are added to the proposals, so in training no class can displace another.
        proposals = []
        for image_logits, image_offsets in zip(logits.detach(), offsets.detach(), strict=True):
            boxes_xyxy = self.rpn.box_coder.decode_single(image_offsets, anchors)
            objectness = image_logits.amax(1).sigmoid()
            boxes_xyxy, is_real = select_proposals(self.rpn, boxes_xyxy, objectness, batch.images.shape[2:])
            proposals.append(boxes_xyxy[is_real])
        proposals, _, labels, wanted_offsets = self.roi_heads.select_training_samples(proposals, targets)
        class_loss, box_loss = fastrcnn_loss(*self._second_stage(features, proposals), labels, wanted_offsets)
        parts = {
            "box_loss": box_loss,
            "cls_loss": class_loss,
            "objectness_loss": objectness_loss,
            "proposal_box_loss": proposal_box_loss,
        }
        return total_loss(parts, batch)

    def candidates(self, images: Tensor) -> CandidateBatch:
        """Give each group's own proposals, each with the group's best class and that class's refined box."""
        features, logits, offsets = self(images)
        anchors = self._anchors(features)
        all_candidates = []
        for index, (image_logits, image_offsets) in enumerate(zip(logits, offsets, strict=True)):
            boxes_xyxy = self.rpn.box_coder.decode_single(image_offsets.float(), anchors)
            image_features = [feature_map[index : index + 1] for feature_map in features]
            by_group = []
            for group in self.class_groups:
                objectness = image_logits[:, group].float().amax(1).sigmoid()
                proposals, is_real = select_proposals(self.rpn, boxes_xyxy, objectness, images.shape[2:])
                by_group.append(self._refine(image_features, proposals, is_real, group))
            all_candidates.append([torch.cat(field) for field in zip(*by_group, strict=True)])
        return CandidateBatch(*(torch.stack(field) for field in zip(*all_candidates, strict=True)))

    def class_rows(self) -> list[ClassRows]:
        predictor = self.roi_heads.box_predictor
        return [
            ClassRows(self.rpn.head.cls_logits, len(ASPECT_RATIOS), may_be_shared=True),
            ClassRows(predictor.cls_score, has_background=True),
            ClassRows(predictor.bbox_pred, has_background=True),
        ]

    def head_layers(self) -> list[nn.Module]:
        return [self.rpn.head, self.roi_heads]

    def _anchors(self, features: list[Tensor]) -> Tensor:
        levels = zip(features, STRIDES, self.rpn.anchor_generator.cell_anchors, strict=True)
        return torch.cat([grid_anchors(x, stride, shapes.to(x.device)) for x, stride, shapes in levels])

    def _second_stage(self, features: list[Tensor], proposals: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return (N, 1 + classes) logits and (N, 4 * (1 + classes)) offsets for the N proposals of all images."""
        heads = self.roi_heads
        pooled = heads.box_roi_pool({str(level): x for level, x in enumerate(features)}, proposals, [])
        return heads.box_predictor(heads.box_head(pooled))

    def _refine(
        self, features: list[Tensor], proposals: Tensor, is_real: Tensor, group: list[int]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the boxes, scores and classes of one image's proposals, among the classes of `group`."""
        logits, offsets = self._second_stage(features, [proposals])
        class_ids = torch.tensor(group, device=logits.device)
        scores, places = logits.float().softmax(1)[:, class_ids + 1].max(1)
        classes = class_ids[places]
        columns = 4 * (classes[:, None] + 1) + torch.arange(4, device=logits.device)
        boxes_xyxy = self.roi_heads.box_coder.decode_single(offsets.float().gather(1, columns), proposals)
        return boxes_xyxy, scores.masked_fill(~is_real, 0), classes


def _backbone(network: Network, width: int) -> Backbone:
    if network.base == "qaga":
        swin = SwinBody()
        return Backbone(swin, QagaPyramid(swin.channels, width, LastLevelMaxPool()), width, network.doam)
    body = resnet_or_timm_body(network, STRIDES[:POOLED_LEVELS])
    return Backbone(body, FeaturePyramid(body.channels, width, LastLevelMaxPool()), width, network.doam)
