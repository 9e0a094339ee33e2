"""Notices an uncompressed image whose end was never written, and so reads as zeros.

An interrupted copy can leave such a file at its full length. A tail of 0xFF bytes is not noticed: it reads as the white
background that an X-ray image has anyway.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from threatscope.core.errors import ImageError
from threatscope.io.limits import damage_error

_FEWEST_PIXELS = 8
_WIDEST_BORDER = 1 / 8  # The share of the rows that a black band on one side may take.
_NARROWEST_EDGE = 0.1  # A row with picture in a smaller share of it is the tip of an object, not a cut.
_SIMILAR_WIDTH = 0.7  # Two rows are alike if one has this share of the other's non-zero pixels.


def zero_tail_error() -> ImageError:
    """Return the error for a file whose data ends in zeros."""
    return damage_error("its data ends in zeros, as when a copy is interrupted")


def check_no_zero_tail(rows: NDArray[Any]) -> None:
    """Raise `ImageError` if zeros cut through the picture. `rows` is (H, W) or (H, W, C), in the file's order.

    Two sound kinds of picture also end in zeros, and pass: an object on black tapers off before them, and a picture in
    a black frame starts as abruptly as it ends.
    """
    if rows[-1].any():
        return
    used_rows = np.flatnonzero(rows.any(axis=tuple(range(1, rows.ndim))))
    if not len(used_rows):
        return
    first, last = used_rows[[0, -1]]
    has_long_tail = len(rows) - 1 - last > max(_FEWEST_PIXELS, _WIDEST_BORDER * len(rows))
    if last == 0 and has_long_tail:
        raise zero_tail_error()

    def non_zero(row: int) -> NDArray[np.bool_]:
        return rows[max(first, row)].reshape(rows.shape[1], -1).any(axis=1)

    edge = non_zero(last - 1)  # The last row that a cut would have left whole.
    edge_pixels = edge.sum()
    is_narrow = edge_pixels < max(_FEWEST_PIXELS, _NARROWEST_EDGE * len(edge))
    tapers_off = edge_pixels < _SIMILAR_WIDTH * non_zero(last - _FEWEST_PIXELS).sum()
    if is_narrow or tapers_off:
        return
    # A cut within the last row leaves picture directly above that row's trailing zeros.
    zeros_start = np.flatnonzero(non_zero(last))[-1] + 1
    above_zeros = edge[zeros_start:]
    starts_within_row = above_zeros.sum() >= max(_FEWEST_PIXELS, min(0.5 * len(above_zeros), 0.2 * edge_pixels))
    is_framed = first > 0 and non_zero(first).sum() > _SIMILAR_WIDTH * edge_pixels
    if starts_within_row or (has_long_tail and not is_framed):
        raise zero_tail_error()
