"""Boxes as pixel corners, and masks as COCO keeps them."""

from typing import Any

import cv2
import numpy as np
import orjson
from hotcoco import mask as rle
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]


def areas(boxes_xyxy: Floats) -> Floats:
    return (boxes_xyxy[..., 2] - boxes_xyxy[..., 0]) * (boxes_xyxy[..., 3] - boxes_xyxy[..., 1])


def overlaps(first_xyxy: Floats, second_xyxy: Floats) -> Floats:
    """The area that boxes share. Leading axes broadcast."""
    low = np.maximum(first_xyxy[..., :2], second_xyxy[..., :2])
    high = np.minimum(first_xyxy[..., 2:], second_xyxy[..., 2:])
    return (high - low).clip(min=0).prod(-1)


def iou(first_xyxy: Floats, second_xyxy: Floats) -> Floats:
    shared = overlaps(first_xyxy, second_xyxy)
    return shared / np.maximum(areas(first_xyxy) + areas(second_xyxy) - shared, 1e-12)


def upright(points_xy: Floats, orientation: int, upright_wh: tuple[int, int]) -> Floats:
    """Move (N, 2) points from an image as it is stored to the image as its EXIF orientation shows it."""
    x, y = points_xy.T[::-1] if orientation >= 5 else points_xy.T
    x = upright_wh[0] - x if orientation in (2, 3, 6, 7) else x
    y = upright_wh[1] - y if orientation in (3, 4, 7, 8) else y
    return np.stack([x, y], 1)


def outlines(mask: NDArray[np.uint8]) -> list[Floats]:
    """The outer edges of a binary mask's parts, each (N, 2), along the pixels' borders to a quarter pixel."""
    x, y, width, height = cv2.boundingRect(mask)
    if not width:
        return []
    doubled = cv2.resize(mask[y : y + height, x : x + width], None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    contours, _ = cv2.findContours(doubled, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return [(contour[:, 0] + 0.5) / 2 + (x, y) for contour in contours]


def as_rle(segmentation: Any, size_wh: tuple[int, int]) -> dict[str, Any]:
    """COCO's compressed run lengths, from any of its three forms of `segmentation`."""
    width, height = size_wh
    if not segmentation:
        segmentation = {"size": [height, width], "counts": [width * height]}
    if isinstance(segmentation, list):
        return rle.merge(rle.frPyObjects(segmentation, height, width))
    return rle.frPyObjects(segmentation, height, width) if isinstance(segmentation["counts"], list) else segmentation


def polygons(mask_json: str, size_wh: tuple[int, int]) -> list[Floats]:
    """A stored mask as outlines, each (N, 2)."""
    segmentation = orjson.loads(mask_json)
    if isinstance(segmentation, list):
        return [np.array(part, float).reshape(-1, 2) for part in segmentation]
    return outlines(np.ascontiguousarray(rle.decode(as_rle(segmentation, size_wh))))


def one_polygon(parts: list[Floats]) -> Floats:
    """Join outlines by lines of no width, for YOLO, which has one polygon an object."""
    if len(parts) == 1:
        return parts[0]
    return np.concatenate([piece for part in parts for piece in (part, part[:1], parts[0][:1])])


def mask_area(mask_json: str, size_wh: tuple[int, int]) -> float:
    return float(rle.area(as_rle(orjson.loads(mask_json), size_wh)))
