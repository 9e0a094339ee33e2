"""Encoded images in a few large files, found by the SHA-256 of the original file.

DVC moves a few shards far faster than thousands of images. Nothing about labels is kept here, so that a
corrected label moves no pixels.
"""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from threatscope.core.arrays import Pixels
from threatscope.core.errors import ThreatscopeError
from threatscope.core.files import read_json, write_json
from threatscope.io.images import decode

MEAN_SHARD_BYTES = 64 << 20
_INDEX = {"sha256": pl.String, "shard": pl.String, "offset": pl.Int64, "length": pl.Int64}


class ShardWriter:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._rows: list[tuple[str, str, int, int]] = []
        self._seen: set[str] = set()
        self._start_shard()

    def add(self, sha256: str, encoded: bytes) -> None:
        if sha256 in self._seen:
            return
        self._seen.add(sha256)
        self._open.append((sha256, self._file.tell(), len(encoded)))
        self._file.write(encoded)
        # An image's own hash decides whether a shard ends with it, so new images change only their own shards.
        if int(sha256[:8], 16) / 2**32 < len(encoded) / MEAN_SHARD_BYTES:
            self._end_shard()
            self._start_shard()

    def finish(self, window: Sequence[float] | None, wiener: int | None = None) -> None:
        self._end_shard()
        _write_index(self._folder, self._rows, window, wiener)

    def _start_shard(self) -> None:
        self._open: list[tuple[str, int, int]] = []
        self._file = (self._folder / "open.shard").open("wb")

    def _end_shard(self) -> None:
        self._file.close()
        name = hashlib.sha256("".join(row[0] for row in self._open).encode()).hexdigest()[:16] + ".shard"
        self._rows += [(sha256, name, offset, length) for sha256, offset, length in self._open]
        written = self._folder / "open.shard"
        if self._open:
            written.replace(self._folder / name)
        else:
            written.unlink()


class Shards:
    """Safe to read from several threads."""

    def __init__(self, folder: Path) -> None:
        if not (folder / "pixels.json").is_file():
            raise ThreatscopeError(f"{folder} holds no pixels. Run `dvc repro`, or `dvc pull`.")
        self._folder = folder
        index = pl.read_parquet(folder / "index.parquet", glob=False)
        self._places = {row[0]: row[1:] for row in index.iter_rows()}
        made_with = read_json(folder / "pixels.json")
        self.window: list[float] | None = made_with["window"]
        self.wiener: int | None = made_with["wiener"]

    def hashes(self) -> list[str]:
        return list(self._places)

    def read_bytes(self, sha256: str) -> bytes:
        shard, offset, length = self._places[sha256]
        with (self._folder / shard).open("rb", buffering=0) as file:
            return os.pread(file.fileno(), length, offset)

    def pixels(self, sha256: str) -> Pixels:
        return decode(self.read_bytes(sha256), self.window, strict=False)


def shards_in_place(images: pl.DataFrame, folder: Path, scratch: Path) -> Shards:
    """The files of `images` in `folder`, each as a shard of its own. Only an index is written, to `scratch`."""
    paths = {sha256: (folder / name).absolute() for name, sha256 in images.select("name", "sha256").rows()}
    rows = [(sha256, str(path), 0, path.stat().st_size) for sha256, path in paths.items()]
    _write_index(scratch, rows, window=None, wiener=None)
    return Shards(scratch)


def _write_index(
    folder: Path, rows: list[tuple[str, str, int, int]], window: Sequence[float] | None, wiener: int | None
) -> None:
    pl.DataFrame(rows, _INDEX, orient="row").write_parquet(folder / "index.parquet")
    write_json(folder / "pixels.json", {"window": window, "wiener": wiener})
