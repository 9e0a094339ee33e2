"""Estimates, from an image's header alone, the memory that deciding on it will take. The figures are upper bounds."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np

from threatscope.io.formats.signatures import open_picture
from threatscope.io.images import memory_needed
from threatscope.runtime.bundle import Manifest
from threatscope.runtime.tiling import split_into_tiles
from threatscope.serving.http.limits import MIB

# An image is ordinary up to all of these, and takes a fraction of a second.
ORDINARY_PIXELS = 4 << 20
ORDINARY_TILES = 16
ORDINARY_FILE_BYTES = 16 * MIB

# Bytes for each pixel of the decoded image.
DECODED_BYTES = 3
WIENER_BYTES = 16  # The image, its planes, their results, and one plane's sums and variances.
DRAWING_BYTES = 1  # A grey copy, for a heat map.
# Bytes for each pixel at the network's scale.
RESIZED_BYTES = 8  # The image, and what its checks and statistics copy.
TILE_BYTES = 4  # The padded tile and its candidates.
MASK_BYTES = 12  # The prototypes and coefficients of a network with masks.
HEAT_MAP_BYTES = 32  # Six maps of floats, and two more while one is made.


@dataclass(frozen=True)
class Header:
    """What an image file says of itself. A file that the decoder will refuse at once has the size (0, 0)."""

    size_wh: tuple[int, int]
    decoding_bytes: int
    file_bytes: int

    @classmethod
    def read(cls, encoded: bytes) -> Self:
        """Read the header of an image file. No pixel is decoded, and a damaged file raises no error here."""
        decoding_bytes = memory_needed(encoded)
        size_wh = open_picture(encoded).upright_wh if decoding_bytes else (0, 0)
        return cls(size_wh, decoding_bytes, len(encoded))


@dataclass(frozen=True)
class Cost:
    """The memory that one image takes at each step, and whether it is ordinary, which means quick to decide on."""

    is_ordinary: bool
    preparing_bytes: int  # The peak while it is decoded, filtered and resized. A batch does that one by one.
    scanning_bytes: int  # Held from then until its decision.
    explaining_bytes: int  # The peak of /explain, with its decision.

    @property
    def peak_bytes(self) -> int:
        """The most memory that /scan takes for the image."""
        return self.preparing_bytes + self.scanning_bytes


def estimate_cost(header: Header, manifest: Manifest) -> Cost:
    """Return the cost of an image to the model that `manifest` describes."""
    preprocessing = manifest.preprocessing
    width, height = header.size_wh
    pixels = width * height
    if not pixels:
        return Cost(is_ordinary=True, preparing_bytes=0, scanning_bytes=0, explaining_bytes=0)
    scale = preprocessing.longer_side(width, height) / max(width, height)
    resized_hw = max(1, round(height * scale)), max(1, round(width * scale))
    resized_pixels = resized_hw[0] * resized_hw[1]
    tiles = _count_tiles(resized_hw, preprocessing.image_size)

    filtering = pixels * (WIENER_BYTES if preprocessing.wiener else DECODED_BYTES)
    # The file counts here too, because a decoder keeps it when its request has ended.
    preparing = header.file_bytes + max(header.decoding_bytes, filtering)
    tile_bytes = TILE_BYTES + MASK_BYTES if manifest.interface.has_masks else TILE_BYTES
    scanning = resized_pixels * RESIZED_BYTES + tiles * preprocessing.image_size**2 * tile_bytes
    drawing = header.file_bytes + filtering + pixels * DRAWING_BYTES + resized_pixels * HEAT_MAP_BYTES
    is_ordinary = pixels <= ORDINARY_PIXELS and tiles <= ORDINARY_TILES and header.file_bytes <= ORDINARY_FILE_BYTES
    return Cost(is_ordinary, preparing, scanning, max(preparing, drawing) + scanning)


@lru_cache(maxsize=256)
def _count_tiles(resized_hw: tuple[int, int], image_size: int) -> int:
    """Return how many tiles an image of this size is split into."""
    without_memory = np.broadcast_to(np.uint8(0), (*resized_hw, 3))
    return len(split_into_tiles(without_memory, image_size, stride=1))
