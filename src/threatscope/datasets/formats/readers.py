"""Tells a folder's format, reads it, and notes what went unread."""

from collections import defaultdict
from collections.abc import Iterable

from threatscope.config.datasets import Batch
from threatscope.core.errors import ThreatscopeError, format_list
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
from threatscope.datasets.formats.label_signs import ThreatNames
from threatscope.datasets.formats.labels import DIFFICULT, Labels
from threatscope.datasets.formats.masks import find_masks
from threatscope.io.file_names import suffix

# These are made of general formats, so they are asked first.
PARTICULAR = {"hod": hod, "sixray": sixray}
GENERAL = {"yolo": yolo, "coco": coco, "voc": voc, "csv": box_table, "opixray": opixray}
# Files in these formats are often left beside the general one that they were converted to, so they are asked last.
SOURCES = {
    "cvat": cvat,
    "labelme": labelme,
    "label-studio": label_studio,
    "datumaro": datumaro,
    "createml": createml,
    "dota": dota,
    "kitti": kitti,
}
READERS = GENERAL | SOURCES | PARTICULAR
NO_LABELS = "images"


def read_labels(tree: FileTree, batch: Batch, context: Iterable[str] = ()) -> tuple[str, Labels]:
    """The name of the format that was read, and the labels. The `context` classes are no threats."""
    if not tree.images:
        raise ThreatscopeError(f"{tree.shown_as} holds no images. Give the folder that has both images and labels.")
    if masks := find_masks(tree):
        tree = tree.without(masks)
    found = _formats_in(tree)
    name = batch.format or _choose(tree, found)
    labels = Labels(tree) if name == NO_LABELS else READERS[name].read(tree)
    if batch.table:
        if not (tree.root / batch.table).is_file():
            raise ThreatscopeError(f"{tree.show(batch.table)} does not exist. Correct ingest.table in params.yaml.")
        sheets.attach(labels, batch.table)
    _slice_by_difficult(labels)
    labels.mark_predictions()
    if name not in PARTICULAR:
        for other in found:
            if other != name:
                _compare(labels, name, other)
    unread.doubt_masks(labels, masks)
    threats = ThreatNames(labels.folded_classes(), context)
    unread.doubt_unused_files(labels, threats)
    if name == NO_LABELS:
        _refuse_unread(labels, batch)
    unread.doubt_threat_folders(labels, threats)
    cells.doubt_threat_cells(labels, threats)
    return name, labels


def _formats_in(tree: FileTree) -> list[str]:
    found = [name for name, reader in PARTICULAR.items() if reader.recognises(tree)]
    return found or [name for name, reader in (GENERAL | SOURCES).items() if reader.recognises(tree)]


def _choose(tree: FileTree, found: list[str]) -> str:
    candidates = [name for name in found if name not in SOURCES] or found
    if len(candidates) > 1:
        readings = filter(None, (_try_reading(tree, name) for name in candidates))
        examples = [file for labels in readings for file in list(_marked_images(labels))[:1]]
        raise ThreatscopeError(
            f"{tree.shown_as} has labels in several formats: {format_list(candidates)} (see {format_list(examples)}). "
            "If they say the same, choose one with --format, or with ingest.format in params.yaml. "
            "If not, add each with its images as a delivery of its own."
        )
    return candidates[0] if candidates else NO_LABELS


def _try_reading(tree: FileTree, name: str) -> Labels | None:
    try:
        return READERS[name].read(tree)
    except ThreatscopeError:
        return None


def _marked_images(labels: Labels) -> dict[str, set[str]]:
    """For each file, the images on which it has a box, a fault or another mark."""
    marks = [(box.file, image) for image, entry in labels.entries.items() for box in entry.boxes]
    marks += [(labels.tree.inside(found.file), found.image) for found in labels.findings if found.image]
    marks += [(labels.tree.inside(doubt.file), image) for doubt in labels.doubts for image in doubt.images]
    images = defaultdict(set)
    for file, image in marks:
        images[file].add(image)
    return images


def _compare(labels: Labels, name: str, other: str) -> None:
    """Labels in a second format are not used, but an image on which they mark something is not clean."""
    if (second := _try_reading(labels.tree, other)) is None:
        return  # Its files stay unused, and are looked at as any others are.
    message = (
        f"it holds labels in the {other} format, which are not read, because the folder is read as {name}. "
        f"Convert them, or add them with their images as a delivery of their own, with --format {other}."
    )
    marked = _marked_images(second)
    strays = {labels.tree.inside(found.file) for found in second.findings if found.rule == "missing-image"}
    for file in sorted((marked.keys() | strays) - labels.used):
        labels.doubt(unread.UNREAD, file, message, marked.get(file, ()), any_unlabelled=file in strays)
    labels.used |= second.used
    labels.cells |= second.cells


def _slice_by_difficult(labels: Labels) -> None:
    flags = {name: any(box.difficult for box in entry.boxes) for name, entry in labels.entries.items()}
    if any(flags.values()):
        labels.slices.append(DIFFICULT)
        for name, entry in labels.entries.items():
            entry.attributes.setdefault(DIFFICULT, "yes" if flags[name] else "no")


def _refuse_unread(labels: Labels, batch: Batch) -> None:
    """With no labels read at all, a file that may hold them must not leave the images looking unlabelled, or clean."""
    tree = labels.tree
    if labels.doubts:
        file = tree.inside(labels.doubts[0].file)
        what = "a mask in a picture file" if file not in tree.files else unread.describe(tree, file)
    else:
        documents = tree.ending(".json", ".jsonl", ".xml", *sheets.SUFFIXES)
        if not (documents := [name for name in documents if not (batch.table or "").endswith(name)]):
            return
        file, what = documents[0], unread.describe(tree, documents[0])
    if suffix(file) == ".json" and what is None:
        load_json(tree, file)  # If it is not valid JSON, that is the cause to name.
    described = f"looks like {what}, which is" if what and what not in READERS else "is"
    raise ThreatscopeError(
        f"{tree.show(file)} {described} in no format that can be read: {format_list(READERS, len(READERS))}. "
        "Export its labels as COCO, or as CSV under a header such as filename,class,xmin,ymin,xmax,ymax. "
        "If it describes the images, give it with --table; if it has nothing to do with them, move it out."
    )
