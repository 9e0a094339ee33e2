"""Reads BMP, through Pillow."""

from PIL import ImageFile

from threatscope.io.formats import pillow
from threatscope.io.formats.truncation import check_no_zero_tail
from threatscope.io.limits import unsupported_error
from threatscope.io.picture import Picture, Samples

_FILE_HEADER_BYTES = 14


def open_picture(encoded: bytes) -> Picture:
    """Read the header of the BMP at the start of `encoded`. No pixel is decoded yet."""
    header = _open_header(encoded)
    width, height = header.size
    decoder, _, offset, arguments = header.tile[0]
    assert isinstance(arguments, tuple)
    row_order = arguments[-1]  # Most files have the bottom row first, which is -1.
    row_bytes = arguments[1]
    stated_data_bytes = int.from_bytes(encoded[34:38], "little")  # Only a compressed file must state it.
    data_bytes = row_bytes * height if decoder == "raw" else stated_data_bytes

    def read() -> Samples:
        image = pillow.open_header(encoded, "BMP")
        check_no_zero_tail(pillow.to_array(image, image.mode)[::row_order])
        return pillow.read_samples(image)

    return Picture(width, height, width * height * pillow.BYTES_PER_PIXEL, read, offset + data_bytes)


def _open_header(encoded: bytes) -> ImageFile.ImageFile:
    """Read the header. Pillow raises OSError both for one that is cut short and for a kind that it cannot decode."""
    try:
        return pillow.open_header(encoded, "BMP")
    except OSError:
        header_end = _FILE_HEADER_BYTES + int.from_bytes(encoded[14:18], "little")
        if len(encoded) < header_end:
            raise
        raise unsupported_error("BMP with unusual bit fields, depth or compression") from None
