"""From a decoded image to a network's input. Training, evaluation and every way of serving come through here."""

import math

import cv2

from threatscope.core.arrays import Pixels
from threatscope.core.settings import Section

STRIDE = 32
PADDING = 114  # The grey that Ultralytics' augmentation pads with.
TOO_LONG = 1.5  # Times the training images' longest shape. Shrinking such a scan to fit would hide small threats.
MOST_TILES_ALONG, MOST_TILES_ACROSS = 48, 12


class Preprocessing(Section):
    image_size: int
    window: list[float] | None = None
    wiener: int | None = None
    aspect: float | None = None  # The longer side over the shorter, of the longest training images.
    tile: int | None = None  # The most pixels of an original that are scaled to `image_size`.

    def longer_side(self, width: int, height: int) -> int:
        """An image's longer side at the network's scale. Beyond `image_size`, it is scanned in tiles."""
        longer, shorter = max(width, height), min(width, height)
        span = min(float(longer), self.tile or math.inf)
        if self.aspect and longer > TOO_LONG * self.aspect * shorter:
            span = min(span, max(self.aspect * shorter, self.image_size))
        span = max(span, longer / MOST_TILES_ALONG, math.sqrt(width * height) / MOST_TILES_ACROSS)
        return round(self.image_size * longer / span)


def resize_longer_side(pixels: Pixels, longer_side: int, averaged_below: float = 1) -> Pixels:
    """Always RGB. Down to half size, interpolation still reads every pixel, and is much faster than averaging."""
    height, width = pixels.shape[:2]
    scale = longer_side / max(height, width)
    if scale != 1:
        size_wh = max(1, round(width * scale)), max(1, round(height * scale))
        # Averaging keeps thin blades that sampling would skip.
        pixels = cv2.resize(
            pixels, size_wh, interpolation=cv2.INTER_AREA if scale < averaged_below else cv2.INTER_LINEAR
        )
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if pixels.ndim == 2 else pixels


def round_up_to_stride(pixels: float) -> int:
    return math.ceil(pixels / STRIDE) * STRIDE


def letterbox_pad(rgb: Pixels, shape_hw: tuple[int, int]) -> Pixels:
    """Right and below."""
    below, right = shape_hw[0] - rgb.shape[0], shape_hw[1] - rgb.shape[1]
    return cv2.copyMakeBorder(rgb, 0, below, 0, right, cv2.BORDER_CONSTANT, value=(PADDING,) * 3)
