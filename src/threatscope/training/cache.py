"""The image cache: a run's images, decoded and resized once, in a file that all its processes map into memory."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from threatscope.core.arrays import Pixels
from threatscope.core.letterbox import resize_longer_side
from threatscope.core.parallel import map_in_threads
from threatscope.datasets.storage import Shards


class ImageCache:
    """Gives an image's (H, W, 3) RGB pixels by its hash, read-only."""

    def __init__(self, path: Path, shards: Shards, hashes: list[str], image_size: int) -> None:
        """Write the images to `path`, each with a longer side of `image_size` pixels."""
        self._path = path
        self._places: dict[str, tuple[int, tuple[int, ...]]] = {}  # Each image's first byte and its shape.
        self._image_size = image_size
        path.write_bytes(b"")
        self.add(shards, hashes, "Resizing")

    def add(self, shards: Shards, hashes: Iterable[str], description: str = "") -> None:
        """Append the images that the cache does not hold yet. With a `description`, a progress bar shows."""
        new_hashes = [sha256 for sha256 in hashes if sha256 not in self._places]
        images = map_in_threads(
            lambda sha256: resize_longer_side(shards.pixels(sha256), self._image_size), new_hashes, description
        )
        with self._path.open("ab") as file:
            for sha256, rgb in zip(new_hashes, images, strict=True):
                self._places[sha256] = file.tell(), rgb.shape
                file.write(rgb.tobytes())
        with suppress(AttributeError):  # It may not be mapped yet.
            del self._bytes  # The file has outgrown its map.

    @cached_property
    def _bytes(self) -> Pixels:
        return np.asarray(np.memmap(self._path, np.uint8, "r"))

    def __getitem__(self, sha256: str) -> Pixels:
        start, shape = self._places[sha256]
        return self._bytes[start : start + shape[0] * shape[1] * 3].reshape(shape)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the mapped file out, so that a worker process maps it anew instead of being sent its pixels."""
        return {"_path": self._path, "_places": self._places, "_image_size": self._image_size}
