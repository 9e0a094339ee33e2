"""Reads AVIF, through libavif."""

import struct
from collections.abc import Iterator

from threatscope.core.errors import ImageError
from threatscope.io.formats import pillow
from threatscope.io.formats.truncation import zero_tail_error
from threatscope.io.limits import SEVERAL_FRAMES
from threatscope.io.picture import Picture, Samples, array_bytes, split_alpha

_FILE_BOXES = (b"meta", b"mdat", b"moov", b"free", b"skip", b"uuid")


def open_picture(encoded: bytes) -> Picture:
    """Read the header of the AVIF image at the start of `encoded`. No pixel is decoded yet."""
    image = pillow.open_header(encoded, "AVIF")
    pillow.check_single_frame(image)
    end = 0
    bits = 8
    data = []
    for name, body, box_end in _boxes(memoryview(encoded)):
        if end and name not in _FILE_BOXES:
            break
        end = box_end
        if name == b"mdat":
            data.append(body)
        elif name == b"meta":
            meta = {child: content for child, content, _ in _boxes(body[4:])}
            _check_single_picture(meta)
            bits = _bit_depth(meta)
    exif = image.info.get("exif", b"")

    def read() -> Samples:
        # An AV1 stream ends with a set bit, and adapts too fast to give long runs of zeros. EXIF data has many.
        for body in data:
            coded = bytes(body).replace(exif.removeprefix(b"Exif\0\0"), b"") if exif else bytes(body)
            if coded.endswith(bytes(8)) or (not exif and bytes(256) in coded):
                raise zero_tail_error()
        if bits == 8:
            return pillow.read_samples(pillow.open_header(encoded, "AVIF"))
        import imagecodecs

        return split_alpha(imagecodecs.avif_decode(encoded), 2**bits - 1)

    # The decoder's planes, and its copy of the result, come on top of the array.
    peak_bytes = array_bytes(*image.size, 4, 1 if bits == 8 else 2) + 14 * image.width * image.height
    return Picture(*image.size, peak_bytes, read, end, pillow.read_orientation(image))


def _boxes(content: memoryview) -> Iterator[tuple[bytes, memoryview, int]]:
    """Yield the name, the body and the end offset of each box (the unit of an MP4-like file) in `content`."""
    position = 0
    while position + 8 <= len(content):
        size, name = struct.unpack_from(">I4s", content, position)
        start = position + 8
        if size == 1:  # A size of 64 bits follows.
            size = int.from_bytes(content[start : start + 8])
            start += 8
        position = max(start, position + size) if size else len(content)
        yield name, content[start:position], position


def _bit_depth(meta: dict[bytes, memoryview]) -> int:
    """Return the bit depth of the first coded picture, which is the colour. `meta` holds boxes by their names."""
    for name, properties, _ in _boxes(meta[b"iprp"]):
        if name != b"ipco":
            continue
        for kind, body, _ in _boxes(properties):
            if kind == b"av1C":
                return {0x40: 10, 0x60: 12}.get(body[2] & 0x60, 8)  # The flags high_bitdepth and twelve_bit.
    return 8


def _check_single_picture(meta: dict[bytes, memoryview]) -> None:
    """Refuse a collection: several pictures, none of which is the tile, alpha, thumbnail or gain map of another."""
    items = meta[b"iinf"]
    pictures = set()
    # In each of these boxes, the first byte is a version, which sets the width of its counts and ids.
    for _, entry, _ in _boxes(items[6 if items[0] == 0 else 8 :]):
        id_end = 6 if entry[0] == 2 else 8
        if bytes(entry[id_end + 2 : id_end + 6]) in (b"av01", b"grid"):
            pictures.add(int.from_bytes(entry[4:id_end]))
    references = meta.get(b"iref", memoryview(bytes(4)))
    id_bytes = 4 if references[0] else 2
    for kind, body, _ in _boxes(references[4:]):
        if kind in (b"auxl", b"thmb"):  # An alpha or a thumbnail refers to its picture.
            pictures.discard(int.from_bytes(body[:id_bytes]))
        elif kind == b"dimg":  # A derived picture refers to its tiles, or to its base and gain map.
            starts = range(id_bytes + 2, len(body), id_bytes)
            pictures -= {int.from_bytes(body[start : start + id_bytes]) for start in starts}
    if len(pictures) > 1:
        raise ImageError(SEVERAL_FRAMES)
