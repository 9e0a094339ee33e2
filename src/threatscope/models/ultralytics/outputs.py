"""One form for what all networks predict, whatever their heads return."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from ultralytics.utils.ops import xywh2xyxy


class CandidateBatch(NamedTuple):
    boxes_xyxy: Tensor  # (B, N, 4), in the input's pixels
    scores: Tensor  # (B, N)
    classes: Tensor  # (B, N)
    coefficients: Tensor | None = None  # (B, N, M): a mask is their sum over the prototypes
    prototypes: Tensor | None = None  # (B, M, H/4, W/4)


def candidates(model: nn.Module, images: Tensor) -> CandidateBatch:
    """Run `model`, in evaluation mode, on (B, 3, H, W) RGB images scaled to 0..1.

    All cells come once for each of `model.class_groups`, with their best class of that group.
    """
    (output, raw), prototypes = model(images)[:2], None
    if model.network.base == "rtdetr":
        output = torch.cat([_best_queries(model, raw, group) for group in model.class_groups], 1)
        boxes = xywh2xyxy(output[..., :4]) * output.new_tensor([images.shape[3], images.shape[2]] * 2)
        return CandidateBatch(boxes, output[..., 4], output[..., 5].long())
    if model.end2end:  # Every cell, as the other heads give. Its own choice of 300 does not export at any size.
        output = model.model[-1]._inference(raw["one2one"])
    if model.network.segment:
        output, prototypes = output
    output = output.transpose(1, 2)
    scores, classes = best_classes(output[..., 4 : 4 + model.nc], model.class_groups)
    output = torch.cat([output] * len(model.class_groups), 1)
    coefficients = output[..., 4 + model.nc :] if model.network.segment else None
    boxes = output[..., :4] if model.end2end else xywh2xyxy(output[..., :4])
    return CandidateBatch(boxes, scores, classes, coefficients, prototypes)


def best_classes(scores: Tensor, groups: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
    """From (..., cells, classes) scores or logits: each cell's best in each group, and its class.

    Both are (..., groups * cells), with all cells of the first group first.
    """
    if len(groups) == 1:
        return scores.max(-1)
    best, classes = [], []
    for group in groups:
        class_ids = torch.tensor(group, device=scores.device)
        values, places = scores.index_select(-1, class_ids).max(-1)
        best.append(values)
        classes.append(class_ids[places])
    return torch.cat(best, -1), torch.cat(classes, -1)


def _best_queries(model: nn.Module, raw: Sequence[Tensor], group: Sequence[int]) -> Tensor:
    """RT-DETR's own choice of the best pairs of a query and a class, among the classes of `group` alone."""
    boxes_xywh, logits = raw[0].squeeze(0), raw[1].squeeze(0)
    in_group = logits.new_tensor([class_id in group for class_id in range(model.nc)])
    return model.model[-1].postprocess(boxes_xywh, logits.sigmoid() * in_group)
