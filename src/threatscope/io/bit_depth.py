"""Maps values of more than 8 bits to 0..255, and refuses a mapping that would clip or flatten the picture.

A window is the pair (black, white) of stored values that become 0 and 255.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from threatscope.core.arrays import Pixels
from threatscope.core.errors import ImageError, WindowError
from threatscope.io.picture import Samples, strips

OVERSHOOT = 0.1  # Noise and sharpening pass the ends of a window by up to this share of its width.
MOST_CLIPPED_VALUES = 0.05  # The share of an image's distinct values that may lie further out.
MOST_CLIPPED_PIXELS = 0.02  # The share of its pixels that may lie further out. A hot row or column is less.
LEAST_INSIDE = 0.1  # The share of its distinct values that must lie in a window that the user chose.
FEWEST_LEVELS = 20  # Fewer levels of 255 are a flattened picture. 12 bits in a 16-bit window are left with 16.
DARKEST_PEAK = 0.25  # A picture that stays below this share of white has at least two bits fewer than its window.
_STRAY_PIXELS = 0.001  # The share of pixels that may be hot, and so is ignored.
_SAMPLED_PIXELS = 1 << 18


def estimate_white(samples: Samples) -> float:
    """Return the stored value that stands for white: the top of the bit depth that the values use, such as 4095.

    For floats of about 0 to 1, it is 1.
    """
    values = samples.colour
    stated_white = samples.stated_white
    rows = values[:: 1 + len(values) // 256, :: 1 + values.shape[1] // 16384]
    # Not the maximum: one hot pixel would turn a 12-bit scan almost black.
    peak = float(np.quantile(rows, 1 - _STRAY_PIXELS, method="higher"))
    if not math.isfinite(peak):
        raise _not_numbers_error()
    if stated_white and peak > DARKEST_PEAK * stated_white:
        return float(stated_white)
    if values.dtype.kind == "f" and peak <= 2:
        return 1.0
    if peak <= 255 * (1 + OVERSHOOT):
        return 255.0
    return 2.0 ** math.ceil(peak).bit_length() - 1


def to_eight_bits(samples: Samples, window: Sequence[float] | None, strict: bool) -> Pixels:
    """Return the colour values as uint8, mapped through `window`, or else through the bit depth that they use.

    Values that have 8 bits already are returned as they are. If `strict`, a window that would clip or flatten the
    picture raises `WindowError`.
    """
    values = samples.colour
    if values.dtype == np.uint8:
        return values
    black, white = window or _estimate_window(samples)
    if window and samples.stated_white and white >= 4 * samples.stated_white:
        # The file says where its white is, so it can be brought to the scale of a window for 16 bits.
        black, white = (end * samples.stated_white / 65535 for end in window)
    pixels = scale_to_uint8(values, black, white)
    if strict:
        _check_window(values, black, white)
    return pixels


def scale_to_uint8(values: NDArray[Any], black: float, white: float) -> Pixels:
    """Map `black`..`white` linearly to 0..255, and clip the rest. Raises `ImageError` for NaN or infinity."""
    pixels = np.empty(values.shape, np.uint8)
    for strip in strips(values):
        if values.dtype.kind == "f" and not np.isfinite(values[strip]).all():
            raise _not_numbers_error()
        with np.errstate(over="ignore"):
            levels = (values[strip].astype(np.float32) - black) * (255 / (white - black))
        pixels[strip] = np.rint(levels.clip(0, 255))
    return pixels


def _not_numbers_error() -> ImageError:
    return ImageError("the image has values that are not numbers")


def _estimate_window(samples: Samples) -> tuple[float, float]:
    """Return the (black, white) of an image for which no window was set."""
    values = samples.colour
    if values.dtype.kind == "i":
        limits = np.iinfo(values.dtype)
        sample = _sample_values(values)
        if sample.min() < limits.min // 8 and sample.max() > limits.max // 2:  # It uses the whole signed range.
            return float(limits.min), float(limits.max)
        if values.dtype == np.int8:
            return 0.0, float(limits.max)
    return 0.0, estimate_white(samples)


def _sample_values(values: NDArray[Any]) -> NDArray[np.float64]:
    """Return the values on a regular grid of about `_SAMPLED_PIXELS` pixels, as a flat array."""
    height, width = values.shape[:2]
    row_step = math.ceil(math.sqrt(height * width / _SAMPLED_PIXELS))
    rows = values[::row_step]
    return rows[:, :: math.ceil(len(rows) * width / _SAMPLED_PIXELS)].astype(np.float64).ravel()


def _check_window(values: NDArray[Any], black: float, white: float) -> None:
    """Raise `WindowError` if the window would clip or flatten the picture.

    Distinct values are counted, because a wide background or a hot column is one value, but a picture is many.
    """
    distinct, counts = np.unique(_sample_values(values), return_counts=True)
    if len(distinct) == 1:
        return
    shares = (distinct - black) / (white - black)  # 0 is black and 1 is white.
    outside = (shares < -OVERSHOOT) | (shares > 1 + OVERSHOOT)
    low, high = np.quantile(shares, [0.05, 0.95], method="nearest").clip(0, 1)
    is_flattened = (high - low) * 255 < min(FEWEST_LEVELS, len(distinct) / 2)
    is_bit_depth = black == 0 and (white == 1 or math.log2(white + 1).is_integer())
    if is_bit_depth:
        most_pixels = _STRAY_PIXELS if outside.mean() > MOST_CLIPPED_VALUES else MOST_CLIPPED_PIXELS
        is_clipped = counts[outside].sum() > most_pixels * counts.sum()
        is_flattened |= high <= DARKEST_PEAK
    else:
        is_clipped = np.mean((shares >= 0) & (shares <= 1)) < LEAST_INSIDE
    if is_clipped or is_flattened:
        raise WindowError(
            f"the image's values run from {distinct[0]:g} to {distinct[-1]:g}, and the window from {black:g} to "
            f"{white:g} would {'clip' if is_clipped else 'flatten'} the picture; save it on the scale of the model's "
            "training images, or train with an ingest.window that fits"
        )
