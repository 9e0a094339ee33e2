"""COCO: JSON with boxes and masks. PIDray and CLCXray ship in it."""

import re
from typing import Any

import orjson

from threatscope.config.names import attribute_name
from threatscope.core.errors import ThreatscopeError
from threatscope.datasets.formats import label_studio, shapes
from threatscope.datasets.formats.documents import MALFORMED, describe_malformed, load_json, refuse_malformed
from threatscope.datasets.formats.file_tree import FileTree, split_of_file
from threatscope.datasets.formats.labels import Box, Labels
from threatscope.datasets.formats.signatures import json_files
from threatscope.datasets.formats.values import declared_size, is_model_score, is_true, parse_numbers
from threatscope.io.file_names import stem

Json = dict[str, Any]
# The `info` of a file that `convert` wrote. It lists only images that have labels.
CONVERTED = {"description": "Converted by threatscope."}
_IMAGE_KEYS = {"id", "file_name", "width", "height"}
# The tasks whose files have boxes, the fullest first. The first that a folder has is its main one.
_TASKS_WITH_BOXES = ("instances", "panoptic", "keypoints", "stuff")
_TASK_IN_NAME = re.compile(r"(?:person_)?(panoptic|keypoints|stuff|captions|image_info)(?:_|$)")


def recognises(tree: FileTree) -> bool:
    """Return whether the folder has a COCO JSON file."""
    return bool(_files(tree))


def read(tree: FileTree) -> Labels:
    """Read the folder's COCO files. Files of instances come first, and those of COCO's other tasks only fill gaps."""
    labels = Labels(tree)
    # A file of instances is read as soon as it is parsed, so that only one large document is in memory.
    other_tasks = {}
    has_instances = False
    for file in _files(tree):
        labels.used_files.add(file)
        task, document = _load(tree, file)
        if task == "instances":
            has_instances = True
            _read_file(labels, document, file)
        else:
            other_tasks[file] = task
    main = "instances" if has_instances else _main_task(other_tasks)
    for file in sorted(other_tasks, key=lambda file: other_tasks[file] != main):
        # Stuff is sky and road, and a caption is prose. Neither says whether there is an object.
        if other_tasks[file] == main or other_tasks[file] not in ("stuff", "captions"):
            _read_file(labels, _load(tree, file)[1], file, is_main=other_tasks[file] == main)
    for file, task in other_tasks.items():
        if main is None and task != "image_info":
            labels.add_doubt("unread-file", file, "it is for another of COCO's tasks, and has no boxes.", [], True)
    return labels


def main_files(tree: FileTree) -> list[str]:
    """Return the COCO files that hold the objects, without those of COCO's other tasks."""
    tasks = {file: _load(tree, file)[0] for file in _files(tree)}
    return [file for file, task in tasks.items() if task == _main_task(tasks)]


def _files(tree: FileTree) -> list[str]:
    return [name for name in json_files(tree, "coco") if not tree.has_image_for(name)]


def _main_task(tasks: dict[str, str]) -> str | None:
    return next((task for task in _TASKS_WITH_BOXES if task in tasks.values()), None)


def _load(tree: FileTree, file: str) -> tuple[str, Json]:
    """Return the file's task, such as `instances`, and its content. A panoptic file's segments become annotations."""
    document = load_json(tree, file)
    with refuse_malformed(tree, file, "COCO"):
        annotations = document["annotations"] = document.get("annotations") or []
        keys = {key for annotation in annotations for key in annotation}
        if "segments_info" in keys:
            document["annotations"] = _segments(document)
            return "panoptic", document
        if "caption" in keys and "category_id" not in keys:
            return "captions", document
        if named := _TASK_IN_NAME.match(stem(file).lower()):
            return named[1], document
        is_tags = stem(file).lower().startswith("labels_") and keys and not keys & {"bbox", "segmentation"}
        return "tags" if is_tags else "instances", document


def _segments(panoptic: Json) -> list[Json]:
    # Datumaro marks every category as stuff, so the mark counts only in a file that has things too.
    things = {normalise_id(category["id"]) for category in panoptic["categories"] if category.get("isthing")}
    return [
        segment | {"image_id": annotation["image_id"]}
        for annotation in panoptic["annotations"]
        for segment in annotation["segments_info"]
        if not things or normalise_id(segment["category_id"]) in things
    ]


def normalise_id(value: Any) -> str:
    """Return an id as text. Tools write the same id as 7, 7.0 or "7"."""
    return str(value).strip().removesuffix(".0")


def index_by_id(entries: list[Json], kind: str, shown: str) -> dict[str, Json]:
    """Return COCO's images or categories by their ids. Raises ThreatscopeError if two different ones share an id.

    They are sorted by id, which is also how COCO's own tools break ties between scores. `kind` and `shown`, the file's
    name, are for the error.
    """
    indexed: dict[str, Json] = {}
    for entry in entries:
        if indexed.setdefault(normalise_id(entry["id"]), entry) != entry:
            raise ThreatscopeError(f"{shown}: two {kind} have the id {entry['id']}. Export the file again.")
    return {key: indexed[key] for key in sorted(indexed, key=lambda key: (len(key), key))}


def _read_file(labels: Labels, document: Json, file: str, is_main: bool = True) -> None:
    """Add one file's annotations to `labels`.

    A file that is not of the main task labels only the images that have no box yet, and marks none as clean.
    """
    with refuse_malformed(labels.tree, file, "COCO"):
        class_names = _class_names(document, labels.tree.show(file))
        images = _locate_images(labels, document, file)
        if is_main:
            labels.declare_classes(class_names.values())
            _mark_labelled(labels, document, images)
            if is_model_labelled(document):
                labels.mark_model_labelled(filter(None, images.values()))
        else:
            images = {key: None if image and labels.entries[image].boxes else image for key, image in images.items()}
        from_cvat = is_from_cvat(document)
        for index, annotation in enumerate(document["annotations"]):
            annotation_name = f"annotation {annotation.get('id', index)}"
            image_id = normalise_id(annotation["image_id"])
            if image_id not in images:
                _report_unlisted_image(labels, image_id, file, annotation_name)
                continue
            image = images[image_id]
            if image is None:
                continue
            category_id = normalise_id(annotation["category_id"])
            name = class_names.get(category_id)
            if name is None:
                message = (
                    f"{annotation_name} has category {category_id}, which is not in `categories`. "
                    "Add it, or correct the annotation."
                )
                labels.report("unknown-class", "error", file, message, image)
            elif not is_main and not annotation.get("bbox"):
                labels.add_image_tag(file, name, image)
            else:
                _add_object(labels, annotation, name, image, file, annotation_name, from_cvat)


def _report_unlisted_image(labels: Labels, image_id: str, file: str, annotation_name: str) -> None:
    message = f"{annotation_name} is on image {image_id}, which is not in `images`. Add the image there."
    labels.report("missing-image", "warning", file, message)
    if not image_id.isdecimal():  # The annotation has the image's name where its id is expected.
        for image in labels.tree.images_with_stem(image_id, file):
            labels.doubt_mark_without_box(file, f"{annotation_name} has the image's name for its image_id", image)


def _add_object(
    labels: Labels, annotation: Json, name: str, image: str, file: str, annotation_name: str, from_cvat: bool
) -> None:
    """Add one annotation to `image` as a box of the class `name`, or report it as a bad label."""
    entry = labels.entries[image]
    entry.labelled = True
    try:
        box = parse_annotation(annotation, name, file, from_cvat)
    except MALFORMED as error:
        labels.report_bad_label(file, f"{annotation_name}: {describe_malformed(error)}. Correct it.", image)
        return
    entry.boxes.append(box)
    if box.mask and not box.crowd and is_true(annotation.get("iscrowd")):
        message = f"{annotation_name} is a mask, and CVAT marks every mask `iscrowd`. It counts as one {name}."
        labels.report("mask-not-crowd", "info", file, message, image)


def _class_names(document: Json, shown: str) -> dict[str, str]:
    listed = document["categories"] if document["annotations"] else document.get("categories", [])
    categories = index_by_id(listed, "categories", shown)
    if blank := [key for key, category in categories.items() if category["name"] in (None, "")]:
        raise ThreatscopeError(f"{shown}: category {blank[0]} has no name. Give it one.")
    return {key: str(category["name"]) for key, category in categories.items()}


def _is_from_label_studio(document: Json) -> bool:
    return isinstance(info := document.get("info"), dict) and info.get("contributor") == "Label Studio"


def _locate_images(labels: Labels, document: Json, file: str) -> dict[str, str | None]:
    """Return the image for each id, or None if it is missing, and record each image's size, split and columns."""
    level = re.search(r"test_(easy|hard|hidden)$", stem(file).lower())  # PIDray's three test sets
    split = split_of_file(file)
    images: dict[str, str | None] = {}
    for key, record in index_by_id(document["images"], "images", labels.tree.show(file)).items():
        name = str(record["file_name"])
        if _is_from_label_studio(document):
            name = label_studio.name_on_disk(labels.tree, name.replace("\\", "/"))
        images[key] = image = labels.find_image(file, name)
        if image is None:
            continue
        labels.entries[image].declared_wh = declared_size(record.get("width"), record.get("height"))
        extra = {
            attribute_name(k): str(v) for k, v in record.items() if k not in _IMAGE_KEYS and isinstance(v, str | int)
        }
        labels.put_in_split(image, None if "split" in extra else split, file)
        labels.add_columns(image, extra | ({"difficulty": level[1]} if level else {}), file)
    return images


def _mark_labelled(labels: Labels, document: Json, images: dict[str, str | None]) -> None:
    """Mark the listed images as labelled, so that those with no annotation are clean, unless that is in doubt."""
    listed = list(filter(None, images.values()))
    if _is_from_label_studio(document):
        for image in listed:
            labels.entries[image].unlabelled_because = label_studio.EXPORTS_UNLABELLED_TASKS
    elif document.get("info") == CONVERTED:
        labels.mark_listed(dict.fromkeys(listed), listed)
    else:
        annotated = (images.get(normalise_id(annotation["image_id"])) for annotation in document["annotations"])
        labels.mark_listed(dict.fromkeys(listed), filter(None, annotated))


def is_model_labelled(document: Json) -> bool:
    """Return whether a scan wrote the file, or its annotations have the scores of predictions."""
    info = document.get("info")
    if isinstance(info, dict) and str(info.get("description")).startswith("Model-labelled"):
        return True
    for annotation in document["annotations"]:
        attributes = annotation.get("attributes")
        score = annotation.get("score", attributes.get("score") if isinstance(attributes, dict) else None)
        if is_model_score(score):
            return True
    return False


def is_from_cvat(document: Json) -> bool:
    """Return whether CVAT wrote the file, or Datumaro, on which it is built. Both write one blank licence."""
    return bool(document.get("licenses") == [{"name": "", "id": 0, "url": ""}])


def parse_annotation(annotation: Json, name: str, file: str, from_cvat: bool = False) -> Box:
    """Return the box, in pixels, of a COCO annotation or result. It needs a `bbox` or a `segmentation`.

    CVAT sets `iscrowd` on every run-length mask, so there it does not mean a crowd. Its annotations are known by
    `from_cvat`, or by having `attributes`.
    """
    mask = _mask(annotation)
    attributes = annotation["attributes"] if isinstance(annotation.get("attributes"), dict) else {}
    xyxy = shapes.from_xywh(annotation["bbox"]) if annotation.get("bbox") else None
    if mask and (xyxy is None or not any(xyxy)):
        xyxy = shapes.around_mask(mask)
    if xyxy is None:
        raise ValueError("it has neither a bbox nor a segmentation")
    crowd = is_true(annotation.get("iscrowd"))
    if crowd and isinstance(mask, dict) and (from_cvat or "attributes" in annotation):
        crowd = is_true(attributes.get("is_crowd", attributes.get("iscrowd")))
    box = Box(name, xyxy, file, mask=mask, crowd=crowd, area=_area(annotation))
    return shapes.with_attributes(box, attributes) if attributes else box


def _mask(annotation: Json) -> Any:
    """Return the annotation's `segmentation` as polygons or run lengths, or None. Raises ValueError if neither."""
    mask = annotation.get("segmentation") or None
    if isinstance(mask, list):
        parts = [parse_numbers(part) for part in (mask if isinstance(mask[0], list) else [mask])]
        if any(len(part) % 2 for part in parts):
            raise ValueError("a polygon has an odd count of numbers")
        return [part for part in parts if len(part) >= 6] or None
    if mask is not None and not (
        isinstance(mask, dict) and isinstance(mask.get("counts"), str | list) and len(mask.get("size") or ()) == 2
    ):
        raise ValueError("segmentation is neither polygons nor run lengths")
    return mask


def _area(annotation: Json) -> float | None:
    """Return the stated area in pixels, or None. Tools write 0, or nothing, when they do not know it."""
    area = annotation.get("area")
    return float(area) if isinstance(area, int | float) and area > 0 else None


def mask_json(mask: Any) -> str | None:
    """Return a mask as the JSON text that the table of boxes stores, or None if there is no mask."""
    return orjson.dumps(mask).decode() if mask else None
