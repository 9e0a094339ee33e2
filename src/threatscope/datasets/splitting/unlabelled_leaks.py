"""Finds the unlabelled images that are tied to validation or test data, or that repeat a training image.

The duplicate search runs once over the unlabelled images and the dataset's together. Ties count through any number of
steps: a copy of a test image takes its whole group with it.
"""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from threatscope.core.arrays import Pixels
from threatscope.core.parallel import map_in_threads
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.splitting.duplicates.alignment import Indexes
from threatscope.datasets.splitting.duplicates.dedup import find_duplicates
from threatscope.datasets.splitting.duplicates.fingerprint import match_fingerprints
from threatscope.datasets.splitting.duplicates.neighbours import connected_components, links_by_value
from threatscope.datasets.splitting.duplicates.roboflow import same_upload, with_uploaded_originals
from threatscope.datasets.splitting.duplicates.video_frames import consecutive_frames
from threatscope.datasets.splitting.ledger import file_hash, name_without_suffix
from threatscope.datasets.storage import Shards
from threatscope.io.drawing import encode_image
from threatscope.io.images import THUMBNAIL, ImageInfo, inspect

_HELD_OUT = ["val", "test"]
_IS_HELD_OUT = pl.col("split").is_in(_HELD_OUT)
_FILE_NAME = pl.col("name").str.extract(r"([^/]+)$")


class Thumbnails(NamedTuple):
    """What the duplicate search compares."""

    whole: Pixels  # (N, THUMBNAIL, THUMBNAIL)
    unpadded: dict[int, Pixels]  # Without the bars, by the index of each letterboxed image.

    @classmethod
    def from_infos(cls, infos: Iterable[ImageInfo]) -> Self:
        """Gather the thumbnails of inspected images, in their order."""
        infos = list(infos)
        whole = np.array([info.thumbnail for info in infos], np.uint8).reshape(-1, THUMBNAIL, THUMBNAIL)
        return cls(whole, {index: info.unpadded for index, info in enumerate(infos) if info.unpadded is not None})

    def followed_by(self, others: "Thumbnails") -> "Thumbnails":
        """Return these thumbnails, and then the others."""
        moved = {len(self.whole) + index: thumbnail for index, thumbnail in others.unpadded.items()}
        return Thumbnails(np.concatenate([self.whole, others.whole]), self.unpadded | moved)


def thumbnails_of(hashes: pl.Series, shards: Shards) -> Thumbnails:
    """Return the thumbnails of stored images, after the Wiener filter if the shards have one."""

    def inspect_image(sha256: str) -> ImageInfo:
        return inspect(encode_image(shards.pixels(sha256), ".bmp") if shards.wiener else shards.read_bytes(sha256))

    return Thumbnails.from_infos(map_in_threads(inspect_image, hashes.to_list(), "Looking for copies"))


def find_leaks(
    unlabelled: pl.DataFrame, thumbnails: Thumbnails, dataset: Dataset, shards: Shards, ledger: pl.DataFrame
) -> pl.DataFrame:
    """Return the `name`, `rule` and `why` of each unlabelled image that must not be learnt from.

    `unlabelled` has the columns name, sha256, group, unit and fingerprint, and a row for each of the `thumbnails`.
    """
    labelled = _with_splits_from_ledger(dataset.images.drop_nulls("sha256"), ledger)
    thumbnails = thumbnails.followed_by(thumbnails_of(labelled["sha256"], shards))
    columns = ["name", "sha256", "group", "unit", "fingerprint"]
    present = pl.concat(
        [unlabelled.select(columns), labelled.select(*columns, "split", "copies", "sequence")], how="diagonal"
    ).with_columns(hash=file_hash())
    # A held-out image that was deleted may come back, and then returns to its split.
    absent = ledger.filter(_IS_HELD_OUT).join(labelled.select(hash=file_hash()), "hash", how="anti")
    rows = pl.concat([present, absent], how="diagonal").with_row_index("row")
    rows = rows.with_columns(is_unlabelled=pl.col("row") < len(unlabelled))

    copies, frames = _search(rows.head(len(present)), thumbnails, has_groups=labelled["group"].count() > 0)
    copies += [links_by_value(rows, "hash"), links_by_value(rows, "copies"), *_traces_of_held_out(rows)]
    ties = [*copies, *frames, *(links_by_value(rows, tie) for tie in ("sequence", "group", "unit"))]
    rows = rows.with_columns(
        copies=connected_components(len(rows), np.concatenate(copies)),
        cluster=connected_components(len(rows), np.concatenate(ties)),
    )

    def example(among: pl.Expr, tie: str) -> pl.Expr:
        return pl.format("the {} image {}", "split", "name").filter(among).first().over(tie)

    leak = pl.coalesce(
        "it is a copy of " + example(_IS_HELD_OUT, "copies"),
        "its group, its unit, its video or a copy ties it to " + example(_IS_HELD_OUT, "cluster"),
    )
    repeat = "it is a copy of " + example(pl.col("split") == "train", "copies")
    rule = pl.when(leak.is_not_null()).then(pl.lit("leak")).otherwise(pl.lit("labelled"))
    judged = rows.with_columns(rule=rule, why=pl.coalesce(leak, repeat))
    return judged.filter("is_unlabelled").drop_nulls("why").select("name", "rule", "why")


def _with_splits_from_ledger(images: pl.DataFrame, ledger: pl.DataFrame) -> pl.DataFrame:
    """Give each held-out image that is set aside for now the split to which it would return."""
    held_out = dict(ledger.filter(_IS_HELD_OUT).select("hash", "split").rows())
    former_split = file_hash().replace_strict(held_out, default=None, return_dtype=pl.String)
    return images.with_columns(pl.col("split").fill_null(former_split))


def _search(rows: pl.DataFrame, thumbnails: Thumbnails, has_groups: bool) -> tuple[list[Indexes], list[Indexes]]:
    """Return the links between duplicates, and those between frames of a video."""
    # The two folders may have files of the same name, so each is searched under its own names, and then under none.
    name = pl.when("is_unlabelled").then("unlabelled/" + pl.col("name")).otherwise("name").alias("name")
    found, _ = find_duplicates(rows.select(name, "sha256"), thumbnails.whole, thumbnails.unpadded, has_groups, "")
    found = found.with_row_index("row")
    in_one_folder = rows.select("row", name=_FILE_NAME)
    copies = [links_by_value(found, "copies"), same_upload(with_uploaded_originals(in_one_folder))]
    if has_groups:
        return copies, []
    return copies, [links_by_value(found, "sequence"), consecutive_frames(in_one_folder, thumbnails.whole)]


def _traces_of_held_out(rows: pl.DataFrame) -> list[Indexes]:
    """Return the links from unlabelled to held-out images that need no pixels. The gate traces images in these ways."""
    held_out = rows.filter(_IS_HELD_OUT)
    unlabelled = rows.filter("is_unlabelled")
    matched = unlabelled.with_columns(match_fingerprints(unlabelled["fingerprint"], held_out["fingerprint"]))
    by_fingerprint = matched.join(held_out, "fingerprint")
    # Of an absent image with no fingerprint, only the name is left.
    stem = name_without_suffix().str.extract(r"([^/]+)$")
    untraced = held_out.filter(pl.col("sha256").is_null(), pl.col("fingerprint").is_null())
    by_name = unlabelled.with_columns(stem=stem).join(untraced.with_columns(stem=stem), "stem")
    return [pairs.select("row", "row_right").to_numpy().astype(np.int64) for pairs in (by_fingerprint, by_name)]
