"""Tiling and cropping: cuts a resized image into the parts that the network sees.

Most images are one tile. A long or large scan is several that overlap. A tile may be cropped to its content, and is
then letterboxed to one of a few shapes. An image's tiles never depend on the other images in its batch.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from threatscope.core.arrays import Pixels
from threatscope.core.letterbox import letterbox_pad, round_up_to_stride

Shape = tuple[int, int]  # Height and width, multiples of the stride.

BLANK_LEVELS = 2  # Of 255. Any pixel further than this from the background is content.
TILE_OVERLAP = 0.25  # The least share of a tile's side that its neighbour covers too.
MAX_SHAPES = 12  # Each is compiled by itself, which takes time and memory.
SHAPE_MUST_SHRINK_TO = 0.995  # One more shape is worth compiling if it leaves less than this share of the pixels.


class Tile(NamedTuple):
    """A part of a resized image, and where it lies in that image."""

    left: int
    top: int
    rgb: Pixels  # (H, W, 3), without padding.
    shape: Shape  # Of the network's input.

    @property
    def box_xyxy(self) -> tuple[int, int, int, int]:
        """The tile's corners in the resized image."""
        return self.left, self.top, self.left + self.rgb.shape[1], self.top + self.rgb.shape[0]

    def network_input(self) -> Pixels:
        """Return the tile's pixels, letterboxed to its shape."""
        return letterbox_pad(self.rgb, self.shape)


def split_into_tiles(
    rgb: Pixels, image_size: int, margin: int | None = None, shapes: Sequence[Sequence[int]] = (), *, stride: int
) -> list[Tile]:
    """Return the tiles of an (H, W, 3) image, row by row. None is longer than `image_size` on either side.

    With a `margin`, each is cropped to its content and that many pixels about it. A tile gets the first of `shapes`
    that holds it, or else the least multiples of `stride` that do.
    """
    tiles = []
    for top, left in product(_tile_starts(rgb.shape[0], image_size), _tile_starts(rgb.shape[1], image_size)):
        pixels = rgb[top : top + image_size, left : left + image_size]
        full_height = round_up_to_stride(pixels.shape[0], stride)
        full_width = round_up_to_stride(pixels.shape[1], stride)
        content = None if margin is None else _find_content(pixels, margin, stride)
        y, x, height, width = content or (0, 0, full_height, full_width)
        height, width = _first_shape_that_holds(height, width, shapes)
        # A crop that has grown to its shape moves up and left, to take real pixels before it takes padding.
        y = max(0, min(y, full_height - height))
        x = max(0, min(x, full_width - width))
        tiles.append(Tile(left + x, top + y, pixels[y : y + height, x : x + width], (height, width)))
    return tiles


def background(rgb: Pixels) -> tuple[int, ...]:
    """Return the colour of an image's corners. Each channel is their second highest, as one may show an object."""
    corners = (rgb[y, x].tolist() for y in (0, -1) for x in (0, -1))
    return tuple(sorted(channel)[2] for channel in zip(*corners, strict=True))


def choose_shapes(needed: Sequence[Shape], image_size: int) -> list[list[int]]:
    """Return a few input shapes, smallest first, that hold tiles like the `needed` ones in the fewest pixels.

    The last is the full square, which holds any tile. The others are added greedily, each time the one that saves most.
    """
    heights, widths = np.array(needed).T
    options = list(product(np.unique(heights).tolist(), np.unique(widths).tolist()))
    # (options, tiles): the pixels that a tile costs in a shape, and infinity if it does not fit.
    option_costs = np.array([np.where((heights <= h) & (widths <= w), h * w, np.inf) for h, w in options])
    chosen = [(image_size, image_size)]
    costs = np.full(len(needed), image_size**2)
    while len(chosen) < MAX_SHAPES:
        totals = np.minimum(option_costs, costs).sum(1)
        best = totals.argmin()
        if totals[best] >= SHAPE_MUST_SHRINK_TO * costs.sum():
            break
        chosen.append(options[best])
        costs = np.minimum(option_costs[best], costs)
    return [list(shape) for shape in sorted(chosen, key=math.prod)]


def _tile_starts(side: int, tile_side: int) -> list[int]:
    """Return where the tiles start along one side of an image. They are evenly spaced, and the last ends with it."""
    steps = math.ceil(max(0, side - tile_side) / (tile_side * (1 - TILE_OVERLAP)))
    return [0] + [step * (side - tile_side) // steps for step in range(1, steps + 1)]


def _first_shape_that_holds(height: int, width: int, shapes: Sequence[Sequence[int]]) -> Shape:
    for shape_height, shape_width in shapes:
        if shape_height >= height and shape_width >= width:
            return shape_height, shape_width
    return height, width


def _find_content(rgb: Pixels, margin: int, stride: int) -> tuple[int, int, int, int] | None:
    """Return the top, left, height and width of all that is not background, or None if there is nothing else.

    The box lies on the stride's grid, so the network's cells fall where they would in the whole tile.
    """
    height, width = rgb.shape[:2]
    # The result is the same wherever content lies within a band of this many rows, so one pass can merge each band.
    band_rows = math.gcd(margin, stride)
    is_content = _content_by_band(rgb.reshape(height, -1), band_rows, *_blank_range(background(rgb), width))
    bands = np.flatnonzero(is_content.any(1))
    if not len(bands):
        return None
    columns = np.flatnonzero(is_content.any(0)) // 3  # The three channels lie side by side.
    top = max(0, int(bands[0]) * band_rows - margin) // stride * stride
    left = max(0, int(columns[0]) - margin) // stride * stride
    bottom = min((bands[-1] + 1) * band_rows + margin, height)
    right = min(columns[-1] + 1 + margin, width)
    return top, left, round_up_to_stride(bottom - top, stride), round_up_to_stride(right - left, stride)


def _content_by_band(rows: Pixels, band_rows: int, lowest: Pixels, highest: Pixels) -> NDArray[np.bool_]:
    """Return (bands, values): whether any of a band's `rows` leaves the blank range there. The last may be short."""
    whole_rows = len(rows) // band_rows * band_rows
    parts = [rows[:whole_rows].reshape(-1, band_rows, rows.shape[1])]
    if whole_rows < len(rows):
        parts.append(rows[None, whole_rows:])
    return np.concatenate([(bands.min(1) < lowest) | (bands.max(1) > highest) for bands in parts])


@lru_cache(maxsize=64)
def _blank_range(colour: tuple[int, ...], width: int) -> tuple[Pixels, Pixels]:
    """Return the lowest and the highest values that are blank, for a row of `width` RGB pixels."""
    lowest = np.subtract(colour, BLANK_LEVELS).clip(0, 255).astype(np.uint8)
    highest = np.add(colour, BLANK_LEVELS).clip(0, 255).astype(np.uint8)
    return np.tile(lowest, width), np.tile(highest, width)
