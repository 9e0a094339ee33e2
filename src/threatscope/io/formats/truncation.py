"""Notices an uncompressed picture whose end was never written, and so reads as zeros."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from threatscope.core.errors import ImageError
from threatscope.io.limits import damaged

_FEWEST_PIXELS = 8
_WIDEST_BORDER = 1 / 8  # The share of the rows that a black band on one side may take.


def ends_in_zeros() -> ImageError:
    return damaged("its data ends in zeros, as when a copy is interrupted")


def check_rows(rows: NDArray[Any]) -> None:
    """Refuse zeros that cut through the picture. `rows` is (rows, W) or (rows, W, C), in the order of the file.

    An object on black tapers off before the zeros, and a picture in a black frame starts as abruptly as it ends.
    """
    if rows[-1].any():
        return
    used_rows = np.flatnonzero(rows.any(axis=tuple(range(1, rows.ndim))))
    if not len(used_rows):
        return
    first, last = used_rows[[0, -1]]
    has_long_tail = len(rows) - 1 - last > max(_FEWEST_PIXELS, _WIDEST_BORDER * len(rows))
    if last == 0 and has_long_tail:
        raise ends_in_zeros()

    def is_set(row: int) -> NDArray[np.bool_]:
        return rows[max(first, row)].reshape(rows.shape[1], -1).any(axis=1)

    edge = is_set(last - 1)  # The last row that a cut would have left whole.
    edge_pixels = edge.sum()
    if edge_pixels < max(_FEWEST_PIXELS, 0.1 * len(edge), 0.7 * is_set(last - _FEWEST_PIXELS).sum()):
        return
    above_zeros = edge[np.flatnonzero(is_set(last))[-1] + 1 :]
    starts_within_row = above_zeros.sum() >= max(_FEWEST_PIXELS, min(0.5 * len(above_zeros), 0.2 * edge_pixels))
    is_framed = first > 0 and is_set(first).sum() > 0.7 * edge_pixels
    if starts_within_row or (has_long_tail and not is_framed):
        raise ends_in_zeros()
