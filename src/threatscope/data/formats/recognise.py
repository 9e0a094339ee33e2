"""Tells a folder's format, and reads it."""

from threatscope.config.datasets import Batch
from threatscope.data.formats import box_table, coco, hod, opixray, sheets, sixray, voc, yolo
from threatscope.data.formats.labels import Labels
from threatscope.data.formats.tree import Tree
from threatscope.errors import ThreatscopeError, listing

GENERAL = {"yolo": yolo, "coco": coco, "voc": voc, "csv": box_table, "opixray": opixray}
# These are made of general formats, so they are asked first.
PARTICULAR = {"hod": hod, "sixray": sixray}
NO_LABELS = "images"


def recognise(tree: Tree) -> str:
    found = [name for name, reader in PARTICULAR.items() if reader.recognises(tree)]
    found = found or [name for name, reader in GENERAL.items() if reader.recognises(tree)]
    if len(found) > 1:
        raise ThreatscopeError(
            f"{tree.shown_as} has labels in several formats: {listing(found)}. "
            "Choose one with --format, or with ingest.format in params.yaml."
        )
    return found[0] if found else NO_LABELS


def read_labels(tree: Tree, batch: Batch) -> tuple[str, Labels]:
    if not tree.images:
        raise ThreatscopeError(f"{tree.shown_as} holds no images. Give the folder that has both images and labels.")
    name = batch.format or recognise(tree)
    if name == NO_LABELS and (unread := _unread_labels(tree, batch)):
        raise ThreatscopeError(
            f"{tree.show(unread)} is in no format that can be read: {listing(GENERAL | PARTICULAR)}. "
            "A table must be CSV, under a header such as filename,class,xmin,ymin,xmax,ymax."
        )
    labels = Labels(tree) if name == NO_LABELS else (GENERAL | PARTICULAR)[name].read(tree)
    if batch.table:
        if not (tree.root / batch.table).is_file():
            raise ThreatscopeError(f"{tree.show(batch.table)} does not exist. Correct ingest.table in params.yaml.")
        sheets.attach(labels, batch.table)
    return name, labels


def _unread_labels(tree: Tree, batch: Batch) -> str | None:
    """Labels that we cannot read must not leave their images looking unlabelled, or clean."""
    files = tree.ending(".json", ".jsonl", ".xml", ".xlsx", ".xls", ".ods", *sheets.SUFFIXES)
    return next((name for name in files if not (batch.table or "").endswith(name)), None)
