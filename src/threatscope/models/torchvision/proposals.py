"""Faster R-CNN's first stage: torchvision's region proposal network (RPN), with an objectness for each class.

With one objectness for all, a crowd of people could take every place among the best proposals, or suppress the
proposal of a gun. Here each group of classes has its own top-k and its own NMS.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection.rpn import RegionProposalNetwork, RPNHead
from torchvision.ops import box_iou, clip_boxes_to_image, nms

ASPECT_RATIOS = (0.5, 1.0, 2.0)
SMOOTH_L1_BETA = 1 / 9  # torchvision's.
MIN_SIDE = 0.01  # In pixels. A proposal outside the image has none once it is clipped.


class ClassAwareRpnHead(RPNHead):
    """Gives (B, anchors, classes) logits and (B, anchors, 4) offsets, with the levels from fine to coarse."""

    def __init__(self, width: int, class_count: int) -> None:
        super().__init__(width, len(ASPECT_RATIOS))
        self.class_count = class_count
        self.cls_logits = nn.Conv2d(width, len(ASPECT_RATIOS) * class_count, 1)
        nn.init.normal_(self.cls_logits.weight, std=0.01)
        # The classes' probabilities start by adding up to about a half, as torchvision's one objectness does.
        nn.init.constant_(self.cls_logits.bias, float(torch.logit(torch.tensor(0.5 / class_count))))

    def forward(self, features: list[Tensor]) -> tuple[Tensor, Tensor]:
        logits, offsets = super().forward(features)
        return _by_anchor(logits, self.class_count), _by_anchor(offsets, 4)


def select_proposals(
    rpn: RegionProposalNetwork, boxes_xyxy: Tensor, objectness: Tensor, image_hw: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """Return the best (N, 4) of one image's boxes after NMS, and (N,) flags for those that are not mere filling.

    `objectness` holds a probability for each box. N is always the same, so the exported graph has fixed shapes.
    """
    boxes_xyxy = clip_boxes_to_image(boxes_xyxy, image_hw)
    has_area = (boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]).amin(1) >= MIN_SIDE
    # A rank below 0 marks a box that is out. A small image has fewer anchors than top-k asks for, so some are added.
    count = rpn.pre_nms_top_n()
    ranks = torch.cat([objectness.masked_fill(~has_area, -1), objectness.new_full((count,), -1)])
    ranks, best = ranks.topk(count)
    boxes_xyxy = torch.cat([boxes_xyxy, boxes_xyxy.new_zeros(count, 4)])[best]

    kept = nms(boxes_xyxy, ranks + 2, rpn.nms_thresh)  # In ONNX, NMS drops the scores that are not positive.
    ranks = ranks.new_full((count,), -1).scatter(0, kept, ranks[kept])
    ranks, best = ranks.topk(rpn.post_nms_top_n())
    return boxes_xyxy[best], ranks >= 0


def proposal_losses(
    rpn: RegionProposalNetwork, logits: Tensor, offsets: Tensor, anchors: Tensor, targets: list[dict[str, Tensor]]
) -> tuple[Tensor, Tensor]:
    """Return the RPN's objectness loss and its box loss. Anchors are matched and sampled as torchvision does it."""
    objectness_loss = logits.new_zeros(())
    box_loss = logits.new_zeros(())
    sample_size = 0
    for image_logits, image_offsets, target in zip(logits, offsets, targets, strict=True):
        if len(target["boxes"]):
            matches = rpn.proposal_matcher(box_iou(target["boxes"], anchors))
        else:
            matches = torch.full((len(anchors),), rpn.proposal_matcher.BELOW_LOW_THRESHOLD, device=anchors.device)
        # The sampler takes positive values for objects and 0 for the background, and ignores the rest.
        (is_positive,), (is_negative,) = rpn.fg_bg_sampler([matches - rpn.proposal_matcher.BELOW_LOW_THRESHOLD])
        positives = is_positive.nonzero()[:, 0]
        sample = (is_positive | is_negative).nonzero()[:, 0]
        objects = matches[positives]

        wanted = torch.zeros_like(image_logits)
        wanted[positives, target["labels"][objects] - 1] = 1  # The labels count from 1.
        objectness_loss = objectness_loss + functional.binary_cross_entropy_with_logits(
            image_logits[sample], wanted[sample], reduction="sum"
        )
        wanted_offsets = rpn.box_coder.encode_single(target["boxes"][objects], anchors[positives])
        box_loss = box_loss + functional.smooth_l1_loss(
            image_offsets[positives], wanted_offsets, beta=SMOOTH_L1_BETA, reduction="sum"
        )
        sample_size += len(sample)
    return objectness_loss / sample_size, box_loss / sample_size


def _by_anchor(levels: list[Tensor], values: int) -> Tensor:
    """Turn each level's (B, anchors * values, H, W) into one (B, all anchors, values)."""
    return torch.cat([level.permute(0, 2, 3, 1).reshape(level.shape[0], -1, values) for level in levels], 1)
