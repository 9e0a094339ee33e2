"""Draws a stratified, reproducible split for the images that have none. Tied images are drawn together."""

import numpy as np
import polars as pl

from threatscope.config.datasets import Split
from threatscope.datasets.dataset import SLICE, Dataset
from threatscope.datasets.slices import DIFFICULTY

TRAIN, VAL, TEST = _RANKS = (0, 1, 2)  # Each split's index in SPLITS.
_GOLDEN_RATIO_64 = 0x9E3779B97F4A7C15  # An odd multiplier that spreads 64-bit keys evenly.


def draw_splits(rows: pl.DataFrame, dataset: Dataset, settings: Split) -> pl.DataFrame:
    """Give a `rank` to each image in use in `rows`, the working table of `split.py`.

    If the data came with training images but without val or test, the missing splits are then carved from those.
    """
    rank = pl.col("rank")
    in_use = pl.col("set_aside").is_null()
    missing_splits = [split for split in (VAL, TEST) if split not in rows["supplied"]]
    rows = rows.join(_strata(dataset), "name", how="left", maintain_order="left")
    is_unassigned = rows.select(rank.is_null() & in_use).to_series()
    is_carvable = rows.select(((rank == TRAIN) & ~pl.col("is_fixed") & in_use).fill_null(False)).to_series()
    if is_unassigned.any():
        rows = _draw_pool(rows, is_unassigned, list(_RANKS), settings, is_carving=False)
    if missing_splits and is_carvable.any():
        rows = _draw_pool(rows, is_carvable, [TRAIN, *missing_splits], settings, is_carving=True)
    return rows


def _strata(dataset: Dataset) -> pl.DataFrame:
    """Return each image's `difficulty`, and its `rarest` threat as that class's place in order of rarity."""
    counts = dataset.threat_boxes.group_by("class").len().sort("len", "class").with_row_index("rarest")
    rarest = dataset.threat_boxes.join(counts, "class").group_by(name="image").agg(pl.col("rarest").min())
    return dataset.images.select("name", difficulty=SLICE + DIFFICULTY).join(rarest, "name", how="left")


def _draw_pool(
    rows: pl.DataFrame, in_pool: pl.Series, allowed: list[int], settings: Split, is_carving: bool
) -> pl.DataFrame:
    """Share the rows `in_pool` among the `allowed` splits, so that the whole dataset nears the wanted shares."""
    shares = np.array([1 - settings.val - settings.test, settings.val, settings.test])
    others = rows.filter(~in_pool, pl.col("set_aside").is_null())
    counts = np.bincount(others["rank"].drop_nulls(), minlength=len(_RANKS))
    pool_size = in_pool.sum()
    needed = (shares * (counts.sum() + pool_size) - counts).clip(1e-9) * np.isin(_RANKS, allowed)
    if is_carving:  # At least half of the supplied training images stay in training.
        needed[TRAIN] = max(pool_size - needed[VAL:].sum(), pool_size / 2)
    clusters = _clusters_in_drawing_order(rows.filter(in_pool), settings.seed)
    empty_splits = [split for split in allowed if not counts[split]]
    assigned = _apportion(clusters["size"].to_list(), (needed / needed.sum()).tolist(), empty_splits)
    drawn = pl.col("cluster").replace_strict(clusters["cluster"], pl.Series(assigned, dtype=pl.Int8), default=None)
    return rows.with_columns(rank=pl.when(in_pool).then(drawn).otherwise("rank"))


def _clusters_in_drawing_order(rows: pl.DataFrame, seed: int) -> pl.DataFrame:
    """Return each `cluster` and its `size`, sorted by stratum and shuffled within each.

    The shuffle comes from the files' hashes, so it is the same on every machine and with every version of NumPy.
    """
    clusters = rows.group_by("cluster").agg(pl.col("difficulty", "rarest", "hash").min(), size=pl.len())
    keys = clusters["hash"].str.head(15).str.to_integer(base=16).to_numpy().astype(np.uint64)
    shuffled = keys * np.uint64((_GOLDEN_RATIO_64 * (2 * seed + 1)) % 2**64)
    return clusters.with_columns(order=shuffled).sort("difficulty", "rarest", "order", "hash")


def _apportion(sizes: list[int], shares: list[float], empty_splits: list[int]) -> list[int]:
    """Return a split for each cluster, giving each in turn to the split that is furthest behind its share.

    This is the Sainte-Laguë method, which favours neither the large split nor the small ones. Afterwards, each of
    the `empty_splits` that got nothing takes the smallest cluster of the split that has the most to spare.
    """
    totals = [0, 0, 0]
    assigned = []
    for size in sizes:
        fullness = [
            (total + size / 2) / share if share else np.inf for total, share in zip(totals, shares, strict=True)
        ]
        split = fullness.index(min(fullness))
        assigned.append(split)
        totals[split] += size
    for needy in [split for split in empty_splits if split not in assigned]:
        # A split that was empty must keep one cluster.
        spare = [assigned.count(split) - (split in empty_splits) for split in _RANKS]
        if max(spare) > 0:
            richest = spare.index(max(spare))
            candidates = [index for index, split in enumerate(assigned) if split == richest]
            assigned[min(candidates, key=sizes.__getitem__)] = needy
    return assigned
