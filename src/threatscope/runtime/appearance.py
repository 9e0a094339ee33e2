"""What an image looks like, in a few hundred numbers that take a small fraction of the network's time.

A bundle stores these numbers for its validation images, so a change here needs a new format of bundle.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from threatscope.core.arrays import Pixels

SAMPLED_PIXELS = 10_000
COLOUR_BINS = 6  # For each channel.
GREY_BINS = 16
DIFFERENCE_BINS = (0, 1, 2, 4, 8, 16, 32, 64)  # The lowest difference between neighbouring pixels in each bin.
DARK_LEVEL = 64  # Of 255.
EXTREME_QUANTILES = (0.005, 0.995)  # Stand for the darkest and brightest greys, so that a few pixels decide nothing.
FLAT_LEVELS = 6  # Of 255. An image whose smoothed grey values span no more than this is blank.


@dataclass(frozen=True)
class Appearance:
    """The measurements on which the checks `blank` and `unfamiliar` judge an image."""

    histograms: NDArray[np.float32]  # (248,): the square roots of the shares of colours, grey values and differences.
    qualities: dict[str, float]  # Logarithms, so that a margin is a factor.
    is_flat: bool
    dark_share: float  # Of the pixels, those with a grey value under DARK_LEVEL.


def measure_appearance(rgb: Pixels) -> Appearance:
    """Measure the histograms and qualities of an (H, W, 3) image at the network's scale."""
    if min(rgb.shape[:2]) < 3:  # Too thin to have neighbouring pixels.
        rgb = np.pad(rgb, ((0, 2), (0, 2), (0, 0)), "edge")
    height, width = rgb.shape[:2]
    step = max(1, round(math.sqrt(height * width / SAMPLED_PIXELS)))
    step = min(step, height, width)
    # The sample is every `step`th pixel of every `step`th row. OpenCV picks the columns faster than NumPy does.
    sample = cv2.resize(rgb[::step, : width // step * step], None, fx=1 / step, fy=1, interpolation=cv2.INTER_NEAREST)
    grey_sample = cv2.cvtColor(sample, cv2.COLOR_RGB2GRAY)
    # Differences need true neighbours, so they are taken on whole rows.
    rows = cv2.cvtColor(rgb[: -1 : 2 * step], cv2.COLOR_RGB2GRAY)
    rows_below = cv2.cvtColor(rgb[1 :: 2 * step], cv2.COLOR_RGB2GRAY)
    down = cv2.absdiff(rows, rows_below)
    across = cv2.absdiff(rows[:, 1:], rows[:, :-1])

    colours = cv2.calcHist([sample], [0, 1, 2], None, [COLOUR_BINS] * 3, [0, 256] * 3).ravel() / grey_sample.size
    greys = _value_shares(grey_sample)
    differences = [np.add.reduceat(_value_shares(direction), DIFFERENCE_BINS) for direction in (down, across)]
    histograms = np.concatenate([colours, greys.reshape(GREY_BINS, -1).sum(1), *differences])

    darkest, brightest = np.searchsorted(greys.cumsum(), EXTREME_QUANTILES).tolist()
    across_two_pixels = cv2.absdiff(rows[:, 2:], rows[:, :-2])
    qualities = {
        "brightness": 1 + brightest,
        "contrast": 1 + brightest - darkest,
        # Differences at one pixel over those at two: a half where edges are soft, and 1 in pure noise.
        "sharpness": (0.05 + cv2.mean(across)[0]) / (0.05 + cv2.mean(across_two_pixels)[0]),
        # A dead detector line, or the edge of a lost band.
        "lines": 1 + max(_largest_jump(rgb.reshape(height, -1), 1), _largest_jump(rows, 0)),
    }
    lowest, highest, _, _ = cv2.minMaxLoc(cv2.blur(grey_sample, (5, 5)))  # Smoothed, so that noise shows nothing.
    logarithms = {name: math.log(value) for name, value in qualities.items()}
    return Appearance(
        histograms=np.sqrt(histograms),
        qualities=logarithms,
        is_flat=highest - lowest <= FLAT_LEVELS,
        dark_share=float(greys[:DARK_LEVEL].sum()),
    )


def _value_shares(values: Pixels) -> NDArray[np.float32]:
    """Return the share of the pixels that have each value from 0 to 255."""
    return cv2.calcHist([values], [0], None, [256], [0, 256]).ravel() / values.size


def _largest_jump(values: Pixels, axis: int) -> float:
    """Return the largest difference between the means of two neighbouring rows (`axis` 1) or columns (`axis` 0)."""
    sums = cv2.reduce(values, axis, cv2.REDUCE_SUM, dtype=cv2.CV_32S).ravel()
    return float(np.abs(sums[1:] - sums[:-1]).max()) / values.shape[axis]
