"""From a decoded image to a network's input. Training, evaluation and every way of serving come through here."""

import cv2
import numpy as np

from threatscope.config.section import Section
from threatscope.data.decode import Pixels

STRIDE = 32
PADDING = 114  # The grey that Ultralytics' augmentation pads with.


class Preprocessing(Section):
    image_size: int
    window: list[float] | None = None
    wiener: int | None = None


def resized(pixels: Pixels, image_size: int) -> Pixels:
    """RGB, with the longer side at `image_size`."""
    height, width = pixels.shape[:2]
    scale = image_size / max(height, width)
    if scale != 1:
        size_wh = max(1, round(width * scale)), max(1, round(height * scale))
        # Averaging keeps thin blades that sampling would skip.
        pixels = cv2.resize(pixels, size_wh, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if pixels.ndim == 2 else pixels


def padded(rgb: Pixels, square: bool = False) -> Pixels:
    """Pad right and below to the stride. The shape depends on this image alone, never on its batch."""
    height, width = rgb.shape[:2]
    sides = (max(height, width),) * 2 if square else (height, width)
    canvas = np.full((*(-(-side // STRIDE) * STRIDE for side in sides), 3), PADDING, np.uint8)
    canvas[:height, :width] = rgb
    return canvas
