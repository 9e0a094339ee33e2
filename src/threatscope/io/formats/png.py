"""Reads PNG, through libpng. Pillow skips the pixels' checksums, leaves missing rows black, and drops 8 of 16 bits."""

import logging
import struct

from threatscope.core.errors import ImageError
from threatscope.io.formats import pillow
from threatscope.io.limits import SEVERAL_FRAMES, damage_error
from threatscope.io.picture import Picture, Samples, array_bytes, split_alpha

_CHANNELS = {0: 1, 2: 3, 3: 3, 4: 2, 6: 4}  # By colour type. A palette is decoded to RGB.
_METADATA = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")
_HEADER_END = 33
_CHUNK_OVERHEAD_BYTES = 12  # A chunk's length, name and checksum.
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())  # libpng warns of harmless things.


def open_picture(encoded: bytes) -> Picture:
    """Walk the chunks of the PNG at the start of `encoded`, and refuse an animation. No pixel is decoded yet."""
    if encoded[12:16] != b"IHDR":
        raise damage_error("its PNG header cannot be read")
    width, height, bits, colour_type = struct.unpack_from(">IIBB", encoded, 16)
    channels = _CHANNELS.get(colour_type, 4)
    metadata = []
    position = _HEADER_END
    name = b""
    while name != b"IEND" and position + _CHUNK_OVERHEAD_BYTES <= len(encoded):
        length, name = struct.unpack_from(">I4s", encoded, position)
        if not name.isalpha():
            break
        if name == b"fdAT":  # A frame of an animation, other than the default image.
            raise ImageError(SEVERAL_FRAMES)
        if name == b"acTL" and int.from_bytes(encoded[position + 8 : position + 12]) > 1:  # The frame count.
            raise ImageError(SEVERAL_FRAMES)
        if name == b"tRNS" and channels in (1, 3):  # A transparent colour is decoded as an alpha channel.
            channels += 1
        if name in _METADATA:
            metadata.append(encoded[position : position + length + _CHUNK_OVERHEAD_BYTES])
        position += length + _CHUNK_OVERHEAD_BYTES

    def read() -> Samples:
        import imagecodecs

        return split_alpha(imagecodecs.png_decode(encoded))

    peak_bytes = array_bytes(width, height, channels, 2 if bits == 16 else 1)
    return Picture(width, height, peak_bytes, read, position, _orientation(encoded, metadata))


def _orientation(encoded: bytes, metadata: list[bytes]) -> int:
    """Return the EXIF orientation. Metadata may follow the pixels, so Pillow is shown a file without them."""
    if not metadata:
        return 1
    return pillow.read_orientation(
        pillow.open_header(b"".join([encoded[:_HEADER_END], *metadata, b"\0\0\0\0IDAT"]), "PNG")
    )
