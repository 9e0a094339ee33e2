"""Finds the regions of an X-ray that are too dense to see through: the dark alarm behind the reason `opaque`."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import cv2
import numpy as np

from threatscope.core.arrays import Pixels


class Density(NamedTuple):
    """What a square of 3x3 pixels must be to count as dense. Wires and zips are thinner, and hide nothing."""

    level: int  # No channel is above this.
    spread: int  # The pixels' brightest channels differ by no more than this.


# Bags hold small black regions and larger dim ones, so each kind has a limit of its own. Scanners draw thick metal
# in dark colours as well as in black. A region of such a colour is opaque if nothing shows in it.
DENSITIES = {
    "black": Density(24, 255),
    "dark": Density(48, 255),
    "dark and featureless": Density(112, 4),
    "dim and featureless": Density(160, 4),
}
HALVED_FROM = 256  # An image with this shorter side, or a longer one, is searched at half its size.
_SQUARE = np.ones((3, 3), np.uint8)


class DenseRegion(NamedTuple):
    kind: str  # A key of DENSITIES.
    side: float  # The side of a square of the same area, in pixels.
    box_xyxy: tuple[int, int, int, int]


def dense_regions(rgb: Pixels, largest_sides: Mapping[str, float]) -> list[DenseRegion]:
    """For each kind in `largest_sides`, the connected regions of `rgb` (H, W, 3) that are larger than its side."""
    step = 2 if min(rgb.shape[:2]) >= HALVED_FROM else 1
    brightness = _brightest_channel(rgb, step)
    highest = cv2.dilate(brightness, _SQUARE)
    spread = highest - cv2.erode(brightness, _SQUARE)
    regions = []
    for kind, largest_side in largest_sides.items():
        centres = (highest <= DENSITIES[kind].level) & (spread <= DENSITIES[kind].spread)
        if step * math.sqrt(_SQUARE.size * np.count_nonzero(centres)) <= largest_side:
            continue  # Too few even if no two squares overlap, as in most bags.
        dense = cv2.dilate(centres.view(np.uint8), _SQUARE)
        if step * math.sqrt(cv2.countNonZero(dense)) <= largest_side:
            continue
        left, top, width, height = cv2.boundingRect(dense)
        _, _, components, _ = cv2.connectedComponentsWithStats(dense[top : top + height, left : left + width])
        for x, y, width, height, area in components[1:].tolist():
            if (side := step * math.sqrt(area)) > largest_side:
                x1, y1 = step * (left + x), step * (top + y)
                x2, y2 = min(x1 + step * width, rgb.shape[1]), min(y1 + step * height, rgb.shape[0])
                regions.append(DenseRegion(kind, side, (x1, y1, x2, y2)))
    return regions


def _brightest_channel(rgb: Pixels, step: int) -> Pixels:
    """Of every `step`th pixel in every `step`th row."""
    rows = rgb[::step]
    # With the channels side by side, a dilation takes their maximum many times faster than numpy does.
    brightest = cv2.dilate(rows.reshape(len(rows), -1), np.ones((1, 3), np.uint8))
    return np.ascontiguousarray(brightest[:, 1 :: 3 * step])
