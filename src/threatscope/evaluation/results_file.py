"""Reads anyone's predictions from a file in COCO's results format."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import polars as pl

from threatscope.config.names import fold
from threatscope.core.errors import ThreatscopeError, UsageError, format_list
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.formats import coco
from threatscope.datasets.formats.documents import MALFORMED, describe_malformed
from threatscope.datasets.formats.file_tree import AmbiguousImageError, FileTree
from threatscope.datasets.formats.values import parse_numbers
from threatscope.evaluation.ground_truth import GroundTruth, read_json_file
from threatscope.evaluation.predictions import PREDICTIONS
from threatscope.evaluation.scan_output import has_faint_boxes, is_from_scan, scanned_images, with_faint_boxes

_CLASS_NAME_KEYS = ("category_name", "class_name", "category")

Entry = dict[str, Any]  # One result.


def read_complete_results(path: Path, truth: GroundTruth, dataset: Dataset) -> pl.DataFrame:
    """Return the file as a table of PREDICTIONS. Refuse it if it can be seen not to cover all of `dataset`."""
    document = read_json_file(path)
    if is_from_scan(document):
        unread = len(dataset.images) - len(only_scanned_images(dataset, document).images)
        if unread:
            raise ThreatscopeError(
                f"{path} is of a scan that did not read {unread:,} of the test images. Scan them all."
            )
    return parse_results(document, path, truth, dataset)


def parse_results(document: Any, path: Path, truth: GroundTruth, dataset: Dataset) -> pl.DataFrame:
    """Return the JSON `document` as a table of PREDICTIONS. Refuse it if it leaves out a whole split of `dataset`.

    It is a list of results, or a whole COCO file. Each result needs a `bbox` or a `segmentation`. `path` is for errors.
    """
    predictions = _parse_entries(document, path, truth)
    predicted_images = dataset.images.filter(pl.col("name").is_in(predictions["image"].implode()))
    uncovered = set(dataset.images["supplied_split"].drop_nulls()) - set(predicted_images["supplied_split"])
    if len(predictions) and uncovered:
        raise UsageError(
            f"{path} has no prediction for {format_list(sorted(uncovered))}. Say which split it covers, with --split."
        )
    return predictions


def only_scanned_images(dataset: Dataset, document: dict[str, Any]) -> Dataset:
    """Return the part of `dataset` that the scan in `document` read.

    An image that the scan never read would otherwise count as one in which the model found nothing.
    """
    tree = FileTree(Path(), dataset.images["name"], "")
    names = []
    for image in scanned_images(document):
        if "error" not in image:
            with suppress(AmbiguousImageError):
                names.append(tree.image_named(image["file_name"], ""))
    return dataset.where(pl.col("name").is_in([name for name in names if name]))


def _parse_entries(document: Any, path: Path, truth: GroundTruth) -> pl.DataFrame:
    entries = document.get("annotations") if isinstance(document, dict) else document
    if not isinstance(entries, list):
        raise ThreatscopeError(f"{path} should be a list of objects with image_id, category_id, bbox and score.")
    try:
        if has_faint_boxes(document):
            entries = with_faint_boxes(document)
    except MALFORMED as error:
        raise ThreatscopeError(f"{path} is not as a scan wrote it: {describe_malformed(error)}. Scan again.") from None

    find_class = _class_finder(truth, _declared_names(document, "categories", "name", path))
    find_image = _image_finder(truth, _declared_names(document, "images", "file_name", path))
    rows = []
    for number, entry in enumerate(entries, 1):
        try:
            box = coco.parse_annotation(entry, find_class(entry), str(path))
            (score,) = parse_numbers([entry["score"]])
            if not 0 <= score <= 1:
                raise ValueError(f"score is {score:g}, but should be from 0 to 1")
            rows.append((find_image(entry), box.name, score, *box.xyxy, coco.mask_json(box.mask)))
        except AmbiguousImageError as error:
            raise ThreatscopeError(f"{path}, prediction {number}: {error}") from None
        except MALFORMED as error:
            raise ThreatscopeError(f"{path}, prediction {number}: {describe_malformed(error)}.") from None
    return pl.DataFrame(rows, PREDICTIONS, orient="row")


def _declared_names(document: Any, kind: str, name_key: str, path: Path) -> dict[str, str]:
    """Return the names that a whole COCO file gives to its own ids of `images` or `categories`. A list has none."""
    try:
        listed = document.get(kind, []) if isinstance(document, dict) else []
        return {coco.normalise_id(entry["id"]): str(entry[name_key]) for entry in listed if entry.get(name_key)}
    except MALFORMED:
        raise ThreatscopeError(f"{path}: `{kind}` should be a list of objects with id and {name_key}.") from None


def _class_finder(truth: GroundTruth, declared_names: dict[str, str]) -> Callable[[Entry], str]:
    """Return a function that gives the ground truth's name for a result's class, or raises ValueError.

    A class's name decides where the results give one, because models and datasets number their classes differently.
    """
    classes_by_name = {fold(name): name for name in truth.category_ids.values()}

    def find_class(entry: Entry) -> str:
        category_id = coco.normalise_id(entry.get("category_id"))
        class_by_id = truth.category_ids.get(category_id)
        stated_names = (entry[key] for key in _CLASS_NAME_KEYS if isinstance(entry.get(key), str))
        name = next(stated_names, declared_names.get(category_id))

        if name is None:
            if class_by_id is not None:
                return class_by_id
            if isinstance(entry["category_id"], str) and fold(category_id) in classes_by_name:  # The id is a name.
                return classes_by_name[fold(category_id)]
            raise ValueError(f"category_id is {category_id}, but the truth's are {format_list(truth.category_ids)}")

        if class_by_id == f"{name} ({category_id})":  # Classes that share a name have their id after it.
            return class_by_id
        if fold(name) not in classes_by_name:
            known = format_list(classes_by_name.values())
            raise ValueError(f"its class is {name!r}, but the truth's are {known}. Give them the same names")
        return classes_by_name[fold(name)]

    return find_class


def _image_finder(truth: GroundTruth, declared_names: dict[str, str]) -> Callable[[Entry], str]:
    """Return a function that gives the ground truth's name for a result's image, or raises ValueError.

    A `file_name` decides where there is one. Otherwise `image_id` is read as the truth's id, and then as a file's name.
    """
    tree = FileTree(Path(), truth.dataset.images["name"], "")

    def find_by_name(name: Any) -> str:
        image = tree.image_named(name, "") if isinstance(name, str) else None
        if image is None:
            raise ValueError(f"the truth has no image {name!r}")
        return image

    def find_image(entry: Entry) -> str:
        if "file_name" in entry:
            return find_by_name(entry["file_name"] or entry["image_id"])
        image_id = coco.normalise_id(entry["image_id"])
        if tree.images and declared_names.get(image_id):  # A truth whose images have only ids has no names to go by.
            return find_by_name(declared_names[image_id])
        if image_id not in truth.image_ids:
            return find_by_name(entry["image_id"])
        image = truth.image_ids[image_id]
        if image is None:
            raise ValueError(
                f"image_id {entry['image_id']} is one image's number and another's name. Give file_name too"
            )
        return image

    return find_image
