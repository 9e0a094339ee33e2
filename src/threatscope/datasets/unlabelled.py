"""Images without labels, which a model may learn from but is never scored on."""

from typing import NamedTuple

import polars as pl

from threatscope.datasets.storage import Shards

# A row for each file that is not used. The images beyond the sample share one row, and only there is `files` over 1.
LEFT_OUT = pl.Schema({"name": pl.String, "rule": pl.String, "why": pl.String, "files": pl.Int64})


class UnlabelledImages(NamedTuple):
    """The images of `train.unlabelled` that are safe to learn from."""

    # A row for each distinct image, sorted by hash: name, sha256, width, height, group, unit and fingerprint.
    images: pl.DataFrame
    shards: Shards  # Its `pixels` are decoded and filtered as the labelled images' are.
    left_out: pl.DataFrame = LEFT_OUT.to_frame()
