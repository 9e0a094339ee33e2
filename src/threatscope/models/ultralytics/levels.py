"""Fits a YOLO's head, whose levels run from fine to coarse, to the size of the objects.

Ultralytics calls a head's box branches `cv2` and its class branches `cv3`. Each has one branch for each level.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from threatscope.core.arrays import Pixels
from threatscope.models.inference import find_candidates
from threatscope.models.ultralytics.base import UltralyticsModel

SILENCED_LOGIT = -20.0  # What a level that is not in use gives for every class.
SILENT_SCORE = 1e-4  # A tenth of the lowest score that is ever counted.


def class_branches(head: nn.Module) -> list[nn.ModuleList]:
    """Return the head's sets of class branches. YOLOv10 and YOLO26 have two sets, and the others one."""
    return [getattr(head, name) for name in ("cv3", "one2one_cv3") if hasattr(head, name)]


@torch.no_grad()
def silence_coarse_levels(head: nn.Module) -> None:
    """Make all levels but the finest score nothing, whatever the image. Small objects would teach them nothing."""
    for branches in class_branches(head):
        for branch in branches[1:]:
            branch[-1].weight.zero_()
            branch[-1].bias.fill_(SILENCED_LOGIT)


def is_silenced(tensor: Tensor) -> bool:
    """Tell whether a tensor is a bias that `silence_coarse_levels` has set."""
    return tensor.ndim == 1 and bool((tensor == SILENCED_LOGIT).all())


def remove_coarse_levels(layers: nn.Sequential) -> None:
    """Make the head read its finest level alone, and put an identity in place of each layer that is then unread."""
    head = layers[-1]
    head.f = head.f[:1]
    head.nl = 1
    needed = {head.i}
    for layer in reversed(list(layers)):
        if layer.i in needed:
            sources = [layer.f] if isinstance(layer.f, int) else layer.f
            needed |= {layer.i + source if source < 0 else source for source in sources}
        else:
            identity = nn.Identity()
            identity.i = layer.i
            identity.f = -1
            layers[layer.i] = identity


@torch.no_grad()
def start_boxes_small(head: nn.Module) -> None:
    """Make the first boxes about 3 cells wide.

    Stock boxes start 15 cells wide. They overlap a small object so little that its cells are hardly taught.
    """
    if head.reg_max == 1:  # This head predicts distances directly, and has no bins to weight.
        return
    for branch in [*head.cv2, *getattr(head, "one2one_cv2", [])]:
        branch[-1].bias.copy_(-0.5 * torch.arange(head.reg_max).repeat(4))


def find_silent_strides(model: UltralyticsModel, sample: Sequence[Pixels]) -> list[int]:
    """Return the strides of the levels that score nothing on any of the (H, W, 3) inputs in `sample`.

    A level that was never given an object of its size learns to be silent. The loudest level is never among them.
    """
    strides = [int(stride) for stride in model.stride]
    top_scores = np.zeros(len(strides))
    for rgb, candidates in zip(sample, find_candidates(model, sample), strict=True):
        cell_scores = candidates.scores.reshape(len(model.class_groups), -1).max(0)
        level_starts = np.cumsum([0] + [rgb[::stride, ::stride, 0].size for stride in strides[:-1]])
        top_scores = np.maximum(top_scores, np.maximum.reduceat(cell_scores, level_starts))
    limit = min(SILENT_SCORE, top_scores.max())
    return [stride for stride, top_score in zip(strides, top_scores, strict=True) if top_score < limit]
