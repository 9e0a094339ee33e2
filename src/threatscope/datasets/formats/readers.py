"""Detects the label format of a folder, reads it, and looks for labels that went unread.

To add a format, write a module with `recognises(tree)` and `read(tree)`, and give it a line in FORMATS.
"""

from collections import defaultdict
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple, Protocol

from threatscope.config.datasets import Batch
from threatscope.core.errors import ThreatscopeError, UsageError, format_list
from threatscope.datasets.formats import (
    box_table,
    cells,
    coco,
    createml,
    cvat,
    datumaro,
    dota,
    hod,
    kitti,
    label_studio,
    labelme,
    opixray,
    sheets,
    sixray,
    unread,
    voc,
    yolo,
)
from threatscope.datasets.formats.documents import load_json
from threatscope.datasets.formats.file_tree import FileTree
from threatscope.datasets.formats.label_heuristics import ThreatNames
from threatscope.datasets.formats.labels import DIFFICULT, Labels
from threatscope.datasets.formats.masks import find_masks
from threatscope.datasets.formats.unread import UNREAD
from threatscope.io.file_names import suffix


class Reader(Protocol):
    """What the module of a label format provides. Neither function opens an image of the dataset."""

    def recognises(self, tree: FileTree) -> bool:
        """Return whether the folder has labels in this format."""

    def read(self, tree: FileTree) -> Labels:
        """Return the labels of the folder's images."""


class Rank(IntEnum):
    """Which format is read from a folder that has several. The lowest wins."""

    DATASET = 0  # The layout of one public dataset, which is made of general formats.
    GENERAL = 1
    TOOL = 2  # A labelling tool's own files, which are often left beside what they were converted to.


class LabelFormat(NamedTuple):
    """A format's module, and its rank among the others."""

    reader: Reader
    rank: Rank


# The keys are the values of `--format` and `ingest.format`.
FORMATS = {
    "yolo": LabelFormat(yolo, Rank.GENERAL),
    "coco": LabelFormat(coco, Rank.GENERAL),
    "voc": LabelFormat(voc, Rank.GENERAL),
    "csv": LabelFormat(box_table, Rank.GENERAL),
    "opixray": LabelFormat(opixray, Rank.GENERAL),
    "cvat": LabelFormat(cvat, Rank.TOOL),
    "labelme": LabelFormat(labelme, Rank.TOOL),
    "label-studio": LabelFormat(label_studio, Rank.TOOL),
    "datumaro": LabelFormat(datumaro, Rank.TOOL),
    "createml": LabelFormat(createml, Rank.TOOL),
    "dota": LabelFormat(dota, Rank.TOOL),
    "kitti": LabelFormat(kitti, Rank.TOOL),
    "hod": LabelFormat(hod, Rank.DATASET),
    "sixray": LabelFormat(sixray, Rank.DATASET),
}
NO_LABELS = "images"  # Stands for the format of a folder that has only images.


def read_labels(tree: FileTree, settings: Batch, context: Iterable[str] = ()) -> tuple[str, Labels]:
    """Read one delivery. Returns the name of its format, and its labels.

    Anything that may mark a threat but was not read, such as a mask or a second format, is added to the labels'
    `doubts`. The `context` classes are no threats.
    """
    if settings.format is not None and settings.format not in FORMATS:
        raise UsageError(
            f"--format or ingest.format is {settings.format!r}, "
            f"but the formats are {format_list(FORMATS, len(FORMATS))}."
        )
    if not tree.images:
        raise ThreatscopeError(f"{tree.shown_as} holds no images. Give the folder that has both images and labels.")
    masks = find_masks(tree)
    if masks:
        tree = tree.without(masks)
    detected = _detect_formats(tree)
    name = settings.format or _choose_format(tree, detected)
    labels = Labels(tree) if name == NO_LABELS else FORMATS[name].reader.read(tree)
    if settings.table:
        if not (tree.root / settings.table).is_file():
            raise ThreatscopeError(f"{tree.show(settings.table)} does not exist. Correct ingest.table in params.yaml.")
        sheets.attach_side_table(labels, settings.table)
    _add_difficult_slice(labels)
    labels.mark_predictions()

    if name == NO_LABELS or FORMATS[name].rank != Rank.DATASET:
        for other in detected:
            if other != name:
                _doubt_second_format(labels, name, other)
    unread.doubt_masks(labels, masks)
    threats = ThreatNames(labels.folded_classes(), context)
    unread.doubt_unused_files(labels, threats)
    if name == NO_LABELS:
        _refuse_unknown_format(labels, settings)
    unread.doubt_threat_folders(labels, threats)
    cells.doubt_threat_cells(labels, threats)
    return name, labels


def _detect_formats(tree: FileTree) -> list[str]:
    """Return the formats that the folder has. A public dataset's layout hides the formats that it is made of."""

    def detect(rank: Rank) -> list[str]:
        return [name for name, known in FORMATS.items() if known.rank == rank and known.reader.recognises(tree)]

    return detect(Rank.DATASET) or detect(Rank.GENERAL) + detect(Rank.TOOL)


def _choose_format(tree: FileTree, detected: list[str]) -> str:
    """Return the detected format of the best rank. Raises ThreatscopeError if several share that rank."""
    if not detected:
        return NO_LABELS
    best_rank = min(FORMATS[name].rank for name in detected)
    candidates = [name for name in detected if FORMATS[name].rank == best_rank]
    if len(candidates) == 1:
        return candidates[0]
    example_files = []
    for name in candidates:
        if labels := _try_reading(tree, name):
            example_files += list(_marked_images(labels))[:1]
    raise ThreatscopeError(
        f"{tree.shown_as} has labels in several formats: {format_list(candidates)} (see {format_list(example_files)}). "
        "If they say the same, choose one with --format, or with ingest.format in params.yaml. "
        "If not, add each with its images as a delivery of its own."
    )


def _try_reading(tree: FileTree, name: str) -> Labels | None:
    try:
        return FORMATS[name].reader.read(tree)
    except ThreatscopeError:
        return None


def _marked_images(labels: Labels) -> dict[str, set[str]]:
    """Return, for each label file, the images on which it has a box, a fault or another mark."""
    images = defaultdict(set)
    for image, entry in labels.entries.items():
        for box in entry.boxes:
            images[box.file].add(image)
    for finding in labels.findings:
        if finding.image:
            images[labels.tree.name_from_shown(finding.file)].add(finding.image)
    for doubt in labels.doubts:
        for image in doubt.images:
            images[labels.tree.name_from_shown(doubt.file)].add(image)
    return images


def _doubt_second_format(labels: Labels, name: str, other: str) -> None:
    """Doubt each image on which the format `other` marks something. Only the boxes of the format `name` are used."""
    second = _try_reading(labels.tree, other)
    if second is None:
        return  # Its files stay unused, and are looked at as any other unused file is.
    message = (
        f"it holds labels in the {other} format, which are not read, because the folder is read as {name}. "
        f"Convert them, or add them with their images as a delivery of their own, with --format {other}."
    )
    marked = _marked_images(second)
    files_missing_images = {
        labels.tree.name_from_shown(finding.file) for finding in second.findings if finding.rule == "missing-image"
    }
    for file in sorted((marked.keys() | files_missing_images) - labels.used_files):
        labels.add_doubt(UNREAD, file, message, marked.get(file, ()), any_unlabelled=file in files_missing_images)
    labels.used_files |= second.used_files
    labels.cells |= second.cells


def _add_difficult_slice(labels: Labels) -> None:
    """If any box is marked as difficult, give every image the slice `difficult=yes` or `difficult=no`."""
    difficult = {name for name, entry in labels.entries.items() if any(box.difficult for box in entry.boxes)}
    if difficult:
        labels.slices.append(DIFFICULT)
        for name, entry in labels.entries.items():
            entry.attributes.setdefault(DIFFICULT, "yes" if name in difficult else "no")


def _refuse_unknown_format(labels: Labels, settings: Batch) -> None:
    """Raise ThreatscopeError if a folder in which no format was detected has a file that may hold labels.

    Its images would otherwise look unlabelled, or even clean.
    """
    tree = labels.tree
    if labels.doubts:
        file = tree.name_from_shown(labels.doubts[0].file)
    else:
        documents = tree.files_with_suffix(".json", ".jsonl", ".xml", *sheets.SUFFIXES)
        documents = [name for name in documents if not (settings.table or "").endswith(name)]
        if not documents:
            return
        file = documents[0]
    # Masks were taken out of the tree.
    file_format = unread.describe_format(tree, file) if file in tree.files else "a mask in a picture file"
    if suffix(file) == ".json" and file_format is None:
        load_json(tree, file)  # If it is not valid JSON, that is the cause to name.
    verb = f"looks like {file_format}, which is" if file_format and file_format not in FORMATS else "is"
    raise ThreatscopeError(
        f"{tree.show(file)} {verb} in no format that can be read: {format_list(FORMATS, len(FORMATS))}. "
        "Export its labels as COCO, or as CSV under a header such as filename,class,xmin,ymin,xmax,ymax. "
        "If it describes the images, give it with --table; if it has nothing to do with them, move it out."
    )
