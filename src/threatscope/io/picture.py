"""What every format's reader returns: first a header (`Picture`), and on request the stored values (`Samples`)."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from threatscope.core.arrays import Pixels

_STRIP_PIXELS = 1 << 18
# For each EXIF orientation, OpenCV's code for the flip that it needs. Orientations 5 to 8 are transposed first.
_FLIP_CODES = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}


class Samples(NamedTuple):
    """A picture's values in their stored depth and orientation. Zero is black, unless they are `inverted`."""

    colour: NDArray[Any]  # Grey (H, W) or RGB (H, W, 3).
    alpha: NDArray[Any] | None = None  # (H, W). Zero is transparent.
    stated_white: int | None = None  # The value of white, if the header gives one between 8 and 16 bits.
    premultiplied: bool = False  # Whether the colours have been multiplied by the alpha.
    inverted: bool = False  # Whether to swap black and white once the window has been applied.


@dataclass(slots=True)
class Picture:
    """A picture whose header has been read. Its width and height are as stored."""

    width: int
    height: int
    peak_bytes: int  # The most memory that its arrays take, from decoding to the 8-bit result.
    read: Callable[[], Samples]  # Decodes the pixels.
    end: int = 0  # The offset in the file of the first byte after the picture's data.
    orientation: int = 1  # As in EXIF.
    # Decodes faster, at a smaller size. It takes the most times that a side may shrink, and whether grey will do.
    read_reduced: Callable[[int, bool], Samples] | None = None
    previews: Sequence["Picture"] = ()  # Smaller pictures that the file's own structure lists.
    mentions_map: bool = False  # Its metadata speaks of a gain map, a depth map or a matte.

    @property
    def upright_wh(self) -> tuple[int, int]:
        """The (width, height) after the EXIF orientation has been applied."""
        return (self.height, self.width) if self.orientation >= 5 else (self.width, self.height)


def split_alpha(values: NDArray[Any], stated_white: int | None = None) -> Samples:
    """Separate the colour from the alpha in an array (H, W) or (H, W, C): grey, grey and alpha, RGB or RGBA."""
    if values.ndim == 2 or values.shape[2] == 3:
        return Samples(values, None, stated_white)
    colour = values[..., :3] if values.shape[2] == 4 else values[..., 0]
    return Samples(colour, values[..., -1] if values.shape[2] > 1 else None, stated_white)


def array_bytes(width: int, height: int, channels: int, sample_bytes: int = 1) -> int:
    """Return the peak memory for a decoded array and for the 8-bit arrays that are made from it."""
    per_pixel = channels * sample_bytes
    if channels in (2, 4):  # Removing the alpha makes an RGB image.
        per_pixel += 3 if sample_bytes == 1 else 3 + channels
    elif sample_bytes > 1:
        per_pixel += channels
    return width * height * per_pixel


def strips(values: NDArray[Any]) -> Iterator[tuple[slice, slice]]:
    """Yield (rows, columns) slices that cover an image in small parts, so that arithmetic needs no full-size copy."""
    height, width = values.shape[:2]
    rows = max(1, _STRIP_PIXELS // width)
    for top in range(0, height, rows):
        for left in range(0, width, _STRIP_PIXELS):
            yield slice(top, top + rows), slice(left, left + _STRIP_PIXELS)


def apply_orientation(pixels: Pixels, orientation: int) -> Pixels:
    """Rotate and mirror an image as its EXIF orientation, 1 to 8, says. The result is contiguous."""
    if orientation >= 5:
        pixels = cv2.transpose(pixels)
    flip_code = _FLIP_CODES.get(orientation)
    if flip_code is None:
        return np.ascontiguousarray(pixels)
    # A transposed image is our copy, so it can be flipped in place.
    return cv2.flip(pixels, flip_code, pixels if orientation >= 5 else None)


def to_grey(pixels: Pixels) -> Pixels:
    """Convert RGB (H, W, 3) to grey (H, W). A grey image is returned as it is."""
    return pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
