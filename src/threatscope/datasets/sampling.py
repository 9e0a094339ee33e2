"""Resamples the training split: the class balancing and the α-R bootstrap of the BWFER paper.

Both change only the column `uses`, which says how often an epoch shows each image.

The paper resamples and then splits, which puts duplicates of most test images into training. Here the split comes
first, and validation and test images are never touched.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import polars as pl
from numpy.random import Generator
from numpy.typing import NDArray

from threatscope.datasets.dataset import Dataset, Finding

Counts = NDArray[np.int64]


def balance(dataset: Dataset, rng: Generator) -> Dataset:
    """Resample the training images with a threat, and the clean ones, each to the mean of the two counts."""
    threat_rows, clean_rows = _training_rows(dataset)
    if not len(threat_rows) or not len(clean_rows):
        missing = "without" if len(threat_rows) else "with"
        message = f"balancing is skipped: the training split has no images {missing} a threat."
        return dataset.with_findings([Finding("not-balanced", "warning", dataset.info.shown_as, message)])
    target = (len(threat_rows) + len(clean_rows)) // 2

    def draw_to_target(uses: Counts) -> Counts:
        # Every image is used once before any is used twice, so that none of the rarer kind is lost.
        uses_of_all, remainder = divmod(target, len(uses))
        return uses_of_all + (rng.permutation(len(uses)) < remainder)

    return _resample(dataset, draw_to_target)


def bootstrap(dataset: Dataset, alpha: int, rng: Generator) -> Dataset:
    """Replace the training images by `alpha` times as many, drawn with replacement.

    Images with a threat and clean images are drawn separately, so their ratio stays the same.
    """
    return _resample(dataset, lambda uses: rng.multinomial(alpha * uses.sum(), uses / uses.sum()))


def _training_rows(dataset: Dataset) -> tuple[Counts, Counts]:
    """Return the row numbers of the training images with a threat, and of the clean ones."""
    training = dataset.images.with_row_index("row").filter(pl.col("uses") > 0, split="train")
    has_threat = dataset.has_threat()
    return training.filter(has_threat)["row"].to_numpy(), training.filter(~has_threat)["row"].to_numpy()


def _resample(dataset: Dataset, draw: Callable[[Counts], Counts]) -> Dataset:
    """Apply `draw`, which maps images' `uses` to new ones, to the threat images and then to the clean images."""
    uses = dataset.images["uses"].to_numpy().astype(np.int64)
    for rows in _training_rows(dataset):
        if len(rows):
            uses[rows] = draw(uses[rows])
    return replace(dataset, images=dataset.images.with_columns(uses=pl.Series(uses, dtype=pl.Int32)))
