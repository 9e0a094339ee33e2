"""Exact intervals for rates, and bootstrap resamples of whole groups for everything else."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy import special

from threatscope.core.arrays import Floats

CONFIDENCE = 0.95
LEAST_GROUPS = 20
_CELLS = 1_000_000  # Resamples times images, at a time.


def exact_interval(count: int, total: int, confidence: float = CONFIDENCE) -> list[float]:
    """Clopper and Pearson's two-sided interval."""
    tail = (1 - confidence) / 2
    low = special.betaincinv(count, total - count + 1, tail) if count else 0.0
    high = special.betaincinv(count + 1, total - count, 1 - tail) if count < total else 1.0
    return [float(low), float(high)]


def bootstrap_interval(resampled: Floats, confidence: float = CONFIDENCE) -> list[float] | None:
    values = resampled[np.isfinite(resampled)]
    return np.quantile(values, [(1 - confidence) / 2, (1 + confidence) / 2]).tolist() if len(values) else None


@dataclass(frozen=True)
class Resampling:
    """Images that are tied together are drawn together."""

    owners: np.ndarray  # (images,): what each is drawn with.
    units: np.ndarray  # (images,): the same, but for groups, which tie images less closely than a unit or a copy.
    note: str | None

    @classmethod
    def from_images(cls, images: pl.DataFrame) -> "Resampling":
        def numbered(*ties: str) -> np.ndarray:
            key = pl.coalesce(*(tie + ":" + pl.col(tie).cast(pl.String) for tie in (*ties, "name")))
            return images.select(key.rank("dense") - 1).to_series().to_numpy().astype(np.int64)

        owners = numbered("cluster", "group", "unit", "copies")
        groups = images["group"].drop_nulls().n_unique()
        if not groups:
            return cls(owners, owners, None)
        units = numbered("unit", "copies")
        if owners.max() + 1 >= LEAST_GROUPS:
            return cls(owners, units, None)
        who = "that group" if groups == 1 else f"those {groups} groups"
        note = (
            f"The test images come from {groups} group{'s' * (groups > 1)}, too few to resample. "
            "Images were resampled instead, "
            f"so the intervals hold for {who} (the same people or recordings) only."
        )
        return cls(units, units, note)

    def weights(self, resamples: int, seed: int = 0) -> Iterator[Floats]:
        """(resamples, images) in a few pieces: how often each resample holds each image."""
        rng, count = np.random.default_rng(seed), self.owners.max() + 1
        step = max(1, _CELLS // len(self.owners))
        for start in range(0, resamples, step):
            draws = rng.integers(count, size=(min(step, resamples - start), count))
            yield np.array([np.bincount(draw, minlength=count) for draw in draws], np.float32)[:, self.owners]
