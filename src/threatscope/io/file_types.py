"""Tells images and videos from other files by their first bytes, whatever they are called."""

import re
from typing import Literal

from threatscope.io.dicos import storage_classes
from threatscope.io.formats.signatures import SIGNATURES

Kind = Literal["image", "video", "other"]

HEAD_BYTES = 1024  # How much of a file is needed to tell its kind.

# Formats that cannot be decoded are known too, so that such a file is reported and not passed over.
_IMAGES = (
    *SIGNATURES.values(),
    rb"\xff\xd8\xff|\x89PNG",  # JPEG and PNG with a damaged beginning
    rb"P[1-6fF]\s*#|PF\s+\d+\s+\d|P7\nWIDTH",  # Netpbm with a long comment, colour PFM, and PAM
    rb".{4}ftyp(?:hei[cmsx]|hev[cmsx]|mif[12]|msf1|crx )",  # HEIF, and Canon's raw files
    rb"\x00{3}\x0c(?:jP  |JXL )\r\n|\xff\x4f\xff\x51|\xff\x0a",  # JPEG 2000 and JPEG XL, boxed and bare
    storage_classes.SIGNATURE,  # DICOS, and any other DICOM
    rb"8BPS\x00[\x01\x02]",  # Photoshop
    rb"\x76\x2f\x31\x01",  # OpenEXR
    rb"#\?(?:RADIANCE|RGBE)",
    rb"SIMPLE  = ",  # FITS
    rb"qoif\x00",
    # TGA has no signature: its kind, its palette, its origin and size, and its depth.
    rb".(?:\x00[\x02\x03\x0a\x0b]\x00{4}.|\x01[\x01\x09].{4}[\x0f\x10\x18\x20]).{8}[\x01\x08\x0f\x10\x18\x20]",
    rb"\x0a[\x00\x02-\x05][\x00\x01][\x01\x02\x04\x08]",  # PCX
    rb"\x01\xda[\x00\x01][\x01\x02]\x00[\x01-\x03]",  # SGI
    rb"DDS \x7c\x00{3}|\x59\xa6\x6a\x95|/\* XPM \*/",  # DDS, Sun raster and XPM
    rb"\x00\x00\x01\x00[\x01-\x20]\x00.{3}\x00[\x00\x01]\x00|icns\x00",  # Icons
    rb"II(?:RO|RS|U\x00|\xbc\x01)|FUJIFILMCCD",  # Other cameras' raw files, and JPEG XR
)
_VIDEOS = (
    rb".{4}ftyp(?!M4[ABP] )",  # MP4, QuickTime and 3GP, unless they are marked as sound
    rb"\x00.{3}(?:moov|wide|free|skip|styp|moof)|.{4}mdat",  # Old QuickTime, and fragments of MP4
    rb"\x1a\x45\xdf\xa3",  # Matroska and WebM
    rb"RIFF.{4}AVI ",
    rb"\x00{2,3}\x01[\xba\xb3\xb0\x67\x27\x09\x40\x46]",  # MPEG-PS, and bare MPEG, H.264 and H.265
    rb"(?=.*\xff)(?:(?:G.{187}){3}|(?:.{4}G.{187}){3})",  # MPEG-TS and M2TS. Text has no padding bytes.
    rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",  # ASF and WMV
    rb"FLV\x01",
    rb"OggS.{24,400}\x80theora",
    rb"YUV4MPEG2 |DKIF\x00|\.RMF\x00|DHAV",  # Y4M, IVF, RealMedia, and surveillance recorders' DAV
    rb"\x06\x0e\x2b\x34\x02\x05",  # MXF
)
_APPLE_DOUBLE = rb"\x00\x05\x16\x07"  # The metadata that macOS keeps in `._NAME`, beside the file NAME.

_PATTERNS: dict[Kind, re.Pattern[bytes]] = {
    "image": re.compile(b"|".join(_IMAGES), re.DOTALL),
    "video": re.compile(b"|".join(_VIDEOS), re.DOTALL),
    "other": re.compile(_APPLE_DOUBLE),
}


def sniff(content: bytes) -> Kind | None:
    """Return the kind of file that `content` begins, or None if the content is unknown and the name must decide."""
    head = content[:HEAD_BYTES]
    if storage_classes.is_report(head):
        return "other"
    return next((kind for kind, pattern in _PATTERNS.items() if pattern.match(head)), None)
