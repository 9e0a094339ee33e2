"""Letterboxing: from a decoded image to a network's input, for training, evaluation and serving alike.

The image is resized with its aspect ratio kept, and padded with grey on the right and below. Its top left corner stays
at (0, 0), so a box goes back to the original by scaling alone.
"""

import math

import cv2

from threatscope.core.arrays import Pixels

PADDING = 114  # The grey that Ultralytics' augmentation pads with.


def resize_longer_side(pixels: Pixels, longer_side: int, averaged_below: float = 1) -> Pixels:
    """Scale a grey or RGB image so that its longer side has this many pixels, and return it as RGB (H, W, 3).

    Pixels are averaged if the scale is under `averaged_below`, and interpolated otherwise. Down to a scale of 0.5,
    interpolation still reads every pixel, and is much faster.
    """
    height, width = pixels.shape[:2]
    scale = longer_side / max(height, width)
    if scale != 1:
        size_wh = max(1, round(width * scale)), max(1, round(height * scale))
        # Averaging keeps thin blades that sampling would skip.
        interpolation = cv2.INTER_AREA if scale < averaged_below else cv2.INTER_LINEAR
        pixels = cv2.resize(pixels, size_wh, interpolation=interpolation)
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if pixels.ndim == 2 else pixels


def round_up_to_stride(pixels: float, stride: int) -> int:
    """Return the least multiple of the stride that is at least `pixels`."""
    return math.ceil(pixels / stride) * stride


def letterbox_pad(rgb: Pixels, shape_hw: tuple[int, int]) -> Pixels:
    """Pad an (H, W, 3) image with grey, on the right and below, to the height and width `shape_hw`."""
    below = shape_hw[0] - rgb.shape[0]
    right = shape_hw[1] - rgb.shape[1]
    return cv2.copyMakeBorder(rgb, 0, below, 0, right, cv2.BORDER_CONSTANT, value=(PADDING,) * 3)
