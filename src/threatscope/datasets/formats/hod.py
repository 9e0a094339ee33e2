"""HOD: labels in both VOC and YOLO, a table of normal and hard cases, and every file again under `class/`."""

import re

from threatscope.config.names import fold
from threatscope.datasets.formats import voc, yolo
from threatscope.datasets.formats.file_tree import FileTree
from threatscope.datasets.formats.labels import ImageLabels, Labels
from threatscope.datasets.formats.sheets import attach_side_table, open_sheet
from threatscope.io.file_names import stem

CLASSES = ["alcohol", "insulting_gesture", "blood", "cigarette", "gun", "knife"]


def _metadata_file(tree: FileTree) -> str | None:
    return next(
        (name for name in tree.files_named("metadata.csv") if open_sheet(tree, name, ["image", "case_type"])), None
    )


def recognises(tree: FileTree) -> bool:
    """Return whether the folder has HOD's `metadata.csv`."""
    return _metadata_file(tree) is not None


def read(tree: FileTree) -> Labels:
    """Read HOD's labels and its table of cases. The repeats under `class/` are set aside."""
    under_class = {name for name in tree.files if re.search(r"(^|/)class/", name, re.IGNORECASE)}
    stems_elsewhere = {fold(stem(name)) for name in tree.images if name not in under_class}
    repeats = {name for name in under_class if fold(stem(name)) in stems_elsewhere}
    originals = tree.without(repeats)

    if voc.recognises(originals):
        candidates = [voc.read(originals)]
    else:
        # YOLO's ids are in the authors' order or, in re-uploads, sorted. The table's Category tells which.
        candidates = [yolo.read(originals, CLASSES), yolo.read(originals, sorted(CLASSES))]
    for labels in candidates:
        attach_side_table(labels, _metadata_file(tree) or "metadata.csv")
    labels = max(candidates, key=_count_boxes_matching_category)
    labels.classes = labels.classes or CLASSES
    # If VOC's files were read, the text files hold the same boxes.
    labels.used_files.update(filter(originals.has_image_for, originals.files_with_suffix(".txt")))
    for entry in labels.entries.values():
        entry.add_attributes([("difficulty", entry.attributes.get("case_type", "").split("_")[0].lower())])
    for name in tree.images:
        if name in repeats:
            labels.entries[name] = ImageLabels(split=None, labelled=True, set_aside="shipped-twice")
    return labels


def _count_boxes_matching_category(labels: Labels) -> int:
    count = 0
    for entry in labels.entries.values():
        category = fold(entry.attributes.get("category", ""))
        count += sum(fold(box.name) == category for box in entry.boxes)
    return count
