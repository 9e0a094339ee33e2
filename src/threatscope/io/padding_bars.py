"""Finds the plain bars with which another tool has padded an image, so that the duplicate search can ignore them."""

import numpy as np

from threatscope.core.arrays import Pixels

_FLAT_LEVELS = 6  # Grey levels by which the outermost two lines may vary.
# A line is content if it differs from the bar by this many levels on average, and by this share of the most that any
# line does. The share is needed because JPEG blurs a bright picture far into a dark bar.
_LEAST_CONTRAST_LEVELS = 12
_LEAST_CONTRAST_SHARE = 0.12
_SAMPLES_PER_LINE = 16
# A bar's share of the image's side. A thinner one is no more than a small crop, and a wider one leaves too little.
_THINNEST_BAR = 0.04
_WIDEST_BAR = 0.4


def find_unpadded_box(grey: Pixels) -> tuple[int, int, int, int] | None:
    """Return the (left, top, right, bottom) of the (H, W) image without its bars, or None if it has none.

    Bars come in pairs of equal width, and end in a sharp edge. That tells them from a picture's own plain margin.
    """
    height, width = grey.shape
    top = _bar_width(grey)
    left = _bar_width(grey.T)
    return (left, top, width - left, height - top) if top or left else None


def _bar_width(lines: Pixels) -> int:
    """Return how many rows at the top, and as many at the bottom, belong to a bar. It is 0 without bars."""
    sample = lines[:, :: 1 + lines.shape[1] // _SAMPLES_PER_LINE]
    outermost = sample[0].tolist() + sample[-1].tolist()
    if max(outermost) - min(outermost) > _FLAT_LEVELS:
        return 0
    contrasts = np.abs(sample.astype(np.float32) - outermost[0]).sum(1) / sample.shape[1]
    is_picture = contrasts > max(_LEAST_CONTRAST_LEVELS, _LEAST_CONTRAST_SHARE * contrasts.max())
    first_bar = int(is_picture.argmax())
    last_bar = int(is_picture[::-1].argmax())
    width = max(first_bar, last_bar)
    if abs(first_bar - last_bar) > 1 + len(lines) // 200:  # The bars are not a pair.
        return 0
    if not _THINNEST_BAR <= width / len(lines) <= _WIDEST_BAR:
        return 0
    for side in (contrasts, contrasts[::-1]):
        in_bar = side[max(0, width - 3)]
        in_picture = side[min(width + 1, len(lines) - 1)]
        if in_bar > in_picture / 3:  # The edge is not sharp.
            return 0
    # The next line is part bar and part picture.
    return width + 1 if len(lines) > 2 * (width + 1) else width
