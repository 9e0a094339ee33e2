"""Reads which bag, scan and scanner a DICOS image belongs to."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from threatscope.io.dicos.header import read_header
from threatscope.io.dicos.storage_classes import DICOS_ROOT, X_RAY_FOR_PROCESSING, read_storage_class
from threatscope.io.limits import translate_errors

# What is written where nothing is known. The reference toolkit's default is `unknown`.
_PLACEHOLDERS = {"", "-", "?", "anonymous", "n/a", "na", "no read", "none", "noread", "null", "unknown"}
_SCANNER_ELEMENTS = ("Manufacturer", "ManufacturerModelName", "DeviceSerialNumber", "StationName")
_DETAILS = (
    *("IssuerOfPatientID", "TypeOfPatientID", "OOIType", "ScanType", "StudyID", "StudyDate", "StudyTime"),
    *("FrameOfReferenceUID", "SoftwareVersions", "InstitutionName", "InstitutionAddress"),
    *("DateOfLastCalibration", "TimeOfLastCalibration", *_SCANNER_ELEMENTS),
)


@dataclass(frozen=True)
class Identity:
    """What a DICOS image says of its origin. Any of it may be empty."""

    bag: str  # PatientID. It may be a placeholder or be reused, so see `known_bag`, and trust it only with `scan`.
    scan: str  # StudyInstanceUID, which the views of one pass through the scanner share.
    instance: str  # SOPInstanceUID, which is the image's own.
    scanner: str  # Its maker, model, serial number and station, as far as they are known.
    storage_class: str = X_RAY_FOR_PROCESSING  # SOPClassUID.
    details: Mapping[str, str] = field(default_factory=dict, hash=False)  # What a report repeats, by DICOM keyword.

    @property
    def known_bag(self) -> str:
        """The bag's id, or "" if it is only a placeholder such as `unknown` or `0000`."""
        return "" if _is_placeholder(self.bag) else self.bag


def is_dicos(content: bytes) -> bool:
    """Return whether `content` begins a DICOS file of any class, a report included. Medical DICOM is not DICOS."""
    return read_storage_class(content).startswith(DICOS_ROOT)


def read_identity(content: bytes) -> Identity:
    """Return the identity in a DICOS image's header. No pixel is decoded.

    An image that `decode` refuses, such as a CT scan or one whose pixels are cut short, still has an identity. Raises
    `ImageError` if the header is damaged, or if the file is a report or is not DICOS.
    """
    with translate_errors():
        header = read_header(content)
        details = {keyword: header.text(keyword) for keyword in _DETAILS}
        return Identity(
            bag=header.text("PatientID"),
            scan=header.text("StudyInstanceUID"),
            instance=header.text("SOPInstanceUID"),
            scanner=" ".join(details[name] for name in _SCANNER_ELEMENTS if not _is_placeholder(details[name])),
            storage_class=header.storage_class,
            details=details,
        )


def _is_placeholder(text: str) -> bool:
    return text.casefold() in _PLACEHOLDERS or not text.strip("0")
