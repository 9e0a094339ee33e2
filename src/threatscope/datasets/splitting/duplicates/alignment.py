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


class Alignment(NamedTuple):
    """How well each pair agrees where it overlaps, at its best alignment."""

    distance: Floats  # 1 minus the cosine of the two pictures' gradients. 1 for a pair that was given up.
    kurtosis: Floats  # Of the difference: about 3 for noise, and more where the difference is in a few places.
    same_framing: Mask  # Neither is mirrored, turned or cropped against the other.


def align_pairs(thumbnails: Pixels, pairs: Indexes) -> Alignment:
    """Align each of the (P, 2) `pairs` of indexes into the (N, THUMBNAIL, THUMBNAIL) `thumbnails`, and compare it."""
    result = Alignment(np.ones(len(pairs), np.float32), np.zeros(len(pairs), np.float32), np.zeros(len(pairs), bool))
    for start in range(0, len(pairs), _CHUNK):
        first, second = (thumbnails[side].astype(np.float32) for side in pairs[start : start + _CHUNK].T)
        pair, trials = _align_orientations(first, second)
        by_distance = np.argsort(trials.distance, kind="stable")
        best = by_distance[np.unique(pair[by_distance], return_index=True)[1]]
        for column, values in zip(result, trials, strict=True):
            column[start + pair[best]] = values[best]
    return result


def resample(images: Floats, extents: Floats, grid: int) -> Floats:
    """Return (P, grid, grid) smoothed samples of each image's extent.

    The smoothing scales with the extent, and stays inside it.
    """
    weights = _sampling_weights(extents, grid)
    return weights[:, 0] @ images @ weights[:, 1].transpose(0, 2, 1)


def share_like_the_median(thumbnails: Pixels, distance: float) -> float:
    """Return the share of the pictures that are within `distance` of their median picture.

    It is estimated from at most 512 of them, with no alignment.
    """
    sample = thumbnails[:: 1 + len(thumbnails) // 512].astype(np.float32)
    grids = resample(sample, WHOLE[None], _FINE_GRID)
    return float(np.mean(_distance(grids, np.broadcast_to(np.median(grids, axis=0), grids.shape)) <= distance))


def standardise(samples: Floats) -> Floats:
    """Flatten (..., G, G) grids to unit vectors with a mean of 0, so that brightness and contrast do not count."""
    flat = samples.reshape(*samples.shape[:-2], samples.shape[-1] ** 2)
    return unit_vectors(flat - flat.mean(-1, keepdims=True))


def unit_vectors(values: Floats) -> Floats:
    """Scale the vectors along the last axis to length 1. Zero vectors stay zero."""
    return values / np.sqrt(np.einsum("...i,...i->...", values, values) + 1e-6)[..., None]


def _sampling_weights(extents: Floats, grid: int) -> Floats:
    """Return the (..., grid, THUMBNAIL) weights of the pixels along one axis, for extents of the shape (..., 2)."""
    start, end = extents[..., :1], extents[..., 1:]
    pixels = (np.arange(THUMBNAIL, dtype=np.float32) + 0.5) / THUMBNAIL
    in_steps = (pixels - start) / (end - start) * (grid + 2)
    offsets = in_steps[..., None, :] - (np.arange(grid, dtype=np.float32)[:, None] + 1.5)
    # In place, because most of the search's time is spent here.
    bell = np.subtract(1.5**2, np.square(offsets, out=offsets), out=offsets)
    np.square(np.maximum(bell, 0, out=bell), out=bell)
    bell *= 1 / np.einsum("...i->...", bell)[..., None]
    return bell


def _orient(images: Floats, orientation: int) -> Floats:
    """Mirror and turn the last two axes in one of the eight possible ways. Orientation 0 changes nothing."""
    images = images.swapaxes(-1, -2) if orientation & 4 else images
    return images[..., :: -1 if orientation & 2 else 1, :: -1 if orientation & 1 else 1]


def _align_orientations(first: Floats, second: Floats) -> tuple[Indexes, Alignment]:
    """Refine the alignment of each promising orientation of each pair of (P, H, W) images.

    Returns, for each trial that was not given up, the index of its pair and its result.
    """
    pair, orientation, extents = _coarse_search(first, second)
    first, second = first[pair], second[pair]
    for turn in range(1, 8):
        second[orientation == turn] = _orient(second[orientation == turn], turn)
    for grid, farthest in _STEPS:
        first_samples, second_samples, overlap = _sample_overlap(first, second, extents, grid)
        extents = np.clip(
            extents + _gauss_newton_step(first_samples, second_samples) * np.diff(overlap),
            WHOLE - MOST_CROPPED,
            WHOLE + MOST_CROPPED,
        )
        kept = _distance(first_samples, second_samples) <= farthest
        pair = pair[kept]
        orientation = orientation[kept]
        extents = extents[kept]
        first, second = first[kept], second[kept]

    first_samples, second_samples, _ = _sample_overlap(first, second, extents, _FINE_GRID)
    squares = (unit_vectors(_gradients(first_samples)) - unit_vectors(_gradients(second_samples))) ** 2
    kurtosis = (squares**2).mean(1) / (squares.mean(1) ** 2 + 1e-20)
    same_framing = (orientation == 0) & (np.abs(extents - WHOLE).max((1, 2)) < 0.01)
    return pair, Alignment(_distance(first_samples, second_samples), kurtosis, same_framing)


def _coarse_search(first: Floats, second: Floats) -> tuple[Indexes, Indexes, Floats]:
    """Return the pairs and orientations that are worth refining, each with the extent of `second` in `first`."""
    count = len(first)
    shifts = len(_SHIFTS)
    middle = np.array([0.08, 0.92], np.float32)  # The extent that stays inside the image at every shift.
    weights = _sampling_weights(middle + _SHIFTS[:, None], _COARSE_GRID)
    stacked = weights.reshape(-1, THUMBNAIL)
    centred = weights[shifts // 2]
    # `first` is sampled at every shift, and `second` in every orientation. All combinations are then correlated.
    shifted = (stacked @ first @ stacked.T).reshape(count, shifts, _COARSE_GRID, shifts, _COARSE_GRID)
    first_samples = standardise(shifted.swapaxes(2, 3)).reshape(count, shifts**2, -1)
    small = centred @ second @ centred.T
    second_samples = standardise(np.stack([_orient(small, turn) for turn in range(8)], 1))
    correlations = second_samples @ first_samples.transpose(0, 2, 1)

    mismatch = 1 - correlations.max(2)
    limit = np.minimum(_RIVAL_FACTOR * mismatch.min(1, keepdims=True) + 0.005, 1 - _LEAST_COARSE_CORRELATION)
    pair, orientation = np.nonzero(mismatch <= limit)
    shift_yx = _SHIFTS[np.column_stack(np.divmod(correlations[pair, orientation].argmax(1), shifts))]
    return pair, orientation, WHOLE + shift_yx[..., None]


def _sample_overlap(first: Floats, second: Floats, extents: Floats, grid: int) -> tuple[Floats, Floats, Floats]:
    """Return both images' samples of the region that they share, and its extent in `first`.

    `extents` say where `second` lies in `first`.
    """
    overlap = extents.clip(0, 1)
    in_second = (overlap - extents[..., :1]) / np.diff(extents)
    return resample(first, overlap, grid), resample(second, in_second, grid), overlap


def _gauss_newton_step(first_samples: Floats, second_samples: Floats) -> Floats:
    """Return the (P, 2, 2) moves of the edges, in shares of the overlap, that best explain the samples' difference."""
    count, grid, _ = first_samples.shape
    first_samples, second_samples = (
        standardise(samples).reshape(count, grid, grid) for samples in (first_samples, second_samples)
    )
    along_y, along_x = np.gradient((first_samples + second_samples) / 2, 1 / (grid + 2), axis=(1, 2))
    ramp = (np.arange(grid, dtype=np.float32) + 1.5) / (grid + 2)
    slopes = [along_y * (1 - ramp[:, None]), along_y * ramp[:, None], along_x * (1 - ramp), along_x * ramp]
    jacobian = np.stack(slopes, 1).reshape(count, 4, grid**2)
    # The damping holds an edge still where nothing in the picture places it.
    normal = jacobian @ jacobian.transpose(0, 2, 1) + 0.01 * np.eye(4, dtype=np.float32)
    moves = np.linalg.solve(normal, jacobian @ (second_samples - first_samples).reshape(count, grid**2, 1))
    return moves.reshape(count, 2, 2).astype(np.float32)


def _gradients(samples: Floats) -> Floats:
    """Return the vertical and horizontal differences of (P, G, G) samples, as (P, 2 * G * (G - 1)) vectors."""
    count, grid, _ = samples.shape
    return np.hstack([np.diff(samples, axis=axis).reshape(count, grid * (grid - 1)) for axis in (1, 2)])


def _distance(first_samples: Floats, second_samples: Floats) -> Floats:
    """Return 1 minus the cosine of the gradients of each pair of (P, G, G) samples, or 1 if either is blank.

    Bags on white and body scans share their outline, which holds most of their energy. Gradients tell them apart.
    """
    first = _gradients(first_samples)
    second = _gradients(second_samples)
    has_detail = np.minimum(np.abs(first).max(1), np.abs(second).max(1)) > _LEAST_DETAIL
    cosines = np.einsum("ij,ij->i", unit_vectors(first), unit_vectors(second))
    return 1 - np.where(has_detail, cosines, 0)
