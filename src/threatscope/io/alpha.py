"""Removes an image's alpha channel without erasing anything that the image holds.

A cut-out, which is an object on a transparent background, is composited on white. But a file can also keep content
under its transparent pixels, and white would erase that. Such a file keeps its stored colours instead. "Filling" is
whatever colours an encoder has left under transparent pixels.
"""

import math
from functools import reduce
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from threatscope.core.arrays import Pixels
from threatscope.core.errors import ImageError
from threatscope.io.bit_depth import scale_to_uint8
from threatscope.io.picture import strips

EDGE_LEVELS = 24  # The step, in levels of 255, that counts as an edge.
FEWEST_PIXELS = 12  # Fewer hidden pixels of edge show no object.
MOST_FILLING = 0.002  # Around a cut-out, an encoder's filling has edges in up to this share of the pixels.
MOST_NOTCHED = 0.5  # The share of an outline that a hidden object may touch.
_FADED_ALPHA = 224  # A pixel with less alpha loses a noticeable part of its contrast.
_MOST_JUDGED_PIXELS = 1 << 21  # A larger image is subsampled before it is searched for hidden content.
_NEIGHBOURS = np.ones((3, 3), np.uint8)
_LEAST_CLEAR_BORDER = 0.6  # The share of a cut-out's border that is transparent.
_RECTANGLE_FILL = 0.95  # A shape that fills this share of its bounding box is a rectangle.
_MOST_UNEVEN_FILLING = 0.25  # The share of an even background that may differ from its median colour.
_LEAST_SHOWN_OUTLINE = 2 / 3  # The colours show a shape if this share of its outline is an edge in them.

Mask = NDArray[np.bool_]


def remove_alpha(colour: Pixels, alpha: NDArray[Any], premultiplied: bool = False) -> Pixels:
    """Return an opaque image from grey (H, W) or RGB (H, W, 3) and an alpha (H, W) of any bit depth.

    The greatest alpha in the image counts as opaque. Raises `ImageError` if the colours and the alpha each show
    something that the other does not.
    """
    least = float(alpha.min())
    most = float(alpha.max())
    if premultiplied:
        colour = _unpremultiply(colour, alpha)
    if least == most:  # The channel is unused, unless there is nothing under it either.
        is_empty = most == 0 and (colour == colour[0, 0]).all()
        return np.full((*alpha.shape, 3), 255, np.uint8) if is_empty else colour
    opacity = alpha if alpha.dtype == np.uint8 and most == 255 else scale_to_uint8(alpha, 0, max(most, 1e-9))
    small_colour = np.atleast_3d(_subsample(colour))
    small_opacity = _subsample(opacity)
    if not _hides_picture(small_colour, small_opacity):
        return _composite_on_white(colour, opacity)
    if _draws_picture(small_colour, small_opacity):
        raise ImageError(
            "the image has one picture under its transparent pixels, and another in their outline; "
            "save it without transparency"
        )
    return colour


def _unpremultiply(colour: Pixels, alpha: NDArray[Any]) -> Pixels:
    """Undo the multiplication by alpha. Colours that are brighter than their alpha were never multiplied."""
    opaque = 1 if alpha.dtype.kind == "f" else 256**alpha.itemsize - 1
    straight = np.empty(colour.shape, np.uint8)
    for strip in strips(colour):
        share = alpha[strip].astype(np.float32) / opaque
        share = share if colour.ndim == 2 else share[..., None]
        if (colour[strip] > 255 * share + EDGE_LEVELS).any():
            return colour
        straight[strip] = np.rint(colour[strip] / np.maximum(share, 1 / 255)).clip(0, 255)
    return straight


def _composite_on_white(colour: Pixels, alpha: Pixels) -> Pixels:
    rgb = np.empty((*alpha.shape, 3), np.uint8)
    for strip in strips(alpha):
        layer = Image.fromarray(np.dstack([colour[strip], alpha[strip]])).convert("RGBA")
        laid = Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer)
        rgb[strip] = cv2.cvtColor(np.asarray(laid), cv2.COLOR_RGBA2RGB)
    return rgb


def _subsample(pixels: Pixels) -> Pixels:
    step = math.ceil(math.sqrt(pixels.shape[0] * pixels.shape[1] / _MOST_JUDGED_PIXELS))
    return np.ascontiguousarray(pixels[::step, ::step])


def _erode(mask: Mask, pixels: int) -> Mask:
    return cv2.erode(mask.view(np.uint8), _NEIGHBOURS, iterations=pixels).view(bool)


def _local_contrast(colour: Pixels, neighbours: Pixels) -> Pixels:
    """Return the range of values around each pixel, in the channel where it is greatest. `neighbours` is the kernel."""
    return reduce(np.maximum, cv2.split(cv2.morphologyEx(colour, cv2.MORPH_GRADIENT, neighbours)))


def _hides_picture(colour: Pixels, alpha: Pixels) -> bool:
    """Return whether compositing on white would erase something that the colours show."""
    if all(np.ptp(channel) <= EDGE_LEVELS for channel in cv2.split(colour)):
        return False  # Whatever the image shows is drawn in its alpha.
    return _hides_detail(colour, alpha) or _hides_shape(colour, alpha)


def _is_cut_out(alpha: Pixels) -> bool:
    """Return whether a shape, other than a rectangle, stands on a transparent background."""
    border = np.concatenate([alpha[0], alpha[-1], alpha[:, 0], alpha[:, -1]])
    _, _, width, height = cv2.boundingRect(alpha)
    is_rectangle = np.count_nonzero(alpha) >= _RECTANGLE_FILL * width * height
    return bool(np.mean(border == 0) > _LEAST_CLEAR_BORDER and not is_rectangle)


def _hides_detail(colour: Pixels, alpha: Pixels) -> bool:
    """Return whether there are edges under the transparent or faded pixels."""
    is_cut_out = _is_cut_out(alpha)
    rim = 8 if is_cut_out else 2  # A lossy encoder smears colours to the end of a block of 8 pixels.
    is_inner = _erode(alpha == 0, rim) | _erode((alpha > 0) & (alpha < _FADED_ALPHA), rim)
    if is_cut_out:  # Encoders fill its background with horizontal and vertical streaks, which do not count.
        contrast = np.minimum(
            _local_contrast(colour, _NEIGHBOURS[:1]), _local_contrast(colour, np.ones((3, 1), np.uint8))
        )
    else:
        contrast = _local_contrast(colour, _NEIGHBOURS)
    erased = cv2.multiply(contrast, 255 - alpha, scale=1 / 255)
    filling_edges = MOST_FILLING * np.count_nonzero(is_inner) if is_cut_out else 0
    return bool(np.count_nonzero(is_inner & (erased > EDGE_LEVELS)) >= max(FEWEST_PIXELS, filling_edges))


def _hides_shape(colour: Pixels, alpha: Pixels) -> bool:
    """Return whether a transparent hole or notch has a distinct colour, as when a colour key matches an object."""
    is_hidden = alpha < _FADED_ALPHA
    _, regions = cv2.connectedComponents(np.pad(is_hidden, 1, constant_values=True).view(np.uint8))
    is_outside = (regions == regions[0, 0])[1:-1, 1:-1]
    is_hole = is_hidden & ~is_outside
    is_background = is_outside & (alpha == 0)
    if is_background.any():
        # Encoders fill a hole as they fill the background, or with the colours beside it.
        background = colour[is_background][::16]
        filling = np.median(background, axis=0)
        if np.mean(np.abs(background - filling).max(axis=1) > EDGE_LEVELS) > _MOST_UNEVEN_FILLING:
            return False  # The filling is arbitrary, so its colour in a hole says nothing.
        if _has_notch(colour, is_background, filling):
            return True
        is_hole &= (alpha == 0) & ~_erode(is_hidden, 2) & _differs(colour, filling, EDGE_LEVELS)
        if not is_hole.any():
            return False
        is_hole[is_hole] = _differs_from_visible_neighbours(colour, is_hidden, is_hole)
    return bool(np.count_nonzero(colour[is_hole].min(axis=1) < 255 - EDGE_LEVELS) >= FEWEST_PIXELS)


def _differs_from_visible_neighbours(colour: Pixels, is_hidden: Mask, is_hole: Mask) -> Mask:
    """Return, for each pixel of `is_hole`, whether it lies outside the range of the visible colours within 2 px."""
    nearby = np.ones((5, 5), np.uint8)
    darkest = np.atleast_3d(cv2.erode(np.where(is_hidden[..., None], 255, colour), nearby))[is_hole]
    brightest = np.atleast_3d(cv2.dilate(np.where(is_hidden[..., None], 0, colour), nearby))[is_hole]
    holes = colour[is_hole].astype(np.int16)
    return np.maximum(darkest - holes, holes - brightest).max(axis=1) > EDGE_LEVELS


def _differs(colour: Pixels, filling: NDArray[Any], levels: int) -> Mask:
    """Return the (H, W) mask of the pixels that are over `levels` from the colour `filling` in any channel."""
    return cv2.inRange(colour, filling - levels, filling + levels) == 0


def _has_notch(colour: Pixels, is_background: Mask, filling: NDArray[Any]) -> bool:
    """Return whether the transparent background has a patch of another colour that touches the cut-out's outline.

    An encoder's smear does not count: it runs all along the outline.
    """
    is_rim = is_background & ~_erode(is_background, 2)
    is_patch = _erode(is_background & _differs(colour, filling, 2 * EDGE_LEVELS), 1)
    is_smeared = np.count_nonzero(is_rim & _differs(colour, filling, EDGE_LEVELS)) > MOST_NOTCHED * np.count_nonzero(
        is_rim
    )
    return not is_smeared and bool((is_patch & is_rim).any() and np.count_nonzero(is_patch) >= FEWEST_PIXELS)


def _draws_picture(colour: Pixels, alpha: Pixels) -> bool:
    """Return whether the alpha outlines a shape that the colours do not show. A frame or a round crop is no shape."""
    is_visible = alpha > (int(alpha.min()) + int(alpha.max())) // 2
    outline = is_visible & ~_erode(is_visible, 1)
    if not outline.any():
        return False
    hull = np.zeros(alpha.shape, np.uint8)
    cv2.fillConvexPoly(hull, cv2.convexHull(cv2.findNonZero(is_visible.view(np.uint8))), 1)
    if not (_erode(hull.view(bool), 2) & ~is_visible).any():
        return False
    return bool(
        np.mean(_local_contrast(colour, np.ones((5, 5), np.uint8))[outline] > EDGE_LEVELS) < _LEAST_SHOWN_OUTLINE
    )
