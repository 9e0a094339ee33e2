"""Turns plain values into a DICOS file, and fits any text into DICOM's types."""

import hashlib
import io
import re
from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

from threatscope.io.dicos.header import EXPLICIT

if TYPE_CHECKING:
    from pydicom import Dataset

VERSION = "V03"

# Values by DICOM keyword. The value of a sequence is a list of such mappings.
Elements = Mapping[str, Any]

# The tag and the type of each element that pydicom's dictionary lacks, or gives a type that the toolkit refuses.
_OWN_DICTIONARY = {
    "FileMetaDICOSVersion": (0x00020004, "CS"),
    "ImageScaleRepresentation": (0x40101075, "FD"),
    "ProcessingStartTime": (0x40101080, "DT"),
    "ProcessingEndTime": (0x40101081, "DT"),
    "ProcessingMilliseconds": (0x40101082, "FL"),
}
_IMPLEMENTATION_UID = "2.25.134879103571937482054126730681946520713"
_MOST_BYTES = {"SH": 16, "LO": 64, "ST": 1024, "LT": 10240}
_HASH_DIGITS = 8


def encode_file(elements: Elements) -> bytes:
    """Return a DICOS file in explicit little endian. Its text is UTF-8, and is made to fit by `fit_text`."""
    from pydicom import FileMetaDataset, dcmwrite

    dataset = _make_dataset({**elements, "SpecificCharacterSet": "ISO_IR 192", "DICOSVersion": VERSION})
    meta = {
        "FileMetaDICOSVersion": VERSION,
        "TransferSyntaxUID": EXPLICIT,
        "ImplementationClassUID": _IMPLEMENTATION_UID,
        "ImplementationVersionName": "THREATSCOPE",
    }
    dataset.file_meta = FileMetaDataset(_make_dataset(meta))
    file = io.BytesIO()
    dcmwrite(file, dataset, enforce_file_format=True)
    return file.getvalue()


def new_uid() -> str:
    """Return a UID that is made of a random UUID."""
    from pydicom.uid import generate_uid

    return str(generate_uid(prefix=None))


def format_datetime(moment: datetime) -> str:
    """Return a moment as DICOM's type DT, with its offset from UTC if it has one."""
    return moment.strftime("%Y%m%d%H%M%S.%f%z")


def fit_text(text: str, text_type: str) -> str:
    """Return `text` as one value of the DICOM type SH, LO, ST or LT.

    A control character becomes `%` and its code in hex. So does a backslash in SH and LO, where it would start a second
    value. Text that is too long is cut, and ends in `~` and a hash, so that different names stay different.
    """
    backslash = r"\\" if text_type in ("SH", "LO") else ""
    escaped = re.sub(rf"[\x00-\x1f\x7f-\x9f\ud800-\udfff{backslash}]", lambda match: f"%{ord(match[0]):02X}", text)
    encoded = escaped.encode()
    most_bytes = _MOST_BYTES[text_type]
    if len(encoded) <= most_bytes:
        return escaped
    start = encoded[: most_bytes - _HASH_DIGITS - 1].decode(errors="ignore")
    return f"{start}~{hashlib.sha256(encoded).hexdigest()[:_HASH_DIGITS]}"


def _make_dataset(elements: Elements) -> "Dataset":
    from pydicom import DataElement, Dataset, config
    from pydicom.datadict import dictionary_VR
    from pydicom.tag import Tag

    dataset = Dataset()
    for keyword, value in elements.items():
        tag, value_type = _OWN_DICTIONARY.get(keyword) or (Tag(keyword), dictionary_VR(keyword))
        if value_type == "SQ":
            value = [_make_dataset(item) for item in value]
        elif value_type in _MOST_BYTES:
            value = [fit_text(text, value_type) for text in ([value] if isinstance(value, str) else value)]
        # The toolkit's UIDs break DICOM's rules, and must still be repeated unchanged.
        dataset.add(DataElement(tag, value_type, value, validation_mode=config.IGNORE))
    return dataset
