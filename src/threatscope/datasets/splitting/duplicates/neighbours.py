"""Nearest neighbours and connected sets, in time that grows with the number of images and not with its square."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import polars as pl
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import sparse

from threatscope.datasets.splitting.duplicates.alignment import Floats, Indexes

_TREES, _LEAF = 16, 512
_CHUNK = 512


def nearest(vectors: Floats, count: int, rng: Generator) -> Indexes:
    """(N, count) indexes of the nearest others, nearest first, for each of the (N, D) unit vectors. Fewer if N is less.

    Among many vectors the search is approximate: it looks only inside the leaves of a few random projection trees.
    """
    everything = np.arange(len(vectors))
    count = min(count, len(vectors) - 1)
    if len(vectors) <= _TREES * _LEAF:
        return in_chunks(lambda rows: _most_alike(vectors, rows, count)[0], everything)
    found = np.empty((len(vectors), _TREES, count), np.int64)
    cosines = np.empty(found.shape, np.float32)
    for tree in range(_TREES):
        for leaf in _leaves(vectors, everything, rng):
            places, cosines[leaf, tree] = _most_alike(vectors[leaf], np.arange(len(leaf)), count)
            found[leaf, tree] = leaf[places]
    return _best_distinct(found.reshape(len(vectors), -1), cosines.reshape(len(vectors), -1), count)


def same_value(rows: pl.DataFrame, column: str) -> Indexes:
    """(N, 2) links between the numbers in `row` that join the rows with equal values in `column`."""
    return rows.drop_nulls(column).select("row", first=pl.col("row").first().over(column)).to_numpy().astype(np.int64)


def components(count: int, links: Indexes) -> Indexes:
    """For each of `count` items, the number of the set that the (N, 2) `links` join it to."""
    graph = sparse.coo_array((np.ones(len(links), bool), (links[:, 0], links[:, 1])), (count, count))
    return sparse.csgraph.connected_components(graph, directed=False)[1]


def in_chunks(work: Callable[[Any], Any], rows: NDArray[Any]) -> NDArray[Any]:
    """`work(rows)`, a part at a time, so that what it holds meanwhile stays small."""
    return np.concatenate([work(rows[start : start + _CHUNK]) for start in range(0, max(1, len(rows)), _CHUNK)])


def _leaves(vectors: Floats, members: Indexes, rng: Generator) -> Iterator[Indexes]:
    """Halve the members along the line through two of them, until each part is small."""
    if len(members) <= _LEAF:
        yield members
        return
    first, second = vectors[members[rng.integers(len(members), size=2)]]
    half = len(members) // 2
    ordered = members[np.argpartition(vectors[members] @ (first - second), half)]
    yield from _leaves(vectors, ordered[:half], rng)
    yield from _leaves(vectors, ordered[half:], rng)


def _most_alike(vectors: Floats, rows: Indexes, count: int) -> tuple[Indexes, Floats]:
    """The (R, count) indexes and cosines of the other vectors that are nearest to those in `rows`."""
    cosines = vectors[rows] @ vectors.T
    each = np.arange(len(rows))
    cosines[each, rows] = -np.inf
    places, values = np.empty((len(rows), count), np.int64), np.empty((len(rows), count), np.float32)
    for rank in range(count):  # For a few, this is several times faster than a partition.
        places[:, rank] = cosines.argmax(1)
        values[:, rank] = cosines[each, places[:, rank]]
        cosines[each, places[:, rank]] = -np.inf
    return places, values


def _best_distinct(found: Indexes, cosines: Floats, count: int) -> Indexes:
    """The `count` best of each row, in which several trees may have found the same neighbour."""
    each = np.arange(len(found))
    best = np.empty((len(found), count), np.int64)
    for rank in range(count):
        best[:, rank] = found[each, cosines.argmax(1)]
        cosines[found == best[:, rank, None]] = -np.inf
    return best
