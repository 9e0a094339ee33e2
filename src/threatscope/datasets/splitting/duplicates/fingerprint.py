"""A picture's fingerprint: 32 bytes by which it is known again after its file is gone.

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
from threatscope.datasets.splitting.duplicates.candidates import without_transposition
from threatscope.datasets.splitting.duplicates.neighbours import in_chunks
from threatscope.io.images import THUMBNAIL

BYTES = 32
PATTERN = f"^[0-9a-f]{{{2 * BYTES}}}$"
# A picture saved again moves by about 0.02. The closest two real scans of one person are over 0.1 apart.
SAME_PICTURE = 0.08

_FREQUENCIES = 24
_LEVELS_PER_UNIT = 180


def fingerprints(thumbnails: Pixels) -> pl.Series:
    """The hexadecimal fingerprint of each of the (N, THUMBNAIL, THUMBNAIL) thumbnails. Null for a blank one."""
    vectors = in_chunks(_projected, thumbnails)
    levels = np.rint(vectors * _LEVELS_PER_UNIT).clip(-127, 127).astype(np.int8)
    return pl.Series("fingerprint", [row.tobytes().hex() if row.any() else None for row in levels], pl.String)


def match_fingerprints(wanted: pl.Series, known: pl.Series) -> pl.Series:
    """For each of the `wanted` fingerprints, the nearest `known` one that shows the same picture, or else null."""
    asked, known = wanted.drop_nulls().unique(), known.drop_nulls().unique().sort()
    if asked.is_empty() or known.is_empty():
        return wanted.clear(len(wanted))
    from scipy.spatial import KDTree  # Slow to import, and needed only once images have gone.

    distances, places = KDTree(_decoded(known)).query(_decoded(asked), distance_upper_bound=SAME_PICTURE)
    is_found = np.isfinite(distances)
    return wanted.replace_strict(
        asked.filter(is_found), known.gather(places[is_found]), default=None, return_dtype=pl.String
    )


def _projected(thumbnails: Pixels) -> Floats:
    basis = cv2.dct(np.eye(THUMBNAIL), flags=cv2.DCT_ROWS)[:, :_FREQUENCIES]
    # Look-alikes share their outline, so each coefficient is weighted by its frequency.
    magnitudes = np.abs(basis.T @ thumbnails @ basis) * np.hypot(*np.mgrid[:_FREQUENCIES, :_FREQUENCIES])
    features = without_transposition(magnitudes)
    lengths = np.linalg.norm(features, axis=1, keepdims=True)
    features = np.where(lengths > 1, features / np.maximum(lengths, 1), 0)

    # From a hash, because NumPy's random numbers may change between its releases.
    random_bytes = hashlib.shake_128(b"threatscope fingerprint").digest(_FREQUENCIES**2 * BYTES // 8)
    signs = 2.0 * np.unpackbits(np.frombuffer(random_bytes, np.uint8)).reshape(-1, BYTES) - 1
    return features @ (signs - signs.mean(0)) / np.sqrt(BYTES)


def _decoded(texts: pl.Series) -> Floats:
    levels = np.frombuffer(bytes.fromhex("".join(texts)), np.int8)
    return (levels.reshape(-1, BYTES) / _LEVELS_PER_UNIT).astype(np.float32)
