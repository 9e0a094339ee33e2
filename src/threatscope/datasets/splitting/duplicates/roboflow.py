"""Finds duplicates by name: Roboflow calls every augmented version of `a.jpg` `a_jpg.rf.<hash>.jpg`."""

import polars as pl

from threatscope.datasets.splitting.duplicates.alignment import Indexes
from threatscope.datasets.splitting.duplicates.neighbours import links_by_value

# An export that was uploaded and exported again has the ending twice.
ROBOFLOW = r"(?i)(?:_(?:jpe?g|png|bmp|tiff?|webp)\.rf\.[0-9a-z]+)+\.\w+$"
DELIVERY = r"^(added-\d+/)"

# Roboflow turns each run of other characters into dashes, so names in other scripts keep at most their digits.
_LOST_IN_UPLOAD = r"^[-_ ]*$|^[-_ \d]*--[-_ \d]*$|^_*-[-_ \d]*$"
# What browsers, phones and editors call a file that has no name, perhaps with a counter: `images (3)` is `images-3-`.
_DEFAULT_NAME = (
    r"(?i)^(?:images?|img|photo|picture|download|untitled|unnamed|screenshot|(?:hq|mq|sd|maxres)?default)(?:-\d+-)?$"
)
_USUAL_DUPLICATES = 10


def same_upload(rows: pl.DataFrame) -> Indexes:
    """Return (L, 2) links, by `row`, between the images whose `name` shows that they come from one upload."""
    name, stem = pl.col("name"), pl.col("stem")
    exported = rows.filter(name.str.contains(ROBOFLOW))
    exported = exported.with_columns(stem=name.str.extract(r"([^/]+)$").str.replace(ROBOFLOW, ""))
    named = exported.filter(~stem.str.contains(_LOST_IN_UPLOAD), ~stem.str.contains(_DEFAULT_NAME))
    # Two deliveries may each have an `a.jpg`.
    named = named.with_columns(delivery=name.str.extract(DELIVERY).fill_null(""))
    named = named.with_columns(upload=pl.col("delivery") + stem, files=pl.len().over("delivery", "stem"))
    # An export makes equally many duplicates of each training image. Far more files than that are several uploads.
    usual = pl.col("files").filter(pl.col("upload").is_first_distinct()).quantile(0.75, "lower").over("delivery")
    return links_by_value(named.filter(pl.col("files") <= pl.max_horizontal(_USUAL_DUPLICATES, 2 * usual)), "upload")


def with_uploaded_originals(rows: pl.DataFrame) -> pl.DataFrame:
    """Give each file that was uploaded, such as `a.jpg`, the `name` of its exports, so that `same_upload` links it.

    The names must have no folders.
    """
    name = pl.col("name")
    ending = r"(?i)\.rf\.[0-9a-z]+\.\w+$"
    uploads = rows.filter(name.str.contains(ROBOFLOW))["name"].str.replace(ending, "")
    as_uploaded = name.str.replace(r"\.(\w+)$", "_$1").str.replace_all(r"[^A-Za-z0-9_]+", "-")
    return rows.with_columns(
        name=pl.when(as_uploaded.is_in(uploads.implode())).then(as_uploaded + ".rf.0.jpg").otherwise(name)
    )
