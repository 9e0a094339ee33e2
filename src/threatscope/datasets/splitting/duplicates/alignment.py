"""Lays one thumbnail over another, whichever way it was mirrored, turned or cropped, and measures what still differs.

A coarse search finds the orientation and the shift. Gauss-Newton steps (Lucas and Kanade, 1981) then move the four
edges, on finer and finer grids. All functions work on P pairs at once.

An *extent* has the shape (P, 2, 2): for y and then x, where a region starts and ends, in shares of an image's side.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from threatscope.core.arrays import Pixels
from threatscope.io.images import THUMBNAIL

Floats = NDArray[np.float32]
Indexes = NDArray[np.int64]
Mask = NDArray[np.bool_]

MOST_CROPPED = 0.15  # Of a side, at each edge.
WHOLE = np.array([[0, 1], [0, 1]], np.float32)

_SHIFTS = np.linspace(-0.08, 0.08, 5, dtype=np.float32)
_COARSE_GRID = 7
_LEAST_COARSE_CORRELATION = 0.7
# A body is nearly symmetric, so each orientation whose mismatch is within this factor of the best is followed up.
_RIVAL_FACTOR = 3
# The grid of each Gauss-Newton step, and the distance beyond which a pair is given up before that step.
_STEPS = ((10, 0.4), (10, 0.12), (16, 0.08), (24, 0.1))
_FINE_GRID = 24
_LEAST_DETAIL = 0.05  # Grey levels from one grid point to the next. Below it, a picture is blank.
_CHUNK = 128


class Match(NamedTuple):
    """How well each pair agrees where it overlaps, at its best alignment."""

    distance: Floats  # 1 minus the cosine of the two pictures' gradients. 1 for a pair that was given up.
    kurtosis: Floats  # Of the difference: about 3 for noise, and more where the difference is in a few places.
    same_framing: Mask  # Neither is mirrored, turned or cropped against the other.


def match(thumbnails: Pixels, pairs: Indexes) -> Match:
    """Compare the (P, 2) `pairs` of indexes into the (N, THUMBNAIL, THUMBNAIL) `thumbnails`."""
    result = Match(np.ones(len(pairs), np.float32), np.zeros(len(pairs), np.float32), np.zeros(len(pairs), bool))
    for start in range(0, len(pairs), _CHUNK):
        first, second = (thumbnails[side].astype(np.float32) for side in pairs[start : start + _CHUNK].T)
        pair, trials = _trials(first, second)
        by_distance = np.argsort(trials.distance, kind="stable")
        best = by_distance[np.unique(pair[by_distance], return_index=True)[1]]
        for column, values in zip(result, trials, strict=True):
            column[start + pair[best]] = values[best]
    return result


def resample(images: Floats, extents: Floats, grid: int) -> Floats:
    """(P, grid, grid) smoothed samples of each extent. The smoothing scales with the extent, and stays inside it."""
    weights = _sampling_weights(extents, grid)
    return weights[:, 0] @ images @ weights[:, 1].transpose(0, 2, 1)


def share_like_the_median(thumbnails: Pixels, distance: float) -> float:
    """The share of the pictures, from a sample, that are within `distance` of their median, with no alignment."""
    sample = thumbnails[:: 1 + len(thumbnails) // 512].astype(np.float32)
    grids = resample(sample, WHOLE[None], _FINE_GRID)
    return float(np.mean(_distance(grids, np.broadcast_to(np.median(grids, axis=0), grids.shape)) <= distance))


def standardised(samples: Floats) -> Floats:
    """(..., G, G) grids as (..., G * G) unit vectors with a mean of 0, so that brightness and contrast do not count."""
    flat = samples.reshape(*samples.shape[:-2], samples.shape[-1] ** 2)
    return unit_vectors(flat - flat.mean(-1, keepdims=True))


def unit_vectors(values: Floats) -> Floats:
    """Each last axis scaled to length 1. Zeros stay zeros."""
    return values / np.sqrt(np.einsum("...i,...i->...", values, values) + 1e-6)[..., None]


def _sampling_weights(extents: Floats, grid: int) -> Floats:
    """(..., grid, THUMBNAIL) weights of the pixels along one axis, for extents of the shape (..., 2)."""
    start, end = extents[..., :1], extents[..., 1:]
    pixels = (np.arange(THUMBNAIL, dtype=np.float32) + 0.5) / THUMBNAIL
    in_steps = (pixels - start) / (end - start) * (grid + 2)
    offsets = in_steps[..., None, :] - (np.arange(grid, dtype=np.float32)[:, None] + 1.5)
    # In place, because most of the search's time is spent here.
    bell = np.subtract(1.5**2, np.square(offsets, out=offsets), out=offsets)
    np.square(np.maximum(bell, 0, out=bell), out=bell)
    bell *= 1 / np.einsum("...i->...", bell)[..., None]
    return bell


def _oriented(images: Floats, orientation: int) -> Floats:
    """One of the eight ways to mirror and turn the last two axes. 0 leaves them as they are."""
    images = images.swapaxes(-1, -2) if orientation & 4 else images
    return images[..., :: -1 if orientation & 2 else 1, :: -1 if orientation & 1 else 1]


def _trials(first: Floats, second: Floats) -> tuple[Indexes, Match]:
    """The pair that each promising orientation belongs to, and how well it matches."""
    pair, orientation, extents = _coarse_search(first, second)
    first, second = first[pair], second[pair]
    for turn in range(1, 8):
        second[orientation == turn] = _oriented(second[orientation == turn], turn)
    for grid, farthest in _STEPS:
        ours, theirs, overlap = _overlapping(first, second, extents, grid)
        extents = np.clip(extents + _step(ours, theirs) * np.diff(overlap), WHOLE - MOST_CROPPED, WHOLE + MOST_CROPPED)
        kept = _distance(ours, theirs) <= farthest
        pair, orientation, extents = pair[kept], orientation[kept], extents[kept]
        first, second = first[kept], second[kept]

    ours, theirs, _ = _overlapping(first, second, extents, _FINE_GRID)
    squares = (unit_vectors(_gradients(ours)) - unit_vectors(_gradients(theirs))) ** 2
    kurtosis = (squares**2).mean(1) / (squares.mean(1) ** 2 + 1e-20)
    same_framing = (orientation == 0) & (np.abs(extents - WHOLE).max((1, 2)) < 0.01)
    return pair, Match(_distance(ours, theirs), kurtosis, same_framing)


def _coarse_search(first: Floats, second: Floats) -> tuple[Indexes, Indexes, Floats]:
    """The pairs and orientations that are worth refining, each with the extent of `second` in `first`."""
    count, shifts, middle = len(first), len(_SHIFTS), np.array([0.08, 0.92], np.float32)
    weights = _sampling_weights(middle + _SHIFTS[:, None], _COARSE_GRID)
    stacked, centred = weights.reshape(-1, THUMBNAIL), weights[shifts // 2]
    shifted = (stacked @ first @ stacked.T).reshape(count, shifts, _COARSE_GRID, shifts, _COARSE_GRID)
    ours = standardised(shifted.swapaxes(2, 3)).reshape(count, shifts**2, -1)
    small = centred @ second @ centred.T
    theirs = standardised(np.stack([_oriented(small, turn) for turn in range(8)], 1))
    correlations = theirs @ ours.transpose(0, 2, 1)

    mismatch = 1 - correlations.max(2)
    limit = np.minimum(_RIVAL_FACTOR * mismatch.min(1, keepdims=True) + 0.005, 1 - _LEAST_COARSE_CORRELATION)
    pair, orientation = np.nonzero(mismatch <= limit)
    shift_yx = _SHIFTS[np.column_stack(np.divmod(correlations[pair, orientation].argmax(1), shifts))]
    return pair, orientation, WHOLE + shift_yx[..., None]


def _overlapping(first: Floats, second: Floats, extents: Floats, grid: int) -> tuple[Floats, Floats, Floats]:
    """Both images' samples of what they share, and its extent in `first`. `extents` place `second` in `first`."""
    overlap = extents.clip(0, 1)
    in_second = (overlap - extents[..., :1]) / np.diff(extents)
    return resample(first, overlap, grid), resample(second, in_second, grid), overlap


def _step(ours: Floats, theirs: Floats) -> Floats:
    """(P, 2, 2) moves of the edges, in shares of the overlap, that best explain the difference of the samples."""
    count, grid, _ = ours.shape
    ours, theirs = (standardised(samples).reshape(count, grid, grid) for samples in (ours, theirs))
    along_y, along_x = np.gradient((ours + theirs) / 2, 1 / (grid + 2), axis=(1, 2))
    ramp = (np.arange(grid, dtype=np.float32) + 1.5) / (grid + 2)
    slopes = [along_y * (1 - ramp[:, None]), along_y * ramp[:, None], along_x * (1 - ramp), along_x * ramp]
    jacobian = np.stack(slopes, 1).reshape(count, 4, grid**2)
    # The damping holds an edge still where nothing in the picture places it.
    normal = jacobian @ jacobian.transpose(0, 2, 1) + 0.01 * np.eye(4, dtype=np.float32)
    moves = np.linalg.solve(normal, jacobian @ (theirs - ours).reshape(count, grid**2, 1))
    return moves.reshape(count, 2, 2).astype(np.float32)


def _gradients(samples: Floats) -> Floats:
    count, grid, _ = samples.shape
    return np.hstack([np.diff(samples, axis=axis).reshape(count, grid * (grid - 1)) for axis in (1, 2)])


def _distance(ours: Floats, theirs: Floats) -> Floats:
    """Bags on white and body scans share their outline, which holds most of their energy. Gradients tell them apart."""
    ours, theirs = _gradients(ours), _gradients(theirs)
    has_detail = np.minimum(np.abs(ours).max(1), np.abs(theirs).max(1)) > _LEAST_DETAIL
    return 1 - np.einsum("ij,ij->i", unit_vectors(ours), unit_vectors(theirs)) * has_detail
