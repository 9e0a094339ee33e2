"""Chooses a format's reader by a file's first bytes. The file's name plays no part."""

import re

from threatscope.core.errors import ImageError
from threatscope.io.dicos import storage_classes
from threatscope.io.formats import avif, bmp, dicos, gif, jpeg, netpbm, png, tiff, webp
from threatscope.io.limits import NOT_AN_IMAGE, check_size, damage_error
from threatscope.io.picture import Picture

# The first bytes of each format. They are long enough to be searched for in a trailer, and rarely met there by chance.
SIGNATURES = {
    jpeg: rb"\xff\xd8\xff[\xc0-\xc4\xdb\xdd\xe0-\xef\xfe\xff]",
    png: rb"\x89PNG\r\n\x1a\n",
    tiff: rb"II[*+]\0|MM\0[*+]",
    bmp: rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    webp: rb"RIFF....WEBP",
    gif: rb"GIF8[79]a",
    avif: rb"\0\0\0.ftyp(?:....){0,8}?avi[fs]",
    netpbm: rb"P[1-6f](?:\s|#[^\r\n]{0,999}[\r\n])++\d+\s",
}
# DICOS comes first, because its preamble may look like another format. It is never a preview, so no trailer is
# searched for this signature.
_READERS = [
    (re.compile(signature, re.DOTALL), module.open_picture)
    for module, signature in {dicos: storage_classes.SIGNATURE, **SIGNATURES}.items()
]


def open_picture(encoded: bytes) -> Picture:
    """Read the header of the picture at the start of `encoded`, and refuse one that is too large."""
    if not encoded:
        raise ImageError("the file is empty")
    for signature, reader in _READERS:
        if signature.match(encoded):
            picture: Picture = reader(encoded)
            if min(picture.width, picture.height) < 1:
                raise damage_error("it has no pixels")
            check_size(picture.width, picture.height)
            return picture
    raise ImageError(NOT_AN_IMAGE)
