"""Which thumbnails show one picture: saved again, resized, mirrored, turned, cropped, padded, or with other noise."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from threatscope.core.arrays import Pixels
from threatscope.datasets.splitting.duplicates.alignment import Floats, Indexes, Mask, match
from threatscope.datasets.splitting.duplicates.candidates import embed
from threatscope.datasets.splitting.duplicates.neighbours import components, in_chunks, nearest
from threatscope.io.images import THUMBNAIL

# Distances are those of `alignment.Match`. The closest two real scans of one person, seconds apart, are 0.0028 apart.
ALWAYS_A_COPY = 0.002
# A badly damaged copy can be this far off. It counts unless either image has a look-alike, as a body scan has.
DAMAGED_COPY, LOOK_ALIKE = 0.008, 0.07
# Frames of a still camera can be further off yet. Their difference is spread evenly, which that of an object is not.
NOISY_FRAME, NOISE_KURTOSIS = 0.05, 3.8
# Letterboxed look-alikes are this many times further apart without their bars, whose edges outweigh the picture.
_BARS_FACTOR = 3

_NEIGHBOURS = 4
_LEAST_COSINE = 0.75  # Beyond an image's nearest neighbour, only those whose vectors are this near are aligned.
_CROWD, _CROWD_NEIGHBOURS = 256, 8  # Look-alikes are sought among the nearest 8 of 256 images from the dataset.


class Links(NamedTuple):
    """(P, 2) indexes of thumbnails. Copies are the sets that the links connect; not every pair of them is listed."""

    copies: Indexes
    same_framing: Indexes  # Those of them that are not mirrored, turned or cropped against each other.


def near_duplicates(thumbnails: Pixels, unpadded: Mapping[int, Pixels]) -> Links:
    """Search the (N, THUMBNAIL, THUMBNAIL) thumbnails.

    `unpadded` has a second thumbnail, without the bars, for the index of each letterboxed image. Those are looked up
    afterwards, so that they do not steer the search among the whole images.
    """
    count, rng = len(thumbnails), np.random.default_rng(0)
    further = np.array(list(unpadded.values()), np.uint8).reshape(-1, THUMBNAIL, THUMBNAIL)
    if count <= _CROWD_NEIGHBOURS:  # So few are all compared, and need no vectors to choose among them.
        vectors = np.ones((count + len(further), 1), np.float32)
        links = _confirmed(thumbnails, vectors[:count], np.column_stack(np.triu_indices(count, 1)))
    else:
        vectors = np.vstack(embed(thumbnails, further, rng))
        links = _search(thumbnails, vectors[:count], rng)
    if not unpadded:
        return links
    image_of = np.array([*range(count), *unpadded], np.int64)
    links = Links(*(pairs[~_alike_by_bars(thumbnails, unpadded, pairs)] for pairs in links))
    copies = _with_padded(links.copies, np.concatenate([thumbnails, further]), vectors, image_of, rng)
    return Links(copies, links.same_framing)


def _search(thumbnails: Pixels, vectors: Floats, rng: Generator) -> Links:
    count = len(thumbnails)
    links = found = _confirmed(thumbnails, vectors, _candidates(vectors, np.ones(count, bool), rng))
    # An image's neighbours may all be its closest copies, and hide others. So each set that has grown looks again.
    while len(found.copies):
        sets = components(count, links.copies)
        leaders = np.unique(sets, return_index=True)[1]
        has_grown = np.isin(sets[leaders], sets[found.copies])
        found = _confirmed(thumbnails, vectors, leaders[_candidates(vectors[leaders], has_grown, rng)])
        links = Links(*map(np.concatenate, zip(links, found, strict=True)))
    return links


def _alike_by_bars(thumbnails: Pixels, unpadded: Mapping[int, Pixels], pairs: Indexes) -> Mask:
    """For each pair, whether it shows two look-alikes that passed for copies only because both are letterboxed."""
    is_by_bars = np.isin(pairs[:, 0], list(unpadded)) & np.isin(pairs[:, 1], list(unpadded))
    padded = pairs[is_by_bars]
    pictures = np.array([unpadded[image] for image in padded.ravel().tolist()], np.uint8)
    inside = match(pictures, np.arange(padded.size).reshape(-1, 2))
    limit = np.maximum(ALWAYS_A_COPY, _BARS_FACTOR * match(thumbnails, padded).distance)
    # A pair that was given up had its bars cut differently, which says nothing of the pictures.
    is_by_bars[np.flatnonzero(is_by_bars)] = (
        (limit < inside.distance) & (inside.distance < 1) & (inside.kurtosis > NOISE_KURTOSIS)
    )
    return is_by_bars


def _with_padded(copies: Indexes, thumbnails: Pixels, vectors: Floats, image_of: Indexes, rng: Generator) -> Indexes:
    """`copies` with the links that show once bars are cut off.

    `thumbnails` has those of the whole images, and then those without bars. `image_of` gives the image of each.
    """
    count = int(image_of.max()) + 1
    neighbours = nearest(vectors, _NEIGHBOURS if count > _CROWD_NEIGHBOURS else len(vectors), rng)[count:]
    pairs = np.column_stack([np.repeat(np.arange(count, len(vectors)), neighbours.shape[1]), neighbours.ravel()])
    pairs = pairs[in_chunks(lambda part: np.einsum("id,id->i", *vectors[part.T]), pairs) >= _LEAST_COSINE]
    while True:
        sets = components(count, copies)[image_of]
        pairs = pairs[sets[pairs[:, 0]] != sets[pairs[:, 1]]]
        # A whole dataset may be letterboxed, so each image tries its nearest, and goes on only if that was a copy.
        is_tried = np.full(len(pairs), count <= _CROWD_NEIGHBOURS)
        is_tried[np.unique(pairs[:, 0], return_index=True)[1]] = True
        tried = pairs[is_tried]
        distances = match(thumbnails, tried).distance
        is_copy = distances <= ALWAYS_A_COPY
        is_doubtful = ~is_copy & (distances <= DAMAGED_COPY)
        is_copy[is_doubtful] = _stand_out(thumbnails[:count], vectors[:count], image_of[tried[is_doubtful]])
        if not is_copy.any():
            return copies
        copies = np.concatenate([copies, image_of[tried[is_copy]]])
        pairs = pairs[np.isin(pairs[:, 0], tried[is_copy])]


def _candidates(vectors: Floats, is_asking: Mask, rng: Generator) -> Indexes:
    """(P, 2) distinct pairs of each vector that is asking with its near neighbours."""
    neighbours = nearest(vectors, _NEIGHBOURS, rng)
    cosines = in_chunks(
        lambda rows: np.einsum("id,ikd->ik", vectors[rows], vectors[neighbours[rows]]), np.arange(len(vectors))
    )
    is_wanted = cosines >= _LEAST_COSINE
    is_wanted[:, :1] = True
    asking, rank = np.nonzero(is_wanted & is_asking[:, None])
    return np.unique(np.sort(np.column_stack([asking, neighbours[asking, rank]]), axis=1), axis=0)


def _confirmed(thumbnails: Pixels, vectors: Floats, pairs: Indexes) -> Links:
    found = match(thumbnails, pairs)
    is_noise = found.same_framing & (found.distance <= NOISY_FRAME) & (found.kurtosis <= NOISE_KURTOSIS)
    is_copy = (found.distance <= ALWAYS_A_COPY) | is_noise
    is_doubtful = ~is_copy & (found.distance <= DAMAGED_COPY)
    is_copy[is_doubtful] = _stand_out(thumbnails, vectors, pairs[is_doubtful])
    return Links(pairs[is_copy], pairs[is_copy & found.same_framing])


def _stand_out(thumbnails: Pixels, vectors: Floats, pairs: Indexes) -> Mask:
    """For each pair, whether neither image has a look-alike: a picture that is near, but too far off to be a copy."""
    crowd = np.linspace(0, len(vectors) - 1, min(_CROWD, len(vectors))).astype(np.int64)
    images = np.unique(pairs)
    order = in_chunks(lambda rows: np.argsort(-vectors[rows] @ vectors[crowd].T)[:, :_CROWD_NEIGHBOURS], images)
    stands_out = np.ones(len(pairs), bool)
    for others in crowd[order].T:
        is_open = np.isin(images, pairs[stands_out])
        distances = match(thumbnails, np.column_stack([images, others])[is_open]).distance
        with_look_alike = images[is_open][(distances > DAMAGED_COPY) & (distances <= LOOK_ALIKE)]
        stands_out &= ~np.isin(pairs, with_look_alike).any(1)
    return stands_out
