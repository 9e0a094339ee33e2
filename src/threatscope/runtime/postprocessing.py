"""Postprocessing: from a network's candidates to detections in the original image, whichever backend ran it.

The steps are a score cut-off, clipping, non-maximum suppression (NMS), masks, and the merging of an image's tiles.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from threatscope.core.arrays import Floats
from threatscope.core.boxes import areas, intersection_areas, mask_outlines
from threatscope.core.detections import MAX_DETECTIONS, Detections
from threatscope.runtime.nms import non_maximum_suppression
from threatscope.runtime.tiling import Tile

MAX_BOXES_BEFORE_NMS = 3000  # For each group of classes.
DUPLICATE_SHARE = 0.7  # A box is a duplicate if more than this share of it lies in a better one from another tile.
MASK_STRIDE = 4  # A mask's logits have one value for this many pixels each way.

ClassGroups = Sequence[Sequence[int]]  # Class ids that may compete, such as all threats. See `Manifest.class_groups`.
Indices = NDArray[np.intp]


class Candidates(NamedTuple):
    """What a network puts out for one tile: N scored boxes, before any threshold or NMS."""

    boxes_xyxy: Floats  # (N, 4), in the tile's pixels.
    scores: Floats  # (N,)
    classes: NDArray[np.int64]  # (N,)
    coefficients: Floats | None = None  # (N, M): a mask's logits are the sum of the prototypes with these weights.
    prototypes: Floats | None = None  # (M, H/4, W/4)


def postprocess(
    candidates: Candidates, tile: Tile, scale_xy: Floats, min_score: float, nms: bool, class_groups: ClassGroups
) -> Detections:
    """Return one tile's detections that score at least `min_score`, best first, in the original image's pixels.

    `scale_xy` (2,) takes the resized image's pixels to the original's. Each of `class_groups` has its own cap on the
    number of boxes, so that a crowd of people cannot push out a gun.
    Raises `FloatingPointError` if a score, or a box that scores enough, is NaN.
    """
    if np.isnan(candidates.scores).any():
        raise FloatingPointError("the network's scores are not numbers")
    ranked = np.flatnonzero(candidates.scores >= min_score)
    ranked = ranked[np.argsort(-candidates.scores[ranked], kind="stable")]
    scores = candidates.scores[ranked]
    class_ids = candidates.classes[ranked]
    boxes = candidates.boxes_xyxy[ranked]
    if np.isnan(boxes).any():  # Such a box has no area, so a confident threat would be dropped below.
        raise FloatingPointError("the network's boxes are not numbers")
    height, width = tile.rgb.shape[:2]
    boxes = np.minimum(np.maximum(boxes, 0), (width, height, width, height))

    # From here on, `kept` indexes the ranked boxes. One that lay in the padding has no area once it is clipped.
    kept = np.flatnonzero((boxes[:, 2:] - boxes[:, :2]).min(1) > 0)
    kept = _cap_each_group(kept, class_ids, class_groups, MAX_BOXES_BEFORE_NMS)
    if nms and len(kept) > 1:
        kept = kept[non_maximum_suppression(boxes[kept], scores[kept], class_ids[kept])]
    kept = _cap_each_group(kept, class_ids, class_groups, MAX_DETECTIONS)
    boxes = boxes[kept]

    tile_corner_xy = np.array([tile.left, tile.top])

    def to_original(points_xy: Floats) -> Floats:
        return (points_xy + tile_corner_xy) * scale_xy

    polygons = None
    if candidates.coefficients is not None and candidates.prototypes is not None:
        mask_logits = np.einsum("nm,mhw->nhw", candidates.coefficients[ranked[kept]], candidates.prototypes)
        polygons = []
        for logits, box in zip(mask_logits, boxes, strict=True):
            outlines = _outlines_inside_box(logits, box)
            polygons.append([to_original(outline).round(2).ravel().tolist() for outline in outlines])
    original_boxes = to_original(boxes.reshape(-1, 2)).reshape(-1, 4)
    return Detections(original_boxes, scores[kept], class_ids[kept], polygons)


def merge_tiles(tiles: Sequence[Detections], class_groups: ClassGroups) -> Detections:
    """Return one image's detections, best first, from those of its tiles.

    An object in an overlap is seen twice, and once perhaps only in part. IoU would miss that, so a box is dropped if
    most of it lies inside a better box of its class from another tile.
    """
    if len(tiles) == 1:
        return tiles[0]
    boxes = np.concatenate([tile.boxes_xyxy for tile in tiles])
    scores = np.concatenate([tile.scores for tile in tiles])
    class_ids = np.concatenate([tile.class_ids for tile in tiles])
    tile_ids = np.repeat(np.arange(len(tiles)), [len(tile.scores) for tile in tiles])

    def is_duplicate(index: int, better: list[int]) -> bool:
        same_class = [other for other in better if class_ids[other] == class_ids[index]]
        from_other_tiles = [other for other in same_class if tile_ids[other] != tile_ids[index]]
        shared_areas = intersection_areas(boxes[from_other_tiles], boxes[index])
        return bool((shared_areas > DUPLICATE_SHARE * areas(boxes[index])).any())

    ranked = np.argsort(-scores, kind="stable")
    kept: list[int] = []
    for group in class_groups:
        kept_in_group: list[int] = []
        for index in ranked[np.isin(class_ids[ranked], group)]:
            if not is_duplicate(index, kept_in_group):
                kept_in_group.append(index)
            if len(kept_in_group) == MAX_DETECTIONS:
                break
        kept += kept_in_group
    kept.sort(key=lambda index: -scores[index])

    polygons = [mask for tile in tiles for mask in tile.polygons or []]
    kept_polygons = [polygons[index] for index in kept] if polygons else None
    return Detections(boxes[kept], scores[kept], class_ids[kept], kept_polygons)


def _cap_each_group(indices: Indices, class_ids: NDArray[np.int64], class_groups: ClassGroups, cap: int) -> Indices:
    """Return those of `indices`, which are sorted best first, that are among the first `cap` of their class group."""
    if len(indices) <= cap:
        return indices
    is_within_cap = np.ones(len(indices), bool)
    for group in class_groups:
        in_group = np.flatnonzero(np.isin(class_ids[indices], group))
        is_within_cap[in_group[cap:]] = False
    return indices[is_within_cap]


def _outlines_inside_box(logits: Floats, box_xyxy: Floats) -> list[Floats]:
    """Return the (N, 2) outline of each part of a mask that lies inside its box, in the tile's pixels."""
    x1, y1 = np.floor(box_xyxy[:2]).astype(int).tolist()
    x2, y2 = np.ceil(box_xyxy[2:]).astype(int).tolist()
    mask = cv2.resize(logits, None, fx=MASK_STRIDE, fy=MASK_STRIDE)[y1:y2, x1:x2] > 0
    return [outline + np.array([x1, y1]) for outline in mask_outlines(mask.view(np.uint8))]
