"""Anyone's predictions in COCO's results format, and the truth that their ids refer to."""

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
from threatscope.datasets.formats.labels import parse_numbers
from threatscope.evaluation.ground_truth import Truth, read_json_file
from threatscope.evaluation.predictions import PREDICTIONS
from threatscope.evaluation.scan_output import (
    has_faint_boxes,
    is_from_scan,
    scanned_images,
    with_faint_boxes,
)

_NAME_KEYS = ("category_name", "class_name", "category")


def results_covering(results: Path, truth: Truth, dataset: Dataset) -> pl.DataFrame:
    """The predictions in `results`, which must be of all of `dataset`, as far as the file lets us tell."""
    document = read_json_file(results)
    if is_from_scan(document) and (unread := len(dataset.images) - len(only_scanned_images(dataset, document).images)):
        raise ThreatscopeError(
            f"{results} is of a scan that did not read {unread:,} of the test images. Scan them all."
        )
    return predictions_covering(document, results, truth, dataset)


def predictions_covering(document: Any, results: Path, truth: Truth, dataset: Dataset) -> pl.DataFrame:
    """The predictions in `document`, which must not leave out a whole split of `dataset`."""
    predictions = _predictions(document, results, truth)
    covered = dataset.images.filter(pl.col("name").is_in(predictions["image"].implode()))["supplied_split"]
    if len(predictions) and (idle := set(dataset.images["supplied_split"].drop_nulls()) - set(covered)):
        raise UsageError(
            f"{results} has no prediction for {format_list(sorted(idle))}. Say which split it covers, with --split."
        )
    return predictions


def only_scanned_images(dataset: Dataset, document: dict[str, Any]) -> Dataset:
    """An image that the scan never read would count as one in which the model found nothing."""
    tree = FileTree(Path(), dataset.images["name"], "")
    names = []
    for image in scanned_images(document):
        if "error" not in image:
            with suppress(AmbiguousImageError):
                names.append(tree.image_named(image["file_name"], ""))
    return dataset.where(pl.col("name").is_in([name for name in names if name]))


def read_results(path: Path, truth: Truth) -> pl.DataFrame:
    """A table of PREDICTIONS. Each result needs a `bbox` or a `segmentation`."""
    return _predictions(read_json_file(path), path, truth)


def _predictions(document: Any, path: Path, truth: Truth) -> pl.DataFrame:
    entries = document.get("annotations") if isinstance(document, dict) else document
    if not isinstance(entries, list):
        raise ThreatscopeError(f"{path} should be a list of objects with image_id, category_id, bbox and score.")
    try:
        entries = with_faint_boxes(document) if has_faint_boxes(document) else entries
    except MALFORMED as error:
        raise ThreatscopeError(f"{path} is not as a scan wrote it: {describe_malformed(error)}. Scan again.") from None
    class_of = _class_finder(truth, _declared(document, "categories", "name", path))
    image_of = _image_finder(truth, _declared(document, "images", "file_name", path))
    rows = []
    for place, entry in enumerate(entries, 1):
        try:
            box = coco.parse_annotation(entry, class_of(entry), str(path))
            (score,) = parse_numbers([entry["score"]])
            if not 0 <= score <= 1:
                raise ValueError(f"score is {score:g}, but should be from 0 to 1")
            rows.append((image_of(entry), box.name, score, *box.xyxy, coco.mask_json(box.mask)))
        except AmbiguousImageError as error:
            raise ThreatscopeError(f"{path}, prediction {place}: {error}") from None
        except MALFORMED as error:
            raise ThreatscopeError(f"{path}, prediction {place}: {describe_malformed(error)}.") from None
    return pl.DataFrame(rows, PREDICTIONS, orient="row")


def _declared(document: Any, kind: str, name_key: str, path: Path) -> dict[str, str]:
    """The names that results in the form of a whole COCO file give to their own ids of images or categories."""
    try:
        listed = document.get(kind, []) if isinstance(document, dict) else []
        return {coco.normalise_id(entry["id"]): str(entry[name_key]) for entry in listed if entry.get(name_key)}
    except MALFORMED:
        raise ThreatscopeError(f"{path}: `{kind}` should be a list of objects with id and {name_key}.") from None


def _class_finder(truth: Truth, declared: dict[str, str]) -> Callable[[dict[str, Any]], str]:
    """A class's name decides where there is one, because models and datasets number their classes differently."""
    by_name = {fold(name): name for name in truth.category_ids.values()}

    def find(entry: dict[str, Any]) -> str:
        category = coco.normalise_id(entry.get("category_id"))
        name = next((entry[key] for key in _NAME_KEYS if isinstance(entry.get(key), str)), declared.get(category))
        by_id = truth.category_ids.get(category)
        if name is None and by_id is None:
            if isinstance(entry["category_id"], str) and fold(category) in by_name:
                return by_name[fold(category)]
            raise ValueError(f"category_id is {category}, but the truth's are {format_list(truth.category_ids)}")
        # Classes that share a name have their id after it.
        if by_id is not None and (name is None or by_id == f"{name} ({category})"):
            return by_id
        if fold(str(name)) not in by_name:
            raise ValueError(
                f"its class is {name!r}, but the truth's are {format_list(by_name.values())}. Give them the same names"
            )
        return by_name[fold(str(name))]

    return find


def _image_finder(truth: Truth, declared: dict[str, str]) -> Callable[[dict[str, Any]], str]:
    """A `file_name` decides where there is one; then `image_id`, as the truth's id or as a file's name."""
    tree = FileTree(Path(), truth.dataset.images["name"], "")

    def find(entry: dict[str, Any]) -> str:
        # A truth whose images have only ids has no names to go by.
        if "file_name" not in entry and tree.images and (name := declared.get(coco.normalise_id(entry["image_id"]))):
            entry = entry | {"file_name": name}
        given = entry.get("file_name") or entry["image_id"]
        if "file_name" not in entry and (key := coco.normalise_id(given)) in truth.image_ids:
            if (image := truth.image_ids[key]) is None:
                raise ValueError(f"image_id {given} is one image's number and another's name. Give file_name too")
            return image
        if not isinstance(given, str) or (image := tree.image_named(given, "")) is None:
            raise ValueError(f"the truth has no image {given!r}")
        return image

    return find
