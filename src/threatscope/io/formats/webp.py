"""Reads WebP, through libwebp."""

import struct

from threatscope.io.formats import pillow
from threatscope.io.formats.truncation import zero_tail_error
from threatscope.io.picture import Picture, Samples, array_bytes, split_alpha

_SPARE_BYTES = 8  # An encoder's last flush leaves fewer unread bytes than this.
_FILLINGS = (bytes(2 * _SPARE_BYTES), b"\xff" * 2 * _SPARE_BYTES)


def open_picture(encoded: bytes) -> Picture:
    """Read the header of the WebP image at the start of `encoded`. No pixel is decoded yet."""
    image = pillow.open_header(encoded, "WEBP")
    pillow.check_single_frame(image)
    end = 8 + int.from_bytes(encoded[4:8], "little")

    def read() -> Samples:
        import imagecodecs

        _check_data_is_used(encoded, end)
        return split_alpha(imagecodecs.webp_decode(encoded))

    # The lossless decoder, which also serves for alpha, has a buffer of its own.
    peak_bytes = array_bytes(*image.size, len(image.mode)) + 5 * image.width * image.height
    return Picture(*image.size, peak_bytes, read, end, pillow.read_orientation(image))


def _check_data_is_used(encoded: bytes, end: int) -> None:
    """Raise `ImageError` if the picture's data was overwritten with a filling, as by an interrupted copy.

    WebP has no checksum, and a flat picture can be coded as zeros. But a sound picture needs all of its bytes, so one
    that still decodes without its last few is damaged.
    """
    import imagecodecs

    position = 12
    while position + 8 <= end:
        name, length = struct.unpack_from("<4sI", encoded, position)
        position += 8
        if name in (b"VP8 ", b"VP8L"):
            break
        position += length + length % 2
    else:
        return
    data = encoded[position : position + length]
    if not any(filling in data for filling in _FILLINGS):
        return
    shortened = data[: (length - _SPARE_BYTES) // 2 * 2]
    header = struct.pack("<4sI4s4sI", b"RIFF", len(shortened) + 12, b"WEBP", name, len(shortened))
    try:
        imagecodecs.webp_decode(header + shortened)
    except imagecodecs.WebpError:
        return
    raise zero_tail_error()
