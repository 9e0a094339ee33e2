"""The one form in which all models give their candidates: scored boxes, before any threshold or NMS."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from threatscope.models.device_constants import device_constant


class CandidateBatch(NamedTuple):
    """N candidates for each of B images. A model that has fewer for an image pads them with a score of 0."""

    boxes_xyxy: Tensor  # (B, N, 4), in the input's pixels
    scores: Tensor  # (B, N), from 0 to 1
    classes: Tensor  # (B, N) class ids, with no id for the background
    coefficients: Tensor | None = None  # (B, N, M): a mask's logits are the prototypes' sum with these weights
    prototypes: Tensor | None = None  # (B, M, H/4, W/4)


def best_classes(scores: Tensor, class_groups: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
    """Return each cell's highest score within each group of classes, and the class that has it.

    `scores` is (..., cells, classes), and may hold logits. Both results are (..., groups * cells), with all cells
    of the first group first.
    """
    if len(class_groups) == 1:
        return scores.max(-1)
    best_scores = []
    best_ids = []
    for group in class_groups:
        class_ids = device_constant(group, torch.int64, scores.device)
        values, places = scores.index_select(-1, class_ids).max(-1)
        best_scores.append(values)
        best_ids.append(class_ids[places])
    return torch.cat(best_scores, -1), torch.cat(best_ids, -1)


def locate_candidate(candidate: int, counts_by_level: Sequence[int]) -> tuple[int, int]:
    """Return the level of a dense head's candidate, and its place among that level's. Each group repeats them all."""
    place = candidate % sum(counts_by_level)
    level = 0
    while place >= counts_by_level[level]:
        place -= counts_by_level[level]
        level += 1
    return level, place
