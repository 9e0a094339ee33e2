"""Where serving will crop each training image, so that augmentation can show the network the same part of it."""

import numpy as np

from threatscope.core.arrays import Floats
from threatscope.runtime.tiling import split_into_tiles
from threatscope.training.cache import ImageCache


class ServedCrops:
    """Gives the (4,) corners of a cached image's crop by the image's hash. Each is found when it is first asked for."""

    def __init__(self, cache: ImageCache, margin: int, stride: int) -> None:
        self._cache = cache
        self._margin = margin
        self._stride = stride
        self._boxes_xyxy: dict[str, Floats] = {}

    def __getitem__(self, sha256: str) -> Floats:
        if sha256 not in self._boxes_xyxy:
            rgb = self._cache[sha256]
            (tile,) = split_into_tiles(rgb, max(rgb.shape[:2]), self._margin, stride=self._stride)
            self._boxes_xyxy[sha256] = np.array(tile.box_xyxy, float)
        return self._boxes_xyxy[sha256]
