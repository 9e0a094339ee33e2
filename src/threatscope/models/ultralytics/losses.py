"""Parts for Ultralytics' loss: Inner-CIoU, the Varifocal loss, an assigner that prefers threats, soft labels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from ultralytics.utils.loss import BboxLoss, v8DetectionLoss
from ultralytics.utils.tal import TaskAlignedAssigner

from threatscope.models.batch import Batch, Loss, LossSettings, Targets
from threatscope.models.ultralytics.base import as_ultralytics_batch

# Ultralytics' defaults.
BOX_GAIN = 7.5
DFL_GAIN = 1.5


class DistanceHeadLoss:
    """YOLOv8's loss, for a model of our own whose head gives each cell's distances to the four sides of its box."""

    def __init__(self, model: nn.Module, strides: Sequence[int], class_count: int, settings: LossSettings) -> None:
        head = SimpleNamespace(stride=torch.tensor(strides), nc=class_count, reg_max=1)
        as_yolo = SimpleNamespace(parameters=model.parameters, args=loss_gains(settings), model=[head])
        self.head_loss = v8DetectionLoss(as_yolo)
        configure_assigner(self.head_loss, settings)

    def __call__(self, levels: Sequence[tuple[Tensor, Tensor]], batch: Batch) -> Loss:
        """`levels` holds (B, 4, H, W) distances in cells and (B, classes, H, W) logits, from fine to coarse."""
        distances, logits = zip(*levels, strict=True)
        outputs = {
            "boxes": torch.cat([level.flatten(2) for level in distances], 2),
            "scores": torch.cat([level.flatten(2) for level in logits], 2),
            "feats": list(logits),  # Only their shapes are read.
        }
        with soft_labels(self.head_loss, batch.targets):
            terms, parts = self.head_loss(outputs, as_ultralytics_batch(batch))
        return Loss(terms.sum(), parts)


def loss_gains(settings: LossSettings) -> SimpleNamespace:
    """Return the weights of the loss's terms, as Ultralytics' losses read them from a model's `args`."""
    return SimpleNamespace(box=BOX_GAIN, cls=settings.class_gain, dfl=DFL_GAIN, overlap_mask=True)


def configure_assigner(head_loss: v8DetectionLoss, settings: LossSettings) -> None:
    """Give a head's assigner the recipe's power of IoU, and make it prefer threats if there are context classes."""
    head_loss.assigner.beta = settings.overlap_power
    if settings.context_ids:
        head_loss.assigner = ThreatsFirstAssigner(head_loss.assigner, list(settings.context_ids))


def scaled_iou(first_xyxy: Tensor, second_xyxy: Tensor, ratio: float) -> Tensor:
    """Return the (N, 1) IoU of (N, 4) boxes, pair by pair, after scaling both about their centres by `ratio`."""
    boxes = torch.stack([first_xyxy, second_xyxy]).float()
    centres = (boxes[..., :2] + boxes[..., 2:]) / 2
    sizes = (boxes[..., 2:] - boxes[..., :2]) * ratio
    # The paper's equation 13 omits the clamp, so that boxes apart on both axes would overlap.
    extents = ((centres + sizes / 2).amin(0) - (centres - sizes / 2).amax(0)).clamp(min=0)
    overlap = extents[:, :1] * extents[:, 1:]
    union = (sizes[..., :1] * sizes[..., 1:]).sum(0) - overlap
    return overlap / (union + 1e-7)


class InnerBoxLoss(BboxLoss):
    """The Inner-CIoU box loss: L = L_CIoU + IoU - IoU_inner, where the inner boxes are scaled by `ratio`."""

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
        """Return the box loss and the distribution focal loss. The arguments are those of Ultralytics' class."""
        ciou, dfl = super().forward(
            distances, predicted, anchors, targets, target_scores, scores_sum, assigned, *geometry
        )
        pairs = predicted[assigned], targets[assigned]
        gap = scaled_iou(*pairs, 1.0) - scaled_iou(*pairs, self.ratio)
        weights = target_scores[assigned].sum(-1, keepdim=True)
        return ciou + (gap * weights).sum() / scores_sum, dfl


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
        """Return which anchors each object wants, how well they align, and their IoU, each (B, objects, anchors).

        `labels` is (B, objects, 1).
        """
        wanted, alignment, overlaps = super().get_pos_mask(scores, boxes, labels, *rest)
        is_context = torch.isin(labels, labels.new_tensor(self.context_ids))
        wanted_by_a_threat = (wanted.bool() & ~is_context).any(1, keepdim=True)
        is_allowed = ~(is_context & wanted_by_a_threat)
        return wanted * is_allowed, alignment, overlaps * is_allowed


@contextmanager
def soft_labels(head_loss: v8DetectionLoss, targets: Targets) -> Iterator[None]:
    """Make a head's loss read the `scores` and the `known_classes` of `targets`, for the length of the block.

    The assigner's target score is an anchor's class target, and also the weight of its box loss. Both are scaled by the
    score of the anchor's object.
    """

    def scale_target_scores(_assigner: nn.Module, _inputs: Any, assigned: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if targets.scores is None or not len(targets.scores):
            return assigned
        labels, boxes, target_scores, is_assigned, objects = assigned  # `objects` counts within each image.
        first_rows = torch.searchsorted(targets.image_indices, torch.arange(len(objects), device=objects.device))
        rows = (first_rows[:, None] + objects) * is_assigned
        return labels, boxes, target_scores * targets.scores[rows, None], is_assigned, objects

    head_loss.class_weights = None if targets.known_classes is None else targets.known_classes[:, None]
    with head_loss.assigner.register_forward_hook(scale_target_scores):
        yield
