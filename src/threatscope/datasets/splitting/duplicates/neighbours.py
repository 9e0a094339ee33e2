"""Finds nearest neighbours and connected components, in time that grows about linearly with the number of images."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import polars as pl
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import sparse

from threatscope.datasets.splitting.duplicates.alignment import Floats, Indexes

_TREES = 16
_LEAF = 512  # The most vectors in a tree's leaf.
_CHUNK = 512


def nearest_neighbours(vectors: Floats, count: int, rng: Generator) -> Indexes:
    """Return the (N, count) indexes of the nearest others, nearest first, for each of the (N, D) unit vectors.

    With few vectors, `count` is cut to N - 1. With many, the search is approximate: it looks only inside the leaves of
    a few random projection trees.
    """
    everything = np.arange(len(vectors))
    count = min(count, len(vectors) - 1)
    if len(vectors) <= _TREES * _LEAF:
        return in_chunks(lambda rows: _most_alike(vectors, rows, count)[0], everything)
    neighbours = np.empty((len(vectors), _TREES, count), np.int64)
    cosines = np.empty(neighbours.shape, np.float32)
    for tree in range(_TREES):
        for leaf in _leaves(vectors, everything, rng):
            indexes, cosines[leaf, tree] = _most_alike(vectors[leaf], np.arange(len(leaf)), count)
            neighbours[leaf, tree] = leaf[indexes]
    return _best_distinct(neighbours.reshape(len(vectors), -1), cosines.reshape(len(vectors), -1), count)


def links_by_value(rows: pl.DataFrame, column: str) -> Indexes:
    """Return (L, 2) links that connect the rows with equal values in `column`, by their numbers in `row`."""
    return rows.drop_nulls(column).select("row", first=pl.col("row").first().over(column)).to_numpy().astype(np.int64)


def connected_components(count: int, links: Indexes) -> Indexes:
    """Return, for each of `count` items, the number of the set that the (L, 2) `links` connect it to."""
    graph = sparse.coo_array((np.ones(len(links), bool), (links[:, 0], links[:, 1])), (count, count))
    return sparse.csgraph.connected_components(graph, directed=False)[1]


def in_chunks(work: Callable[[Any], Any], rows: NDArray[Any]) -> NDArray[Any]:
    """Return `work(rows)`, computed a few hundred rows at a time to limit the memory that it takes."""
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
    """Return the (R, count) indexes and cosines of the other vectors that are nearest to those in `rows`."""
    cosines = vectors[rows] @ vectors.T
    row_numbers = np.arange(len(rows))
    cosines[row_numbers, rows] = -np.inf
    indexes, values = np.empty((len(rows), count), np.int64), np.empty((len(rows), count), np.float32)
    for rank in range(count):  # For a few, this is several times faster than a partition.
        indexes[:, rank] = cosines.argmax(1)
        values[:, rank] = cosines[row_numbers, indexes[:, rank]]
        cosines[row_numbers, indexes[:, rank]] = -np.inf
    return indexes, values


def _best_distinct(neighbours: Indexes, cosines: Floats, count: int) -> Indexes:
    """Return the `count` best of each row, in which several trees may have found the same neighbour."""
    row_numbers = np.arange(len(neighbours))
    best = np.empty((len(neighbours), count), np.int64)
    for rank in range(count):
        best[:, rank] = neighbours[row_numbers, cosines.argmax(1)]
        cosines[neighbours == best[:, rank, None]] = -np.inf
    return best
