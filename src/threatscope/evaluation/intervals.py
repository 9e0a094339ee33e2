"""The two-sided confidence intervals of `metrics.json`: exact ones for rates, and a bootstrap for mAP.

The gate uses the stricter one-sided bounds in `bounds`.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy import special

from threatscope.core.arrays import Floats

CONFIDENCE = 0.95
LEAST_GROUPS = 20  # With fewer groups than this, a bootstrap of whole groups is unreliable.
_WEIGHTS_PER_BATCH = 1_000_000  # Resamples times images. It limits the memory in use.


def exact_interval(count: int, total: int, confidence: float = CONFIDENCE) -> list[float]:
    """Return the Clopper-Pearson interval [low, high] of a rate, from `count` of `total` independent trials."""
    tail = (1 - confidence) / 2
    low = special.betaincinv(count, total - count + 1, tail) if count else 0.0
    high = special.betaincinv(count + 1, total - count, 1 - tail) if count < total else 1.0
    return [float(low), float(high)]


def bootstrap_interval(draws: Floats, confidence: float = CONFIDENCE) -> list[float] | None:
    """Return the percentile interval [low, high] of a metric's (resamples,) draws, or None if all are NaN."""
    finite = draws[np.isfinite(draws)]
    if not len(finite):
        return None
    low, high = np.quantile(finite, [(1 - confidence) / 2, (1 + confidence) / 2])
    return [float(low), float(high)]


@dataclass(frozen=True)
class Resampling:
    """A cluster bootstrap of a test set: images that are not independent are drawn together."""

    groups: NDArray[np.int64]  # (images,): the number of the set of images that each image is drawn with.
    units: NDArray[np.int64]  # (images,): the same for the closest ties alone, which are units and duplicates.
    note: str | None  # Tells the reader if there were too few groups to draw them whole.

    @classmethod
    def from_images(cls, images: pl.DataFrame) -> "Resampling":
        """Plan the bootstrap of a dataset's table of images. With under LEAST_GROUPS groups, units are drawn."""
        groups = _number_by(images, "cluster", "group", "unit", "copies")
        named_groups = images["group"].drop_nulls().n_unique()
        if not named_groups:
            return cls(groups, groups, None)
        units = _number_by(images, "unit", "copies")
        if groups.max() + 1 >= LEAST_GROUPS:
            return cls(groups, units, None)
        return cls(units, units, _few_groups_note(named_groups))

    def weights(self, resamples: int, seed: int = 0) -> Iterator[Floats]:
        """Yield how often each resample holds each image, in batches that stack to (resamples, images)."""
        rng = np.random.default_rng(seed)
        group_count = self.groups.max() + 1
        batch_size = max(1, _WEIGHTS_PER_BATCH // len(self.groups))
        for start in range(0, resamples, batch_size):
            draws = rng.integers(group_count, size=(min(batch_size, resamples - start), group_count))
            group_weights = np.array([np.bincount(draw, minlength=group_count) for draw in draws], np.float32)
            yield group_weights[:, self.groups]


def _number_by(images: pl.DataFrame, *columns: str) -> NDArray[np.int64]:
    """Number the images from 0, by the first of `columns` in which each has a value. An image with none is alone."""
    keys = [column + ":" + pl.col(column).cast(pl.String) for column in (*columns, "name")]
    return images.select(pl.coalesce(keys).rank("dense") - 1).to_series().to_numpy().astype(np.int64)


def _few_groups_note(count: int) -> str:
    groups = "1 group" if count == 1 else f"{count} groups"
    those_groups = "that group" if count == 1 else f"those {count} groups"
    return (
        f"The test images come from {groups}, too few to resample. Images were resampled instead, "
        f"so the intervals hold for {those_groups} (the same people or recordings) only."
    )
