"""Reads JPEG with libjpeg-turbo in strict mode. Pillow fills a lost part with grey, which could hide a threat."""

import math
import re
import struct
from collections.abc import Iterator
from functools import partial

import simplejpeg

from threatscope.io.formats import pillow
from threatscope.io.limits import damage_error, unsupported_error
from threatscope.io.picture import Picture, Samples

# The markers of JPEG's segments.
_START_OF_SCAN = 0xDA
_END_OF_IMAGE = 0xD9
_METADATA = (0xE1, 0xE2)  # APP1 and APP2, which hold EXIF and XMP.
_START_OF_FRAME = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_PROGRESSIVE = {0xC2, 0xC6, 0xCA, 0xCE}
_ALL_COEFFICIENTS = (1 << 64) - 1  # A bit for each of a block's 64 coefficients.
_MOST_METADATA_BYTES = 1 << 20
_MOST_REDUCTION = 8  # libjpeg decodes at no less than an eighth of the size.
# Within a scan's data, 0xFF is followed by zero or by a restart marker.
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
# libjpeg's warnings that mean lost data. simplejpeg gives only their text, and FFmpeg's check alone is not enough:
# with 512 bytes cut out or zeroed, libjpeg refused 476 copies of 100 real images, and FFmpeg passed 23 of those.
# A test pins the wording.
# A few spare bytes before a marker are a camera's padding. A hundred are picture that was never used.
_LOST_DATA = re.compile(
    r"(?i)premature end|bad Huffman|bad arithmetic|instead of RST|\d{3} extraneous bytes before marker 0xd[0-79]"
)
_MAP_METADATA = re.compile(rb"hdrgm:|HDRGainMap|iso:ts:21496|apple:photo:\d+:aux|depthData|GDepth|DepthMap")


def open_picture(encoded: bytes) -> Picture:
    """Read the segments of the JPEG at the start of `encoded`, and note whether any is missing. No pixel is decoded."""
    width = height = scans = end = 0
    is_progressive = False
    metadata = b""
    coefficients: dict[int, int] = {}  # For each component, a bit for each coefficient that is complete.
    for marker, body, segment_end in read_segments(encoded):
        if marker in _START_OF_FRAME:
            if coefficients:
                raise damage_error("a second picture starts before the first has ended")
            bits, height, width = struct.unpack_from(">BHH", body)
            if bits != 8:
                raise unsupported_error(f"JPEG of {bits} bits")
            coefficients = dict.fromkeys(body[6::3], 0)
            is_progressive = marker in _PROGRESSIVE
        elif marker == _START_OF_SCAN:
            scans += 1
            first, last, approximation = body[-3:] if is_progressive else (0, 63, 0)
            if approximation & 15 == 0:  # The scan sends the coefficients `first` to `last` down to their lowest bit.
                completed = (2 << last) - (1 << first)
                for component in body[1:-3:2]:
                    coefficients[component] = coefficients.get(component, 0) | completed
        elif marker in _METADATA and len(metadata) < _MOST_METADATA_BYTES:
            metadata += body
        elif marker == _END_OF_IMAGE:
            end = segment_end
    if not (scans and width):
        raise damage_error("its JPEG header cannot be read")
    is_whole = end > 0 and all(known == _ALL_COEFFICIENTS for known in coefficients.values())
    read = partial(_read, encoded, width, height, is_whole)
    # A harmless flaw sends any JPEG through Pillow. Several scans are first gathered as 16-bit coefficients.
    per_pixel = 3 if len(coefficients) == 1 else pillow.BYTES_PER_PIXEL
    if scans > 1 and len(coefficients) > 1:
        per_pixel = 4 + 2 * len(coefficients)
    picture = Picture(width, height, width * height * per_pixel, read, end or len(encoded), read_reduced=read)
    if metadata:
        picture.mentions_map = bool(_MAP_METADATA.search(metadata))
        if b"Exif" in metadata or b"Orientation" in metadata:
            picture.orientation = pillow.read_orientation(pillow.open_header(encoded, "JPEG"))
    return picture


def read_segments(encoded: bytes) -> Iterator[tuple[int, bytes, int]]:
    """Yield each segment's marker, body and end offset, up to the end of the first picture."""
    position = 2
    while match := _MARKER.search(encoded, position):
        start = match.end()
        marker = encoded[start - 1]
        if marker == _END_OF_IMAGE:
            yield marker, b"", start
            return
        position = start + int.from_bytes(encoded[start : start + 2])
        yield marker, encoded[start + 2 : position], position


def _read(
    encoded: bytes, width: int, height: int, is_whole: bool, reduction: int = 1, grey_will_do: bool = False
) -> Samples:
    """Decode to exactly the pixels that Pillow gives, but faster. CMYK and files with a harmless flaw go to Pillow."""
    if not is_whole:
        raise damage_error("its end is missing")
    try:
        stored = simplejpeg.decode_jpeg_header(encoded)[2]
        if stored not in ("CMYK", "YCCK"):
            is_grey = stored == "Gray" or (grey_will_do and stored == "YCbCr")
            least = _reduced_size(width, height, reduction)
            pixels = simplejpeg.decode_jpeg(encoded, "GRAY" if is_grey else "RGB", strict=True, **least)
            return Samples(pixels[..., 0] if is_grey else pixels)
    except (ValueError, KeyError) as error:
        if _LOST_DATA.search(str(error)):
            raise damage_error(error) from None
    _check_with_ffmpeg(encoded)
    return pillow.read_samples(pillow.open_header(encoded, "JPEG"))


def _reduced_size(width: int, height: int, reduction: int) -> dict[str, int]:
    """Return the options with which simplejpeg shrinks each side by the greatest power of two up to `reduction`."""
    most = min(reduction, _MOST_REDUCTION, min(width, height) // 8)  # No side gets under 8 pixels.
    if most < 2:
        return {}
    factor = 1 << (most.bit_length() - 1)
    return {"min_width": math.ceil(width / factor), "min_height": math.ceil(height / factor)}


def _check_with_ffmpeg(encoded: bytes) -> None:
    """Raise `ImageError` if FFmpeg finds that data is lost.

    libjpeg reports only a file's first flaw, so a harmless one would hide the rest. FFmpeg reads on.
    """
    import av

    decoder = av.CodecContext.create("mjpeg", "r")
    decoder.options = {"err_detect": "explode"}
    try:
        decoder.decode(av.Packet(encoded))
    except av.InvalidDataError:
        raise damage_error("a part of it is missing") from None
    except av.FFmpegError:  # A rare kind of JPEG that only libjpeg knows.
        return
