"""BWFER's adaptive Wiener filter.

It departs from `scipy.signal.wiener`, which the paper used, in three ways: channels are filtered apart, a flat
image comes back unchanged, and edges are reflected, because zeros darken them and inflate the noise estimate.
"""

import cv2
import numpy as np

from threatscope.core.arrays import Floats, Pixels

_STRIP_PIXELS = 1 << 15


def wiener(pixels: Pixels, size: int, border: int = cv2.BORDER_REFLECT) -> Pixels:
    """With mean m and variance s over `size` x `size`, and noise n = mean(s): x + (m - x) * n / max(s, n)."""
    if pixels.ndim == 3:
        return cv2.merge([wiener(plane, size, border) for plane in cv2.split(pixels)])
    window = size, size
    variance = cv2.boxFilter(np.square(pixels, dtype=np.uint16), cv2.CV_32F, window, borderType=border)
    sums = cv2.boxFilter(pixels, cv2.CV_16U if size <= 16 else cv2.CV_32S, window, normalize=False, borderType=border)
    # Memory costs more than the arithmetic, so the rest is done in place, in strips that stay in the cache.
    rows = max(1, _STRIP_PIXELS // pixels.shape[1])
    strips = [slice(top, top + rows) for top in range(0, len(pixels), rows)]

    def mean(strip: slice) -> Floats:
        values = sums[strip].astype(np.float32)
        values *= size**-2
        return values

    for strip in strips:
        variance[strip] -= np.square(m := mean(strip), out=m)
    noise, result = max(cv2.mean(variance)[0], 1e-6), np.empty(pixels.shape, np.uint8)
    floor = np.full_like(variance[:rows], noise)  # NumPy compares with an array faster than with a number.
    for strip in strips:
        x, change = pixels[strip].astype(np.float32), mean(strip)
        change -= x
        change /= np.maximum(variance[strip], floor[: len(x)], out=variance[strip])
        cv2.convertScaleAbs(cv2.scaleAdd(change, noise, x, change), result[strip])
    return result
