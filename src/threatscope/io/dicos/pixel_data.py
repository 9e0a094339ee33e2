"""Finds and decodes the stored values of a DICOS X-ray image.

pydicom's `pixel_array` does not look where the toolkit keeps uint32, uint64 and float pixels. It also reads the
toolkit's lengths of 8 bytes as if they had 4, which shifts the picture.
"""

import itertools
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from threatscope.core.errors import ImageError
from threatscope.io.dicos import header as headers
from threatscope.io.dicos.header import PIXEL_TAGS, Header, read_tag, unsupported_syntax_error
from threatscope.io.dicos.lossless_jpeg import decode_lossless_jpeg
from threatscope.io.formats.truncation import check_no_zero_tail
from threatscope.io.limits import SEVERAL_FRAMES, damage_error, unsupported_error

_PIXEL_DATA = 0x7FE00010
_UINT64_PIXEL_DATA = 0x7FE00012
_WIDE_TYPES = {0x7FE00011: "<u4", _UINT64_PIXEL_DATA: "<u8", 0x7FE00013: "<f4"}
_UNCOMPRESSED = (headers.IMPLICIT, headers.EXPLICIT, headers.EXPLICIT_EXTENDED)
# Compressed pixels lie in a list of items: a table of the frames' offsets, and then fragments of data.
_ITEM = 0xFFFEE000
_END_OF_ITEMS = 0xFFFEE0DD
_MOST_FRAGMENTS = 1 << 16
_RLE_HEADER = struct.Struct("<16I")  # The number of segments, and the offset of each.


@dataclass(frozen=True)
class PixelData:
    """Where an image's pixels lie in its file, and how they are stored."""

    shape: tuple[int, int, int]  # (H, W, C)
    dtype: np.dtype[Any]  # As stored. Integers are unsigned here, whatever they stand for.
    transfer_syntax: str
    has_planes: bool  # Whether uncompressed colours are stored one after the other.
    fragments: list[memoryview]  # Uncompressed pixels are one fragment.
    end: int  # The offset in the file of the first byte after them.

    @property
    def decoding_bytes(self) -> int:
        """The peak memory of `decode`, with its result."""
        values_bytes = int(np.prod(self.shape)) * self.dtype.itemsize
        if self.transfer_syntax in _UNCOMPRESSED:
            return 0
        return 3 * values_bytes + 3 * sum(map(len, self.fragments))

    def decode(self) -> NDArray[Any]:
        """Return the values (H, W, C). Raises `ImageError` if any are lost."""
        height, width, channels = self.shape
        if self.transfer_syntax == headers.LOSSLESS_JPEG:
            values = decode_lossless_jpeg(b"".join(self.fragments), self.shape, 8 * self.dtype.itemsize)
            return values.astype(self.dtype, copy=False)
        if self.transfer_syntax == headers.RLE:
            return _decode_rle(b"".join(self.fragments), self.shape, self.dtype)
        values = np.frombuffer(self.fragments[0], self.dtype, height * width * channels)
        if self.has_planes:
            check_no_zero_tail(values.reshape(-1, width))
            return values.reshape(channels, height, width).transpose(1, 2, 0)
        check_no_zero_tail(values.reshape(self.shape))
        return values.reshape(self.shape)


def find_pixel_data(content: bytes, header: Header) -> PixelData:
    """Locate the one frame of pixels that follows `header`. Raises `ImageError` if it is cut short or is not alone."""
    if int(header.text("NumberOfFrames") or 1) > 1:
        raise ImageError(SEVERAL_FRAMES)
    shape = (header.unsigned("Rows"), header.unsigned("Columns"), header.unsigned("SamplesPerPixel"))
    tag = read_tag(content, header.pixels_start)
    dtype = _stored_type(tag, header.unsigned("BitsAllocated"))
    length_start, length_bytes = _locate_length(content, header)
    start = length_start + length_bytes
    if header.transfer_syntax in _UNCOMPRESSED:
        length = int.from_bytes(content[length_start:start], "little")
        end = start + length
        _check_length(length, int(np.prod(shape)) * dtype.itemsize)
        fragments = [memoryview(content)[start:end]]
    elif header.transfer_syntax in (headers.LOSSLESS_JPEG, headers.RLE) and tag == _PIXEL_DATA:
        fragments, end = _list_fragments(content, start)
    else:
        raise unsupported_syntax_error(header.transfer_syntax)
    if end > len(content):
        raise _cut_short_error()
    if read_tag(content, end) in PIXEL_TAGS:
        raise ImageError(SEVERAL_FRAMES)
    has_planes = shape[2] > 1 and header.unsigned("PlanarConfiguration") == 1
    return PixelData(shape, dtype, header.transfer_syntax, has_planes, fragments, end)


def _cut_short_error() -> ImageError:
    return damage_error("its end is missing")


def _stored_type(tag: int, bits: int) -> np.dtype[Any]:
    if tag == _PIXEL_DATA and bits in (8, 16, 32):
        return np.dtype(f"<u{bits // 8}")
    if tag in _WIDE_TYPES and bits == 8 * np.dtype(_WIDE_TYPES[tag]).itemsize:
        return np.dtype(_WIDE_TYPES[tag])
    raise unsupported_error(f"DICOS with pixels of {bits} bits in the element {tag:08X}")


def _locate_length(content: bytes, header: Header) -> tuple[int, int]:
    """Return the offset and the size of the field that holds the length of the pixels."""
    is_implicit = header.transfer_syntax == headers.IMPLICIT
    start = header.pixels_start + (4 if is_implicit else 6)  # After the tag, and after a type of two letters.
    if read_tag(content, header.pixels_start) == _UINT64_PIXEL_DATA:
        return start, 8
    if is_implicit:
        return start, 4
    return start + 2, 8 if header.transfer_syntax == headers.EXPLICIT_EXTENDED else 4  # Two zeros come first.


def _check_length(length: int, expected: int) -> None:
    if length in (expected, expected + expected % 2):  # An odd length is padded.
        return
    if expected and length >= 2 * expected and length % expected <= 1:
        raise ImageError(SEVERAL_FRAMES)
    raise damage_error(f"it has {length:,} bytes of pixels, but its size needs {expected:,}")


def _list_fragments(content: bytes, position: int) -> tuple[list[memoryview], int]:
    """Return the fragments of compressed data in the items at `position`, and the offset of their end."""
    items: list[memoryview] = []
    while read_tag(content, position) == _ITEM and len(items) < _MOST_FRAGMENTS:
        start = position + 8
        position = start + int.from_bytes(content[position + 4 : start], "little")
        items.append(memoryview(content)[start:position])
    if read_tag(content, position) != _END_OF_ITEMS or len(items) < 2:
        raise _cut_short_error()
    offsets, *fragments = items
    if len(offsets) > 4:
        raise ImageError(SEVERAL_FRAMES)
    return fragments, position + 8


def _decode_rle(encoded: bytes, shape: tuple[int, int, int], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Decode DICOM's RLE: a PackBits segment for each byte of each channel, with the high byte first.

    Pillow does the unpacking. pydicom's own is in Python, sets no limit to its output, and only warns of too much.
    """
    height, width, channels = shape
    count, *offsets = _RLE_HEADER.unpack_from(encoded)
    if count != channels * dtype.itemsize:
        raise damage_error(f"its RLE data has {count} segments")
    values = np.empty((height * width, channels, dtype.itemsize), np.uint8)
    for index, (start, end) in enumerate(itertools.pairwise([*offsets[:count], len(encoded)])):
        segment = encoded[start:end]
        unpacked = _unpack_bits(segment, len(values))
        # An encoder may pad a segment by one byte.
        if unpacked is None or _unpack_bits(segment, len(values) + 2) is not None:
            raise damage_error("a part of its RLE data is missing or has changed")
        channel, byte = divmod(index, dtype.itemsize)
        values[:, channel, -1 - byte] = np.frombuffer(unpacked, np.uint8)
    return values.view(dtype).reshape(shape)


def _unpack_bits(segment: bytes, count: int) -> bytes | None:
    """Return the first `count` bytes that a PackBits segment stands for, or None if it has fewer."""
    try:
        return Image.frombytes("L", (count, 1), segment, "packbits", "L").tobytes()
    except ValueError:
        return None
