"""Geometry of boxes and of masks' outlines. A box is always its pixel corners (x1, y1, x2, y2)."""

import cv2
import numpy as np
from numpy.typing import NDArray

from threatscope.core.arrays import Floats

# The EXIF orientations that swap the axes, and those that then mirror each axis.
_TRANSPOSED = (5, 6, 7, 8)
_MIRRORED_IN_X = (2, 3, 6, 7)
_MIRRORED_IN_Y = (3, 4, 7, 8)


def areas(boxes_xyxy: Floats) -> Floats:
    """Return the area of each of (..., 4) boxes, in square pixels."""
    return (boxes_xyxy[..., 2] - boxes_xyxy[..., 0]) * (boxes_xyxy[..., 3] - boxes_xyxy[..., 1])


def intersection_areas(first_xyxy: Floats, second_xyxy: Floats) -> Floats:
    """Return the area that each pair of (..., 4) boxes shares. The leading axes broadcast."""
    top_left = np.maximum(first_xyxy[..., :2], second_xyxy[..., :2])
    bottom_right = np.minimum(first_xyxy[..., 2:], second_xyxy[..., 2:])
    return (bottom_right - top_left).clip(min=0).prod(-1)


def iou(first_xyxy: Floats, second_xyxy: Floats) -> Floats:
    """Return the intersection over union of each pair of (..., 4) boxes. The leading axes broadcast."""
    intersection = intersection_areas(first_xyxy, second_xyxy)
    union = areas(first_xyxy) + areas(second_xyxy) - intersection
    return intersection / np.maximum(union, 1e-12)


def apply_exif_orientation(points_xy: Floats, orientation: int, upright_wh: tuple[int, int]) -> Floats:
    """Move (N, 2) points from an image as it is stored to the image as its EXIF orientation shows it."""
    x, y = points_xy.T
    if orientation in _TRANSPOSED:
        x, y = y, x
    if orientation in _MIRRORED_IN_X:
        x = upright_wh[0] - x
    if orientation in _MIRRORED_IN_Y:
        y = upright_wh[1] - y
    return np.stack([x, y], 1)


def mask_outlines(mask: NDArray[np.uint8]) -> list[Floats]:
    """Return the outer edge of each part of a binary (H, W) mask, as (N, 2) points in x, y order."""
    x, y, width, height = cv2.boundingRect(mask)
    if not width:
        return []
    # OpenCV's contours pass through the centres of pixels. At twice the size, those lie within a quarter of a pixel
    # of the mask's true border.
    doubled = cv2.resize(mask[y : y + height, x : x + width], None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    contours, _ = cv2.findContours(doubled, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return [(contour[:, 0] + 0.5) / 2 + (x, y) for contour in contours]
