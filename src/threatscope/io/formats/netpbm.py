"""Reads PBM, PGM, PPM and PFM. Pillow reads the header only: it would reduce deep colour to 8 bits, and slowly."""

import re

import numpy as np

from threatscope.io.bit_depth import scale_to_uint8
from threatscope.io.formats import pillow
from threatscope.io.formats.truncation import check_no_zero_tail
from threatscope.io.limits import damage_error
from threatscope.io.picture import Picture, Samples, array_bytes, split_alpha

_NUMBERS = re.compile(rb"(?:[\d\s]++|#[^\r\n]*+)*+")


def open_picture(encoded: bytes) -> Picture:
    """Read the header of the Netpbm image at the start of `encoded`. No pixel is decoded yet."""
    header = pillow.open_header(encoded, "PPM")
    width, height = header.size
    decoder, _, offset, arguments = header.tile[0]
    magic = encoded[:2]
    if magic in (b"P1", b"P4", b"Pf"):  # Pillow reads one bit a pixel, and floats, without loss.
        row_bytes = {b"P1": 0, b"P4": (width + 7) // 8, b"Pf": 4 * width}[magic]
        peak_bytes = width * height * (pillow.BYTES_PER_PIXEL + 1)
        end = offset + row_bytes * height
        return Picture(width, height, peak_bytes, lambda: pillow.read_samples(pillow.open_header(encoded, "PPM")), end)

    if decoder == "raw":
        white = 65535 if header.mode == "I" else 255
    else:
        assert isinstance(arguments, tuple)
        white = arguments[-1]
    channels = 3 if header.mode == "RGB" else 1
    count = height * width * channels
    stored = np.dtype(">u2" if white > 255 else "u1")
    text = _NUMBERS.match(encoded, offset) if magic in (b"P2", b"P3") else None  # These two are written as text.
    end = text.end() if text else offset + count * stored.itemsize

    def read() -> Samples:
        if text:
            values = np.fromstring(re.sub(rb"#[^\r\n]*", b"", text[0]), np.uint16, sep=" ")[:count]
        else:
            values = np.frombuffer(encoded, stored, min(count, (len(encoded) - offset) // stored.itemsize), offset)
        if len(values) < count:
            raise damage_error("its end is missing")
        values = values.reshape(height, width, channels)
        check_no_zero_tail(values)
        if white <= 255:
            return split_alpha(scale_to_uint8(values, 0, white))
        return split_alpha(values, white if white < 65535 else None)

    peak_bytes = array_bytes(width, height, channels, 2) + (4 * len(encoded) if text else 0)
    return Picture(width, height, peak_bytes, read, end)
