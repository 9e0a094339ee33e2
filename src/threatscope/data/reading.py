"""Reads the labels of a raw folder, which may have grown by several deliveries, as one set with one list of classes."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from threatscope.config.datasets import Batch, Ingest
from threatscope.data.dataset import Finding
from threatscope.data.formats.labels import Entry, attribute_name
from threatscope.data.formats.recognise import read_labels
from threatscope.data.formats.tree import Tree, fold, list_files
from threatscope.errors import ThreatscopeError, listing

# The first delivery lies in the dataset's folder itself, and each later one in a folder such as this.
BATCH = re.compile(r"added-\d{3,}(?=/)")


def batch_of(name: str) -> str:
    found = BATCH.match(name)
    return found[0] if found else ""


def batch_number(name: str) -> int:
    return int(batch_of(name).rpartition("-")[2] or 1)


@dataclass
class Reading:
    root: Path
    shown_as: str
    entries: dict[str, Entry] = field(default_factory=dict)
    classes: list[str] = field(default_factory=list)
    slices: list[str] = field(default_factory=list)
    formats: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    files: list[str] = field(default_factory=list)

    def show(self, name: str) -> str:
        return f"{self.shown_as.rstrip('/')}/{name}"


def read_folder(root: Path, settings: Ingest, shown_as: str, whole: bool = True) -> Reading:
    """Boxes come back under their final class names, and `classes` in the order that the data gives.

    Unless the folder is the `whole` dataset, `rename` may name classes that it lacks.
    """
    if not root.is_dir():
        raise ThreatscopeError(f"{shown_as} does not exist. Run `dvc pull`, or `threatscope add`.")
    reading = Reading(root, shown_as, files=list_files(root))
    batches: dict[str, list[str]] = {}
    for name in reading.files:
        batch = batch_of(name)
        batches.setdefault(batch, []).append(name[len(batch) + 1 :] if batch else name)
    for batch in sorted(batches or [""], key=lambda batch: (len(batch), batch)):
        tree = Tree(root / batch, batches.get(batch, []), reading.show(batch).rstrip("/"))
        _add_batch(
            reading, tree, f"{batch}/" if batch else "", settings.batches.get(batch, Batch()) if batch else settings
        )
    if settings.pattern:
        pattern = re.compile(settings.pattern)
        for name, entry in reading.entries.items():
            # A pattern with a slash is meant for the whole path.
            if found := pattern.search(
                name if "/" in settings.pattern.replace("[^/]", "") else name.rpartition("/")[2]
            ):
                entry.describe((attribute_name(key), value) for key, value in found.groupdict().items())
    _name_classes(reading, settings, whole)
    return reading


def _add_batch(reading: Reading, tree: Tree, prefix: str, settings: Batch) -> None:
    name, labels = read_labels(tree, settings)
    reading.formats.append(name)
    reading.classes += labels.classes
    reading.slices += labels.slices
    for image, entry in labels.entries.items():
        if settings.unlabelled == "clean" and not entry.labelled and not entry.set_aside:
            entry.labelled = entry.assumed = True
        entry.boxes = [box._replace(file=tree.show(box.file)) for box in entry.boxes]
        reading.entries[prefix + image] = entry
    assuming = any(entry.assumed for entry in labels.entries.values())
    for found in labels.findings:
        if assuming and found.rule in ("missing-image", "unread-file"):
            found = found._replace(
                severity="error", message=f"{found.message} They may belong to an image that is taken as clean."
            )
        reading.findings.append(found._replace(image=found.image and prefix + found.image))


def _name_classes(reading: Reading, settings: Ingest, whole: bool) -> None:
    """Rename, and merge names that differ only in case or spaces. params.yaml's spelling wins, then the commonest."""
    used = Counter(box.name for entry in reading.entries.values() for box in entry.boxes)
    given = [*reading.classes, *sorted(used, key=lambda name: (fold(name), -used[name], name))]
    renames = {fold(old): new for old, new in settings.rename.items()}
    if whole and (unknown := [old for old in settings.rename if fold(old) not in {"*", *map(fold, given)}]):
        raise ThreatscopeError(
            f"rename names {listing(unknown)}, but {reading.shown_as} has {listing(dict.fromkeys(given), 30)}."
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
    reading.findings = list(dict.fromkeys(reading.findings))
    reading.classes = list(dict.fromkeys(final.values()))
    for entry in reading.entries.values():
        entry.boxes = [box._replace(name=final[box.name]) for box in entry.boxes]
