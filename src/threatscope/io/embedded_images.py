"""Finds the further pictures in a file, and tells a preview of the first from another scene."""

import re
from collections.abc import Iterator
from typing import Any, Literal

import cv2
import numpy as np
from numpy.typing import NDArray

from threatscope.core.arrays import Pixels
from threatscope.core.errors import ImageError
from threatscope.io.formats.signatures import SIGNATURES, open_picture
from threatscope.io.limits import translate_errors
from threatscope.io.picture import Picture, grey, upright

MOST_PICTURES = 32
COMPARED_SIDE = 512
TOLERANCE = 24  # In levels of 255: what compression and sharpening may change in a preview.
# HEIC, JPEG 2000, JPEG XL and DICOM.
_UNREADABLE = (b"ftypheic", b"ftypheix", b"ftypmif1", b"jP  \r\n\x87\n", b"JXL \r\n\x87\n", b"DICM\x02\0")
_SEARCHES = [re.compile(signature, re.DOTALL) for signature in SIGNATURES.values()]
_LEAST_EDGE_CORRELATION = 0.3
_MOST_STRAY_EDGES = 0.15  # The share of a map's edges that may lie where the picture is flat.
_FURTHEST_LOST_DIRECTORY = 64 << 20  # Few chance offsets of 32 bits are smaller.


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
            if encoded[position:start].strip(b"\0\xff \r\n") and not _starts_picture(encoded, start):
                continue
            raise second_picture() from None
        if picture.width * picture.height > first.width * first.height:
            raise second_picture()
        yield picture
        yield from picture.previews
        position = start + picture.end
    if any(encoded.find(signature, position) >= 0 for signature in _UNREADABLE):
        raise second_picture()


def holds_picture(trailer: bytes) -> bool:
    """Whether a picture, sound or damaged, starts anywhere in these bytes."""
    if any(signature in trailer for signature in _UNREADABLE):
        return True
    return any(_starts_picture(trailer, match.start()) for search in _SEARCHES for match in search.finditer(trailer))


def _starts_picture(encoded: bytes, start: int) -> bool:
    """Whether the signature at `start` is more than chance. The short ones must be borne out by what follows."""
    head = encoded[start : start + 1024]
    if head.startswith(b"\xff\xd8"):  # JPEG's first segment leads to a marker.
        marker = start + 4 + int.from_bytes(head[4:6])
        return head[3] == 0xFF or b"\xff\xc0" <= encoded[marker : marker + 2] < b"\xff\xff"
    if head.startswith((b"II+", b"MM\0+")):  # BigTIFF states that its offsets have 8 bytes.
        return head[4:8] in (b"\x08\0\0\0", b"\0\x08\0\0")
    if head.startswith((b"II", b"MM")):  # TIFF's directory starts with a picture's first tag, or was cut off.
        order: Literal["little", "big"] = "little" if head.startswith(b"II") else "big"
        directory = int.from_bytes(head[4:8], order)
        first_tag = encoded[start + directory + 2 : start + directory + 4]
        if not any(first_tag):
            return 8 <= directory < _FURTHEST_LOST_DIRECTORY
        return int.from_bytes(first_tag, order) in (254, 255, 256)
    if head.startswith(b"P"):  # Netpbm has a width and a height.
        return bool(re.match(rb"P.(?:(?:\s|#.*)++\d+){2}\s", head))
    return True


def _possible_starts(encoded: bytes, offset: int) -> list[int]:
    starts = []
    for search in _SEARCHES:
        for match in search.finditer(encoded, offset):
            starts.append(match.start())
            if len(starts) > 8 * MOST_PICTURES:
                raise second_picture()
    return sorted(starts)


def miniature(pixels: Pixels) -> Pixels:
    """The picture at the size at which it is compared."""
    scale = min(1, COMPARED_SIDE / max(pixels.shape[:2]))
    size_wh = [max(1, round(side * scale)) for side in pixels.shape[1::-1]]
    return cv2.resize(pixels, size_wh, interpolation=cv2.INTER_AREA)


def shows_same_scene(first: Pixels, orientation: int, second: Pixels, is_map: bool) -> bool:
    """Whether the miniature `second` shows nothing that the miniature `first` does not. Both are as stored."""
    # Metadata can call anything a map. One that has colours, or lies beside a grey picture, could be another scan.
    is_map = is_map and _has_colour(first) and not _has_colour(second)
    first, second = grey(first), grey(second)
    if np.ptp(second) <= TOLERANCE:
        return True
    for turned in (first, upright(first, orientation)):
        for part in (second, _without_bars(second, turned)):
            size_wh = min(turned.shape[1::-1], part.shape[1::-1])
            pair = [cv2.resize(pixels, size_wh, interpolation=cv2.INTER_AREA) for pixels in (turned, part)]
            if _is_toned_copy(*pair) or _is_subsampled(turned, pair[1]) or (is_map and _shares_edges(*pair)):
                return True
    return False


def _has_colour(pixels: Pixels) -> bool:
    return pixels.ndim == 3 and bool(np.ptp(pixels, axis=2).max() > TOLERANCE)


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
    is_edge, is_flat = edges[1] > TOLERANCE, edges[0] < TOLERANCE / 3
    if np.count_nonzero(is_edge & is_flat) > _MOST_STRAY_EDGES * np.count_nonzero(is_edge):
        return False
    return bool(min(map(np.ptp, edges)) > 0 and np.corrcoef(edges)[0, 1] > _LEAST_EDGE_CORRELATION)
