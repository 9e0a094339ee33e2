"""Finds the further pictures in a file, and tells a preview of the first from another scene."""

import re
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from threatscope.errors import ImageError
from threatscope.io.formats.detection import SIGNATURES, open_picture
from threatscope.io.limits import translate_errors
from threatscope.io.picture import Picture, Pixels, grey, upright

MOST_PICTURES = 32
COMPARED_SIDE = 512
TOLERANCE = 24  # In levels of 255: what compression and sharpening may change in a preview.
# HEIC, JPEG 2000, JPEG XL and DICOM.
_UNREADABLE = (b"ftypheic", b"ftypheix", b"ftypmif1", b"jP  \r\n\x87\n", b"JXL \r\n\x87\n", b"DICM\x02\0")
_SEARCHES = [re.compile(signature, re.DOTALL) for signature in SIGNATURES.values()]


def second_picture() -> ImageError:
    return ImageError("the file holds a second picture, which is no preview of the first; save each as an image")


def further_pictures(encoded: bytes, first: Picture) -> Iterator[Picture]:
    """The previews that the file lists, and every picture in the bytes after its end. Only headers are read."""
    yield from first.previews
    position, attempts = first.end, 0
    for start in _possible_starts(encoded, first.end):
        if start < position:
            continue
        attempts += 1
        if attempts > MOST_PICTURES:
            raise second_picture()
        try:
            with translate_errors():
                picture = open_picture(encoded[start:])
        except ImageError:
            # Further on, a few bytes of a trailer can look like a signature by chance.
            if encoded[position:start].strip(b"\0\xff \r\n"):
                continue
            raise second_picture() from None
        if picture.width * picture.height > first.width * first.height:
            raise second_picture()
        yield picture
        yield from picture.previews
        position = start + picture.end
    if any(encoded.find(signature, position) >= 0 for signature in _UNREADABLE):
        raise second_picture()


def _possible_starts(encoded: bytes, offset: int) -> list[int]:
    starts = []
    for search in _SEARCHES:
        for match in search.finditer(encoded, offset):
            starts.append(match.start())
            if len(starts) > 8 * MOST_PICTURES:
                raise second_picture()
    return sorted(starts)


def miniature(pixels: Pixels) -> Pixels:
    """The grey picture at the size at which it is compared."""
    scale = min(1, COMPARED_SIDE / max(pixels.shape[:2]))
    size_wh = [max(1, round(side * scale)) for side in pixels.shape[1::-1]]
    return grey(cv2.resize(pixels, size_wh, interpolation=cv2.INTER_AREA))


def shows_same_scene(first: Pixels, orientation: int, second: Pixels, is_map: bool) -> bool:
    """Whether the miniature `second` shows nothing that the miniature `first` does not. Both are as stored."""
    if np.ptp(second) <= TOLERANCE:
        return True
    for turned in (first, upright(first, orientation)):
        for part in (second, _without_bars(second, turned)):
            size_wh = min(turned.shape[1::-1], part.shape[1::-1])
            pair = [cv2.resize(pixels, size_wh, interpolation=cv2.INTER_AREA) for pixels in (turned, part)]
            if _is_toned_copy(*pair) or _is_subsampled(turned, pair[1]) or (is_map and _shares_edges(*pair)):
                return True
    return False


def _without_bars(preview: Pixels, first: Pixels) -> Pixels:
    """Cameras pad a preview with black bars to a fixed shape."""
    scale = min(np.divide(preview.shape, first.shape))
    top, left = (round((side - scale * full) / 2) for side, full in zip(preview.shape, first.shape, strict=True))
    inner = np.s_[top : preview.shape[0] - top, left : preview.shape[1] - left]
    bars = preview.copy()
    bars[inner] = 0
    return preview[inner] if preview[inner].size and np.quantile(bars, 0.99) <= TOLERANCE else preview


def _is_toned_copy(first: Pixels, second: Pixels) -> bool:
    """Whether one tone curve turns `first` into `second` everywhere, give or take a pixel's shift."""
    first, second = (cv2.blur(pixels, (3, 3)) for pixels in (first, second))
    bins = first // 8
    knots = np.array([[np.median(pixels[bins == index]) for pixels in (first, second)] for index in np.unique(bins)])
    curve = np.interp(np.arange(256), knots[:, 0], knots[:, 1])
    neighbours = np.ones((3, 3), np.uint8)
    return any(
        _lies_between(second, cv2.erode(expected, neighbours), cv2.dilate(expected, neighbours))
        for expected in (first, curve.astype(np.float32)[first])
    )


def _is_subsampled(first: Pixels, second: Pixels) -> bool:
    """Whether `second` could have been made by picking pixels of the larger `first`, as pyramids often are."""
    step = -(-first.shape[1] // second.shape[1])
    neighbours = np.ones((step | 1, step | 1), np.uint8)
    darkest, brightest = (
        cv2.blur(cv2.resize(extreme(first, neighbours), second.shape[::-1], interpolation=cv2.INTER_AREA), (3, 3))
        for extreme in (cv2.erode, cv2.dilate)
    )
    return _lies_between(cv2.blur(second, (3, 3)), darkest, brightest)


def _lies_between(pixels: Pixels, darkest: NDArray[Any], brightest: NDArray[Any]) -> bool:
    values = pixels.astype(np.float32)
    return bool(((values + TOLERANCE >= darkest) & (values - TOLERANCE <= brightest)).all())


def _shares_edges(first: Pixels, second: Pixels) -> bool:
    """A gain or depth map is no function of brightness, but its edges tend to lie on the picture's."""
    edges = []
    for pixels in (first, second):
        coarse = cv2.resize(pixels, (64, 64), interpolation=cv2.INTER_AREA)
        edges.append(cv2.morphologyEx(coarse, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)).ravel())
    return bool(min(map(np.ptp, edges)) > 0 and np.corrcoef(edges)[0, 1] > 0.15)
