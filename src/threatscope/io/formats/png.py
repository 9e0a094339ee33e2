"""PNG, through libpng. Pillow checks no checksum of the pixels, leaves missing rows black, and drops 8 of 16 bits."""

import logging
import struct

from threatscope.core.errors import ImageError
from threatscope.io.formats import pillow
from threatscope.io.limits import SEVERAL_FRAMES, damaged
from threatscope.io.picture import Picture, Samples, array_bytes, split_alpha

_CHANNELS = {0: 1, 2: 3, 3: 3, 4: 2, 6: 4}  # By colour type. A palette is decoded to RGB.
_METADATA = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")
_HEADER_END = 33
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())  # libpng warns of harmless things.


def open_picture(encoded: bytes) -> Picture:
    if encoded[12:16] != b"IHDR":
        raise damaged("its PNG header cannot be read")
    width, height, bits, colour_type = struct.unpack_from(">IIBB", encoded, 16)
    channels = _CHANNELS.get(colour_type, 4)
    metadata, position, name = [], _HEADER_END, b""
    while name != b"IEND" and position + 12 <= len(encoded):
        length, name = struct.unpack_from(">I4s", encoded, position)
        if not name.isalpha():
            break
        if name == b"fdAT":  # A frame of an animation, other than the default image.
            raise ImageError(SEVERAL_FRAMES)
        if name == b"acTL" and int.from_bytes(encoded[position + 8 : position + 12]) > 1:
            raise ImageError(SEVERAL_FRAMES)
        if name == b"tRNS" and channels in (1, 3):
            channels += 1
        if name in _METADATA:
            metadata.append(encoded[position : position + length + 12])
        position += length + 12

    def read() -> Samples:
        import imagecodecs

        return split_alpha(imagecodecs.png_decode(encoded))

    peak_bytes = array_bytes(width, height, channels, 2 if bits == 16 else 1)
    return Picture(width, height, peak_bytes, read, position, _orientation(encoded, metadata))


def _orientation(encoded: bytes, metadata: list[bytes]) -> int:
    """Metadata may follow the pixels, so Pillow is shown a file that has nothing else."""
    if not metadata:
        return 1
    return pillow.orientation_of(pillow.opened(b"".join([encoded[:_HEADER_END], *metadata, b"\0\0\0\0IDAT"]), "PNG"))
