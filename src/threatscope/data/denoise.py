"""A dataset's pixels, Wiener-filtered and stored without loss."""

from pathlib import Path

import cv2

from threatscope.data.shards import Shards, ShardWriter
from threatscope.data.wiener import wiener
from threatscope.progress import in_threads


def denoise(original: Shards, size: int, folder: Path) -> None:
    def filtered(sha256: str) -> bytes:
        pixels = wiener(original.pixels(sha256), size)
        return cv2.imencode(".png", pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))[
            1
        ].tobytes()

    writer, hashes = ShardWriter(folder), original.hashes()
    for sha256, encoded in zip(hashes, in_threads(filtered, hashes, "Filtering"), strict=True):
        writer.add(sha256, encoded)
    writer.finish(original.window, size)
