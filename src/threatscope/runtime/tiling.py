"""The parts of a resized image that the network sees: its tiles, each cut to its content. They depend on it alone."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from threatscope.core.arrays import Pixels
from threatscope.core.preprocessing import letterbox_pad, round_up_to_stride

Shape = tuple[int, int]  # Height and width, multiples of the stride.

BLANK_LEVELS = 2  # Of 255. Any pixel further than this from the background is content.
TILE_OVERLAP = 0.25
MOST_SHAPES = 12  # Each is compiled by itself, which takes time and memory.


class Tile(NamedTuple):
    left: int
    top: int
    rgb: Pixels
    shape: Shape

    @property
    def box_xyxy(self) -> tuple[int, int, int, int]:
        return self.left, self.top, self.left + self.rgb.shape[1], self.top + self.rgb.shape[0]

    def network_input(self) -> Pixels:
        return letterbox_pad(self.rgb, self.shape)


def split_into_tiles(
    rgb: Pixels, image_size: int, margin: int | None = None, shapes: Sequence[Sequence[int]] = (), *, stride: int
) -> list[Tile]:
    """A `margin` crops to the content and that many pixels about it.

    With `shapes`, smallest first, each view has one of those. Otherwise it has the least that holds it.
    """
    found = []
    for top, left in product(*(_tile_starts(side, image_size) for side in rgb.shape[:2])):
        tile = rgb[top : top + image_size, left : left + image_size]
        whole = round_up_to_stride(tile.shape[0], stride), round_up_to_stride(tile.shape[1], stride)
        y, x, height, width = (margin is not None and content(tile, margin, stride)) or (0, 0, *whole)
        height, width = next(((h, w) for h, w in shapes if h >= height and w >= width), (height, width))
        # A view that has grown takes real pixels before it takes padding.
        y, x = max(0, min(y, whole[0] - height)), max(0, min(x, whole[1] - width))
        found.append(Tile(left + x, top + y, tile[y : y + height, x : x + width], (height, width)))
    return found


def background(rgb: Pixels) -> tuple[int, ...]:
    """The corners' colour. One of them may show something else."""
    corners = (rgb[y, x].tolist() for y in (0, -1) for x in (0, -1))
    return tuple(sorted(channel)[2] for channel in zip(*corners, strict=True))


def content(rgb: Pixels, margin: int, stride: int) -> tuple[int, int, int, int] | None:
    """Top, left, height and width of all that is not background, or None if all is.

    It lies on the stride's grid, so the network's cells fall where they would in the whole image.
    """
    height, width = rgb.shape[:2]
    low, span = _blank_row(background(rgb), width)
    differs = rgb.reshape(height, -1) - low > span  # A value below `low` wraps round to a high one.
    rows, columns = np.flatnonzero(differs.any(1)), np.flatnonzero(differs.any(0)) // 3
    if not len(rows):
        return None
    top, left = (max(0, int(own[0]) - margin) // stride * stride for own in (rows, columns))
    bottom, right = min(rows[-1] + 1 + margin, height), min(columns[-1] + 1 + margin, width)
    return top, left, round_up_to_stride(bottom - top, stride), round_up_to_stride(right - left, stride)


@lru_cache(maxsize=64)
def _blank_row(colour: tuple[int, ...], width: int) -> tuple[Pixels, Pixels]:
    """The lowest values that are blank, and how far above them the highest lie."""
    low, high = (np.add(colour, reach).clip(0, 255).astype(np.uint8) for reach in (-BLANK_LEVELS, BLANK_LEVELS))
    return np.tile(low, width), np.tile(high - low, width)


def choose_shapes(needed: Sequence[Shape], image_size: int) -> list[list[int]]:
    """A few shapes, smallest first, that hold views like these in the fewest pixels. The last holds any."""
    heights, widths = np.array(needed).T
    options = list(product(np.unique(heights).tolist(), np.unique(widths).tolist()))
    costs = np.array([np.where((heights <= h) & (widths <= w), h * w, np.inf) for h, w in options])
    chosen, cost = [(image_size, image_size)], np.full(len(needed), image_size**2)
    while len(chosen) < MOST_SHAPES and (totals := np.minimum(costs, cost).sum(1)).min() < 0.995 * cost.sum():
        chosen.append(options[totals.argmin()])
        cost = np.minimum(costs[totals.argmin()], cost)
    return [list(shape) for shape in sorted(chosen, key=math.prod)]


def _tile_starts(side: int, size: int) -> list[int]:
    steps = math.ceil(max(0, side - size) / (size * (1 - TILE_OVERLAP)))
    return [0] + [step * (side - size) // steps for step in range(1, steps + 1)]
