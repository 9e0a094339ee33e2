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
    """A connected region that is too dense to see through."""

    kind: str  # A key of DENSITIES.
    side: float  # The side of a square of the same area, in pixels.
    box_xyxy: tuple[int, int, int, int]


def find_dense_regions(rgb: Pixels, largest_sides: Mapping[str, float]) -> list[DenseRegion]:
    """Return the connected dense regions of an (H, W, 3) image that are too large.

    `largest_sides` names the kinds of density to look for, each with the largest `side` that is allowed, in pixels.
    """
    step = 2 if min(rgb.shape[:2]) >= HALVED_FROM else 1
    brightness = _brightest_channel(rgb, step)
    highest = cv2.dilate(brightness, _SQUARE)
    spread = highest - cv2.erode(brightness, _SQUARE)
    regions = []
    for kind, largest_side in largest_sides.items():
        square_centres = (highest <= DENSITIES[kind].level) & (spread <= DENSITIES[kind].spread)
        if step * math.sqrt(_SQUARE.size * np.count_nonzero(square_centres)) <= largest_side:
            continue  # There are too few dense squares even if no two overlap, as in most bags.
        dense_mask = cv2.dilate(square_centres.view(np.uint8), _SQUARE)
        if step * math.sqrt(cv2.countNonZero(dense_mask)) <= largest_side:
            continue
        for x, y, width, height, area in _connected_components(dense_mask):
            side = step * math.sqrt(area)
            if side > largest_side:
                right = min(step * (x + width), rgb.shape[1])
                bottom = min(step * (y + height), rgb.shape[0])
                regions.append(DenseRegion(kind, side, (step * x, step * y, right, bottom)))
    return regions


def _connected_components(mask: Pixels) -> list[tuple[int, int, int, int, int]]:
    """Return the x, y, width, height and area of each part of a binary mask."""
    # The search is slow, so it covers only the box that holds all the parts.
    left, top, mask_width, mask_height = cv2.boundingRect(mask)
    _, _, statistics, _ = cv2.connectedComponentsWithStats(mask[top : top + mask_height, left : left + mask_width])
    parts = statistics[1:].tolist()  # The first is the background.
    return [(left + x, top + y, width, height, area) for x, y, width, height, area in parts]


def _brightest_channel(rgb: Pixels, step: int) -> Pixels:
    """Return the brightest channel's value for every `step`th pixel in every `step`th row."""
    rows = rgb[::step]
    # With the channels side by side, a dilation takes their maximum many times faster than numpy does.
    brightest = cv2.dilate(rows.reshape(len(rows), -1), np.ones((1, 3), np.uint8))
    return np.ascontiguousarray(brightest[:, 1 :: 3 * step])
