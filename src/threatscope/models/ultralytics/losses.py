"""GEMA's Inner-CIoU box loss, EOD's Varifocal class loss and an assigner, as parts of Ultralytics' loss."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from ultralytics.utils.loss import BboxLoss
from ultralytics.utils.tal import TaskAlignedAssigner


def scaled_iou(first_xyxy: Tensor, second_xyxy: Tensor, ratio: float) -> Tensor:
    """IoU of (N, 4) boxes, pair by pair, after scaling both about their centres. Returns (N, 1)."""
    boxes = torch.stack([first_xyxy, second_xyxy]).float()
    centres, sizes = (boxes[..., :2] + boxes[..., 2:]) / 2, (boxes[..., 2:] - boxes[..., :2]) * ratio
    # The paper's equation 13 omits the clamp, so that boxes apart on both axes would overlap.
    extents = ((centres + sizes / 2).amin(0) - (centres - sizes / 2).amax(0)).clamp(min=0)
    overlap = extents[:, :1] * extents[:, 1:]
    return overlap / ((sizes[..., :1] * sizes[..., 1:]).sum(0) - overlap + 1e-7)


class InnerBoxLoss(BboxLoss):
    """L = L_CIoU + IoU - IoU_inner."""

    def __init__(self, reg_max: int, ratio: float) -> None:
        super().__init__(reg_max)
        self.ratio = ratio

    def forward(
        self,
        distances: Tensor,
        predicted: Tensor,
        anchors: Tensor,
        targets: Tensor,
        target_scores: Tensor,
        scores_sum: Tensor,
        assigned: Tensor,
        *geometry: Any,
    ) -> tuple[Tensor, Tensor]:
        ciou, dfl = super().forward(
            distances, predicted, anchors, targets, target_scores, scores_sum, assigned, *geometry
        )
        pairs = predicted[assigned], targets[assigned]
        gap = scaled_iou(*pairs, 1.0) - scaled_iou(*pairs, self.ratio)
        return ciou + (gap * target_scores[assigned].sum(-1, keepdim=True)).sum() / scores_sum, dfl


class Varifocal(nn.Module):
    """Cross-entropy for each logit: positives weighted by their target, negatives by 0.75 p² (Zhang et al. 2021)."""

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        weight = torch.where(targets > 0, targets, 0.75 * logits.detach().sigmoid() ** 2)
        return functional.binary_cross_entropy_with_logits(logits, targets, reduction="none") * weight


class ThreatsFirstAssigner(TaskAlignedAssigner):
    """Gives an anchor that both a threat and a context box want to the threat.

    The stock assigner gives it to the box that the prediction overlaps more. Predictions start large, so the
    person wins every anchor on a concealed gun, and the gun is never learnt.
    """

    def __init__(self, stock: TaskAlignedAssigner, context_ids: list[int]) -> None:
        super().__init__(stock.topk, stock.num_classes, stock.alpha, stock.beta, stock.stride, topk2=stock.topk2)
        self.context_ids = context_ids

    def get_pos_mask(self, scores: Tensor, boxes: Tensor, labels: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        """Each result is (images, objects, anchors); `labels` is (images, objects, 1)."""
        wanted, alignment, overlaps = super().get_pos_mask(scores, boxes, labels, *rest)
        context = torch.isin(labels, labels.new_tensor(self.context_ids))
        free = ~(context & (wanted.bool() & ~context).any(1, keepdim=True))
        return wanted * free, alignment, overlaps * free
