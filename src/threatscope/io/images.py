"""The one image decoder. Whatever a file holds, the result is upright, 8-bit, and grey (H, W) or RGB (H, W, 3).

What cannot be read faithfully raises `ImageError`. docs/images.md has the rules.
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
from threatscope.io.alpha import without_alpha
from threatscope.io.bit_depth import own_white, to_eight_bits
from threatscope.io.embedded_images import (
    COMPARED_SIDE,
    further_pictures,
    miniature,
    second_picture,
    shows_same_scene,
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
from threatscope.io.padding_bars import inside_bars
from threatscope.io.picture import Picture, Samples, grey, split_alpha, upright

__all__ = [
    "MAX_FILE_BYTES", "MAX_PIXELS", "SUFFIXES", "THUMBNAIL", "ImageInfo", "Pixels", "check_file_size", "decode",
    "decode_reduced", "from_array", "from_pillow", "inspect", "memory_needed", "read_image_file",
]  # fmt: skip

# Those of the second line cannot be decoded. They count as images so that they are reported, not passed over.
SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".avif", ".pgm", ".ppm",
    ".heic", ".heif", ".jp2", ".jxl", ".dng", ".dcm", ".dcs",
}  # fmt: skip
THUMBNAIL = 48

_FORMATS = ("JPEG", "MPO", "PNG", "TIFF", "BMP", "WEBP", "GIF", "AVIF", "PPM")  # As Pillow names them.
_MOST_WORKING_BYTES = 64 << 20  # For strips, and for the reduced copies that the checks look at.


@dataclass(frozen=True)
class ImageInfo:
    """What ingest needs to know of an image. Sizes are upright."""

    width: int
    height: int
    orientation: int
    white: float | None  # For more than 8 bits: the top of the bit depth that its values use.
    thumbnail: Pixels
    unpadded: Pixels | None  # If the image is letterboxed, a thumbnail of what lies between the bars.


def memory_needed(encoded: bytes) -> int:
    """An upper estimate of the peak bytes that `decode` takes besides the file itself. No pixel is decoded.

    It is 0 for a file that will be refused from its header.
    """
    try:
        with translate_errors():
            return _opened(encoded)[1]
    except ImageError:
        return 0


def decode(encoded: bytes, window: Sequence[float] | None = None, strict: bool = True) -> Pixels:
    """`window` is the (black, white) of images with more than 8 bits; without it, their own bit depth is used.

    A window that would clip or flatten the picture is refused if `strict`. Turn that off only where nothing is decided.
    """
    with translate_errors():
        picture, _ = _opened(encoded)
        return upright(_decoded(encoded, picture, window, strict)[0], picture.orientation)


def decode_reduced(
    encoded: bytes, window: Sequence[float] | None, longer_side: Callable[[int, int], int], strict: bool = True
) -> tuple[Pixels, tuple[int, int]]:
    """As `decode`, but a JPEG only as large as `longer_side(width, height)` needs. Also returns its full size."""
    with translate_errors():
        picture, _ = _opened(encoded)
        size_wh = picture.upright_wh
        pixels, _ = _decoded(encoded, picture, window, strict, max(size_wh) // longer_side(*size_wh))
        return upright(pixels, picture.orientation), size_wh


def inspect(encoded: bytes) -> ImageInfo:
    """Decode the whole file, so that damage is found, but a JPEG only at reduced size."""
    with translate_errors():
        picture, _ = _opened(encoded)
        width, height = picture.upright_wh
        reduction = min(width, height) // (2 * THUMBNAIL) if picture.orientation == 1 else 1
        pixels, white = _decoded(encoded, picture, None, strict=False, reduction=reduction, inspecting=True)
    levels = upright(grey(pixels), picture.orientation)
    image = Image.fromarray(levels)
    # A reduced JPEG is rounded up to whole pixels; `extent` is the part of it that is picture.
    factor = round(width / image.width)
    extent = (0, 0, width / factor, height / factor)
    inside = inside_bars(levels)
    unpadded = _thumbnail(image, inside) if inside else None
    return ImageInfo(width, height, picture.orientation, white, _thumbnail(image, extent), unpadded)


def _thumbnail(image: Image.Image, extent: tuple[float, float, float, float]) -> Pixels:
    return np.asarray(image.resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BILINEAR, extent))


def from_array(values: NDArray[Any], window: Sequence[float] | None = None) -> Pixels:
    """As `decode`, for a grey, RGB or RGBA array of any depth."""
    channels = values.shape[2] if values.ndim == 3 else 1
    if values.ndim not in (2, 3) or channels not in (1, 3, 4) or not values.size or values.dtype.kind not in "uif":
        raise ImageError(f"an array of {values.dtype} with shape {values.shape} is not a grey, RGB or RGBA image")
    check_size(*values.shape[1::-1])
    return np.ascontiguousarray(_rendered(split_alpha(values), window, strict=True))


def from_pillow(image: Image.Image, window: Sequence[float] | None = None) -> Pixels:
    """As `decode`. An image that Pillow has opened and not yet loaded is read from its file, which tells more."""
    with translate_errors():
        check_size(*image.size)
        # A loaded image may have been drawn on, and some keep their file. Pillow has no public word for "loaded".
        if getattr(image, "_im", True) is None:
            file = _open_file(image, "fp")
            if file is None and getattr(image, "tile", None):
                raise ImageError("the Pillow image's file was closed before it was loaded; scan it while it is open")
            is_as_opened = image.tell() == 0 and not getattr(image, "decoderconfig", ())
            if file and is_as_opened and image.format in _FORMATS:
                return decode(_content(file), window)
        _check_loaded(image)
        samples = pillow.samples_of(image)
        return upright(_rendered(samples, window, strict=True), pillow.orientation_of(image))


def _open_file(image: Image.Image, attribute: str) -> IO[bytes] | None:
    file = getattr(image, attribute, None)
    try:
        return None if file is None or getattr(file, "closed", False) else file
    except ValueError:  # Pillow leaves a stand-in for a file that it has closed, which raises at any use.
        return None


def _content(file: IO[bytes]) -> bytes:
    file.seek(0, os.SEEK_END)
    check_file_size(file.tell())
    file.seek(0)
    return file.read()


def _check_loaded(image: Image.Image) -> None:
    """Refuse a Pillow image whose pixels are not all that its file shows."""
    if image.format != "MPO":
        pillow.check_single_frame(image)
    elif file := _open_file(image, "_fp"):  # Only the file tells whether its other pictures are previews.
        inspect(_content(file))
    elif filename := getattr(image, "filename", ""):
        inspect(read_image_file(Path(filename)))
    else:
        raise ImageError("the Pillow image has further pictures, and its file is closed; pass the file's path or bytes")
    tags = getattr(image, "tag_v2", {})
    is_deep = max(tags.get(ExifTags.Base.BitsPerSample, [8])) > 8
    has_planes = tags.get(ExifTags.Base.PlanarConfiguration) == 2 and len(image.getbands()) > 1
    if is_deep and (has_planes or tags.get(ExifTags.Base.PhotometricInterpretation) == 0):
        raise ImageError("Pillow has misread this kind of TIFF; pass the file's path or bytes")


def _opened(encoded: bytes) -> tuple[Picture, int]:
    """The file's picture, and the memory that decoding takes. Raises if the headers pass a limit."""
    picture = open_picture(encoded)
    peak_bytes = picture.peak_bytes
    if picture.orientation != 1:
        peak_bytes = max(peak_bytes, 6 * picture.width * picture.height)
    if picture.previews or picture.end < len(encoded):
        # Each is decoded alone, from a copy of the rest of the file.
        further_bytes = [further.peak_bytes + 2 * len(encoded) for further in further_pictures(encoded, picture)]
        peak_bytes = max([peak_bytes, *further_bytes])
        if not further_bytes:
            picture.end = len(encoded)  # The trailer holds no picture, and need not be searched again.
    peak_bytes += min(_MOST_WORKING_BYTES, (1 << 20) + 96 * picture.width * picture.height)
    check_memory(peak_bytes)
    return picture, peak_bytes


def _decoded(
    encoded: bytes,
    picture: Picture,
    window: Sequence[float] | None,
    strict: bool,
    reduction: int = 1,
    inspecting: bool = False,
) -> tuple[Pixels, float | None]:
    """The pixels as stored. If `inspecting`, they may be grey, and the white of deep values comes with them."""
    if picture.previews or picture.end < len(encoded):
        _check_further_pictures(encoded, picture)
    samples = picture.read_reduced(reduction, inspecting) if picture.read_reduced else picture.read()
    white = own_white(samples) if inspecting and samples.colour.dtype != np.uint8 else None
    return _rendered(samples, window, strict), white


def _check_further_pictures(encoded: bytes, picture: Picture) -> None:
    """The first picture is decoded for this alone, so that the verdict depends on no window or reduction."""
    first = None
    for further in further_pictures(encoded, picture):
        if first is None:
            first = _miniature_of(picture)
        is_map = further.mentions_map or (picture.mentions_map and further.width < picture.width)
        if not shows_same_scene(first, picture.orientation, _miniature_of(further), is_map):
            raise second_picture()


def _miniature_of(picture: Picture) -> Pixels:
    reduction = max(picture.width, picture.height) // COMPARED_SIDE
    samples = picture.read_reduced(reduction, False) if picture.read_reduced else picture.read()
    return miniature(_rendered(samples, None, strict=False))


def _rendered(samples: Samples, window: Sequence[float] | None, strict: bool) -> Pixels:
    pixels = to_eight_bits(samples, window, strict)
    return pixels if samples.alpha is None else without_alpha(pixels, samples.alpha, samples.premultiplied)
