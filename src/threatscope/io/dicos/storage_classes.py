"""Tells what a DICOM file holds from its first bytes, without pydicom.

The class UID decides. The modality cannot, because its spelling differs between the versions of DICOS.
"""

import re

DICOS_ROOT = "1.2.840.10008.5.1.4.1.1.501."
X_RAY_FOR_PRESENTATION = f"{DICOS_ROOT}2.1"
X_RAY_FOR_PROCESSING = f"{DICOS_ROOT}2.2"
REPORT = f"{DICOS_ROOT}3"
# The last three have pixels of uint32, uint64 and float32.
X_RAY_CLASSES = (X_RAY_FOR_PRESENTATION, X_RAY_FOR_PROCESSING, *(f"{X_RAY_FOR_PROCESSING}.{end}" for end in "123"))

DICOS_SUFFIXES = (".dcs", ".dicos", ".dcm")
SIGNATURE = rb".{128}DICM"  # A preamble of any content, and the magic word.
META_START = 132  # The offset of the file meta elements.

_DESCRIPTIONS = {
    "1": "a DICOS CT scan",
    "3": "a DICOS Threat Detection Report",
    "4": "a DICOS body scan",
    "5": "a DICOS body scan",
    "6": "a DICOS quadrupole resonance scan",
}
# The class is the element (0002,0002), after at most the group's length and its version.
_CLASS = re.compile(rb".{128}DICM.{0,26}?\x02\x00\x02\x00UI(.)\x00", re.DOTALL)


def read_storage_class(content: bytes) -> str:
    """Return the class UID of the DICOM file that `content` begins, or "" if there is none."""
    match = _CLASS.match(content)
    if not match or len(content) < match.end() + ord(match[1]):
        return ""
    return content[match.end() : match.end() + ord(match[1])].rstrip(b"\0 ").decode("ascii", "replace")


def is_report(content: bytes) -> bool:
    """Return whether `content` begins a Threat Detection Report."""
    return read_storage_class(content) == REPORT


def describe_storage_class(uid: str) -> str:
    """Return what a file of this class is, such as `a DICOS CT scan`."""
    if not uid.startswith(DICOS_ROOT):
        return f"medical or other DICOM of the class {uid!r}"
    return _DESCRIPTIONS.get(uid.removeprefix(DICOS_ROOT).partition(".")[0], f"DICOS of the class {uid!r}")
