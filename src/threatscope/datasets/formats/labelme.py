"""labelme, and the tools that follow it, such as AnyLabeling: a JSON file per image, with shapes in pixels."""

import base64
import math
from typing import Any

from threatscope.config.names import words
from threatscope.core.errors import ImageError
from threatscope.datasets.formats import shapes
from threatscope.datasets.formats.documents import load_json
from threatscope.datasets.formats.file_tree import FileTree, UnreadableFileError
from threatscope.datasets.formats.labels import Box, Labels
from threatscope.datasets.formats.signatures import json_files
from threatscope.datasets.formats.values import declared_size, extent, is_model_score, is_true
from threatscope.io.images import decode

_BY_EXTENT = {"rectangle", "oriented_rectangle", "rotation", "quadrilateral", "cuboid", "line", "linestrip"}
_IGNORED_REGION = "__ignore__"


def recognises(tree: FileTree) -> bool:
    """Return whether the folder has labelme's JSON files."""
    return bool(json_files(tree, "labelme"))


def read(tree: FileTree) -> Labels:
    """Read the shapes and flags in each image's JSON file."""
    labels = Labels(tree)

    def stated_image_name(file: str) -> str | None:
        """Return `imagePath`, but only for a file that is named like no image: it goes stale when files are renamed."""
        return None if tree.has_image_for(file) else str(load_json(tree, file).get("imagePath") or "")

    for file, image in labels.match_label_files(json_files(tree, "labelme"), stated_image_name):
        try:
            document = load_json(tree, file)
        except UnreadableFileError as error:
            labels.report_bad_label(file, f"it {error.problem} Correct the file.", image)
            continue
        with labels.catch_malformed(file, image, "the file"):
            _read_file(labels, document, file, image)
    return labels


def _read_file(labels: Labels, document: dict[str, Any], file: str, image: str) -> None:
    """Add the shapes, flags and description of one image's JSON file to `labels`."""
    entry = labels.entries[image]
    entry.declared_wh = declared_size(document.get("imageWidth"), document.get("imageHeight"))
    for flag, is_set in (document.get("flags") or {}).items():
        if is_set:
            labels.add_image_tag(file, flag, image)
    labels.add_remark(file, "description", str(document.get("description") or ""), image)
    # Polygons of one class and one group are the parts of one object, which something hides in the middle.
    objects: dict[Any, Box] = {}
    for index, shape in enumerate(document["shapes"]):
        box = _box(shape, entry.declared_wh, file)
        if box is None:
            labels.doubt_mark_without_box(
                file, f"a {shape['label']} is drawn as a {shape.get('shape_type')}", image, always=True
            )
            continue
        is_part = isinstance(box.mask, list) and shape.get("group_id") is not None
        key = (box.name, shape["group_id"]) if is_part else index
        if key in objects:
            parts = objects[key].mask + box.mask
            box = box._replace(xyxy=shapes.around_mask(parts), mask=parts)
        predicted = is_model_score(shape.get("score"))
        objects[key] = box._replace(difficult=is_true(shape.get("difficult")), predicted=predicted)
    for box in objects.values():
        labels.add(image, box)


def _box(shape: dict[str, Any], size_wh: tuple[float, float] | None, file: str) -> Box | None:
    """Return the box around a shape, or None if it is no object of a known size, such as a point."""
    name = shape["label"]
    kind = "_".join(words(shape.get("shape_type") or "polygon"))
    points = shapes.flat_points(shape["points"])
    if name == _IGNORED_REGION:
        return None
    if kind == "polygon":
        return shapes.polygon_box(name, points, file)
    if kind == "circle":
        radius = math.dist(points[:2], points[2:])
        return Box(name, shapes.around_ellipse(points[0], points[1], radius, radius), file)
    if kind == "mask" and size_wh and shape.get("mask"):
        try:
            patch = decode(base64.b64decode(shape["mask"]))
        except ImageError as error:
            raise ValueError(f"the mask of a {name} cannot be decoded: {error}") from None
        painted = patch.reshape(*patch.shape[:2], -1).max(2)
        return shapes.mask_box(name, painted, (int(points[0]), int(points[1])), size_wh, file)
    return Box(name, extent(points), file) if kind in _BY_EXTENT or kind == "mask" else None
