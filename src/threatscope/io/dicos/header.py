"""Reads the elements of a DICOS image's file, up to its pixels.

pydicom finds the elements, but their values are taken as they are stored. It would warn of every UID that the
reference toolkit writes, because those have leading zeros.
"""

import io
from dataclasses import dataclass
from typing import TYPE_CHECKING

from threatscope.core.errors import ImageError
from threatscope.io.dicos import storage_classes
from threatscope.io.limits import damage_error, unsupported_error

if TYPE_CHECKING:
    from pydicom import Dataset

# The transfer syntaxes, which say how a file is encoded.
IMPLICIT = "1.2.840.10008.1.2"
EXPLICIT = "1.2.840.10008.1.2.1"
EXPLICIT_EXTENDED = "1.2.840.10008.1.2.1.64"  # The toolkit's own. The length of the pixels takes 8 bytes.
LOSSLESS_JPEG = "1.2.840.10008.1.2.4.70"
RLE = "1.2.840.10008.1.2.5"

PIXEL_TAGS = range(0x7FE00008, 0x7FE00014)

# Deflate and big endian. In any other syntax, the elements before the pixels can be read.
_UNREADABLE_SYNTAXES = ("1.2.840.10008.1.2.1.99", "1.2.840.10008.1.2.2")
_MOST_READS = 100_000  # An element takes two or three, and the toolkit's files have under a hundred elements.


@dataclass(frozen=True)
class Header:
    """The elements before an image's pixels. Its methods name an element by its DICOM keyword."""

    elements: "Dataset"
    storage_class: str
    transfer_syntax: str
    pixels_start: int  # The offset in the file of the element that holds the pixels.

    def raw(self, keyword: str) -> bytes:
        """Return an element's value as it is stored. A missing element has an empty value."""
        return _raw_value(self.elements, keyword)

    def text(self, keyword: str) -> str:
        """Return an element's text without its padding, or "" if it is missing."""
        from pydicom.charset import python_encoding

        character_set = self.raw("SpecificCharacterSet").decode("latin-1").strip("\0 ")
        encoding = python_encoding.get(character_set, "latin-1") if character_set else "utf-8"
        try:
            return self.raw(keyword).decode(encoding).strip("\0 ")
        except UnicodeDecodeError:
            return self.raw(keyword).decode("latin-1").strip("\0 ")

    def unsigned(self, keyword: str) -> int:
        """Return a required element's 16-bit number. Raises `ImageError` if it is missing."""
        value = self.raw(keyword)
        if len(value) != 2:
            raise damage_error(f"its header has no {keyword}")
        return int.from_bytes(value, "little")


class _LimitedFile(io.BytesIO):
    """Stops pydicom in a file of countless elements, such as one of zeros, which would take it minutes."""

    reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self.reads += 1
        if self.reads > _MOST_READS:
            raise damage_error("its DICOS header does not end")
        return super().read(size)


def read_header(content: bytes) -> Header:
    """Return the header of a DICOS image of any kind. Raises `ImageError` for any other file, or if it is cut short.

    Call it inside `translate_errors`, because pydicom raises many kinds of error on a damaged file.
    """
    storage_class = storage_classes.read_storage_class(content)
    if not storage_class:
        raise damage_error("it has no DICOS header")
    if not storage_class.startswith(storage_classes.DICOS_ROOT) or storage_class == storage_classes.REPORT:
        raise wrong_class_error(storage_class)

    from pydicom.filereader import read_dataset

    file = _LimitedFile(content)
    file.seek(storage_classes.META_START)
    meta = read_dataset(file, False, True, stop_when=lambda tag, *_: tag >> 16 != 2)
    syntax = _raw_value(meta, "TransferSyntaxUID").decode("latin-1").strip("\0 ")
    if syntax in _UNREADABLE_SYNTAXES:
        raise unsupported_syntax_error(syntax)
    elements = read_dataset(file, syntax == IMPLICIT, True, stop_when=lambda tag, *_: tag in PIXEL_TAGS)
    if read_tag(content, file.tell()) not in PIXEL_TAGS:
        raise damage_error("it ends before its pixels")
    if 0 in elements:  # Zeros read as elements of the tag (0000,0000).
        raise damage_error("a part of its header is zeros")
    header = Header(elements, storage_class, syntax, file.tell())
    if header.text("SOPClassUID") != storage_class:
        raise damage_error("its header names two different classes")
    return header


def read_tag(content: bytes, position: int) -> int:
    """Return the tag at `position`, with its group in the upper 16 bits. Beyond the file's end, it is 0."""
    group = int.from_bytes(content[position : position + 2], "little")
    return group << 16 | int.from_bytes(content[position + 2 : position + 4], "little")


def wrong_class_error(storage_class: str) -> ImageError:
    """Return the error for a DICOM file that is no 2-D X-ray image of DICOS."""
    description = storage_classes.describe_storage_class(storage_class)
    return ImageError(f"the file is {description}; only the 2-D X-ray (DX) images of DICOS can be read")


def unsupported_syntax_error(syntax: str) -> ImageError:
    """Return the error for a transfer syntax that cannot be decoded."""
    return unsupported_error(f"DICOS in the transfer syntax {syntax!r}")


def _raw_value(elements: "Dataset", keyword: str) -> bytes:
    element = elements.get_item(keyword, keep_deferred=True)
    value = None if element is None else element.value
    return value if isinstance(value, bytes) else b""
