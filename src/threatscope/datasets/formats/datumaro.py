"""Datumaro's own JSON, which CVAT exports too: a file a subset, with shapes in pixels."""

from typing import Any

from threatscope.datasets.formats import shapes
from threatscope.datasets.formats.documents import load_json, refuse_malformed
from threatscope.datasets.formats.file_tree import FileTree, split_of_file
from threatscope.datasets.formats.labels import Box, Labels
from threatscope.datasets.formats.signatures import json_files
from threatscope.datasets.formats.values import declared_size, extent, is_true, parse_numbers
from threatscope.io.file_names import stem


def recognises(tree: FileTree) -> bool:
    """Return whether the folder has a Datumaro JSON file."""
    return bool(json_files(tree, "datumaro"))


def read(tree: FileTree) -> Labels:
    """Read the folder's Datumaro files, one for each subset."""
    labels = Labels(tree)
    for file in json_files(tree, "datumaro"):
        labels.used_files.add(file)
        with refuse_malformed(tree, file, "Datumaro's JSON"):
            _read_file(labels, load_json(tree, file), file)
    return labels


def _read_file(labels: Labels, document: dict[str, Any], file: str) -> None:
    """Add the classes, shapes, tags and captions of one JSON file to `labels`."""
    names = dict(enumerate(label["name"] for label in document["categories"].get("label", {}).get("labels", [])))
    labels.declare_classes(names.values())
    listed = []
    annotated = []
    for item in document["items"]:
        media = item.get("image") or {}
        image = labels.find_image(file, f"{stem(file)}/{media.get('path') or item['id']}")
        if image is None:
            continue
        entry = labels.entries[image]
        listed.append(image)
        height, width = media.get("size") or (0, 0)
        entry.declared_wh = declared_size(width, height)
        labels.put_in_split(image, split_of_file(file), file)
        for annotation in item.get("annotations") or []:
            annotated.append(image)
            if annotation["type"] == "caption":
                labels.add_remark(file, "caption", str(annotation.get("caption") or ""), image)
            if annotation["type"] == "caption" or is_true((annotation.get("attributes") or {}).get("outside")):
                continue
            with labels.catch_malformed(file, image, f"a {annotation['type']} on {image}"):
                name = names.get(annotation["label_id"])
                if name is None:
                    raise ValueError(f"its label_id is {annotation['label_id']}, which is not in `categories`")
                if annotation["type"] == "label":
                    labels.add_image_tag(file, name, image)
                elif box := _box(annotation, name, file):
                    labels.add(image, box)
                else:
                    labels.doubt_mark_without_box(
                        file, f"a {name} is drawn as {annotation['type']}", image, always=True
                    )
    labels.mark_listed(dict.fromkeys(listed), annotated)


def _box(annotation: dict[str, Any], name: str, file: str) -> Box | None:
    """Return the box around a shape, or None if it does not show its object's size, as points or a skeleton do not."""
    attributes = annotation.get("attributes") or {}
    match annotation["type"]:
        case "bbox":
            return shapes.with_attributes(Box(name, shapes.from_xywh(annotation["bbox"]), file), attributes)
        case "polygon":
            return shapes.with_attributes(
                shapes.polygon_box(name, parse_numbers(annotation["points"]), file), attributes
            )
        case "mask":
            box = Box(name, shapes.around_mask(annotation["rle"]), file, mask=annotation["rle"])
            return shapes.with_attributes(box, attributes)
        case "polyline":
            return Box(name, extent(parse_numbers(annotation["points"])), file)
        case "ellipse":
            x1, y1, x2, y2, rotation = parse_numbers([*annotation["points"], attributes.get("rotation") or 0])
            xyxy = shapes.around_ellipse((x1 + x2) / 2, (y1 + y2) / 2, (x2 - x1) / 2, (y2 - y1) / 2, rotation)
            return Box(name, xyxy, file)
    return None
