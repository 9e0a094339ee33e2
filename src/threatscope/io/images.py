"""The one image decoder, for training, evaluation and scanning.

Whatever a file holds, the result is upright, 8-bit, and grey (H, W) or RGB (H, W, 3). A file that cannot be read
faithfully raises `ImageError`. docs/images.md has the rules.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from threatscope.core.arrays import Pixels
from threatscope.core.errors import ImageError
from threatscope.io.alpha import remove_alpha
from threatscope.io.bit_depth import estimate_white, to_eight_bits
from threatscope.io.dicos.storage_classes import DICOS_SUFFIXES
from threatscope.io.embedded_images import (
    COMPARED_SIDE,
    find_embedded_pictures,
    second_picture_error,
    shows_same_scene,
    shrink_for_comparison,
)
from threatscope.io.formats import pillow
from threatscope.io.formats.signatures import open_picture
from threatscope.io.limits import (
    MAX_FILE_BYTES,
    MAX_PIXELS,
    check_file_size,
    check_memory,
    check_size,
    read_image_file,
    translate_errors,
)
from threatscope.io.padding_bars import find_unpadded_box
from threatscope.io.picture import Picture, Samples, apply_orientation, split_alpha, to_grey

__all__ = [
    "MAX_FILE_BYTES", "MAX_PIXELS", "SUFFIXES", "THUMBNAIL", "ImageInfo", "Pixels", "check_file_size", "decode",
    "decode_reduced", "from_array", "from_pillow", "inspect", "memory_needed", "read_image_file",
]  # fmt: skip

# The formats of the last line cannot be decoded. They count as images so that they are reported, not passed over.
SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".avif", ".pgm", ".ppm",
    ".pbm", ".pfm", ".pnm", *DICOS_SUFFIXES,
    ".heic", ".heif", ".jp2", ".jxl", ".dng",
}  # fmt: skip
THUMBNAIL = 48  # The side, in pixels, of the square grey thumbnails that the duplicate search compares.

_FORMATS = ("JPEG", "MPO", "PNG", "TIFF", "BMP", "WEBP", "GIF", "AVIF", "PPM")  # As Pillow names them.
# Working memory is for strips, and for the reduced copies that the checks look at.
_LEAST_WORKING_BYTES = 1 << 20
_MOST_WORKING_BYTES = 64 << 20
_WORKING_BYTES_PER_PIXEL = 96
_ROTATING_BYTES_PER_PIXEL = 6  # An RGB image and its rotated copy.


@dataclass(frozen=True)
class ImageInfo:
    """What ingestion needs to know of an image. The width and the height are those of the upright image."""

    width: int
    height: int
    orientation: int  # As in EXIF.
    white: float | None  # For more than 8 bits: the top of the bit depth that its values use.
    thumbnail: Pixels  # Grey (THUMBNAIL, THUMBNAIL).
    unpadded: Pixels | None  # If the image was padded with bars, a thumbnail of what lies between them.


def memory_needed(encoded: bytes) -> int:
    """Return an upper estimate of the peak bytes that `decode` takes besides the file itself. No pixel is decoded.

    The estimate is 0 for a file that will be refused from its header.
    """
    try:
        with translate_errors():
            return _open_within_limits(encoded)[1]
    except ImageError:
        return 0


def decode(encoded: bytes, window: Sequence[float] | None = None, strict: bool = True) -> Pixels:
    """Decode an image file's bytes to upright uint8, grey (H, W) or RGB (H, W, 3).

    `window` is the pair of values that become black and white in an image of more than 8 bits. Without one, the bit
    depth that the image uses is mapped. If `strict`, a window that would clip or flatten the picture is refused. Turn
    that off only where nothing is decided.
    """
    with translate_errors():
        picture, _ = _open_within_limits(encoded)
        pixels, _ = _decode_picture(encoded, picture, window, strict)
        return apply_orientation(pixels, picture.orientation)


def decode_reduced(
    encoded: bytes, window: Sequence[float] | None, longer_side: Callable[[int, int], int], strict: bool = True
) -> tuple[Pixels, tuple[int, int]]:
    """Decode as `decode` does, but faster for a large JPEG. Return the pixels and the full (width, height).

    `longer_side(width, height)` gives the length in pixels that the caller needs. A JPEG is decoded at 1/2, 1/4 or 1/8
    of its size if it stays at least that long. Other formats are decoded at full size.
    """
    with translate_errors():
        picture, _ = _open_within_limits(encoded)
        size_wh = picture.upright_wh
        reduction = max(size_wh) // longer_side(*size_wh)
        pixels, _ = _decode_picture(encoded, picture, window, strict, reduction)
        return apply_orientation(pixels, picture.orientation), size_wh


def inspect(encoded: bytes) -> ImageInfo:
    """Return an image's size, bit depth and thumbnails.

    The whole file is decoded, so that damage is found, but a JPEG only at reduced size.
    """
    with translate_errors():
        picture, _ = _open_within_limits(encoded)
        width, height = picture.upright_wh
        reduction = min(width, height) // (2 * THUMBNAIL) if picture.orientation == 1 else 1
        pixels, white = _decode_picture(encoded, picture, None, strict=False, reduction=reduction, inspecting=True)
    levels = apply_orientation(to_grey(pixels), picture.orientation)
    image = Image.fromarray(levels)
    # A reduced JPEG is rounded up to whole pixels; `extent` is the part of it that is picture.
    factor = round(width / image.width)
    extent = (0, 0, width / factor, height / factor)
    inside = find_unpadded_box(levels)
    unpadded = _thumbnail(image, inside) if inside else None
    return ImageInfo(width, height, picture.orientation, white, _thumbnail(image, extent), unpadded)


def _thumbnail(image: Image.Image, extent: tuple[float, float, float, float]) -> Pixels:
    return np.asarray(image.resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BILINEAR, extent))


def from_array(values: NDArray[Any], window: Sequence[float] | None = None) -> Pixels:
    """Convert a grey, RGB or RGBA array of any bit depth, (H, W) or (H, W, C), by the rules of `decode`."""
    channels = values.shape[2] if values.ndim == 3 else 1
    if values.ndim not in (2, 3) or channels not in (1, 3, 4) or not values.size or values.dtype.kind not in "uif":
        raise ImageError(f"an array of {values.dtype} with shape {values.shape} is not a grey, RGB or RGBA image")
    check_size(*values.shape[1::-1])
    return np.ascontiguousarray(_to_opaque_uint8(split_alpha(values), window, strict=True))


def from_pillow(image: Image.Image, window: Sequence[float] | None = None) -> Pixels:
    """Convert a Pillow image by the rules of `decode`.

    An image that Pillow has opened and not yet loaded is decoded from its file, in which damage can be seen.
    """
    with translate_errors():
        check_size(*image.size)
        # A loaded image may have been drawn on, and some keep their file. Pillow has no public word for "loaded".
        if getattr(image, "_im", True) is None:
            file = _open_file(image, "fp")
            if file is None and getattr(image, "tile", None):
                raise ImageError("the Pillow image's file was closed before it was loaded; scan it while it is open")
            is_as_opened = image.tell() == 0 and not getattr(image, "decoderconfig", ())
            if file and is_as_opened and image.format in _FORMATS:
                return decode(_read_whole(file), window)
        _check_loaded(image)
        samples = pillow.read_samples(image)
        return apply_orientation(_to_opaque_uint8(samples, window, strict=True), pillow.read_orientation(image))


def _open_file(image: Image.Image, attribute: str) -> IO[bytes] | None:
    """Return the file that Pillow keeps in this attribute, or None if it has none or has closed it."""
    file = getattr(image, attribute, None)
    try:
        return None if file is None or getattr(file, "closed", False) else file
    except ValueError:  # Pillow leaves a stand-in for a file that it has closed, which raises at any use.
        return None


def _read_whole(file: IO[bytes]) -> bytes:
    file.seek(0, os.SEEK_END)
    check_file_size(file.tell())
    file.seek(0)
    return file.read()


def _check_loaded(image: Image.Image) -> None:
    """Refuse a Pillow image whose pixels are not all that its file shows."""
    if image.format != "MPO":
        pillow.check_single_frame(image)
    elif file := _open_file(image, "_fp"):  # Only the file tells whether its other pictures are previews.
        inspect(_read_whole(file))
    elif filename := getattr(image, "filename", ""):
        inspect(read_image_file(Path(filename)))
    else:
        raise ImageError("the Pillow image has further pictures, and its file is closed; pass the file's path or bytes")
    tags = getattr(image, "tag_v2", {})
    is_deep = max(tags.get(ExifTags.Base.BitsPerSample, [8])) > 8
    has_planes = tags.get(ExifTags.Base.PlanarConfiguration) == 2 and len(image.getbands()) > 1
    white_is_zero = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    if is_deep and (has_planes or white_is_zero):
        raise ImageError("Pillow has misread this kind of TIFF; pass the file's path or bytes")


def _open_within_limits(encoded: bytes) -> tuple[Picture, int]:
    """Read the headers, and return the picture and the peak bytes to decode it. Raises if a limit is passed."""
    picture = open_picture(encoded)
    peak_bytes = picture.peak_bytes
    if picture.orientation != 1:
        peak_bytes = max(peak_bytes, _ROTATING_BYTES_PER_PIXEL * picture.width * picture.height)
    if picture.previews or picture.end < len(encoded):
        # Each is decoded alone, from a copy of the rest of the file.
        embedded_bytes = [
            embedded.peak_bytes + 2 * len(encoded) for embedded in find_embedded_pictures(encoded, picture)
        ]
        peak_bytes = max([peak_bytes, *embedded_bytes])
        if not embedded_bytes:
            picture.end = len(encoded)  # The trailer holds no picture, and need not be searched again.
    peak_bytes += min(
        _MOST_WORKING_BYTES, _LEAST_WORKING_BYTES + _WORKING_BYTES_PER_PIXEL * picture.width * picture.height
    )
    check_memory(peak_bytes)
    return picture, peak_bytes


def _decode_picture(
    encoded: bytes,
    picture: Picture,
    window: Sequence[float] | None,
    strict: bool,
    reduction: int = 1,
    inspecting: bool = False,
) -> tuple[Pixels, float | None]:
    """Return the uint8 pixels in their stored orientation, and the value of white or None.

    `reduction` is the most times that a JPEG's sides may shrink. If `inspecting`, a colour JPEG may come back grey, and
    the value of white is estimated for an image of more than 8 bits.
    """
    if picture.previews or picture.end < len(encoded):
        _check_embedded_pictures(encoded, picture)
    samples = picture.read_reduced(reduction, inspecting) if picture.read_reduced else picture.read()
    white = estimate_white(samples) if inspecting and samples.colour.dtype != np.uint8 else None
    return _to_opaque_uint8(samples, window, strict), white


def _check_embedded_pictures(encoded: bytes, picture: Picture) -> None:
    """Raise `ImageError` if the file holds another picture that is no preview of the main one.

    The main picture is decoded separately for this check, so that the verdict depends on no window or reduction.
    """
    first = None
    for embedded in find_embedded_pictures(encoded, picture):
        if first is None:
            first = _decode_for_comparison(picture)
        is_map = embedded.mentions_map or (picture.mentions_map and embedded.width < picture.width)
        if not shows_same_scene(first, picture.orientation, _decode_for_comparison(embedded), is_map):
            raise second_picture_error()


def _decode_for_comparison(picture: Picture) -> Pixels:
    reduction = max(picture.width, picture.height) // COMPARED_SIDE
    samples = picture.read_reduced(reduction, False) if picture.read_reduced else picture.read()
    return shrink_for_comparison(_to_opaque_uint8(samples, None, strict=False))


def _to_opaque_uint8(samples: Samples, window: Sequence[float] | None, strict: bool) -> Pixels:
    pixels = to_eight_bits(samples, window, strict)
    if samples.inverted:
        pixels = 255 - pixels
    return pixels if samples.alpha is None else remove_alpha(pixels, samples.alpha, samples.premultiplied)
