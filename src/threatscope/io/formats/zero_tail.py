"""Notices an uncompressed picture whose end was never written, and so reads as zeros."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from threatscope.errors import ImageError
from threatscope.io.limits import damaged

_FEWEST_PIXELS = 8
_WIDEST_BORDER = 1 / 8


def ends_in_zeros() -> ImageError:
    return damaged("its data ends in zeros, as when a copy is interrupted")


def check_rows(rows: NDArray[Any]) -> None:
    """Refuse zeros that cut through the picture. `rows` is (rows, W) or (rows, W, C), in the order of the file.

    A black background is not refused: there, the row before the zeros is mostly black, or the first row is.
    """
    if rows[-1].any():
        return
    has_values = rows.any(axis=tuple(range(1, rows.ndim)))
    if not has_values.any():
        return
    last = int(np.flatnonzero(has_values)[-1])
    width = rows.shape[1]
    is_set = rows[max(0, last - 1) : last + 1].reshape(-1, width, rows[0, 0].size).any(axis=2)
    cut = int(np.flatnonzero(is_set[-1])[-1]) + 1
    above_zeros = is_set[0, cut:]
    if is_set[-1, :cut].mean() < 0.5:
        return
    if len(above_zeros) >= _FEWEST_PIXELS and above_zeros.mean() > 0.5:  # The zeros start in the middle of a row.
        raise ends_in_zeros()
    zero_rows = len(rows) - 1 - last
    if has_values[0] and is_set[0].mean() > 0.9 and zero_rows > max(_FEWEST_PIXELS, _WIDEST_BORDER * len(rows)):
        raise ends_in_zeros()
