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
    """The histograms of the images that a model was validated on, against which a new image is measured."""

    def __init__(self, histograms: Floats, spacings: Floats) -> None:
        """`histograms` is (N, D). `spacings` (N,) holds each one's mean distance from its nearest neighbours."""
        self.histograms = histograms
        self.spacings = spacings

    @classmethod
    def fit(cls, histograms: Floats, groups: NDArray[np.int64]) -> tuple[Self, Floats]:
        """Return the known images, and the outlier score (N,) that each would have if its group were new.

        `histograms` is (N, D). Images with the same number in `groups` (N,) are duplicates, or show the same subject.
        """
        as_stored = histograms.astype(np.float16).astype(np.float32)
        known = cls(as_stored, np.zeros(len(histograms), np.float32))
        distances = known._distances(histograms)
        # If one group holds nearly all the images, too few are left to be its neighbours.
        if len(groups) - np.unique_counts(groups).counts.max() < NEIGHBOURS:
            groups = np.arange(len(groups))
        distances[groups[:, None] == groups] = np.inf
        neighbours, mean_distances = _nearest_neighbours(distances)
        known.spacings = np.maximum(mean_distances, LEAST_SPACING)
        return known, mean_distances / known.spacings[neighbours].mean(1)

    def outlier_score(self, histograms: Floats) -> float:
        """Return the score of one image's (D,) histograms. It is about 1, or less, for an image like the known ones."""
        (neighbours,), (mean_distance,) = _nearest_neighbours(self._distances(histograms[None]))
        return float(mean_distance / self.spacings[neighbours].mean())

    def to_bytes(self) -> bytes:
        """Return the content of the safetensors file in which a bundle stores the known images."""
        return safetensors.numpy.save({"histograms": self.histograms.astype(np.float16), "spacings": self.spacings})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Read what `to_bytes` wrote."""
        stored = safetensors.numpy.load(content)
        return cls(stored["histograms"].astype(np.float32), stored["spacings"])

    def _distances(self, histograms: Floats) -> Floats:
        """Return the Euclidean distances (M, N) from M images' histograms to the known ones."""
        # Not a matrix product, because BLAS would start threads of its own beside those that scan.
        products = np.einsum("md,nd->mn", histograms, self.histograms)
        squares = np.square(histograms).sum(1, keepdims=True) + self._squared_lengths - 2 * products
        return np.sqrt(np.maximum(squares, 0))

    @cached_property
    def _squared_lengths(self) -> Floats:
        return np.square(self.histograms).sum(1)


def _nearest_neighbours(distances: Floats) -> tuple[NDArray[np.intp], Floats]:
    """Return, for each row, the columns of its smallest distances and the mean of those distances."""
    count = min(NEIGHBOURS, distances.shape[1] - 1)
    indices = np.argpartition(distances, count - 1, 1)[:, :count]
    return indices, np.take_along_axis(distances, indices, 1).mean(1)
