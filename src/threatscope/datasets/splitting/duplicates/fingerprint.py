"""Computes a picture's fingerprint: a perceptual hash of 32 bytes, which identifies a duplicate of a deleted file.

It survives re-encoding, resizing, mirroring and quarter turns, but not a crop. It is made of random sums of the
magnitudes of the picture's cosine transform. The signs, which hold the shapes, are dropped, so nothing can be viewed.

Fingerprints are stored in ledgers and with registered versions. A change here must leave them comparable.
"""

import hashlib

import cv2
import numpy as np
import polars as pl

from threatscope.core.arrays import Pixels
from threatscope.datasets.splitting.duplicates.alignment import Floats
from threatscope.datasets.splitting.duplicates.candidates import transpose_invariant_features
from threatscope.datasets.splitting.duplicates.neighbours import in_chunks
from threatscope.io.images import THUMBNAIL

BYTES = 32
PATTERN = f"^[0-9a-f]{{{2 * BYTES}}}$"
# A picture saved again moves by about 0.02. The closest two real scans of one person are over 0.1 apart.
SAME_PICTURE = 0.08

_FREQUENCIES = 24
_LEVELS_PER_UNIT = 180


def fingerprints(thumbnails: Pixels) -> pl.Series:
    """Return the hexadecimal fingerprint of each of the (N, THUMBNAIL, THUMBNAIL) thumbnails, or null if blank."""
    vectors = in_chunks(_project, thumbnails)
    levels = np.rint(vectors * _LEVELS_PER_UNIT).clip(-127, 127).astype(np.int8)
    return pl.Series("fingerprint", [row.tobytes().hex() if row.any() else None for row in levels], pl.String)


def match_fingerprints(wanted: pl.Series, known: pl.Series) -> pl.Series:
    """Return, for each `wanted` fingerprint, the nearest `known` one of the same picture, or else null."""
    queries = wanted.drop_nulls().unique()
    known = known.drop_nulls().unique().sort()
    if queries.is_empty() or known.is_empty():
        return wanted.clear(len(wanted))
    from scipy.spatial import KDTree  # Slow to import, and needed only once images have gone.

    distances, indexes = KDTree(_decode(known)).query(_decode(queries), distance_upper_bound=SAME_PICTURE)
    is_found = np.isfinite(distances)
    return wanted.replace_strict(
        queries.filter(is_found), known.gather(indexes[is_found]), default=None, return_dtype=pl.String
    )


def _project(thumbnails: Pixels) -> Floats:
    """Return (N, BYTES) random projections of the thumbnails' DCT magnitudes. A blank picture gives zeros."""
    basis = cv2.dct(np.eye(THUMBNAIL), flags=cv2.DCT_ROWS)[:, :_FREQUENCIES]
    # Look-alikes share their outline, so each coefficient is weighted by its frequency.
    magnitudes = np.abs(basis.T @ thumbnails @ basis) * np.hypot(*np.mgrid[:_FREQUENCIES, :_FREQUENCIES])
    features = transpose_invariant_features(magnitudes)
    lengths = np.linalg.norm(features, axis=1, keepdims=True)
    features = np.where(lengths > 1, features / np.maximum(lengths, 1), 0)

    # From a hash, because NumPy's random numbers may change between its releases.
    random_bytes = hashlib.shake_128(b"threatscope fingerprint").digest(_FREQUENCIES**2 * BYTES // 8)
    signs = 2.0 * np.unpackbits(np.frombuffer(random_bytes, np.uint8)).reshape(-1, BYTES) - 1
    return features @ (signs - signs.mean(0)) / np.sqrt(BYTES)


def _decode(texts: pl.Series) -> Floats:
    levels = np.frombuffer(bytes.fromhex("".join(texts)), np.int8)
    return (levels.reshape(-1, BYTES) / _LEVELS_PER_UNIT).astype(np.float32)
