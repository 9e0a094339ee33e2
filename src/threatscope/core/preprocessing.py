"""The settings of a bundle's preprocessing, and the scale that they give an image. `letterbox` does the resizing."""

import math

from threatscope.core.settings import Section

# A scan that is this many times as elongated as the training images is tiled. Shrinking it would hide small threats.
MAX_ELONGATION = 1.5
# Beyond these, an image is shrunk after all: the tiles along its longer side, and along a square of the same area.
MAX_TILES_ALONG = 48
MAX_TILES_ACROSS = 12


class Preprocessing(Section):
    """How a bundle's images are read, filtered and scaled."""

    image_size: int  # The longest side of a network's input, in pixels.
    window: list[float] | None = None  # The values of a deep image that become 0 and 255.
    wiener: int | None = None  # The side of the Wiener filter's window, in pixels.
    aspect: float | None = None  # The longer side over the shorter, of the longest training images.
    tile: int | None = None  # The most pixels of an original that are scaled to `image_size`.

    def longer_side(self, width: int, height: int) -> int:
        """Return an image's longer side at the network's scale. Beyond `image_size`, it is scanned in tiles."""
        longer = max(width, height)
        shorter = min(width, height)
        # The span is how many of the original's pixels become `image_size` pixels.
        span = min(float(longer), self.tile or math.inf)
        if self.aspect and longer > MAX_ELONGATION * self.aspect * shorter:
            span = min(span, max(self.aspect * shorter, self.image_size))
        span = max(span, longer / MAX_TILES_ALONG, math.sqrt(width * height) / MAX_TILES_ACROSS)
        return round(self.image_size * longer / span)
