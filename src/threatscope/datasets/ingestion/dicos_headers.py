"""Takes each DICOS image's unit, group and scanner from its header.

The unit is one pass of a bag through the scanner, and needs both the bag's id and the scan's to agree. An id alone may
be a tray's, or be the same in every file. A unit of several bags would flatter a model, since any alarm in it counts.

The group is the bag's id alone, so that a bag which was scanned twice is in one split. If an id was reused, some
strangers share a split, which leaks nothing.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from threatscope.config.names import fold
from threatscope.core.errors import ImageError
from threatscope.core.parallel import map_in_threads
from threatscope.datasets.dataset import Finding
from threatscope.datasets.formats.labels import ImageLabels
from threatscope.io.dicos.identity import Identity, read_identity
from threatscope.io.dicos.storage_classes import DICOS_SUFFIXES, is_report
from threatscope.io.file_names import suffix
from threatscope.io.limits import read_image_file

SCANNER = "scanner"
MOST_VIEWS = 32  # More images with the same ids are not one scan, even with a file for each energy of each view.
_USUAL_HEADER_BYTES = 16 << 10

# For each of the columns `unit` and `group`, the value of each image that has one.
Ties = dict[str, dict[str, str]]


def find_reports(root: Path, names: Iterable[str]) -> list[str]:
    """Return the files that are Threat Detection Reports. They have the suffixes of images, but hold no picture."""
    return [name for name in names if suffix(name) in DICOS_SUFFIXES and is_report(_read_start(root / name))]


def read_identities(root: Path, names: Iterable[str]) -> dict[str, Identity]:
    """Return the identity of each image that has a suffix of DICOS. A damaged one is left for the decoder to name."""

    def read(name: str) -> Identity | None:
        with suppress(ImageError):
            return read_identity(_read_start(root / name))
        with suppress(ImageError):  # The header may be longer than usual.
            return read_identity(read_image_file(root / name))
        return None

    candidates = [name for name in names if suffix(name) in DICOS_SUFFIXES]
    if not candidates:
        return {}
    identities = zip(candidates, map_in_threads(read, candidates, "Reading DICOS headers"), strict=True)
    return {name: identity for name, identity in identities if identity}


def _read_start(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(_USUAL_HEADER_BYTES)
    except OSError:  # It counts as an image, and becomes a finding when that is read.
        return b""


def add_attributes(entries: Mapping[str, ImageLabels], identities: Mapping[str, Identity]) -> None:
    """Give the images the columns `bag`, `scan` and `scanner`, unless their labels have a column of that name."""
    own_columns = {column for name in identities for column in entries[name].attributes}
    for name, identity in identities.items():
        values = {"bag": identity.known_bag, "scan": identity.scan, SCANNER: identity.scanner}
        entries[name].add_attributes((column, value) for column, value in values.items() if column not in own_columns)


def stated_ties(identities: Mapping[str, Identity]) -> Ties:
    """Return each image's unit and group, if its header is believed. An image with no bag has its scan as its group."""
    units = {name: "/".join(filter(None, (each.known_bag, each.scan))) for name, each in identities.items()}
    groups = {name: identity.known_bag or identity.scan for name, identity in identities.items()}
    return {
        "unit": {name: fold(unit) for name, unit in units.items() if unit},
        "group": {name: fold(group) for name, group in groups.items() if group},
    }


def trusted_ties(identities: Mapping[str, Identity], shown_as: str) -> tuple[Ties, dict[str, list[Finding]]]:
    """Return the ties without the ids that are too common to name a bag, and for each column the warnings about it."""
    ties = stated_ties(identities)
    units, groups = ties["unit"], ties["group"]
    problems: dict[str, list[str]] = {"unit": [], "group": []}

    image_counts = Counter(units.values())
    crowded = {unit: count for unit, count in image_counts.items() if count > MOST_VIEWS}
    for unit, count in crowded.items():
        problems["unit"].append(f"{count:,} DICOS images have the ids {unit!r}, which is too many for one scan")
    for name in [name for name, unit in units.items() if unit in crowded]:
        del units[name]

    # An image that is in no unit counts as a scan of its own.
    scan_counts = Counter(group for group, _ in {(group, units.get(name, name)) for name, group in groups.items()})
    for constant, count in scan_counts.most_common(1):
        if count > max(1, scan_counts.total() / 2):
            problems["group"].append(f"{count:,} of {scan_counts.total():,} DICOS scans have the one id {constant!r}")
            ties["group"] = {
                name: units.get(name, "") if group == constant else group for name, group in groups.items()
            }

    if without_bag := sum(not identity.known_bag for identity in identities.values()):
        problems["group"].append(f"{without_bag:,} DICOS images have no bag's id (PatientID)")
    consequences = {
        "unit": "so each counts alone. Name the bag with --unit or ingest.unit.",
        "group": "so a bag that was scanned twice may be in two splits. Name the bag with --group or ingest.group.",
    }
    findings = {
        column: [Finding("dicos-ids", "warning", shown_as, f"{text}, {consequences[column]}") for text in texts]
        for column, texts in problems.items()
    }
    return ties, findings
