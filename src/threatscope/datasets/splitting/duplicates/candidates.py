"""Embeds thumbnails so that duplicates are near each other, which picks the few pairs that are worth aligning.

The magnitudes of a picture's spectrum do not change when it is shifted, mirrored or turned. A crop also stretches the
picture, which changes them a little. Linear discriminant analysis (LDA) on crops of the dataset's own thumbnails finds
the directions in which its images differ most and their crops least, and neighbours are sought in those.
"""

import cv2
import numpy as np
from numpy.random import Generator

from threatscope.core.arrays import Pixels
from threatscope.datasets.splitting.duplicates.alignment import Floats, unit_vectors
from threatscope.datasets.splitting.duplicates.neighbours import in_chunks
from threatscope.io.images import THUMBNAIL

_FREQUENCIES = 16
_DIMENSIONS = 64
_TRAINING_CROPS = 2048
_LARGEST_CROP = 0.1  # Of a side, at each edge.


def embed(thumbnails: Pixels, extra_thumbnails: Pixels, rng: Generator) -> tuple[Floats, Floats]:
    """Return 64-dimensional unit vectors for `thumbnails` and for `extra_thumbnails`, one row per image.

    The projection is fitted on `thumbnails` alone. Vectors can be compared only with others from the same call.
    """
    spectra = in_chunks(_spectra, thumbnails)
    sample = np.resize(rng.permutation(len(thumbnails)), min(_TRAINING_CROPS, 16 * len(thumbnails)))
    changes = spectra[sample] - _spectra(np.stack([_random_crop(thumbnails[index], rng) for index in sample]))
    within_covariance = (changes.T @ changes).astype(np.float64) / len(changes)
    within_covariance += np.diag(0.01 * within_covariance.diagonal() + 1e-6)

    mean = spectra.mean(0)
    spectra -= mean
    whitening = np.linalg.inv(np.linalg.cholesky(within_covariance))
    directions = np.linalg.eigh(whitening @ (spectra.T @ spectra) @ whitening.T).eigenvectors[:, -_DIMENSIONS:]
    projection = (whitening.T @ directions).astype(np.float32)
    return unit_vectors(spectra @ projection), unit_vectors((in_chunks(_spectra, extra_thumbnails) - mean) @ projection)


def transpose_invariant_features(squares: Floats) -> Floats:
    """Return (N, F * F) features of (N, F, F) matrices that are the same for a matrix and its transpose."""
    transposed = squares.swapaxes(1, 2)
    is_upper = np.tri(squares.shape[1], dtype=bool).T
    features = np.where(is_upper, squares + transposed, np.abs(squares - transposed))
    return features.reshape(len(squares), is_upper.size)


def _spectra(thumbnails: Pixels) -> Floats:
    """Return the square roots of each thumbnail's Fourier magnitudes, in a form that all eight orientations share."""
    places = (np.arange(THUMBNAIL, dtype=np.float32) + 0.5) / THUMBNAIL
    taper = np.sin(np.pi * places)  # The edges count little, since a crop takes them away.
    angles = 2 * np.pi * np.arange(_FREQUENCIES, dtype=np.float32)[:, None] * places
    basis = np.vstack([np.cos(angles), np.sin(angles)]) * taper
    images = thumbnails.astype(np.float32)
    images -= (images @ taper @ taper / taper.sum() ** 2)[:, None, None]
    cos_rows, sin_rows = np.split(basis @ images @ basis.T, 2, axis=1)
    cos_cos, cos_sin = np.split(cos_rows, 2, axis=2)
    sin_cos, sin_sin = np.split(sin_rows, 2, axis=2)
    # Mirroring swaps the waves that rise to the right with those that fall.
    rising = np.sqrt(np.sqrt((cos_cos - sin_sin) ** 2 + (cos_sin + sin_cos) ** 2))
    falling = np.sqrt(np.sqrt((cos_cos + sin_sin) ** 2 + (cos_sin - sin_cos) ** 2))
    asymmetry = np.abs(rising - falling)[:, 1:8, 1:8]
    return np.hstack([transpose_invariant_features(rising + falling), transpose_invariant_features(asymmetry)])


def _random_crop(thumbnail: Pixels, rng: Generator) -> Pixels:
    """A crop, stretched to the thumbnail's size, with slightly changed contrast."""
    left, top, right, bottom = rng.uniform(0, _LARGEST_CROP, 4) * (rng.random(4) < 0.7)
    width, height = 1 - left - right, 1 - top - bottom
    to_source = np.array(
        [[width, 0, left * THUMBNAIL + (width - 1) / 2], [0, height, top * THUMBNAIL + (height - 1) / 2]]
    )
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    crop = cv2.warpAffine(thumbnail, to_source, thumbnail.shape, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return cv2.convertScaleAbs(crop, alpha=rng.uniform(0.85, 1))
