"""Reads TIFF, through tifffile, which gives the stored values of any sample format and layout."""

import io
import logging
import math
import re
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from threatscope.core.errors import ImageError
from threatscope.io.bit_depth import DARKEST_PEAK, estimate_white, scale_to_uint8
from threatscope.io.formats import pillow
from threatscope.io.formats.truncation import check_no_zero_tail, zero_tail_error
from threatscope.io.limits import SEVERAL_FRAMES, damage_error, unsupported_error
from threatscope.io.picture import Picture, Samples, array_bytes, strips

MOST_PAGES = 32
_PHOTOMETRIC_TAG = 262
_ORIENTATION_TAG = 274
# The values of the tag PhotometricInterpretation.
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR, _LAB = 0, 1, 2, 3, 5, 6, 8
# The values of the tag Compression.
_UNCOMPRESSED, _LZW, _JPEG, _PACKBITS = 1, 5, 7, 32773
_FAX_AND_OLD_JPEG = (2, 3, 4, 6)
# The values of the tag ExtraSamples.
_UNSPECIFIED, _PREMULTIPLIED_ALPHA, _ALPHA = 0, 1, 2
_SEPARATE_PLANES = 2  # A value of the tag PlanarConfiguration.
# ImageJ and tifffile can store a stack behind a single page.
_STACK = re.compile(r'(?m)^images=(?!1$)\d+$|"truncated": true')
logging.getLogger("tifffile").addHandler(logging.NullHandler())  # What matters becomes an error of ours.


def open_picture(encoded: bytes) -> Picture:
    """Read the directories of the TIFF at the start of `encoded`. No pixel is decoded yet.

    The largest page is the picture. Any other must be smaller, and is later compared with it as a preview.
    """
    pages = _list_pages(encoded)
    visible = sorted((page for page in pages if not _is_mask(page)), key=_area, reverse=True) or pages
    largest, *smaller = visible
    is_stack = largest.imagedepth > 1 or _STACK.search(largest.description)
    if is_stack or _area(largest) in map(_area, smaller):
        raise ImageError(SEVERAL_FRAMES)
    picture = _open_page(encoded, largest)
    picture.previews = [_open_page(encoded, page) for page in smaller]
    picture.end = max(map(_page_end, pages))
    return picture


def _list_pages(encoded: bytes) -> list[Any]:
    """Return all pages, including those in sub-directories. Raises `ImageError` if one is missing."""
    import tifffile

    file: Any = tifffile.TiffFile(io.BytesIO(encoded), is_ome=False, is_lsm=False, is_ndpi=False, is_scanimage=False)
    pages: list[Any] = []
    chains = [file.pages]
    while chains:
        for page in chains.pop():
            pages.append(page)
            if len(pages) > MOST_PAGES:
                raise ImageError(SEVERAL_FRAMES)
            if page.subifds:
                if len(page.pages) < len(page.subifds):
                    raise damage_error("a page is missing")
                chains.append(page.pages)
    if not pages:
        raise damage_error("its TIFF directory is missing")
    # tifffile stops in silence at a link to a page that is not there.
    link = file.pages.next_page_offset
    if any(encoded[link : link + file.tiff.offsetsize]):
        raise damage_error("a page is missing")
    return pages


def _is_mask(page: Any) -> bool:
    """Return whether the page is a transparency mask. One of more bits could hold a picture, whatever its flag says."""
    return page.is_mask and page.bitspersample == 1


def _area(page: Any) -> int:
    return page.imagewidth * page.imagelength


def _page_end(page: Any) -> int:
    """Return the offset after the last byte of the page's pixels and tags."""
    data_ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))
    return max([*data_ends, *(tag.valueoffset + tag.valuebytecount for tag in page.tags)])


def _open_page(encoded: bytes, page: Any) -> Picture:
    """Return one page as a `Picture`, with the reader that suits it and the memory which that needs."""
    if page.dtype is None or page.dtype.kind not in "buif":
        raise unsupported_error(f"TIFF sample format {int(page.sampleformat)} with {page.bitspersample} bits")
    width, height = page.imagewidth, page.imagelength
    # A strip or tile is read and unpacked beside the whole, and may be larger than the picture.
    segment_bytes = math.prod(page.chunks) * page.dtype.itemsize
    peak_bytes = array_bytes(width, height, page.samplesperpixel, page.dtype.itemsize)
    if not page.is_contiguous:
        peak_bytes += 2 * segment_bytes + 2 * min(len(encoded), sum(page.databytecounts))
    if _needs_libtiff(page):
        peak_bytes += width * height * 2 * pillow.BYTES_PER_PIXEL
        # Pillow turns a TIFF upright by itself.
        size_wh = (height, width) if _orientation(page) >= 5 else (width, height)
        return Picture(*size_wh, peak_bytes, partial(_read_with_libtiff, encoded, page))
    if page.photometric == _PALETTE or page.samplesperpixel > 1 or page.bitspersample != 8:
        peak_bytes += width * height * 3
    return Picture(width, height, peak_bytes, partial(_read, encoded, page), orientation=_orientation(page))


def _orientation(page: Any) -> int:
    orientation = page.tags.valueof(_ORIENTATION_TAG)
    return int(orientation) if orientation in range(1, 9) else 1


def _needs_libtiff(page: Any) -> bool:
    """Return whether tifffile cannot decode the page: it converts colours only in JPEG, and lacks old compressions."""
    if page.photometric == _YCBCR:
        return page.compression != _JPEG or page.planarconfig == _SEPARATE_PLANES
    return page.photometric in (_CMYK, _LAB) or page.compression in _FAX_AND_OLD_JPEG


def _read_with_libtiff(encoded: bytes, page: Any) -> Samples:
    if page.offset != page.parent.pages.first.offset or (page.bitspersample > 8 and page.shaped[0] > 1):
        raise unsupported_error(f"TIFF colour space {int(page.photometric)} in this layout")
    _check_segments(encoded, page)
    image = pillow.open_header(encoded, "TIFF")
    image.load()
    if page.compression == _UNCOMPRESSED:
        check_no_zero_tail(pillow.to_array(image, image.mode))
    return pillow.read_samples(image)


def _check_segments(encoded: bytes, page: Any) -> None:
    """Raise `ImageError` if a strip or a tile is missing or was left as zeros.

    tifffile fills a missing one with zeros, and several compressions take zeros for data.
    """
    if min(len(page.dataoffsets), len(page.databytecounts)) < math.prod(page.chunked):
        raise damage_error("a part of it is missing")
    for start, length in zip(page.dataoffsets, page.databytecounts, strict=False):
        end = start + length
        if not start or not length or end > len(encoded):
            raise damage_error("a part of it is missing")
        if page.compression in (_LZW, _PACKBITS) and encoded.find(bytes(256), start, end) >= 0:
            raise zero_tail_error()
        if page.compression != _UNCOMPRESSED and encoded.endswith(bytes(16), start, end):
            raise zero_tail_error()
        if page.compression == _JPEG and encoded.rfind(b"\xff\xd9", max(start, end - 16), end) < 0:
            raise damage_error("a part of it is missing")


def _read(encoded: bytes, page: Any) -> Samples:
    """Decode a page with tifffile, to grey or RGB in which zero is black, and any alpha."""
    if page.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _YCBCR):
        raise unsupported_error(f"TIFF colour space {int(page.photometric)}")
    _check_segments(encoded, page)
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (planes, H, W, samples in a plane)
    if page.compression == _UNCOMPRESSED:
        _check_tail(planes, page)
    values = np.moveaxis(planes[..., 0], 0, -1) if len(planes) > 1 else planes[0]
    values = values.view(np.uint8) if values.dtype == bool else values
    colours = 3 if page.photometric in (_RGB, _YCBCR) else 1
    alpha, premultiplied = _find_alpha(values[..., colours:], page)
    colour = values[..., :3] if colours == 3 else values[..., 0]
    if page.photometric == _PALETTE:
        return Samples(_from_palette(colour, page.colormap), alpha)

    bits = page.bitspersample
    if isinstance(bits, tuple):  # tifffile has brought the channels of RGB565 to 8 bits.
        bits = 8
    if bits < 8:
        colour = scale_to_uint8(colour, 0, 2**bits - 1)
    stated_white = 2**bits - 1 if 8 < bits < 16 and colour.dtype.kind == "u" else None
    samples = Samples(colour, alpha, stated_white, premultiplied)
    if page.photometric == _WHITE_IS_ZERO and _PHOTOMETRIC_TAG in page.tags:
        _invert(samples)
    return samples


def _check_tail(planes: NDArray[Any], page: Any) -> None:
    """Raise `ImageError` if an uncompressed page ends in zeros. `planes` is (planes, H, W, samples in a plane)."""
    if page.bitspersample == 1:  # Half of all values are zero.
        return
    if len(planes) > 1 and page.extrasamples:  # An alpha plane may be empty.
        planes = planes[: -len(page.extrasamples)]
    rows = planes.reshape(-1, *planes.shape[2:])
    # Each column of tiles is written from top to bottom, as a picture without tiles is.
    column_width = page.tilewidth or page.imagewidth
    last_column_left = (page.imagewidth - 1) // column_width * column_width
    for left in {0, last_column_left}:
        check_no_zero_tail(rows[:, left : left + column_width])


def _find_alpha(extras: NDArray[Any], page: Any) -> tuple[NDArray[Any] | None, bool]:
    """Return the alpha among the samples (H, W, N) that follow the colour, and whether the colour is premultiplied.

    Any other sample that varies is refused, because it would not be scanned.
    """
    kinds = list(page.extrasamples)
    if not kinds and page.photometric == _RGB:  # OpenCV writes RGBA without saying what the fourth sample is.
        kinds = [_ALPHA]
    alpha = None
    premultiplied = False
    for index in range(extras.shape[2]):
        band = extras[..., index]
        kind = kinds[index] if index < len(kinds) else _UNSPECIFIED
        if kind != _UNSPECIFIED and alpha is None:
            alpha = band
            premultiplied = kind == _PREMULTIPLIED_ALPHA
        elif band.min() != band.max():
            raise unsupported_error(
                f"{page.samplesperpixel} samples a pixel, of which some are neither colour nor alpha"
            )
    return alpha, premultiplied


def _from_palette(indices: NDArray[Any], colour_map: NDArray[np.uint16]) -> NDArray[np.uint8]:
    # The standard asks for 16 bits an entry, but some writers store 8.
    palette = (colour_map.T >> 8 if colour_map.max() > 255 else colour_map.T).astype(np.uint8)
    rgb = np.empty((*indices.shape, 3), np.uint8)
    for strip in strips(indices):
        rgb[strip] = palette[indices[strip]]
    return rgb


def _invert(samples: Samples) -> None:
    """Make zero black, in place. 12-bit values in a 16-bit file are mirrored within 12 bits."""
    values = samples.colour
    if values.dtype.kind == "f":
        np.subtract(estimate_white(samples), values, out=values)
    elif values.dtype.kind == "i" and values.min() < 0:
        np.invert(values, out=values)
    else:
        white = samples.stated_white or int(np.iinfo(values.dtype).max)
        if values.itemsize > 1 and estimate_white(samples) <= DARKEST_PEAK * white:
            white = int(estimate_white(samples))
        np.subtract(white, np.minimum(values, white, out=values), out=values)
