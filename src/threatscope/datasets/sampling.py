"""BWFER's balancing and α-R bootstrap. They change only how often each training image is used.

The paper resamples and then splits, which puts copies of most test images into training. Here the split
comes first, and validation and test images are never touched.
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
    """Bring the images with and without a threat to the mean of their counts."""
    sizes = [len(side) for side in _sides(dataset)]
    if not all(sizes):
        message = (
            f"balancing is skipped: the training split has no images {'without' if sizes[0] else 'with'} a threat."
        )
        return dataset.with_findings([Finding("not-balanced", "warning", dataset.info.shown_as, message)])

    def to_target(uses: Counts) -> Counts:
        # Every image once before any twice, so that none of the smaller side is lost.
        whole, rest = divmod(sum(sizes) // 2, len(uses))
        return whole + (rng.permutation(len(uses)) < rest)

    return _resampled(dataset, to_target)


def bootstrap(dataset: Dataset, alpha: int, rng: Generator) -> Dataset:
    """For each side, join `alpha` resamples of its own size, drawn with replacement."""
    return _resampled(dataset, lambda uses: rng.multinomial(alpha * uses.sum(), uses / uses.sum()))


def _sides(dataset: Dataset) -> list[Counts]:
    """The rows of the training images with a threat, and of those without."""
    training = dataset.images.with_row_index("row").filter(pl.col("uses") > 0, split="train")
    return [training.filter(dataset.has_threat() == side)["row"].to_numpy() for side in (True, False)]


def _resampled(dataset: Dataset, draw: Callable[[Counts], Counts]) -> Dataset:
    uses = dataset.images["uses"].to_numpy().astype(np.int64)
    for rows in _sides(dataset):
        if len(rows):
            uses[rows] = draw(uses[rows])
    return replace(dataset, images=dataset.images.with_columns(uses=pl.Series(uses, dtype=pl.Int32)))
