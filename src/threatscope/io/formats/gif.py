"""GIF, through Pillow."""

from threatscope.io.formats import pillow
from threatscope.io.limits import damaged
from threatscope.io.picture import Picture, Samples

_EXTENSION, _IMAGE, _TRAILER = b"!", b",", b";"


def open_picture(encoded: bytes) -> Picture:
    image = pillow.opened(encoded, "GIF")
    end = _end_of_blocks(encoded)
    has_trailer = encoded[end : end + 1] == _TRAILER

    def read() -> Samples:
        if end > len(encoded) or (not has_trailer and encoded[end - 4 : end] == bytes(4)):
            raise damaged("its end is missing")
        single = pillow.opened(encoded[:end] + _TRAILER, "GIF")
        pillow.check_single_frame(single)
        return pillow.samples_of(single)

    return Picture(*image.size, image.width * image.height * pillow.BYTES_PER_PIXEL, read, end + has_trailer)


def _end_of_blocks(encoded: bytes) -> int:
    """The offset at which the trailer belongs."""
    position = 13 + _palette_bytes(encoded[10])
    while (introducer := encoded[position : position + 1]) in (_EXTENSION, _IMAGE, b"\0"):
        if introducer == b"\0":  # Some writers end a block twice.
            if encoded[position + 1 : position + 2] not in (_EXTENSION, _IMAGE, _TRAILER):
                break
        else:
            position += 2 if introducer == _EXTENSION else 11 + _palette_bytes(encoded[position + 9])
            while position < len(encoded) and encoded[position]:
                position += encoded[position] + 1
        position += 1
    return position


def _palette_bytes(flags: int) -> int:
    return 3 << (flags & 7) + 1 if flags & 0x80 else 0
