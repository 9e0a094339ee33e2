"""BWFER's adaptive Wiener filter.

It departs from `scipy.signal.wiener`, which the paper used, in three ways: channels are filtered apart, a flat
image comes back unchanged, and edges are reflected, because zeros darken them and inflate the noise estimate.
"""

import cv2
import numpy as np

from threatscope.core.arrays import Floats, Pixels

_STRIP_PIXELS = 2**15  # A strip of this many pixels stays in the CPU's cache.
_MAX_SIZE_FOR_16_BITS = 16  # The sum over a larger window could overflow.
_MIN_NOISE = 1e-6  # Keeps a flat image from a division by zero.


def wiener(pixels: Pixels, size: int, border: int = cv2.BORDER_REFLECT) -> Pixels:
    """Return a denoised copy of an (H, W) or (H, W, 3) image.

    With the mean m and variance s of the `size` x `size` window about it, and the noise n = mean(s) of the whole
    channel, a pixel x becomes x + (m - x) * n / max(s, n).
    """
    if pixels.ndim == 3:
        return cv2.merge([wiener(channel, size, border) for channel in cv2.split(pixels)])
    window = size, size
    sum_type = cv2.CV_16U if size <= _MAX_SIZE_FOR_16_BITS else cv2.CV_32S
    sums = cv2.boxFilter(pixels, sum_type, window, normalize=False, borderType=border)
    # Memory costs more than the arithmetic, so the work is done in place, a strip of rows at a time.
    strip_rows = max(1, _STRIP_PIXELS // pixels.shape[1])
    strips = [slice(top, top + strip_rows) for top in range(0, len(pixels), strip_rows)]

    def local_mean(strip: slice) -> Floats:
        values = sums[strip].astype(np.float32)
        values *= size**-2
        return values

    # The variance is the mean of the squares, less the square of the mean.
    variance = cv2.boxFilter(np.square(pixels, dtype=np.uint16), cv2.CV_32F, window, borderType=border)
    for strip in strips:
        mean = local_mean(strip)
        variance[strip] -= np.square(mean, out=mean)
    noise = max(cv2.mean(variance)[0], _MIN_NOISE)

    filtered = np.empty(pixels.shape, np.uint8)
    noise_strip = np.full_like(variance[:strip_rows], noise)  # NumPy compares with an array faster than with a number.
    for strip in strips:
        original = pixels[strip].astype(np.float32)
        change = local_mean(strip)
        change -= original
        change /= np.maximum(variance[strip], noise_strip[: len(original)], out=variance[strip])
        # This writes original + noise * change, rounded to 8 bits.
        cv2.convertScaleAbs(cv2.scaleAdd(change, noise, original, change), filtered[strip])
    return filtered
