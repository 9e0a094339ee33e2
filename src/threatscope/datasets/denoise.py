"""Applies the Wiener filter to all of a dataset's images, and stores the results without loss."""

from pathlib import Path

from threatscope.core.parallel import map_in_threads
from threatscope.core.wiener import wiener
from threatscope.datasets.storage import Shards, ShardWriter
from threatscope.io.drawing import encode_image


def denoise(original: Shards, size: int, folder: Path) -> None:
    """Write the images of `original`, filtered with a window of `size` pixels a side, as shards in `folder`.

    Each filtered image is stored as a PNG under the hash of its original, so the dataset's tables fit both.
    """

    def filter_image(sha256: str) -> bytes:
        return encode_image(wiener(original.pixels(sha256), size), ".png")

    writer = ShardWriter(folder)
    hashes = original.hashes()
    for sha256, png in zip(hashes, map_in_threads(filter_image, hashes, "Filtering"), strict=True):
        writer.add(sha256, png)
    writer.finish(original.window, size)
