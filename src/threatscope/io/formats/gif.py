"""Reads GIF, through Pillow."""

from threatscope.io.formats import pillow
from threatscope.io.limits import damage_error
from threatscope.io.picture import Picture, Samples

# The bytes that introduce each kind of block.
_EXTENSION = b"!"
_IMAGE = b","
_TRAILER = b";"
_HEADER_BYTES = 13
_IMAGE_HEADER_BYTES = 11


def open_picture(encoded: bytes) -> Picture:
    """Read the header of the GIF at the start of `encoded`. No pixel is decoded yet."""
    image = pillow.open_header(encoded, "GIF")
    end = _end_of_blocks(encoded)
    has_trailer = encoded[end : end + 1] == _TRAILER

    def read() -> Samples:
        if end > len(encoded) or (not has_trailer and encoded[end - 4 : end] == bytes(4)):
            raise damage_error("its end is missing")
        single = pillow.open_header(encoded[:end] + _TRAILER, "GIF")
        pillow.check_single_frame(single)
        return pillow.read_samples(single)

    peak_bytes = image.width * image.height * pillow.BYTES_PER_PIXEL
    return Picture(*image.size, peak_bytes, read, end + 1 if has_trailer else end)


def _end_of_blocks(encoded: bytes) -> int:
    """Return the offset after the last block, where the byte that closes a GIF belongs."""
    position = _HEADER_BYTES + _palette_bytes(encoded[10])
    while (introducer := encoded[position : position + 1]) in (_EXTENSION, _IMAGE, b"\0"):
        if introducer == b"\0":  # Some writers end a block twice.
            if encoded[position + 1 : position + 2] not in (_EXTENSION, _IMAGE, _TRAILER):
                break
        else:
            position += 2 if introducer == _EXTENSION else _IMAGE_HEADER_BYTES + _palette_bytes(encoded[position + 9])
            while position < len(encoded) and encoded[position]:  # Each part starts with its length.
                position += encoded[position] + 1
        position += 1
    return position


def _palette_bytes(flags: int) -> int:
    """Return the size of the palette that a header's flags announce, or 0 if there is none."""
    has_palette = flags & 0x80
    colours = 2 ** ((flags & 7) + 1)
    return 3 * colours if has_palette else 0
