"""Geometry of boxes, which are always pixel corners (x1, y1, x2, y2), and of outlines."""

import cv2
import numpy as np
from numpy.typing import NDArray

from threatscope.core.arrays import Floats


def areas(boxes_xyxy: Floats) -> Floats:
    return (boxes_xyxy[..., 2] - boxes_xyxy[..., 0]) * (boxes_xyxy[..., 3] - boxes_xyxy[..., 1])


def intersection_areas(first_xyxy: Floats, second_xyxy: Floats) -> Floats:
    """The area that boxes share. Leading axes broadcast."""
    low = np.maximum(first_xyxy[..., :2], second_xyxy[..., :2])
    high = np.minimum(first_xyxy[..., 2:], second_xyxy[..., 2:])
    return (high - low).clip(min=0).prod(-1)


def iou(first_xyxy: Floats, second_xyxy: Floats) -> Floats:
    shared = intersection_areas(first_xyxy, second_xyxy)
    return shared / np.maximum(areas(first_xyxy) + areas(second_xyxy) - shared, 1e-12)


def apply_exif_orientation(points_xy: Floats, orientation: int, upright_wh: tuple[int, int]) -> Floats:
    """Move (N, 2) points from an image as it is stored to the image as its EXIF orientation shows it."""
    x, y = points_xy.T[::-1] if orientation >= 5 else points_xy.T
    x = upright_wh[0] - x if orientation in (2, 3, 6, 7) else x
    y = upright_wh[1] - y if orientation in (3, 4, 7, 8) else y
    return np.stack([x, y], 1)


def mask_outlines(mask: NDArray[np.uint8]) -> list[Floats]:
    """The outer edges of a binary mask's parts, each (N, 2), along the pixels' borders to a quarter pixel."""
    x, y, width, height = cv2.boundingRect(mask)
    if not width:
        return []
    doubled = cv2.resize(mask[y : y + height, x : x + width], None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    contours, _ = cv2.findContours(doubled, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return [(contour[:, 0] + 0.5) / 2 + (x, y) for contour in contours]
