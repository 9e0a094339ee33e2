"""Removes transparency without losing picture.

A cut-out is laid on white. But a file can also keep picture under its transparent pixels, and white would erase that.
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
from threatscope.io.bit_depth import scaled
from threatscope.io.picture import strips

EDGE = 24  # The step, in levels of 255, that counts as an edge.
FEWEST_PIXELS = 12  # Fewer hidden pixels of edge show no object.
MOST_FILLING = 0.002  # Around a cut-out, an encoder's filling has edges in up to this share of the pixels.
MOST_NOTCHED = 0.5  # The share of an outline that a hidden object may touch.
_FADED = 224  # A pixel with less alpha loses a noticeable part of its contrast.
_JUDGED_PIXELS = 1 << 21
_NEIGHBOURS = np.ones((3, 3), np.uint8)

Mask = NDArray[np.bool_]


def without_alpha(colour: Pixels, alpha: NDArray[Any], premultiplied: bool = False) -> Pixels:
    """Join grey (H, W) or RGB (H, W, 3) with an alpha (H, W) of any depth. The most opaque pixel counts as opaque."""
    least, most = float(alpha.min()), float(alpha.max())
    if premultiplied:
        colour = _straight(colour, alpha)
    if least == most:  # The channel is unused, unless there is nothing under it either.
        is_empty = most == 0 and (colour == colour[0, 0]).all()
        return np.full((*alpha.shape, 3), 255, np.uint8) if is_empty else colour
    opacity = alpha if alpha.dtype == np.uint8 and most == 255 else scaled(alpha, 0, max(most, 1e-9))
    small_colour, small_opacity = np.atleast_3d(_shrunk(colour)), _shrunk(opacity)
    if not _hides_picture(small_colour, small_opacity):
        return _on_white(colour, opacity)
    if _draws_picture(small_colour, small_opacity):
        raise ImageError(
            "the image has one picture under its transparent pixels, and another in their outline; "
            "save it without transparency"
        )
    return colour


def _straight(colour: Pixels, alpha: NDArray[Any]) -> Pixels:
    """Undo the multiplication by alpha. Colours that are brighter than their alpha were never multiplied."""
    opaque = 1 if alpha.dtype.kind == "f" else 256**alpha.itemsize - 1
    straight = np.empty(colour.shape, np.uint8)
    for strip in strips(colour):
        share = alpha[strip].astype(np.float32) / opaque
        share = share if colour.ndim == 2 else share[..., None]
        if (colour[strip] > 255 * share + EDGE).any():
            return colour
        straight[strip] = np.rint(colour[strip] / np.maximum(share, 1 / 255)).clip(0, 255)
    return straight


def _on_white(colour: Pixels, alpha: Pixels) -> Pixels:
    rgb = np.empty((*alpha.shape, 3), np.uint8)
    for strip in strips(alpha):
        layer = Image.fromarray(np.dstack([colour[strip], alpha[strip]])).convert("RGBA")
        laid = Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer)
        rgb[strip] = cv2.cvtColor(np.asarray(laid), cv2.COLOR_RGBA2RGB)
    return rgb


def _shrunk(pixels: Pixels) -> Pixels:
    step = math.ceil(math.sqrt(pixels.shape[0] * pixels.shape[1] / _JUDGED_PIXELS))
    return np.ascontiguousarray(pixels[::step, ::step])


def _eroded(mask: Mask, pixels: int) -> Mask:
    return cv2.erode(mask.view(np.uint8), _NEIGHBOURS, iterations=pixels).view(bool)


def _contrast(colour: Pixels, neighbours: Pixels) -> Pixels:
    """Each pixel's greatest difference among its neighbours, in any channel."""
    return reduce(np.maximum, cv2.split(cv2.morphologyEx(colour, cv2.MORPH_GRADIENT, neighbours)))


def _hides_picture(colour: Pixels, alpha: Pixels) -> bool:
    if all(np.ptp(channel) <= EDGE for channel in cv2.split(colour)):
        return False  # Whatever the image shows is drawn in its alpha.
    return _hides_detail(colour, alpha) or _hides_shape(colour, alpha)


def _is_cut_out(alpha: Pixels) -> bool:
    """Whether a shape, other than a rectangle, stands on a transparent background."""
    border = np.concatenate([alpha[0], alpha[-1], alpha[:, 0], alpha[:, -1]])
    _, _, width, height = cv2.boundingRect(alpha)
    return bool(np.mean(border == 0) > 0.6 and np.count_nonzero(alpha) < 0.95 * width * height)


def _hides_detail(colour: Pixels, alpha: Pixels) -> bool:
    """Whether white would erase edges."""
    is_cut_out = _is_cut_out(alpha)
    rim = 8 if is_cut_out else 2  # A lossy encoder smears colours to the end of a block of 8 pixels.
    is_inner = _eroded(alpha == 0, rim) | _eroded((alpha > 0) & (alpha < _FADED), rim)
    if is_cut_out:  # Encoders fill its background with horizontal and vertical streaks, which do not count.
        contrast = np.minimum(_contrast(colour, _NEIGHBOURS[:1]), _contrast(colour, np.ones((3, 1), np.uint8)))
    else:
        contrast = _contrast(colour, _NEIGHBOURS)
    erased = cv2.multiply(contrast, 255 - alpha, scale=1 / 255)
    filling_edges = MOST_FILLING * np.count_nonzero(is_inner) if is_cut_out else 0
    return bool(np.count_nonzero(is_inner & (erased > EDGE)) >= max(FEWEST_PIXELS, filling_edges))


def _hides_shape(colour: Pixels, alpha: Pixels) -> bool:
    """Whether a hole or a notch in the picture has a colour of its own, as when a colour key matches an object."""
    is_hidden = alpha < _FADED
    _, regions = cv2.connectedComponents(np.pad(is_hidden, 1, constant_values=True).view(np.uint8))
    is_outside = (regions == regions[0, 0])[1:-1, 1:-1]
    is_hole = is_hidden & ~is_outside
    is_background = is_outside & (alpha == 0)
    if is_background.any():
        # Encoders fill a hole as they fill the background, or with the colours beside it.
        background = colour[is_background][::16]
        filling = np.median(background, axis=0)
        if np.mean(np.abs(background - filling).max(axis=1) > EDGE) > 0.25:
            return False  # The filling is arbitrary, so its colour in a hole says nothing.
        if _has_notch(colour, is_background, filling):
            return True
        is_hole &= (alpha == 0) & ~_eroded(is_hidden, 2) & _differs(colour, filling, EDGE)
        if not is_hole.any():
            return False
        beside = np.ones((5, 5), np.uint8)
        darkest = np.atleast_3d(cv2.erode(np.where(is_hidden[..., None], 255, colour), beside))[is_hole]
        brightest = np.atleast_3d(cv2.dilate(np.where(is_hidden[..., None], 0, colour), beside))[is_hole]
        holes = colour[is_hole].astype(np.int16)
        is_hole[is_hole] = np.maximum(darkest - holes, holes - brightest).max(axis=1) > EDGE
    return bool(np.count_nonzero(colour[is_hole].min(axis=1) < 255 - EDGE) >= FEWEST_PIXELS)


def _differs(colour: Pixels, filling: NDArray[Any], levels: int) -> Mask:
    return cv2.inRange(colour, filling - levels, filling + levels) == 0


def _has_notch(colour: Pixels, is_background: Mask, filling: NDArray[Any]) -> bool:
    """Whether the background has a patch of another colour at the outline. An encoder's smear runs all along it."""
    is_rim = is_background & ~_eroded(is_background, 2)
    is_patch = _eroded(is_background & _differs(colour, filling, 2 * EDGE), 1)
    is_smeared = np.count_nonzero(is_rim & _differs(colour, filling, EDGE)) > MOST_NOTCHED * np.count_nonzero(is_rim)
    return not is_smeared and bool((is_patch & is_rim).any() and np.count_nonzero(is_patch) >= FEWEST_PIXELS)


def _draws_picture(colour: Pixels, alpha: Pixels) -> bool:
    """Whether the alpha outlines a shape that the colours alone do not show. A frame or a round crop is no shape."""
    is_visible = alpha > (int(alpha.min()) + int(alpha.max())) // 2
    outline = is_visible & ~_eroded(is_visible, 1)
    if not outline.any():
        return False
    hull = np.zeros(alpha.shape, np.uint8)
    cv2.fillConvexPoly(hull, cv2.convexHull(cv2.findNonZero(is_visible.view(np.uint8))), 1)
    if not (_eroded(hull.view(bool), 2) & ~is_visible).any():
        return False
    return bool(np.mean(_contrast(colour, np.ones((5, 5), np.uint8))[outline] > EDGE) < 2 / 3)
