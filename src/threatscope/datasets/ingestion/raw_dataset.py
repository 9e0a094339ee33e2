"""Reads the labels of a raw folder, which may have grown by several deliveries, as one set with one list of classes."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from threatscope.config.datasets import Batch, Ingest
from threatscope.config.names import attribute_name, fold
from threatscope.core.errors import ThreatscopeError, format_list
from threatscope.datasets.dataset import Finding
from threatscope.datasets.formats.file_tree import FileTree, list_files
from threatscope.datasets.formats.labels import ImageLabels, Labels
from threatscope.datasets.formats.readers import read_labels
from threatscope.datasets.ingestion.clean_images import apply_doubts, assume_clean, set_aside_unlabelled
from threatscope.io.review_tags import remove_tag

# The first delivery lies in the dataset's folder itself, and each later one in a folder such as this.
BATCH = re.compile(r"added-\d{3,}(?=/)")


def delivery_folder(name: str) -> str:
    found = BATCH.match(name)
    return found[0] if found else ""


def delivery_number(name: str) -> int:
    return int(delivery_folder(name).rpartition("-")[2] or 1)


@dataclass
class RawDataset:
    root: Path
    shown_as: str
    entries: dict[str, ImageLabels] = field(default_factory=dict)
    classes: list[str] = field(default_factory=list)
    slices: list[str] = field(default_factory=list)
    formats: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    files: list[str] = field(default_factory=list)

    def show(self, name: str) -> str:
        return f"{self.shown_as.rstrip('/')}/{name}"

    @cached_property
    def has_pixel_boxes(self) -> bool:
        """Whether any box is plainly in pixels, and not in shares of its image."""
        return any(not box.relative and max(box.xyxy) > 1.5 for entry in self.entries.values() for box in entry.boxes)


def read_folder(root: Path, settings: Ingest, shown_as: str, whole: bool = True) -> RawDataset:
    """Boxes come back under their final class names, and `classes` in the order that the data gives.

    Unless the folder is the `whole` dataset, `rename` may name classes that it lacks.
    """
    if not root.is_dir():
        raise ThreatscopeError(f"{shown_as} does not exist. Run `dvc pull`, or `threatscope add`.")
    reading = RawDataset(root, shown_as, files=list_files(root))
    batches: dict[str, list[str]] = {}
    for name in reading.files:
        batch = delivery_folder(name)
        batches.setdefault(batch, []).append(name[len(batch) + 1 :] if batch else name)
    deliveries = {}
    for batch in sorted(batches or [""], key=lambda batch: (len(batch), batch)):
        tree = FileTree(root / batch, batches.get(batch, []), reading.show(batch).rstrip("/"))
        deliveries[batch] = _add_batch(
            reading, tree, f"{batch}/" if batch else "", settings.batch(batch), settings.context
        )
    if settings.pattern:
        pattern = re.compile(settings.pattern)
        for name, entry in reading.entries.items():
            # A pattern with a slash is meant for the whole path.
            subject = name if "/" in settings.pattern.replace("[^/]", "") else name.rpartition("/")[2]
            if found := pattern.search(remove_tag(subject)):
                entry.describe((attribute_name(key), value) for key, value in found.groupdict().items())
    _name_classes(reading, settings, whole)
    for batch, labels in deliveries.items():
        _judge_images_without_threats(reading, labels, batch, settings)
    reading.findings = list(dict.fromkeys(reading.findings))
    return reading


def _add_batch(reading: RawDataset, tree: FileTree, prefix: str, settings: Batch, context: list[str]) -> Labels:
    name, labels = read_labels(tree, settings, context)
    reading.formats.append(name)
    reading.classes += labels.classes
    reading.slices += labels.slices
    if settings.unlabelled == "clean":
        reading.findings += assume_clean(labels.entries, tree.shown_as)
    for image, entry in labels.entries.items():
        entry.boxes = [box._replace(file=tree.show(box.file)) for box in entry.boxes]
        reading.entries[prefix + image] = entry
    assuming = any(entry.assumed for entry in labels.entries.values())
    for found in labels.findings:
        if assuming and found.rule == "missing-image":
            found = found._replace(
                severity="error", message=f"{found.message} They may belong to an image that is taken as clean."
            )
        reading.findings.append(found._replace(image=found.image and prefix + found.image))
    return labels


def _judge_images_without_threats(reading: RawDataset, labels: Labels, batch: str, settings: Ingest) -> None:
    """This needs the classes' final names, which tell threats from context."""
    prefix = f"{batch}/" if batch else ""
    for found in apply_doubts(labels.entries, labels.doubts, set(map(fold, settings.context))):
        reading.findings.append(found._replace(image=found.image and prefix + found.image))
    has_stray_labels = any(found.rule == "missing-image" for found in labels.findings)
    has_labels = any(entry.labelled for entry in labels.entries.values())
    # With splits, a list of classes or a file of annotations, a folder with no labels at all has lost them.
    is_bare_folder = labels.tree.files == labels.tree.images and not any(
        entry.split for entry in labels.entries.values()
    )
    may_be_clean = (has_labels or is_bare_folder) and not has_stray_labels
    setting = f"ingest.batches.{batch}.unlabelled" if batch else "ingest.unlabelled"
    messages = set_aside_unlabelled(labels.entries, setting if may_be_clean else None)
    for name, message in messages.items():
        reading.findings.append(Finding("unlabelled", "warning", reading.show(prefix + name), message, prefix + name))


def _name_classes(reading: RawDataset, settings: Ingest, whole: bool) -> None:
    """Rename, and merge names that differ only in case or spaces. params.yaml's spelling wins, then the commonest."""
    used = Counter(box.name for entry in reading.entries.values() for box in entry.boxes)
    given = [*reading.classes, *sorted(used, key=lambda name: (fold(name), -used[name], name))]
    renames = {fold(old): new for old, new in settings.rename.items()}
    if whole and (unknown := [old for old in settings.rename if fold(old) not in {"*", *map(fold, given)}]):
        raise ThreatscopeError(
            f"rename names {format_list(unknown)}, but {reading.shown_as} has {format_list(dict.fromkeys(given), 30)}."
        )
    context = set(map(fold, settings.context))
    spellings = {fold(name): name for name in settings.classes or []}
    final = {}
    for name in given:
        rest = name if fold(name) in context else renames.get("*", name)
        renamed = unicodedata.normalize("NFC", renames.get(fold(name), rest).strip("\0").strip())
        final[name] = spellings.setdefault(fold(renamed), renamed)
        if final[name] != renamed and name in used:
            message = f"{used[name]} boxes of {name!r} are read as {final[name]!r}."
            reading.findings.append(Finding("class-spelling", "info", reading.shown_as, message))
    reading.classes = list(dict.fromkeys(final.values()))
    for entry in reading.entries.values():
        entry.boxes = [box._replace(name=final[box.name]) for box in entry.boxes]
