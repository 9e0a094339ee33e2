"""Finds the other pictures that an image file holds, and tells a harmless preview from a different scene.

Only a file's main picture is scanned, so a different scene in the same file would pass unseen. A trailer is the bytes
that follow the main picture's end. A map is the gain map or depth map that a phone stores with a photo.
"""

import math
import re
from collections.abc import Iterator
from typing import Any, Literal

import cv2
import numpy as np
from numpy.typing import NDArray

from threatscope.core.arrays import Pixels
from threatscope.core.errors import ImageError
from threatscope.io.formats.signatures import SIGNATURES, open_picture
from threatscope.io.limits import MissingLibraryError, translate_errors
from threatscope.io.picture import Picture, apply_orientation, to_grey

MOST_PICTURES = 32
COMPARED_SIDE = 512  # Pictures are compared with a longer side of at most this many pixels.
TOLERANCE = 24  # In levels of 255: what compression and sharpening may change in a preview.
# HEIC, JPEG 2000, JPEG XL and DICOM, which cannot be read or are never a preview.
_UNREADABLE_SIGNATURES = (b"ftypheic", b"ftypheix", b"ftypmif1", b"jP  \r\n\x87\n", b"JXL \r\n\x87\n", b"DICM\x02\0")
_SEARCHES = [re.compile(signature, re.DOTALL) for signature in SIGNATURES.values()]
_LEAST_EDGE_CORRELATION = 0.3
_MOST_STRAY_EDGES = 0.15  # The share of a map's edges that may lie where the picture is flat.
_FURTHEST_LOST_DIRECTORY = 64 << 20  # In bytes. Few of the 32-bit offsets that occur by chance are smaller.


def second_picture_error() -> ImageError:
    """Return the error for a file that holds a picture which would not be scanned."""
    return ImageError("the file holds a second picture, which is no preview of the first; save each as an image")


def find_embedded_pictures(encoded: bytes, first: Picture) -> Iterator[Picture]:
    """Yield the previews that the file lists, then every picture in the bytes after the end of `first`.

    Only headers are read. Raises `ImageError` for a picture that cannot be a preview, because it is unreadable or
    larger than `first`, and for too many pictures.
    """
    yield from first.previews
    position = first.end
    attempts = 0
    for start in _possible_starts(encoded, first.end):
        if start < position:
            continue
        attempts += 1
        if attempts > MOST_PICTURES:
            raise second_picture_error()
        try:
            with translate_errors():
                picture = open_picture(encoded[start:])
        except MissingLibraryError:
            raise
        except ImageError:
            # Further on, a few bytes of a trailer can look like a signature by chance.
            follows_other_data = bool(encoded[position:start].strip(b"\0\xff \r\n"))
            if follows_other_data and not _starts_picture(encoded, start):
                continue
            raise second_picture_error() from None
        if picture.width * picture.height > first.width * first.height:
            raise second_picture_error()
        yield picture
        yield from picture.previews
        position = start + picture.end
    if any(encoded.find(signature, position) >= 0 for signature in _UNREADABLE_SIGNATURES):
        raise second_picture_error()


def holds_picture(trailer: bytes) -> bool:
    """Return whether a picture, sound or damaged, starts anywhere in these bytes."""
    if any(signature in trailer for signature in _UNREADABLE_SIGNATURES):
        return True
    return any(_starts_picture(trailer, match.start()) for search in _SEARCHES for match in search.finditer(trailer))


def _starts_picture(encoded: bytes, start: int) -> bool:
    """Return whether the signature at `start` is more than chance. A short one must be borne out by what follows."""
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
    """Return the sorted offsets, from `offset` on, at which any format's signature occurs."""
    starts = []
    for search in _SEARCHES:
        for match in search.finditer(encoded, offset):
            starts.append(match.start())
            if len(starts) > 8 * MOST_PICTURES:
                raise second_picture_error()
    return sorted(starts)


def shrink_for_comparison(pixels: Pixels) -> Pixels:
    """Return the picture with a longer side of at most `COMPARED_SIDE` pixels."""
    scale = min(1, COMPARED_SIDE / max(pixels.shape[:2]))
    size_wh = [max(1, round(side * scale)) for side in pixels.shape[1::-1]]
    return cv2.resize(pixels, size_wh, interpolation=cv2.INTER_AREA)


def shows_same_scene(first: Pixels, orientation: int, second: Pixels, is_map: bool) -> bool:
    """Return whether `second` shows nothing that `first` does not.

    Both come from `shrink_for_comparison`, in their stored orientation. `orientation` is the EXIF orientation of
    `first`, which a preview may have applied. `is_map` says that the metadata calls `second` a gain or depth map.
    """
    # Metadata can call anything a map. One that has colours, or lies beside a grey picture, could be another scan.
    is_map = is_map and _has_colour(first) and not _has_colour(second)
    first, second = to_grey(first), to_grey(second)
    if np.ptp(second) <= TOLERANCE:
        return True
    for turned in (first, apply_orientation(first, orientation)):
        for part in (second, _crop_bars(second, turned)):
            size_wh = min(turned.shape[1::-1], part.shape[1::-1])
            pair = [cv2.resize(pixels, size_wh, interpolation=cv2.INTER_AREA) for pixels in (turned, part)]
            if _is_toned_copy(*pair) or _is_subsampled(turned, pair[1]) or (is_map and _shares_edges(*pair)):
                return True
    return False


def _has_colour(pixels: Pixels) -> bool:
    return pixels.ndim == 3 and bool(np.ptp(pixels, axis=2).max() > TOLERANCE)


def _crop_bars(preview: Pixels, first: Pixels) -> Pixels:
    """Crop a preview to the shape of `first`, if that removes only the black bars with which cameras pad it."""
    scale = min(np.divide(preview.shape, first.shape))
    top, left = (round((side - scale * full) / 2) for side, full in zip(preview.shape, first.shape, strict=True))
    inner = np.s_[top : preview.shape[0] - top, left : preview.shape[1] - left]
    bars = preview.copy()
    bars[inner] = 0
    return preview[inner] if preview[inner].size and np.quantile(bars, 0.99) <= TOLERANCE else preview


def _is_toned_copy(first: Pixels, second: Pixels) -> bool:
    """Return whether one tone curve turns `first` into `second` everywhere, give or take a pixel's shift."""
    first = cv2.blur(first, (3, 3))
    second = cv2.blur(second, (3, 3))
    # The curve passes through the two pictures' medians in each band of 8 grey levels.
    bands = first // 8
    used_bands = np.unique(bands)
    first_medians = [np.median(first[bands == band]) for band in used_bands]
    second_medians = [np.median(second[bands == band]) for band in used_bands]
    curve = np.interp(np.arange(256), first_medians, second_medians)
    neighbours = np.ones((3, 3), np.uint8)
    return any(
        _lies_between(second, cv2.erode(expected, neighbours), cv2.dilate(expected, neighbours))
        for expected in (first, curve.astype(np.float32)[first])
    )


def _is_subsampled(first: Pixels, second: Pixels) -> bool:
    """Return whether `second` could have been made by picking pixels of the larger `first`, as in a pyramid."""
    step = math.ceil(first.shape[1] / second.shape[1])
    odd_step = step | 1  # A kernel needs a centre.
    neighbours = np.ones((odd_step, odd_step), np.uint8)
    darkest, brightest = (
        cv2.blur(cv2.resize(extreme(first, neighbours), second.shape[::-1], interpolation=cv2.INTER_AREA), (3, 3))
        for extreme in (cv2.erode, cv2.dilate)
    )
    return _lies_between(cv2.blur(second, (3, 3)), darkest, brightest)


def _lies_between(pixels: Pixels, darkest: NDArray[Any], brightest: NDArray[Any]) -> bool:
    values = pixels.astype(np.float32)
    return bool(((values + TOLERANCE >= darkest) & (values - TOLERANCE <= brightest)).all())


def _shares_edges(first: Pixels, second: Pixels) -> bool:
    """Return whether the edges of `second` lie on those of `first`, as the edges of a gain or depth map tend to."""
    edges = []
    for pixels in (first, second):
        coarse = cv2.resize(pixels, (64, 64), interpolation=cv2.INTER_AREA)
        edges.append(cv2.morphologyEx(coarse, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)).ravel())
    is_edge = edges[1] > TOLERANCE
    is_flat = edges[0] < TOLERANCE / 3
    if np.count_nonzero(is_edge & is_flat) > _MOST_STRAY_EDGES * np.count_nonzero(is_edge):
        return False
    return bool(min(map(np.ptp, edges)) > 0 and np.corrcoef(edges)[0, 1] > _LEAST_EDGE_CORRELATION)
