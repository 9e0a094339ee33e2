"""The duplicate search (dedup) of a whole dataset: exact duplicates, near-duplicates and frames of one video.

No image is removed. Duplicates get a shared value in a column, by which `split` keeps them together.
"""

import numpy as np
import polars as pl

from threatscope.core.arrays import Pixels
from threatscope.datasets.dataset import Finding
from threatscope.datasets.splitting.duplicates.alignment import Indexes, share_like_the_median
from threatscope.datasets.splitting.duplicates.fingerprint import fingerprints
from threatscope.datasets.splitting.duplicates.near_duplicates import near_duplicates
from threatscope.datasets.splitting.duplicates.neighbours import connected_components, links_by_value
from threatscope.datasets.splitting.duplicates.roboflow import same_upload
from threatscope.datasets.splitting.duplicates.video_frames import consecutive_frames

# A dataset of at least 10 different files shows one scene if 80% of them do.
_LEAST_IMAGES = 10
_NEARLY_ALL = 0.8
# From the dataset's median picture. Nine in ten real body scans are further off than 0.23.
_SAME_SCENE = 0.15


def find_duplicates(
    images: pl.DataFrame, thumbnails: Pixels, unpadded: dict[int, Pixels], has_groups: bool, shown_as: str
) -> tuple[pl.DataFrame, list[Finding]]:
    """Return `images` with the columns `fingerprint`, `copies`, `framing` and `sequence`, and any findings.

    `images` needs `name` and `sha256`, which is null for an unreadable file. `thumbnails` has one for each row.
    `unpadded` has a second thumbnail, without the bars, for the row of each letterboxed image. Groups say which frames
    belong together, so a dataset that `has_groups` gets no sequences.
    """
    rows = images.with_row_index("row").drop_nulls("sha256")
    # In the order of their hashes, so that the files' names do not steer the search.
    distinct = rows.unique("sha256", keep="first").sort("sha256")["row"].to_numpy().astype(np.int64)
    pictures = thumbnails[distinct]
    without_bars = {place: unpadded[row] for place, row in enumerate(distinct.tolist()) if row in unpadded}
    similar = near_duplicates(pictures, without_bars)
    same_bytes = links_by_value(rows, "sha256")
    frames = np.empty((0, 2), np.int64) if has_groups else consecutive_frames(rows, thumbnails)
    images = images.with_columns(
        fingerprint=fingerprints(thumbnails),
        copies=_set_names(images, [same_bytes, distinct[similar.duplicates], same_upload(rows)]),
        framing=_set_names(images, [same_bytes, distinct[similar.same_framing]]),
        sequence=pl.when(pl.int_range(pl.len()).is_in(np.unique(frames))).then(_set_names(images, [frames])),
    )
    message = _one_scene_warning(images[distinct], pictures, has_groups)
    findings = [Finding("one-scene", "warning", shown_as, message)] if message else []
    return images, findings


def _set_names(images: pl.DataFrame, links: list[Indexes]) -> pl.Series:
    """Return, for each image, a name that it shares with all that the links connect it to. Null if unreadable."""
    sets = pl.Series(connected_components(len(images), np.concatenate(links)))
    return images.with_columns(set=sets).select(pl.col("sha256").min().over("set").str.head(16)).to_series()


def _one_scene_warning(images: pl.DataFrame, thumbnails: Pixels, has_groups: bool) -> str | None:
    """Return a warning's text if a test set drawn from these images would show only what training shows."""
    if len(images) < _LEAST_IMAGES:
        return None
    ask_for_groups = "Name each image's recording or session as its group (--group, or ingest.group)"

    def largest_set(tie: str) -> int:
        return max(images[tie].drop_nulls().unique_counts(), default=0)

    if (count := largest_set("copies")) >= _NEARLY_ALL * len(images):
        return (
            f"{count:,} of the {len(images):,} images show one scene, with too little change to tell them apart. "
            "They count as copies and stay in one split, which leaves little or nothing to test on. "
            f"Add other scenes. {ask_for_groups}."
        )
    if (count := largest_set("sequence")) >= _NEARLY_ALL * len(images):
        return (
            f"{count:,} of the {len(images):,} images are consecutive frames of one scene. They stay in one split, "
            f"which leaves little or nothing to test on. {ask_for_groups}, and the groups are split instead."
        )
    if not has_groups and share_like_the_median(thumbnails, _SAME_SCENE) >= _NEARLY_ALL:
        return (
            "the images show one scene, as those of a still camera do. A test image may have been taken moments "
            f"from a training image, which would flatter the scores. {ask_for_groups}."
        )
    return None
