"""HOD: labels in both VOC and YOLO, a table of normal and hard cases, and every file again under `class/`."""

import re
from collections import Counter

from threatscope.config.names import fold
from threatscope.datasets.formats import voc, yolo
from threatscope.datasets.formats.file_tree import FileTree
from threatscope.datasets.formats.labels import ImageLabels, Labels
from threatscope.datasets.formats.sheets import attach, open_sheet
from threatscope.io.file_names import stem

CLASSES = ["alcohol", "insulting_gesture", "blood", "cigarette", "gun", "knife"]


def _table(tree: FileTree) -> str | None:
    return next((name for name in tree.called("metadata.csv") if open_sheet(tree, name, ["image", "case_type"])), None)


def recognises(tree: FileTree) -> bool:
    return _table(tree) is not None


def read(tree: FileTree) -> Labels:
    by_class = {name for name in tree.files if re.search(r"(^|/)class/", name, re.IGNORECASE)}
    elsewhere = {fold(stem(name)) for name in tree.images if name not in by_class}
    again = {name for name in by_class if fold(stem(name)) in elsewhere}
    once = tree.without(again)

    # VOC names its classes. YOLO's ids are the authors' or, in re-uploads, sorted: the table's Category tells which.
    readings = (
        [voc.read(once)] if voc.recognises(once) else [yolo.read(once, CLASSES), yolo.read(once, sorted(CLASSES))]
    )
    for labels in readings:
        attach(labels, _table(tree) or "metadata.csv")
    labels = max(readings, key=_agreement)
    labels.classes = labels.classes or CLASSES
    labels.used.update(filter(once.has_image_for, once.ending(".txt")))  # The same boxes, if VOC's were read.
    for entry in labels.entries.values():
        entry.describe([("difficulty", entry.attributes.get("case_type", "").split("_")[0].lower())])
    labels.entries |= {
        name: ImageLabels(None, True, set_aside="shipped-twice") for name in tree.images if name in again
    }
    return labels


def _agreement(labels: Labels) -> int:
    entries = labels.entries.values()
    return Counter(
        fold(entry.attributes.get("category", "")) == fold(box.name) for entry in entries for box in entry.boxes
    )[True]
