"""Create ML: a JSON list of images, whose boxes are a centre and a size in pixels."""

from typing import Any

from threatscope.datasets.formats.documents import load_json, refuse_malformed
from threatscope.datasets.formats.file_tree import FileTree, split_of_file
from threatscope.datasets.formats.labels import Box, Labels
from threatscope.datasets.formats.shapes import from_centre
from threatscope.datasets.formats.signatures import json_files
from threatscope.datasets.formats.values import is_model_score, parse_numbers


def recognises(tree: FileTree) -> bool:
    """Return whether the folder has a Create ML JSON file."""
    return bool(json_files(tree, "createml"))


def read(tree: FileTree) -> Labels:
    """Read the folder's Create ML files, each of which labels a split or a single image."""
    labels = Labels(tree)
    for file in json_files(tree, "createml"):
        labels.used_files.add(file)
        with refuse_malformed(tree, file, "Create ML's JSON"):
            _read_file(labels, load_json(tree, file), file)
    return labels


def _read_file(labels: Labels, document: list[dict[str, Any]], file: str) -> None:
    """Add the boxes of one JSON file to `labels`. The file describes either a whole split or a single image."""
    records = [{key.lower(): value for key, value in record.items()} for record in document]
    annotations = [record.get("annotations", record.get("annotation")) for record in records]
    # labelImg writes one file per image.
    is_sidecar = len(records) == 1 and labels.tree.has_image_for(file)
    listed = []
    annotated = []
    for record, objects in zip(records, annotations, strict=True):
        image = labels.find_image(file, None if is_sidecar else record.get("imagefilename") or record["image"])
        if image is None or objects is None:
            continue
        listed.append(image)
        if objects or is_sidecar:
            annotated.append(image)
        labels.put_in_split(image, None if is_sidecar else split_of_file(file), file)
        for annotation in objects:
            with labels.catch_malformed(file, image, f"a box on {image}"):
                values = parse_numbers(annotation["coordinates"][key] for key in ("x", "y", "width", "height"))
                predicted = is_model_score(annotation.get("confidence"))
                labels.add(image, Box(annotation["label"], from_centre(*values), file, predicted=predicted))
    labels.mark_listed(dict.fromkeys(listed), annotated)
