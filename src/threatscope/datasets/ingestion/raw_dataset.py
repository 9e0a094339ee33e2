"""Reads the labels of a raw folder, before any pixel is read.

The folder may have grown by several deliveries, each in its own format. They are read as one dataset with one list of
classes.
"""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from threatscope.config.datasets import Ingest
from threatscope.config.names import attribute_name, fold
from threatscope.core.errors import ThreatscopeError, format_list
from threatscope.datasets.dataset import Finding
from threatscope.datasets.formats.file_tree import FileTree, list_files
from threatscope.datasets.formats.labels import MAX_RELATIVE_COORDINATE, ImageLabels, Labels, MissingImage
from threatscope.datasets.formats.readers import read_labels
from threatscope.datasets.ingestion import dicos_headers
from threatscope.datasets.ingestion.clean_images import apply_doubts, assume_clean, set_aside_unlabelled
from threatscope.io.review_tags import remove_tag

# The first delivery lies in the dataset's folder itself, and each later one in a folder such as `added-002`.
_DELIVERY_FOLDER = re.compile(r"added-\d{3,}(?=/)")


def delivery_folder(name: str) -> str:
    """Return the folder of the delivery that a file belongs to, such as `added-002`, or "" for the first delivery."""
    match = _DELIVERY_FOLDER.match(name)
    return match[0] if match else ""


def delivery_number(name: str) -> int:
    """Return the number of the delivery that a file belongs to. The first is 1."""
    return int(delivery_folder(name).rpartition("-")[2] or 1)


@dataclass
class RawDataset:
    """The labels of all deliveries in a raw folder. File names are relative to `root`, with forward slashes."""

    root: Path
    shown_as: str  # The folder, as messages name it.
    entries: dict[str, ImageLabels] = field(default_factory=dict)  # By the image's name.
    classes: list[str] = field(default_factory=list)
    slices: list[str] = field(default_factory=list)  # The attributes that the formats themselves make slices of.
    formats: list[str] = field(default_factory=list)  # One for each delivery.
    findings: list[Finding] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    missing_images: list[MissingImage] = field(default_factory=list)
    header_ties: dicos_headers.Ties = field(default_factory=dict)  # Only those that the settings do not name.

    def show(self, name: str) -> str:
        """Return a file's path as messages name it."""
        return f"{self.shown_as.rstrip('/')}/{name}"

    @cached_property
    def has_pixel_boxes(self) -> bool:
        """Whether any box is plainly in pixels, and not in shares of its image."""
        boxes = (box for entry in self.entries.values() for box in entry.boxes)
        return any(not box.relative and max(box.xyxy) > MAX_RELATIVE_COORDINATE for box in boxes)


def read_folder(root: Path, settings: Ingest, shown_as: str, whole: bool = True) -> RawDataset:
    """Read the labels of every delivery in `root`, and set aside the images that cannot be taken as clean.

    Boxes come back under their final class names, and `classes` in the order that the data gives. If the folder is
    not the `whole` dataset, `settings.rename` may name classes that it lacks.
    """
    if not root.is_dir():
        raise ThreatscopeError(f"{shown_as} does not exist. Run `dvc pull`, or `threatscope add`.")
    raw = RawDataset(root, shown_as, files=list_files(root))
    files_by_delivery: dict[str, list[str]] = {}
    for name in _without_reports(raw):
        folder = delivery_folder(name)
        files_by_delivery.setdefault(folder, []).append(name.removeprefix(_prefix(folder)))
    labels_by_delivery = {}
    for folder in sorted(files_by_delivery or [""], key=lambda folder: (len(folder), folder)):
        tree = FileTree(root / folder, files_by_delivery.get(folder, []), raw.show(folder).rstrip("/"))
        labels_by_delivery[folder] = _add_delivery(raw, tree, folder, settings)
    if settings.pattern:
        add_attributes_from_names(raw.entries, settings.pattern)
    _add_dicos_headers(raw, settings)
    _normalise_classes(raw, settings, whole)
    # This needs the classes' final names, which tell threats from context.
    for folder, labels in labels_by_delivery.items():
        _set_aside_doubtful_images(raw, labels, folder, settings)
    raw.findings = list(dict.fromkeys(raw.findings))
    return raw


def _without_reports(raw: RawDataset) -> list[str]:
    """Return the files without the DICOS reports, which a scanner may write beside its images. Each gets a finding."""
    reports = dicos_headers.find_reports(raw.root, raw.files)
    message = "it is a Threat Detection Report, and is read neither as an image nor as labels."
    raw.findings += [Finding("dicos-report", "info", raw.show(name), message) for name in reports]
    return sorted(set(raw.files).difference(reports)) if reports else raw.files


def _add_dicos_headers(raw: RawDataset, settings: Ingest) -> None:
    """Give DICOS images their columns, and the unit and the group that `settings` does not name."""
    identities = dicos_headers.read_identities(raw.root, raw.entries)
    if not identities:
        return
    dicos_headers.add_attributes(raw.entries, identities)
    if any(dicos_headers.SCANNER in raw.entries[name].attributes for name in identities):
        raw.slices.append(dicos_headers.SCANNER)
    ties, findings = dicos_headers.trusted_ties(identities, raw.shown_as)
    for column, own_column in (("group", settings.group), ("unit", settings.unit)):
        if not own_column:
            raw.header_ties[column] = ties[column]
            raw.findings += findings[column]


def _prefix(folder: str) -> str:
    """Return what goes before a name inside a delivery to make it a name inside the dataset."""
    return f"{folder}/" if folder else ""


def _in_dataset(finding: Finding, folder: str) -> Finding:
    """Return a delivery's finding with its image named as the whole dataset names it."""
    return finding._replace(image=_prefix(folder) + finding.image) if finding.image else finding


def _add_delivery(raw: RawDataset, tree: FileTree, folder: str, settings: Ingest) -> Labels:
    """Read one delivery into `raw`. Returns its labels, which share their entries with `raw`."""
    delivery_settings = settings.batch(folder)
    format_name, labels = read_labels(tree, delivery_settings, settings.context)
    raw.formats.append(format_name)
    raw.classes += labels.classes
    raw.slices += labels.slices
    raw.missing_images += labels.missing_images
    if delivery_settings.unlabelled == "clean":
        raw.findings += assume_clean(labels.entries, tree.shown_as)
    for image, entry in labels.entries.items():
        entry.boxes = [box._replace(file=tree.show(box.file)) for box in entry.boxes]
        raw.entries[_prefix(folder) + image] = entry
    assumes_clean = any(entry.assumed for entry in labels.entries.values())
    for finding in labels.findings:
        if assumes_clean and finding.rule == "missing-image":
            message = f"{finding.message} They may belong to an image that is taken as clean."
            finding = finding._replace(severity="error", message=message)
        raw.findings.append(_in_dataset(finding, folder))
    return labels


def add_attributes_from_names(entries: dict[str, ImageLabels], pattern: str) -> None:
    """Give each image an attribute for each named group of `pattern` that its file's name matches."""
    compiled = re.compile(pattern)
    is_for_whole_path = "/" in pattern.replace("[^/]", "")
    for name, entry in entries.items():
        subject = name if is_for_whole_path else name.rpartition("/")[2]
        if match := compiled.search(remove_tag(subject)):
            entry.add_attributes((attribute_name(key), value) for key, value in match.groupdict().items())


def _set_aside_doubtful_images(raw: RawDataset, labels: Labels, folder: str, settings: Ingest) -> None:
    """Set aside a delivery's images that are unlabelled, or that have no threat's box but may hold a threat."""
    for finding in apply_doubts(labels.entries, labels.doubts, set(map(fold, settings.context))):
        raw.findings.append(_in_dataset(finding, folder))
    entries = labels.entries.values()
    has_stray_labels = any(finding.rule == "missing-image" for finding in labels.findings)
    has_labels = any(entry.labelled for entry in entries)
    # With splits, a list of classes or a file of annotations, a folder with no labels at all has lost them.
    is_bare_folder = labels.tree.files == labels.tree.images and not any(entry.split for entry in entries)
    may_be_clean = (has_labels or is_bare_folder) and not has_stray_labels
    setting = f"ingest.batches.{folder}.unlabelled" if folder else "ingest.unlabelled"
    for image, message in set_aside_unlabelled(labels.entries, setting if may_be_clean else None).items():
        name = _prefix(folder) + image
        raw.findings.append(Finding("unlabelled", "warning", raw.show(name), message, name))


def _normalise_classes(raw: RawDataset, settings: Ingest, whole: bool) -> None:
    """Apply `settings.rename`, and merge class names that differ only in case or spaces.

    Among the spellings of one class, that of params.yaml wins, then the first declared, and then the commonest.
    """
    box_counts = Counter(box.name for entry in raw.entries.values() for box in entry.boxes)
    names = [*raw.classes, *sorted(box_counts, key=lambda name: (fold(name), -box_counts[name], name))]
    renamable = {"*", *map(fold, names)}
    unknown = [old for old in settings.rename if fold(old) not in renamable]
    if whole and unknown:
        raise ThreatscopeError(
            f"rename names {format_list(unknown)}, but {raw.shown_as} has {format_list(dict.fromkeys(names), 30)}."
        )
    renames = {fold(old): new for old, new in settings.rename.items()}
    context = set(map(fold, settings.context))
    spellings = {fold(name): name for name in settings.classes or []}
    final_names = {}
    for name in names:
        default = name if fold(name) in context else renames.get("*", name)  # `*` stands for every other threat.
        renamed = unicodedata.normalize("NFC", renames.get(fold(name), default).strip("\0").strip())
        final_names[name] = spellings.setdefault(fold(renamed), renamed)
        if final_names[name] != renamed and name in box_counts:
            message = f"{box_counts[name]} boxes of {name!r} are read as {final_names[name]!r}."
            raw.findings.append(Finding("class-spelling", "info", raw.shown_as, message))
    raw.classes = list(dict.fromkeys(final_names.values()))
    for entry in raw.entries.values():
        entry.boxes = [box._replace(name=final_names[box.name]) for box in entry.boxes]
