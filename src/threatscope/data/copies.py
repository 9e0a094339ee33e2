"""Finds the images that are copies of one another: the same file, the same picture saved or resized again, or
Roboflow's augmented copies.

Bags on white and body scans look alike to a coarse hash, because their outline holds most of their energy.
So pictures are compared by their finer detail, and a copy must be far closer than the look-alikes are.
"""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy import sparse

from threatscope.data.geometry import Floats
from threatscope.io.images import THUMBNAIL, Pixels

Indexes = NDArray[np.int64]

FREQUENCIES = 20
# Distances are 1 minus the cosine of two pictures' detail. Two scans of one person, seconds apart, are 0.006 apart.
ALWAYS_A_COPY = 0.004
# Further off, a copy is within this share of the distance to the 5th nearest of 512 pictures from the dataset.
SHARE_OF_CROWD = 0.04
CROWD, CROWD_RANK = 512, 5

ROBOFLOW = r"(?i)_(?:jpe?g|png|bmp|tiff?|webp)\.rf\.[0-9a-z]+\.\w+$"
_ORDERINGS, _KEY_BITS, _NEIGHBOURS = 32, 32, 2
_CHUNK = 8192


def find_copies(images: pl.DataFrame, thumbnails: Pixels) -> pl.Series:
    """For each image, a name that it shares with its copies. Null for an unreadable one."""
    rows = images.with_row_index("row").drop_nulls("sha256")
    distinct = rows.unique("sha256", keep="first", maintain_order=True)["row"].to_numpy()
    links = [distinct[similar_pairs(thumbnails[distinct])], same_value(rows, "sha256"), _same_upload(rows)]
    sets = pl.Series(components(len(images), np.concatenate(links)))
    return images.with_columns(set=sets).select(pl.col("sha256").min().over("set").str.head(16)).to_series()


def same_value(rows: pl.DataFrame, column: str) -> Indexes:
    """(N, 2) links that join the rows with equal values in `column`."""
    return rows.drop_nulls(column).select("row", first=pl.col("row").first().over(column)).to_numpy().astype(np.int64)


def components(count: int, links: Indexes) -> Indexes:
    graph = sparse.coo_array((np.ones(len(links), bool), (links[:, 0], links[:, 1])), (count, count))
    return sparse.csgraph.connected_components(graph, directed=False)[1]


def _same_upload(rows: pl.DataFrame) -> Indexes:
    """Roboflow names every copy of `a.jpg` `a_jpg.rf.<hash>.jpg`. Two deliveries may each have an `a.jpg`."""
    name = pl.col("name")
    upload = name.str.extract(r"^(added-\d+/)").fill_null("") + name.str.extract(r"([^/]+)$").str.replace(ROBOFLOW, "")
    return same_value(rows.filter(name.str.contains(ROBOFLOW)).with_columns(upload=upload), "upload")


def similar_pairs(thumbnails: Pixels) -> Indexes:
    """(N, 2) indexes of thumbnails that show one picture."""
    if len(thumbnails) < 2:
        return np.empty((0, 2), np.int64)
    details = _in_chunks(_detail, thumbnails)
    crowd = details[:: max(1, len(details) // CROWD)].astype(np.float32)
    reach = _in_chunks(lambda chunk: _reach(chunk, crowd), details)
    pairs = _candidates(details)
    return pairs[_in_chunks(lambda chunk: _distances(details, chunk), pairs) <= reach[pairs].min(1)]


def _detail(thumbnails: Pixels) -> Floats:
    """Unit vectors of cosine coefficients, each weighted by its frequency. Zeros for a flat picture."""
    basis = cv2.dct(np.eye(THUMBNAIL, dtype=np.float32), flags=cv2.DCT_ROWS)[:, :FREQUENCIES]
    weights = np.hypot(*np.mgrid[:FREQUENCIES, :FREQUENCIES]).astype(np.float32)
    vectors = (basis.T @ thumbnails.astype(np.float32) @ basis * weights).reshape(len(thumbnails), -1)
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.where(lengths > 1, vectors / np.maximum(lengths, 1), 0).astype(np.float16)


def _candidates(details: Floats) -> Indexes:
    """Sort by random hyperplane hashes and look only at neighbours, so that no crowd of look-alikes is quadratic."""
    # Among few pictures the centre lies between the copies themselves, and their hashes are opposites.
    if len(details) <= 100:
        return np.column_stack(np.triu_indices(len(details), 1))
    planes = np.random.default_rng(0).standard_normal((details.shape[1], _ORDERINGS * _KEY_BITS), np.float32)
    centre = details.mean(0, dtype=np.float32)
    bits = _in_chunks(lambda chunk: np.packbits((chunk - centre) @ planes > 0, 1), details)
    words, found = bits.view(np.uint64), []
    for keys in bits.view(np.uint32).T:
        order = np.argsort(keys, kind="stable")
        for step in range(1, _NEIGHBOURS + 1):
            first, second = order[:-step], order[step:]
            near = np.bitwise_count(words[first] ^ words[second]).sum(1) < 0.15 * _ORDERINGS * _KEY_BITS
            found.append((np.minimum(first, second) * len(details) + np.maximum(first, second))[near])
    return np.column_stack(np.divmod(np.unique(np.concatenate(found)), len(details)))


def _reach(details: Floats, crowd: Floats) -> Floats:
    """How far off each picture's copies may be."""
    rank = min(CROWD_RANK, len(crowd) - 1)
    distances = np.partition(1 - details.astype(np.float32) @ crowd.T, rank, axis=1)[:, rank]
    return np.maximum(ALWAYS_A_COPY, SHARE_OF_CROWD * distances)


def _distances(details: Floats, pairs: Indexes) -> Floats:
    first, second = (details[side].astype(np.float32) for side in pairs.T)
    return 1 - np.einsum("ij,ij->i", first, second)


def _in_chunks(work: Callable[[Any], Any], rows: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate([work(rows[at : at + _CHUNK]) for at in range(0, max(1, len(rows)), _CHUNK)])
