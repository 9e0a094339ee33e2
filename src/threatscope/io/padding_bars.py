"""Finds the bars of one grey level with which a picture was padded to another shape."""

import numpy as np

from threatscope.core.arrays import Pixels

_FLAT = 6  # Grey levels by which the outermost two lines may vary.
# A line is picture if it is off the bar's level by this many levels on average, and by this share of the most that any
# line is. JPEG blurs a bright picture far into a dark bar.
_LEAST_CONTRAST, _LEAST_SHARE = 12, 0.12
_SAMPLES = 16  # Of each line.
# Of a side, for each bar. A thinner one is no more than a small crop, and a wider one leaves too little to compare.
_THINNEST, _WIDEST = 0.04, 0.4


def inside_bars(grey: Pixels) -> tuple[int, int, int, int] | None:
    """The (left, top, right, bottom) of the (H, W) image without its bars, or None if it has none.

    Bars come in pairs of equal width, and end in a sharp edge. That tells them from a picture's own plain margin.
    """
    height, width = grey.shape
    top, left = _bar_width(grey), _bar_width(grey.T)
    return (left, top, width - left, height - top) if top or left else None


def _bar_width(lines: Pixels) -> int:
    """How many lines at the start, and as many at the end, belong to a bar."""
    sample = lines[:, :: 1 + lines.shape[1] // _SAMPLES]
    outermost = sample[0].tolist() + sample[-1].tolist()
    if max(outermost) - min(outermost) > _FLAT:
        return 0
    contrasts = np.abs(sample.astype(np.float32) - outermost[0]).sum(1) / sample.shape[1]
    is_picture = contrasts > max(_LEAST_CONTRAST, _LEAST_SHARE * contrasts.max())
    start, end = int(is_picture.argmax()), int(is_picture[::-1].argmax())
    width = max(start, end)
    if abs(start - end) > 1 + len(lines) // 200:
        return 0
    if not _THINNEST <= width / len(lines) <= _WIDEST:
        return 0
    for side in (contrasts, contrasts[::-1]):
        if side[max(0, width - 3)] > side[min(width + 1, len(lines) - 1)] / 3:
            return 0
    # The next line is part bar and part picture.
    return width + 1 if len(lines) > 2 * (width + 1) else width
