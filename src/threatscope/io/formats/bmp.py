"""BMP, through Pillow."""

from threatscope.io.formats import pillow
from threatscope.io.formats.truncation import check_rows
from threatscope.io.picture import Picture, Samples


def open_picture(encoded: bytes) -> Picture:
    header = pillow.opened(encoded, "BMP")
    width, height = header.size
    decoder, _, offset, arguments = header.tile[0]
    assert isinstance(arguments, tuple)
    row_order = arguments[-1]  # Most files have the bottom row first, which is -1.
    data_bytes = arguments[1] * height if decoder == "raw" else int.from_bytes(encoded[34:38], "little")

    def read() -> Samples:
        image = pillow.opened(encoded, "BMP")
        check_rows(pillow.array_of(image, image.mode)[::row_order])
        return pillow.samples_of(image)

    return Picture(width, height, width * height * pillow.BYTES_PER_PIXEL, read, offset + data_bytes)
