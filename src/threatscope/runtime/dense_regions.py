"""Finds the regions of an X-ray that are too dense to see through: the dark alarm behind the reason `opaque`."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import cv2
import numpy as np

from threatscope.io.images import Pixels

# A pixel is dense at a level if no channel is above it. Bags hold small black regions and larger dim ones, so each
# level has a limit of its own.
DENSE_LEVELS = (72, 48, 24)
HALVED_FROM = 256  # An image with this shorter side, or a longer one, is searched at half its size.


class DenseRegion(NamedTuple):
    level: int
    side: float  # The side of a square of the same area, in pixels.
    box_xyxy: tuple[int, int, int, int]


def dense_regions(rgb: Pixels, largest_sides: Mapping[int, float]) -> list[DenseRegion]:
    """For each level in `largest_sides`, the connected regions of `rgb` (H, W, 3) that are larger than its side."""
    step = 2 if min(rgb.shape[:2]) >= HALVED_FROM else 1
    brightness = _without_thin_parts(rgb, step)
    regions = []
    for level, largest_side in largest_sides.items():
        dense = cv2.compare(brightness, level, cv2.CMP_LE)
        if step * math.sqrt(cv2.countNonZero(dense)) <= largest_side:
            continue
        left, top, width, height = cv2.boundingRect(dense)
        _, _, components, _ = cv2.connectedComponentsWithStats(dense[top : top + height, left : left + width])
        for x, y, width, height, area in components[1:].tolist():
            if (side := step * math.sqrt(area)) > largest_side:
                x1, y1 = step * (left + x), step * (top + y)
                x2, y2 = min(x1 + step * width, rgb.shape[1]), min(y1 + step * height, rgb.shape[0])
                regions.append(DenseRegion(level, side, (x1, y1, x2, y2)))
    return regions


def _without_thin_parts(rgb: Pixels, step: int) -> Pixels:
    """The brightest channel of every `step`th pixel, closed by a 3x3 square. Wires and zips hide nothing."""
    rows = rgb[::step]
    # With the channels side by side, one dilation takes the maximum over them and over the square.
    brightest = cv2.dilate(rows.reshape(len(rows), -1), np.ones((3, 3 * (2 * step + 1)), np.uint8))
    return cv2.erode(np.ascontiguousarray(brightest[:, 1 :: 3 * step]), np.ones((3, 3), np.uint8))
