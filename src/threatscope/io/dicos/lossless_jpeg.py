"""Decodes the lossless JPEG in a DICOS file (ITU-T T.81, Annex H, with the first predictor).

libjpeg-turbo makes up the rest of a picture whose data is cut short, and imagecodecs does not pass its warning on. So
we work out how long the data of the decoded picture would be, and refuse it unless the file's is just as long.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from threatscope.io.formats.jpeg import read_segments
from threatscope.io.limits import damage_error, unsupported_error
from threatscope.io.picture import strips

# The markers of JPEG's segments.
_LOSSLESS_FRAME = 0xC3
_HUFFMAN_TABLES = 0xC4
_END_OF_IMAGE = 0xD9
_START_OF_SCAN = 0xDA
_RESTART_INTERVAL = 0xDD
_METADATA = (*range(0xE0, 0xF0), 0xFE)
_FIRST_PREDICTOR = b"\x01\x00\x00"  # The end of a scan's header: the predictor, a zero, and no point transform.
_MOST_SEGMENTS = 256
# A difference is coded as its category, which is the bit length of its magnitude, and then as that many bits.
_CATEGORIES = 17
_EXTRA_BITS = np.arange(_CATEGORIES) % 16  # The last category has only one value, -32768.


def decode_lossless_jpeg(encoded: bytes, shape: tuple[int, int, int], most_bits: int) -> NDArray[Any]:
    """Return the unsigned values (H, W, C), which must have this `shape`. Raises `ImageError` if data is lost."""
    import imagecodecs

    frame, tables, scan, data_bytes = _read_structure(encoded)
    height, width, channels = shape
    precision = frame[0]
    if frame[1:6] != height.to_bytes(2) + width.to_bytes(2) + bytes([channels]) or precision > most_bits:
        raise damage_error("its JPEG data has another size or depth than its header states")
    if scan[0] != channels or scan[-3:] != _FIRST_PREDICTOR or set(frame[7::3]) != {0x11}:
        raise unsupported_error("lossless JPEG with several scans, subsampling or another predictor")
    colours = "RGB" if channels == 3 else "GRAYSCALE"
    values = imagecodecs.jpeg8_decode(encoded, colorspace=colours, outcolorspace=colours).reshape(shape)

    code_lengths = _read_code_lengths(tables)
    data_bits = 0
    for channel, selector in enumerate(scan[2:-3:2]):
        counts = _count_categories(values[..., channel], precision)
        data_bits += int(counts @ (code_lengths[selector >> 4] + _EXTRA_BITS))
    if (data_bits + 7) // 8 != data_bytes:
        raise damage_error("a part of its JPEG data is missing or has changed")
    return values


def _read_structure(encoded: bytes) -> tuple[bytes, bytes, bytes, int]:
    """Return the frame's header, the Huffman tables, the scan's header, and the length of the scan's coded data."""
    bodies = {_LOSSLESS_FRAME: b"", _HUFFMAN_TABLES: b"", _START_OF_SCAN: b""}
    data_start = 0
    for count, (marker, body, end) in enumerate(read_segments(encoded)):
        if marker == _END_OF_IMAGE and all(bodies.values()):
            if encoded[end:].strip(b"\0\xff"):
                raise damage_error("more data follows the end of its JPEG data")
            data = encoded[data_start : end - 2].rstrip(b"\xff")  # 0xFF may pad a marker.
            data_bytes = len(data) - data.count(b"\xff\x00")  # A zero is stuffed after each 0xFF.
            return bodies[_LOSSLESS_FRAME], bodies[_HUFFMAN_TABLES], bodies[_START_OF_SCAN], data_bytes
        if data_start or count > _MOST_SEGMENTS:
            break
        if marker in bodies:
            bodies[marker] += body
        elif marker == _RESTART_INTERVAL and any(body):
            raise unsupported_error("lossless JPEG with restart markers")
        elif marker not in (_RESTART_INTERVAL, *_METADATA):
            break
        if marker == _START_OF_SCAN:
            data_start = end
    raise damage_error("its pixels are not one whole scan of lossless JPEG")


def _read_code_lengths(tables: bytes) -> dict[int, NDArray[np.int64]]:
    """Return, for each Huffman table's id, the length in bits of each category's code."""
    code_lengths = {}
    position = 0
    while position < len(tables):
        table_id = tables[position]
        lengths = np.repeat(np.arange(1, 17), list(tables[position + 1 : position + 17]))
        categories = list(tables[position + 17 : position + 17 + len(lengths)])
        code_lengths[table_id] = np.zeros(_CATEGORIES, np.int64)
        code_lengths[table_id][categories] = lengths
        position += 17 + len(lengths)
    return code_lengths


def _count_categories(values: NDArray[Any], precision: int) -> NDArray[np.int64]:
    """Return how many pixels of one channel (H, W) differ from their prediction by an amount of each category.

    A pixel is predicted by its left neighbour, a row's first by the one above, and the very first by middle grey.
    """
    first_column = values[:, 0].astype(np.uint16)
    counts = _count_differences(np.diff(first_column, prepend=np.uint16(1 << (precision - 1))))
    for rows, _ in strips(values):  # A row of at most 65,535 pixels is never split.
        counts += _count_differences(np.diff(values[rows].astype(np.uint16)))
    return counts


def _count_differences(differences: NDArray[Any]) -> NDArray[np.int64]:
    """Count the uint16 differences, which are modulo 65,536, by their category."""
    _, bit_lengths = np.frexp(differences.view(np.int16).astype(np.float32))
    return np.bincount(bit_lengths.ravel(), minlength=_CATEGORIES)
