"""How far an image lies from the validation images: the out-of-distribution score behind the reason `unfamiliar`.

The score is a simple local outlier factor (Breunig et al. 2000). It divides an image's mean distance from its
nearest known images by the same distance of those images themselves. So each scanner of a fleet is measured by its
own spread, where one limit for all would let a varied scanner loosen the check on a uniform one.
"""

from functools import cached_property
from typing import Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

Floats = NDArray[np.float32]

NEIGHBOURS = 10
# About the distance between two bags on one scanner. Images that are all more alike than this, as body scans are,
# would otherwise make a stranger of every new person.
LEAST_SPACING = 0.2


class KnownImages:
    def __init__(self, histograms: Floats, spacings: Floats) -> None:
        """`histograms` is (N, D). `spacings` (N,) holds each one's mean distance from its nearest neighbours."""
        self.histograms, self.spacings = histograms, spacings

    @classmethod
    def fit(cls, histograms: Floats, groups: NDArray[np.int64]) -> tuple[Self, Floats]:
        """The known images, and the score (N,) that each would have if its group were new."""
        known = cls(histograms.astype(np.float16).astype(np.float32), np.zeros(len(histograms), np.float32))
        distances = known._distances(histograms)
        # If one group holds nearly all the images, too few are left to be its neighbours.
        if len(groups) - np.unique_counts(groups).counts.max() < NEIGHBOURS:
            groups = np.arange(len(groups))
        distances[groups[:, None] == groups] = np.inf
        neighbours, means = _nearest(distances)
        known.spacings = np.maximum(means, LEAST_SPACING)
        return known, means / known.spacings[neighbours].mean(1)

    def outlier_score(self, histograms: Floats) -> float:
        """Of one image's (D,) histograms. It is about 1, or less, for an image like the known ones."""
        (neighbours,), (mean,) = _nearest(self._distances(histograms[None]))
        return float(mean / self.spacings[neighbours].mean())

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save({"histograms": self.histograms.astype(np.float16), "spacings": self.spacings})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        stored = safetensors.numpy.load(content)
        return cls(stored["histograms"].astype(np.float32), stored["spacings"])

    def _distances(self, histograms: Floats) -> Floats:
        """Euclidean, (M, N) for M images."""
        # Not a matrix product, because BLAS would start threads of its own beside those that scan.
        products = np.einsum("md,nd->mn", histograms, self.histograms)
        squares = np.square(histograms).sum(1, keepdims=True) + self._squared_lengths - 2 * products
        return np.sqrt(np.maximum(squares, 0))

    @cached_property
    def _squared_lengths(self) -> Floats:
        return np.square(self.histograms).sum(1)


def _nearest(distances: Floats) -> tuple[NDArray[np.intp], Floats]:
    """For each row: the places of its smallest distances, and their mean."""
    count = min(NEIGHBOURS, distances.shape[1] - 1)
    places = np.argpartition(distances, count - 1, 1)[:, :count]
    return places, np.take_along_axis(distances, places, 1).mean(1)
