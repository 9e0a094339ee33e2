"""A model's labels are `Detections`. These functions select and join them, and make a batch's targets of them."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from threatscope.core.detections import Detections
from threatscope.models.batch import Targets


def select_detections(detections: Detections, is_kept: NDArray[np.bool_]) -> Detections:
    """Return the boxes for which `is_kept` is true, without masks."""
    return Detections(detections.boxes_xyxy[is_kept], detections.scores[is_kept], detections.class_ids[is_kept])


def join_detections(parts: Sequence[Detections]) -> Detections:
    """Return the boxes of all parts in their order, without masks."""
    return Detections(
        np.concatenate([part.boxes_xyxy for part in parts]),
        np.concatenate([part.scores for part in parts]),
        np.concatenate([part.class_ids for part in parts]),
    )


def scale_boxes(detections: Detections, scale_xy: tuple[float, float]) -> Detections:
    """Return the detections with their x and y multiplied by these factors."""
    return detections._replace(boxes_xyxy=detections.boxes_xyxy * np.tile(scale_xy, 2))


def as_targets(labels: Sequence[Detections], side: int) -> Targets:
    """Return the targets of a batch from each image's labels, which are in the pixels of a square of `side`."""
    joined = join_detections(labels)
    top_left, bottom_right = np.hsplit(joined.boxes_xyxy / side, 2)
    boxes_cxcywh = np.hstack([(top_left + bottom_right) / 2, bottom_right - top_left])
    image_indices = np.repeat(np.arange(len(labels)), [len(image.scores) for image in labels])
    return Targets(
        image_indices=torch.from_numpy(image_indices),
        class_ids=torch.from_numpy(joined.class_ids),
        boxes_cxcywh=torch.from_numpy(boxes_cxcywh).float(),
        scores=torch.from_numpy(joined.scores).float() if (joined.scores < 1).any() else None,
    )
