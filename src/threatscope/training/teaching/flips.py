"""Test-time augmentation: an image is shown in several flips, and their boxes are fused into one for each object."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from threatscope.core.arrays import Floats, Pixels
from threatscope.core.boxes import iou
from threatscope.core.detections import NO_DETECTIONS, Detections
from threatscope.training.scored_boxes import join_detections

SAME_OBJECT_IOU = 0.5


class Flip(NamedTuple):
    """One of the eight ways to lay an image down. It is mirrored first, and transposed afterwards."""

    mirror_x: bool = False
    mirror_y: bool = False
    transpose: bool = False

    def apply(self, rgb: Pixels) -> Pixels:
        """Return a flipped copy of an (H, W, 3) image."""
        if self.mirror_x:
            rgb = cv2.flip(rgb, 1)
        if self.mirror_y:
            rgb = cv2.flip(rgb, 0)
        return cv2.transpose(rgb) if self.transpose else rgb

    def undo(self, boxes_xyxy: Floats) -> Floats:
        """Move (N, 4) boxes from the flipped image back to the original. Both are in shares of their image's sides."""
        x1, y1, x2, y2 = boxes_xyxy.T
        if self.transpose:
            x1, y1, x2, y2 = y1, x1, y2, x2
        if self.mirror_x:
            x1, x2 = 1 - x2, 1 - x1
        if self.mirror_y:
            y1, y2 = 1 - y2, 1 - y1
        return np.stack([x1, y1, x2, y2], 1)


def fuse_boxes(views: Sequence[Detections]) -> Detections:
    """Return one box for each object that any view of an image shows, best first.

    A class's score is its mean over the views, with 0 for a view that misses it. The object gets its best class, and
    the mean of its boxes weighted by their scores, as in weighted boxes fusion (Solovyev et al. 2021).
    """
    boxes, scores, class_ids = join_detections(views)[:3]
    view_ids = np.repeat(np.arange(len(views)), [len(view.scores) for view in views])

    objects = []
    remaining = np.argsort(-scores, kind="stable")
    while len(remaining):
        is_same = iou(boxes[remaining], boxes[remaining[0]]) >= SAME_OBJECT_IOU
        is_same[0] = True
        members, remaining = remaining[is_same], remaining[~is_same]
        best_by_view = np.zeros((len(views), class_ids.max() + 1))
        np.maximum.at(best_by_view, (view_ids[members], class_ids[members]), scores[members])
        class_scores = best_by_view.mean(0)
        box = np.average(boxes[members], 0, scores[members])
        objects.append((box, class_scores.max(), class_scores.argmax()))
    if not objects:
        return NO_DETECTIONS
    objects.sort(key=lambda fused: -fused[1])
    fused_boxes, fused_scores, fused_classes = map(np.array, zip(*objects, strict=True))
    return Detections(fused_boxes, fused_scores, fused_classes)
