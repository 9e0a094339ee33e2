"""Selects the best candidates on the device, so that only those are copied to the host.

Postprocessing and the decision read three things: any score that is NaN, all candidates that reach `min_score` in
their order, and each class group's best score under `min_score`. A shortlist holds all three, unless it overflows.
The image's candidates are then copied whole.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from threatscope.core.arrays import Floats
from threatscope.models.candidates import CandidateBatch
from threatscope.models.device_constants import device_constant
from threatscope.runtime.postprocessing import Candidates, ClassGroups

SHORTLIST_LENGTH = 256  # For each group of classes.
UNUSED = -torch.inf  # The score in a row that a group has no candidate for.

# The columns of a shortlist.
BOX = slice(0, 4)
SCORE = 4
CLASS = 5
COEFFICIENTS = slice(6, None)


class ShortlistedBatch(NamedTuple):
    """The candidates of B images, on the device."""

    shortlists: Tensor  # (B, rows, columns) in float32, with the rows in the order of `candidates`.
    candidates: CandidateBatch


def shortlist(candidates: CandidateBatch, class_groups: ClassGroups) -> ShortlistedBatch:
    """Select each image's best candidates of each group. The work depends on shapes alone, as a CUDA graph needs."""
    scores = candidates.scores.float()
    priorities = scores.masked_fill(scores.isnan(), torch.inf)
    is_in_group = _group_membership(candidates.classes, class_groups)
    priorities_by_group = priorities[:, None].masked_fill(~is_in_group, UNUSED)
    best = priorities_by_group.topk(min(SHORTLIST_LENGTH, scores.shape[1]))

    # Postprocessing breaks ties between equal scores by the candidates' order, so that order is restored.
    indices, order = best.indices.flatten(1).sort()
    is_unused = best.values.flatten(1).gather(1, order) == UNUSED

    def select(field: Tensor) -> Tensor:
        """Turn (B, N, values) into (B, rows, values)."""
        return field.gather(1, indices[..., None].expand(-1, -1, field.shape[2])).float()

    columns = [
        select(candidates.boxes_xyxy),
        select(scores[..., None]).masked_fill(is_unused[..., None], UNUSED),
        select(candidates.classes[..., None]),
    ]
    if candidates.coefficients is not None:
        columns.append(select(candidates.coefficients))
    return ShortlistedBatch(torch.cat(columns, 2), candidates)


def copy_to_host(batch: ShortlistedBatch, image_count: int, min_score: float) -> list[Candidates]:
    """Return what a decision at `min_score` needs of the first `image_count` images. It shares no memory with `batch`.

    The shortlists take one transfer. More follow only for images that overflow, or that need their masks.
    """
    shortlists = batch.shortlists[:image_count].to("cpu", copy=True).numpy()
    # A NaN is not under `min_score` either. An image with fewer of these than a group has rows has lost none, and each
    # group has a row left for its best candidate under `min_score`.
    needed_counts = np.count_nonzero(~(shortlists[..., SCORE] < min_score), axis=1)
    overflowing = np.flatnonzero(needed_counts >= SHORTLIST_LENGTH).tolist()
    with_boxes = np.flatnonzero(needed_counts).tolist()

    on_device = batch.candidates
    boxes = _copy_images(on_device.boxes_xyxy, overflowing)
    scores = _copy_images(on_device.scores, overflowing)
    classes = _copy_images(on_device.classes, overflowing)
    coefficients = _copy_images(on_device.coefficients, overflowing)
    prototypes = _copy_images(on_device.prototypes, with_boxes)

    on_host = []
    for image, rows in enumerate(shortlists):
        if image in overflowing:
            candidates = Candidates(boxes[image], scores[image], classes[image], coefficients.get(image))
        else:
            candidates = _unpack(rows, has_masks=on_device.coefficients is not None)
        if on_device.prototypes is not None:
            no_pixels = np.zeros((on_device.prototypes.shape[1], 0, 0), np.float32)
            candidates = candidates._replace(prototypes=prototypes.get(image, no_pixels))
        on_host.append(candidates)
    return on_host


def _group_membership(classes: Tensor, class_groups: ClassGroups) -> Tensor:
    """Turn (B, N) class ids into (B, groups, N), which is true where a candidate's class is in the group."""
    group_by_class = {class_id: number for number, group in enumerate(class_groups) for class_id in group}
    group_numbers = [group_by_class[class_id] for class_id in range(len(group_by_class))]
    groups = device_constant(group_numbers, torch.int64, classes.device)[classes]
    return groups[:, None] == torch.arange(len(class_groups), device=classes.device)[:, None]


def _copy_images(field: Tensor | None, images: Sequence[int]) -> dict[int, NDArray[Any]]:
    """Copy some images' parts of a (B, ...) tensor to the host in one transfer, and return them by their index."""
    if field is None or not images:
        return {}
    selected = field[list(images)]
    if selected.is_floating_point():
        selected = selected.float()
    return dict(zip(images, selected.cpu().numpy(), strict=True))


def _unpack(rows: Floats, has_masks: bool) -> Candidates:
    """Return the candidates in one image's (rows, columns) shortlist, without prototypes."""
    rows = rows[rows[:, SCORE] != UNUSED]
    coefficients = rows[:, COEFFICIENTS] if has_masks else None
    return Candidates(rows[:, BOX], rows[:, SCORE], rows[:, CLASS].astype(np.int64), coefficients)
