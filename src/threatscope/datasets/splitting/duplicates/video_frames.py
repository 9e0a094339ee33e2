"""Finds consecutive frames of a video: images whose names count up, and which are more alike than chance has it.

Neither sign is enough alone. Most datasets number their files, and all body scans are alike.
"""

import re

import numpy as np
import polars as pl

from threatscope.core.arrays import Pixels
from threatscope.datasets.formats.file_tree import parse_split_name
from threatscope.datasets.splitting.duplicates.alignment import WHOLE, Floats, Indexes, resample, standardise
from threatscope.datasets.splitting.duplicates.neighbours import in_chunks
from threatscope.datasets.splitting.duplicates.roboflow import DELIVERY, ROBOFLOW
from threatscope.io.review_tags import TAG

LEAST_FRAMES = 5
REACH = 5  # In a video, a frame is also tied to those this many places on, so that a flash or a blur breaks nothing.

_GRID = 8  # So coarse that a camera may move between two frames.
_WIDEST_GAP = 60  # Between the numbers of two frames, unless frames were taken at regular steps.
_FILES_PER_FRAME = 4  # An augmented export has several files for one frame. So many are compared.
_VIDEO_NAME = r"(?i)(?:^|[^a-z])(?:mp4|avi|mov|mkv|webm|m4v|mpe?g|wmv)(?:[^a-z]|$)"
# A series that is named for a video file is one if this share of its steps are alike, or within this distance.
_ALIKE_SHARE_IF_NAMED, _ALIKE_IF_NAMED = 0.3, 0.3
_ALIKE_SHARE = 0.5  # Any series is a video if this share of the steps that chance would leave unlike are alike.
_RUN_BY_CHANCE = 1e-7  # In any other series, a run of alike steps is a video if it is as unlikely as this.


def consecutive_frames(rows: pl.DataFrame, thumbnails: Pixels) -> Indexes:
    """Return (L, 2) links between images that are frames of one video.

    `rows` has each image's `name`, and its `row`, which indexes `thumbnails`. The links are pairs of those row numbers.
    """
    frames = _numbered_series(rows)
    if frames.is_empty():
        return np.empty((0, 2), np.int64)
    coarse_images = in_chunks(
        lambda part: standardise(resample(part.astype(np.float32), WHOLE[None], _GRID)), thumbnails
    )
    limit, chance = _likeness_by_chance(coarse_images, rows["row"].to_numpy())

    def pairs_at(places: int) -> pl.DataFrame:
        """Pair each frame with the one `places` later in its series, and say whether the two look `alike`."""
        later = frames.select("series", place=pl.col("place") - places, other="row")
        pairs = frames.join(later, ["series", "place"])
        distances = pl.lit(_distances(coarse_images, pairs.select("row", "other").to_numpy()))
        return pairs.with_columns(
            alike=(distances <= limit) | (pl.col("has_video_name") & (distances <= _ALIKE_IF_NAMED))
        )

    in_video = _steps_in_video(pairs_at(1), chance).filter("in_video")
    if in_video.is_empty():
        return np.empty((0, 2), np.int64)
    pairs = pl.concat([pairs_at(places) for places in range(1, REACH + 1)])
    pairs = pairs.join(in_video, ["series", "place"], how="semi")
    # A series that is not named for a video may be several numbered in one go, so it is cut where the picture changes.
    return pairs.filter(pl.col("alike") | pl.col("has_video_name")).select("row", "other").to_numpy().astype(np.int64)


def _numbered_series(rows: pl.DataFrame) -> pl.DataFrame:
    """Group the images into `series` of names that differ in one number, and give each its `place` there.

    An image may be in several series. `has_video_name` says that its name holds a video's suffix, such as `mp4`.
    """
    parts = rows.select(
        "row",
        folder=pl.col("name").str.extract(r"^(.*/)").fill_null(""),
        stem=pl.col("name").str.extract(r"([^/]+)$").str.replace(ROBOFLOW + r"|\.\w+$", "").str.replace(TAG, ""),
    )
    # One video may be spread over the splits' folders. But each of those may also count its own from 1.
    merged = {folder: _without_splits(folder) for folder in parts["folder"].unique()}
    parts = pl.concat([parts, parts.with_columns(pl.col("folder").replace(merged))]).unique()
    # The frame's number is the last in the name, or the last but one, as in `frame12_cam1`.
    patterns = [rf"^(?P<before>(?:.*\D)?)(?P<number>\d{{1,18}})(?P<after>{after})$" for after in (r"\D*", r"\D+\d+\D*")]
    frames = pl.concat(
        [parts.with_columns(pl.col("stem").str.extract_groups(pattern).alias("found")) for pattern in patterns]
    )
    frames = frames.unnest("found").select(
        "row",
        has_video_name=pl.col("stem").str.contains(_VIDEO_NAME),
        number=pl.col("number").cast(pl.Int64, strict=False),
        series=pl.concat_str("folder", "before", pl.lit("/"), "after"),
    )
    frames = frames.drop_nulls().sort("series", "number", "row")
    frames = frames.with_columns(place=pl.col("number").rank("dense").over("series").cast(pl.Int64))
    is_long_enough = pl.col("place").max().over("series") >= LEAST_FRAMES
    return frames.filter(is_long_enough, pl.int_range(pl.len()).over("series", "place") < _FILES_PER_FRAME)


def _without_splits(folder: str) -> str:
    return "/".join(part for part in re.sub(DELIVERY, "", folder).split("/") if not parse_split_name(part))


def _likeness_by_chance(coarse_images: Floats, rows: Indexes) -> tuple[float, float]:
    """Return the distance within which two images count as alike, and the share of random pairs that are."""
    pairs = np.random.default_rng(0).choice(rows, (4096, 2))
    distances = _distances(coarse_images, pairs[pairs[:, 0] != pairs[:, 1]])
    near, far = np.quantile(distances, [0.05, 0.75])
    limit = max(near, far / 4)
    return limit, float(np.mean(distances <= limit))


def _distances(coarse_images: Floats, pairs: Indexes) -> Floats:
    return in_chunks(
        lambda part: 1 - np.einsum("ij,ij->i", coarse_images[part[:, 0]], coarse_images[part[:, 1]]), pairs
    )


def _steps_in_video(pairs: pl.DataFrame, chance_of_pair: float) -> pl.DataFrame:
    """Return, for each step from one `place` in a `series` to the next, whether it is `in_video`.

    `chance_of_pair` is the probability that two unrelated images of the dataset look alike.
    """
    alike, chance, gap = pl.col("alike"), pl.col("chance"), pl.col("gap")
    steps = pairs.group_by("series", "place").agg(
        pl.col("alike", "has_video_name").any(),
        pl.col("number").min(),
        chance=1 - (1 - chance_of_pair) ** pl.len(),
    )
    steps = steps.sort("series", "place").with_columns(
        gap=pl.col("number").diff(-1).abs().forward_fill().over("series")
    )
    is_regular = (gap - gap.median().over("series")).abs() <= 0.1 * gap
    steps = steps.with_columns(alike & ((gap <= _WIDEST_GAP) | is_regular))
    steps = steps.with_columns(run=pl.struct("series", "alike").rle_id())

    is_named_video = pl.col("has_video_name") & (alike.mean().over("series") >= _ALIKE_SHARE_IF_NAMED)
    series_is_video = (alike - chance).sum().over("series") > _ALIKE_SHARE * (1 - chance).sum().over("series")
    run_is_video = alike & (chance.log().sum().over("run") <= np.log(_RUN_BY_CHANCE))
    return steps.select("series", "place", in_video=is_named_video | series_is_video | run_is_video)
