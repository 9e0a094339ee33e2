"""From what a network proposes for a view, whichever runtime ran it, to boxes in the original image."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from threatscope.core.arrays import Floats
from threatscope.core.boxes import areas, intersection_areas, mask_outlines
from threatscope.core.detections import MAX_DETECTIONS, Detections
from threatscope.runtime.tiling import Tile

NMS_IOU = 0.6
MOST_CANDIDATES = 3000
SEEN_TWICE = 0.7  # The share of a box that lies in a better one from another tile.

ClassGroups = Sequence[Sequence[int]]  # As `Manifest.class_groups`.


class Candidates(NamedTuple):
    boxes_xyxy: Floats  # (N, 4), in the view's pixels
    scores: Floats
    classes: NDArray[np.int64]
    coefficients: Floats | None = None  # (N, M): a mask is their sum over the prototypes
    prototypes: Floats | None = None  # (M, H/4, W/4)


def postprocess(
    proposals: Candidates, view: Tile, scale_xy: Floats, floor: float, nms: bool, class_groups: ClassGroups
) -> Detections:
    """Best first. `scale_xy` takes the resized image's pixels to the original's.

    Each of `class_groups` has a cap on boxes of its own, so that a crowd of people cannot push out a gun.
    """
    if np.isnan(proposals.scores).any():
        raise FloatingPointError("the network's scores are not numbers")
    kept = np.flatnonzero(proposals.scores >= floor)
    kept = kept[np.argsort(-proposals.scores[kept], kind="stable")]
    boxes = np.minimum(np.maximum(proposals.boxes_xyxy[kept], 0), view.rgb.shape[1::-1] * 2)
    sizes = boxes[:, 2:] - boxes[:, :2]
    best = np.flatnonzero(sizes.min(1) > 0)  # A box in the padding has no area once it is clipped.
    best = best[_within_cap(proposals.classes[kept[best]], class_groups, MOST_CANDIDATES)]
    if nms and len(best) > 1:
        xywh = np.hstack([boxes[best, :2], sizes[best]])
        scores, classes = proposals.scores[kept[best]], proposals.classes[kept[best]].astype(np.int32)
        best = best[np.sort(cv2.dnn.NMSBoxesBatched(xywh, scores, classes, 0, NMS_IOU))]
    best = best[_within_cap(proposals.classes[kept[best]], class_groups, MAX_DETECTIONS)]
    kept, boxes, corner = kept[best], boxes[best], np.array([view.left, view.top])

    masks = None
    if proposals.coefficients is not None and proposals.prototypes is not None:
        logits = np.einsum("nm,mhw->nhw", proposals.coefficients[kept], proposals.prototypes)
        masks = [
            [((part + corner) * scale_xy).round(2).ravel().tolist() for part in _outlines(plane, box)]
            for plane, box in zip(logits, boxes, strict=True)
        ]
    placed = ((boxes.reshape(-1, 2) + corner) * scale_xy).reshape(-1, 4)
    return Detections(placed, proposals.scores[kept], proposals.classes[kept], masks)


def merge_tiles(tiles: Sequence[Detections], class_groups: ClassGroups) -> Detections:
    """One image's boxes from its tiles'. An object in an overlap is seen twice, and once perhaps only in part."""
    if len(tiles) == 1:
        return tiles[0]
    boxes, scores, classes = (np.concatenate([tile[field] for tile in tiles]) for field in range(3))
    origins = np.repeat(np.arange(len(tiles)), [len(tile.scores) for tile in tiles])
    kept: list[int] = []
    by_score = np.argsort(-scores, kind="stable")
    for group in class_groups:
        of_group: list[int] = []
        for at in by_score[np.isin(classes[by_score], group)]:
            rivals = [other for other in of_group if classes[other] == classes[at] and origins[other] != origins[at]]
            if not (intersection_areas(boxes[rivals], boxes[at]) > SEEN_TWICE * areas(boxes[at])).any():
                of_group.append(at)
            if len(of_group) == MAX_DETECTIONS:
                break
        kept += of_group
    kept.sort(key=lambda at: -scores[at])
    polygons = [parts for tile in tiles for parts in tile.polygons or []]
    return Detections(boxes[kept], scores[kept], classes[kept], [polygons[at] for at in kept] if polygons else None)


def _within_cap(class_ids: NDArray[np.int64], class_groups: ClassGroups, most: int) -> NDArray[np.bool_]:
    """Of boxes that are sorted best first, which are among the first `most` of their group."""
    within = np.ones(len(class_ids), bool)
    if len(class_ids) > most:
        for group in class_groups:
            within[np.flatnonzero(np.isin(class_ids, group))[most:]] = False
    return within


def _outlines(logits: Floats, box_xyxy: Floats) -> list[Floats]:
    """The mask inside its box, from logits at a quarter of the view's size."""
    x1, y1 = np.floor(box_xyxy[:2]).astype(int).tolist()
    x2, y2 = np.ceil(box_xyxy[2:]).astype(int).tolist()
    inside = cv2.resize(logits, None, fx=4, fy=4)[y1:y2, x1:x2] > 0
    return [part + np.array([x1, y1]) for part in mask_outlines(inside.view(np.uint8))]
