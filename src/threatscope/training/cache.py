"""The image cache: a run's images, decoded and resized once, in a file that all its processes map into memory."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from threatscope.core.arrays import Pixels
from threatscope.core.parallel import map_in_threads
from threatscope.core.preprocessing import Preprocessing
from threatscope.datasets.storage import Shards
from threatscope.runtime.inputs import preprocess


class ImageCache:
    """Gives an image's (H, W, 3) RGB pixels by its hash, read-only."""

    def __init__(
        self, path: Path, shards: Shards, hashes: list[str], image_size: int, reduced_jpeg: bool = False
    ) -> None:
        """Write the images to `path`, each with a longer side of `image_size` pixels, as serving would prepare them."""
        self._path = path
        self._places: dict[str, tuple[int, tuple[int, ...]]] = {}  # Each image's first byte and its shape.
        self._preprocessing = Preprocessing(image_size=image_size, window=shards.window)
        self._reduced_jpeg = reduced_jpeg
        path.write_bytes(b"")
        self.add(shards, hashes, "Resizing")

    def add(self, shards: Shards, hashes: Iterable[str], description: str = "") -> None:
        """Append the images that the cache does not hold yet. With a `description`, a progress bar shows."""
        new_hashes = [sha256 for sha256 in hashes if sha256 not in self._places]
        images = map_in_threads(partial(self._prepare, shards), new_hashes, description)
        with self._path.open("ab") as file:
            for sha256, rgb in zip(new_hashes, images, strict=True):
                self._places[sha256] = file.tell(), rgb.shape
                file.write(rgb.tobytes())
        with suppress(AttributeError):  # It may not be mapped yet.
            del self._bytes  # The file has outgrown its map.

    def _prepare(self, shards: Shards, sha256: str) -> Pixels:
        image = shards.read_bytes(sha256) if self._reduced_jpeg else shards.pixels(sha256)
        return preprocess(image, self._preprocessing, self._reduced_jpeg, strict=False)[0]

    @cached_property
    def _bytes(self) -> Pixels:
        return np.asarray(np.memmap(self._path, np.uint8, "r"))

    def __getitem__(self, sha256: str) -> Pixels:
        start, shape = self._places[sha256]
        return self._bytes[start : start + shape[0] * shape[1] * 3].reshape(shape)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the mapped file out, so that a worker process maps it anew instead of being sent its pixels."""
        return {name: value for name, value in self.__dict__.items() if name != "_bytes"}
