"""Finds the bars of one grey level with which a picture was padded to another shape."""

import numpy as np

from threatscope.io.picture import Pixels

_FLAT = 6  # Grey levels by which the outermost two lines may vary.
# JPEG blurs the picture into a bar, so its lines may be off by this share of the contrast, within these grey levels.
_RINGING, _RINGING_LEVELS = 0.08, (2, 8)
# Of a side, for each bar. A thinner one is no more than a small crop, and a wider one leaves too little to compare.
_THINNEST, _WIDEST = 0.04, 0.4


def inside_bars(grey: Pixels) -> tuple[int, int, int, int] | None:
    """The (left, top, right, bottom) of the (H, W) image without its bars, or None if it has none.

    Bars come in pairs of equal width. A plain margin of the picture itself counts as one too.
    """
    height, width = grey.shape
    top, left = _bar_width(grey), _bar_width(grey.T)
    return (left, top, width - left, height - top) if top or left else None


def _bar_width(lines: Pixels) -> int:
    """How many lines at the start, and as many at the end, belong to a bar."""
    outermost = lines[[0, -1]]
    if np.ptp(outermost) > _FLAT:
        return 0
    sample = lines[:, :: 1 + lines.shape[1] // 128]
    contrasts = np.abs(sample.astype(np.int16) - round(outermost.mean())).mean(1)
    is_picture = contrasts > np.clip(_RINGING * contrasts.max(), *_RINGING_LEVELS)
    width = int(np.argmax(is_picture | is_picture[::-1]))
    if not _THINNEST <= width / len(lines) <= _WIDEST:
        return 0
    # The next line is part bar and part picture.
    return width + 1 if len(lines) > 2 * (width + 1) else width
