"""Finds near-duplicate thumbnails: saved again, resized, mirrored, turned, cropped, padded, or with other noise.

An embedding proposes each image's nearest neighbours (`candidates.py`). Each such pair is aligned (`alignment.py`), and
the distance that remains decides.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from threatscope.core.arrays import Pixels
from threatscope.datasets.splitting.duplicates.alignment import Floats, Indexes, Mask, align_pairs
from threatscope.datasets.splitting.duplicates.candidates import embed
from threatscope.datasets.splitting.duplicates.neighbours import connected_components, in_chunks, nearest_neighbours
from threatscope.io.images import THUMBNAIL

# Distances are those of `align_pairs`. The closest two real scans of one person, seconds apart, are 0.0028 apart.
ALWAYS_DUPLICATE = 0.002
# A damaged duplicate can be this far off. It counts unless either image has a look-alike, as body scans do.
DAMAGED_DUPLICATE = 0.008
LOOK_ALIKE = 0.07
# Frames of a still camera can be further off yet. Their difference is spread evenly, which that of an object is not.
NOISY_FRAME = 0.05
NOISE_KURTOSIS = 3.8
# Letterboxed look-alikes are this many times further apart without their bars, whose edges outweigh the picture.
_BARS_FACTOR = 3

_NEIGHBOURS = 4
_LEAST_COSINE = 0.75  # Beyond an image's nearest neighbour, only those whose vectors are this near are aligned.
# Look-alikes are sought among the nearest 8 of 256 images from the dataset.
_REFERENCE_IMAGES = 256
_REFERENCE_NEIGHBOURS = 8


class Links(NamedTuple):
    """Pairs of duplicates, as (P, 2) indexes of thumbnails. They connect each set, but do not list all its pairs."""

    duplicates: Indexes
    same_framing: Indexes  # Those of them that are not mirrored, turned or cropped against each other.


def near_duplicates(thumbnails: Pixels, unpadded: Mapping[int, Pixels]) -> Links:
    """Return the links between the duplicates among the (N, THUMBNAIL, THUMBNAIL) thumbnails.

    `unpadded` has a second thumbnail, without the bars, for the index of each letterboxed image. Those are looked up
    afterwards, so that they do not steer the search among the whole images.
    """
    count = len(thumbnails)
    rng = np.random.default_rng(0)
    unpadded_thumbnails = np.array(list(unpadded.values()), np.uint8).reshape(-1, THUMBNAIL, THUMBNAIL)
    if count <= _REFERENCE_NEIGHBOURS:  # So few are all compared, and need no vectors to choose among them.
        vectors = np.ones((count + len(unpadded_thumbnails), 1), np.float32)
        links = _confirm_pairs(thumbnails, vectors[:count], np.column_stack(np.triu_indices(count, 1)))
    else:
        vectors = np.vstack(embed(thumbnails, unpadded_thumbnails, rng))
        links = _search(thumbnails, vectors[:count], rng)
    if not unpadded:
        return links
    image_of = np.array([*range(count), *unpadded], np.int64)
    links = Links(*(pairs[~_alike_by_bars(thumbnails, unpadded, pairs)] for pairs in links))
    duplicates = _add_padded_duplicates(
        links.duplicates, np.concatenate([thumbnails, unpadded_thumbnails]), vectors, image_of, rng
    )
    return Links(duplicates, links.same_framing)


def _search(thumbnails: Pixels, vectors: Floats, rng: Generator) -> Links:
    """Align each image with its nearest neighbours, and return the pairs that prove to be duplicates."""
    count = len(thumbnails)
    links = confirmed = _confirm_pairs(thumbnails, vectors, _candidate_pairs(vectors, np.ones(count, bool), rng))
    # An image's neighbours may all be its closest duplicates, and hide others. So each set that has grown looks again.
    while len(confirmed.duplicates):
        sets = connected_components(count, links.duplicates)
        representatives = np.unique(sets, return_index=True)[1]
        has_grown = np.isin(sets[representatives], sets[confirmed.duplicates])
        confirmed = _confirm_pairs(
            thumbnails, vectors, representatives[_candidate_pairs(vectors[representatives], has_grown, rng)]
        )
        links = Links(*map(np.concatenate, zip(links, confirmed, strict=True)))
    return links


def _alike_by_bars(thumbnails: Pixels, unpadded: Mapping[int, Pixels], pairs: Indexes) -> Mask:
    """Return, for each pair, whether it is two look-alikes that passed only because both are letterboxed."""
    is_by_bars = np.isin(pairs[:, 0], list(unpadded)) & np.isin(pairs[:, 1], list(unpadded))
    padded = pairs[is_by_bars]
    pictures = np.array([unpadded[image] for image in padded.ravel().tolist()], np.uint8)
    inside = align_pairs(pictures, np.arange(padded.size).reshape(-1, 2))
    limit = np.maximum(ALWAYS_DUPLICATE, _BARS_FACTOR * align_pairs(thumbnails, padded).distance)
    # A pair that was given up had its bars cut differently, which says nothing of the pictures.
    is_by_bars[np.flatnonzero(is_by_bars)] = (
        (limit < inside.distance) & (inside.distance < 1) & (inside.kurtosis > NOISE_KURTOSIS)
    )
    return is_by_bars


def _add_padded_duplicates(
    duplicates: Indexes, thumbnails: Pixels, vectors: Floats, image_of: Indexes, rng: Generator
) -> Indexes:
    """Return `duplicates` with the links that show once letterbox bars are cut off.

    `thumbnails` and `vectors` hold the whole images, and then the versions without bars. `image_of` gives the image of
    each.
    """
    count = int(image_of.max()) + 1
    neighbours = nearest_neighbours(vectors, _NEIGHBOURS if count > _REFERENCE_NEIGHBOURS else len(vectors), rng)[
        count:
    ]
    pairs = np.column_stack([np.repeat(np.arange(count, len(vectors)), neighbours.shape[1]), neighbours.ravel()])
    pairs = pairs[in_chunks(lambda part: np.einsum("id,id->i", *vectors[part.T]), pairs) >= _LEAST_COSINE]
    while True:
        sets = connected_components(count, duplicates)[image_of]
        pairs = pairs[sets[pairs[:, 0]] != sets[pairs[:, 1]]]
        # A whole dataset may be letterboxed, so each image tries its nearest, and goes on only if that was a duplicate.
        is_tried = np.full(len(pairs), count <= _REFERENCE_NEIGHBOURS)
        is_tried[np.unique(pairs[:, 0], return_index=True)[1]] = True
        tried = pairs[is_tried]
        distances = align_pairs(thumbnails, tried).distance
        is_duplicate = distances <= ALWAYS_DUPLICATE
        is_doubtful = ~is_duplicate & (distances <= DAMAGED_DUPLICATE)
        is_duplicate[is_doubtful] = _have_no_look_alike(
            thumbnails[:count], vectors[:count], image_of[tried[is_doubtful]]
        )
        if not is_duplicate.any():
            return duplicates
        duplicates = np.concatenate([duplicates, image_of[tried[is_duplicate]]])
        pairs = pairs[np.isin(pairs[:, 0], tried[is_duplicate])]


def _candidate_pairs(vectors: Floats, is_query: Mask, rng: Generator) -> Indexes:
    """Return the distinct (P, 2) pairs of each vector that `is_query` marks with its near neighbours."""
    neighbours = nearest_neighbours(vectors, _NEIGHBOURS, rng)
    cosines = in_chunks(
        lambda rows: np.einsum("id,ikd->ik", vectors[rows], vectors[neighbours[rows]]), np.arange(len(vectors))
    )
    is_wanted = cosines >= _LEAST_COSINE
    is_wanted[:, :1] = True
    queries, rank = np.nonzero(is_wanted & is_query[:, None])
    return np.unique(np.sort(np.column_stack([queries, neighbours[queries, rank]]), axis=1), axis=0)


def _confirm_pairs(thumbnails: Pixels, vectors: Floats, pairs: Indexes) -> Links:
    """Align the (P, 2) candidate pairs, and return those that are duplicates."""
    confirmed = align_pairs(thumbnails, pairs)
    is_noise = confirmed.same_framing & (confirmed.distance <= NOISY_FRAME) & (confirmed.kurtosis <= NOISE_KURTOSIS)
    is_duplicate = (confirmed.distance <= ALWAYS_DUPLICATE) | is_noise
    is_doubtful = ~is_duplicate & (confirmed.distance <= DAMAGED_DUPLICATE)
    is_duplicate[is_doubtful] = _have_no_look_alike(thumbnails, vectors, pairs[is_doubtful])
    return Links(pairs[is_duplicate], pairs[is_duplicate & confirmed.same_framing])


def _have_no_look_alike(thumbnails: Pixels, vectors: Floats, pairs: Indexes) -> Mask:
    """Return, for each pair, whether neither image has a look-alike: one that is near, but is no duplicate."""
    reference = np.linspace(0, len(vectors) - 1, min(_REFERENCE_IMAGES, len(vectors))).astype(np.int64)
    images = np.unique(pairs)
    order = in_chunks(lambda rows: np.argsort(-vectors[rows] @ vectors[reference].T)[:, :_REFERENCE_NEIGHBOURS], images)
    stands_out = np.ones(len(pairs), bool)
    for others in reference[order].T:
        is_open = np.isin(images, pairs[stands_out])
        distances = align_pairs(thumbnails, np.column_stack([images, others])[is_open]).distance
        with_look_alike = images[is_open][(distances > DAMAGED_DUPLICATE) & (distances <= LOOK_ALIKE)]
        stands_out &= ~np.isin(pairs, with_look_alike).any(1)
    return stands_out
