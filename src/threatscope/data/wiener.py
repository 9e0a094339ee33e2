"""BWFER's adaptive Wiener filter.

It departs from `scipy.signal.wiener`, which the paper used, in three ways: channels are filtered apart, a flat
image comes back unchanged, and edges are reflected, because zeros darken them and inflate the noise estimate.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from threatscope.data.decode import Pixels


def wiener(pixels: Pixels, size: int) -> Pixels:
    """Filter a grey or colour image with a `size` x `size` window."""
    planes = [pixels] if pixels.ndim == 2 else cv2.split(pixels)
    return cv2.merge([cv2.convertScaleAbs(wiener_plane(plane, size)) for plane in planes])


def wiener_plane(plane: Pixels, size: int, border: int = cv2.BORDER_REFLECT) -> NDArray[np.float32]:
    """With local mean m, local variance s and noise n = mean(s): x + (m - x) * n / max(s, n)."""
    mean = cv2.boxFilter(plane, cv2.CV_32F, (size, size), borderType=border)
    variance = cv2.sqrBoxFilter(plane, cv2.CV_32F, (size, size), borderType=border)
    scratch = np.square(mean)
    variance -= scratch
    noise = max(cv2.mean(variance)[0], 1e-6)
    # In place: fresh arrays cost more than the arithmetic.
    np.divide(np.float32(noise), np.maximum(variance, np.float32(noise), out=variance), out=variance)
    scratch[:] = plane
    mean -= scratch
    mean *= variance
    mean += scratch
    return mean
