"""A dataset's pixels, Wiener-filtered and stored without loss."""

from pathlib import Path

from threatscope.core.parallel import map_in_threads
from threatscope.core.wiener import wiener
from threatscope.datasets.storage import Shards, ShardWriter
from threatscope.io.drawing import encode_image


def denoise(original: Shards, size: int, folder: Path) -> None:
    def filtered(sha256: str) -> bytes:
        return encode_image(wiener(original.pixels(sha256), size), ".png")

    writer, hashes = ShardWriter(folder), original.hashes()
    for sha256, png in zip(hashes, map_in_threads(filtered, hashes, "Filtering"), strict=True):
        writer.add(sha256, png)
    writer.finish(original.window, size)
