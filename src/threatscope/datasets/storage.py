"""Stores a dataset's image files in a few large shard files, indexed by the SHA-256 of the original file.

DVC moves a few shards far faster than thousands of images. Nothing about labels is kept here, so that correcting a
label moves no pixels.
"""

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import polars as pl

from threatscope.core.arrays import Pixels
from threatscope.core.errors import ThreatscopeError
from threatscope.core.files import read_json, write_json
from threatscope.core.wiener import wiener as wiener_filter
from threatscope.io.images import decode, read_image_file

MEAN_SHARD_BYTES = 64 << 20
_INDEX = {"sha256": pl.String, "shard": pl.String, "offset": pl.Int64, "length": pl.Int64}


class ShardWriter:
    """Writes images to the shards in a folder. Call `add` for each image, and then `finish`."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._rows: list[tuple[str, str, int, int]] = []
        self._stored: set[str] = set()
        self._start_shard()

    def add(self, sha256: str, encoded: bytes) -> None:
        """Append the bytes of an image file, unless an image with this hash is stored already."""
        if sha256 in self._stored:
            return
        self._stored.add(sha256)
        self._rows_of_open_shard.append((sha256, self._file.tell(), len(encoded)))
        self._file.write(encoded)
        # An image's own hash decides whether a shard ends with it, so new images change only their own shards.
        uniform_draw = int(sha256[:8], 16) / 2**32
        if uniform_draw < len(encoded) / MEAN_SHARD_BYTES:
            self._end_shard()
            self._start_shard()

    def finish(self, window: Sequence[float] | None, wiener: int | None = None) -> None:
        """Close the last shard, and write the index.

        `window` is the black and the white level for decoding images of over 8 bits. `wiener` is the size of the filter
        that the stored images went through, if any.
        """
        self._end_shard()
        _write_index(self._folder, self._rows, window, wiener)

    def _start_shard(self) -> None:
        self._rows_of_open_shard: list[tuple[str, int, int]] = []
        self._file = (self._folder / "open.shard").open("wb")

    def _end_shard(self) -> None:
        self._file.close()
        name = hashlib.sha256("".join(row[0] for row in self._rows_of_open_shard).encode()).hexdigest()[:16] + ".shard"
        self._rows += [(sha256, name, offset, length) for sha256, offset, length in self._rows_of_open_shard]
        written = self._folder / "open.shard"
        if self._rows_of_open_shard:
            written.replace(self._folder / name)
        else:
            written.unlink()


class Shards:
    """Reads the images that a ShardWriter stored. Several threads may read at once."""

    def __init__(self, folder: Path) -> None:
        if not (folder / "pixels.json").is_file():
            raise ThreatscopeError(f"{folder} holds no pixels. Run `dvc repro`, or `dvc pull`.")
        self._folder = folder
        index = pl.read_parquet(folder / "index.parquet", glob=False)
        self._locations = {row[0]: row[1:] for row in index.iter_rows()}
        settings = read_json(folder / "pixels.json")
        self.window: list[float] | None = settings["window"]
        self.wiener: int | None = settings["wiener"]

    def hashes(self) -> list[str]:
        """Return the SHA-256 of each image, in the order in which they were stored."""
        return list(self._locations)

    def read_bytes(self, sha256: str) -> bytes:
        """Return the bytes of the stored image file."""
        shard, offset, length = self._locations[sha256]
        with (self._folder / shard).open("rb", buffering=0) as file:
            return os.pread(file.fileno(), length, offset)

    def pixels(self, sha256: str) -> Pixels:
        """Return the image, decoded to 8 bits with the dataset's window."""
        return decode(self.read_bytes(sha256), self.window, strict=False)


class FilesInPlace(Shards):
    """Reads images from the user's own files, by their hashes. Nothing is copied, so `pixels` filters as it reads."""

    def __init__(self, paths: Mapping[str, Path], window: list[float] | None, wiener: int | None) -> None:
        self._paths = paths
        self.window = window
        self.wiener = wiener

    def hashes(self) -> list[str]:
        """Return the SHA-256 of each image."""
        return list(self._paths)

    def read_bytes(self, sha256: str) -> bytes:
        """Return the bytes of the file. One that has changed is refused, as it is not the one that was checked."""
        path = self._paths[sha256]
        content = read_image_file(path) if path.is_file() else b""
        if hashlib.sha256(content).hexdigest() != sha256:
            raise ThreatscopeError(f"{path} was changed or deleted while in use. Run again, and leave it alone.")
        return content

    def pixels(self, sha256: str) -> Pixels:
        """Return the image, decoded to 8 bits with the window, and filtered if `wiener` is set."""
        rgb = super().pixels(sha256)
        return wiener_filter(rgb, self.wiener) if self.wiener else rgb


def shards_in_place(images: pl.DataFrame, folder: Path, scratch: Path) -> Shards:
    """Return Shards that read the files of `images` straight from `folder`, without copying them.

    Each file acts as a shard of one image. Only an index is written, to the folder `scratch`.
    """
    paths = {sha256: (folder / name).absolute() for name, sha256 in images.select("name", "sha256").rows()}
    rows = [(sha256, str(path), 0, path.stat().st_size) for sha256, path in paths.items()]
    _write_index(scratch, rows, window=None, wiener=None)
    return Shards(scratch)


def _write_index(
    folder: Path, rows: list[tuple[str, str, int, int]], window: Sequence[float] | None, wiener: int | None
) -> None:
    pl.DataFrame(rows, _INDEX, orient="row").write_parquet(folder / "index.parquet")
    write_json(folder / "pixels.json", {"window": window, "wiener": wiener})
