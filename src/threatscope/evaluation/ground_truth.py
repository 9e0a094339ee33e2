"""Loads the labels that a COCO results file is scored against, with the ids by which results refer to them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import polars as pl

from threatscope.config.names import attribute_name, fold
from threatscope.core.errors import ThreatscopeError, UsageError, format_list
from threatscope.datasets.dataset import BOXES, IMAGES, MODEL_LABELLED, SLICE, Dataset, DatasetInfo, findings_table
from threatscope.datasets.external import open_and_check
from threatscope.datasets.formats import coco, label_studio
from threatscope.datasets.formats.documents import MALFORMED, describe_malformed, load_json
from threatscope.datasets.formats.file_tree import FileTree, list_files, parse_split_name, split_of_file
from threatscope.datasets.formats.labels import DIFFICULT
from threatscope.datasets.formats.unread import UNREAD
from threatscope.datasets.ingestion.boxes import box_row
from threatscope.datasets.ingestion.model_labels import labels_by_image
from threatscope.datasets.slices import DIFFICULTY
from threatscope.datasets.validation.checks import stop_on_errors
from threatscope.io.file_names import stem
from threatscope.io.review_tags import TAG, has_tag, is_altered, matches_tag


@dataclass(frozen=True)
class GroundTruth:
    """A labelled dataset, and what the `image_id` and `category_id` of a COCO result mean in it."""

    dataset: Dataset
    image_ids: dict[str, str | None]  # Each id's image name, or None for an id that could mean two images.
    category_ids: dict[str, str]  # Each id's class name.


def load_truth(
    source: str,
    split: str | None,
    first_category: int,
    context: list[str],
    group: str | None,
    slices: Sequence[str] = (),
) -> tuple[GroundTruth, Dataset]:
    """Return the whole ground truth, which gives the ids their meaning, and the part of it to score on.

    `source` is a COCO file, or a dataset in any format. `first_category` is the id of the first class in a format that
    has no ids. `context` names the classes that are no threats. `group` and `slices` name attributes of the images.
    """
    if source.lower().endswith(".json"):
        truth = _load_coco_file(Path(source), group, slices)
    else:
        truth = _load_folder(source, first_category, group, slices)
    info = truth.dataset.info
    if unknown := [name for name in context if name not in info.classes]:
        raise UsageError(
            f"--context names {format_list(unknown)}, but the classes are {format_list(info.classes, 30)}."
        )
    dataset = replace(truth.dataset.in_use(), info=info.model_copy(update={"context": context}))
    if split:
        dataset = dataset.where(pl.col("supplied_split") == split)
    return truth, dataset


def read_json_file(path: Path) -> Any:
    """Return the content of a JSON file. A missing or malformed file gets an error that names it."""
    if not path.is_file():
        raise UsageError(f"{path} does not exist.")
    return load_json(FileTree(path.parent, [], str(path).removesuffix(path.name)), path.name)


def _load_folder(source: str, first_category: int, group: str | None, slices: Sequence[str]) -> GroundTruth:
    """Load a dataset's folder. One in COCO's format keeps its own ids."""
    with open_and_check(source, {"group": group, "slices": list(slices)}) as (folder, dataset):
        stop_on_errors(dataset, lambda _: "convert the dataset with --set-aside, and score that")
        if dataset.info.read_as != ["coco"]:
            return _with_ids_of_conversion(dataset, first_category)
        files = coco.main_files(FileTree(folder, list_files(folder), source))
        if len(files) != 1:
            raise UsageError(
                f"{source} should have one COCO file of objects, since each has its own ids. "
                f"Give one of: {format_list(files)}."
            )
        truth = _load_coco_file(folder / files[0], group, slices)
        return replace(truth, dataset=_set_aside_doubtful_images(truth.dataset, dataset, files[0]))


def _with_ids_of_conversion(dataset: Dataset, first_category: int) -> GroundTruth:
    """Number the images and classes as `convert --to coco` does. A file called `17.jpg` also answers to the id 17."""
    names = dataset.in_use().images["name"].to_list()
    image_ids: dict[str, str | None] = {str(number): name for number, name in enumerate(names, 1)}
    for name in names:
        if not stem(name).isdecimal():
            continue
        number = str(int(stem(name)))
        is_taken = number in image_ids and image_ids[number] != name
        image_ids[number] = None if is_taken else name
    category_ids = {str(number): name for number, name in enumerate(dataset.info.classes, first_category)}
    return GroundTruth(dataset, image_ids, category_ids)


def _set_aside_doubtful_images(listed: Dataset, checked_folder: Dataset, file: str) -> Dataset:
    """Set aside the images that the COCO `file` lists as clean, but that the rest of its folder leaves in doubt.

    `listed` is what the file says, and `checked_folder` is what validation made of the whole folder.
    """
    reason = pl.col("set_aside").fill_null(pl.when(checked_folder.has_threat()).then(pl.lit(UNREAD)))
    reasons_on_disk = dict(checked_folder.images.select("name", reason).rows())
    tree = FileTree(Path(), reasons_on_disk, "")
    reasons = {}
    for name in listed.images.filter(~listed.has_threat())["name"]:
        on_disk = tree.image_named(label_studio.name_on_disk(tree, name), file)
        if on_disk and reasons_on_disk[on_disk]:
            reasons[name] = reasons_on_disk[on_disk]
    return listed.with_set_aside(reasons)


def _load_coco_file(path: Path, group: str | None, slices: Sequence[str]) -> GroundTruth:
    """Load a COCO file as it stands. Nothing is mended, so that the metrics equal those of COCO's own tools.

    `group` and each of `slices` is a key of the file's images.
    """
    document = read_json_file(path)
    try:
        images = coco.index_by_id(document["images"], "images", str(path))
        categories = coco.index_by_id(document["categories"], "categories", str(path))
        classes = _make_distinct({key: str(entry["name"]) for key, entry in categories.items()})
        names = _make_distinct({key: str(entry.get("file_name", key)) for key, entry in images.items()})
        split = split_of_file(f"{path.parent.name}/{path.name}")
        image_rows = [_image_row(names[key], entry, group or "group", split) for key, entry in images.items()]
        box_rows = _box_rows(document, names, classes, path)
    except MALFORMED as error:
        message = f"{path} is not a COCO file of images, categories and annotations: {describe_malformed(error)}."
        raise ThreatscopeError(message) from None

    entries = list(images.values())
    _require_keys(entries, [key for key in (group, *slices) if key], path)
    table = pl.DataFrame(image_rows, IMAGES | {SLICE + DIFFICULTY: pl.String, SLICE + DIFFICULT: pl.String})
    for key in slices:
        values = [None if entry.get(key) is None else fold(str(entry[key])) for entry in entries]
        table = table.with_columns(pl.Series(SLICE + attribute_name(key), values, pl.String))
    info = DatasetInfo(classes=list(classes.values()), shown_as=str(path))
    dataset = Dataset(info, table, pl.DataFrame(box_rows, BOXES, orient="row"), findings_table([]))
    return GroundTruth(_mark_model_labels(dataset, coco.is_model_labelled(document)), dict(names), classes)


def _require_keys(entries: list[dict[str, Any]], keys: list[str], path: Path) -> None:
    """Raise UsageError if one of `keys` is in none of the entries of a COCO file's images."""
    for key in keys:
        if all(entry.get(key) is None for entry in entries):
            known = sorted({name for entry in entries for name in entry})
            raise UsageError(
                f"The images of {path} have no {key!r} to group or slice by. They have: {format_list(known)}."
            )


def _box_rows(document: Any, image_names: dict[str, str], classes: dict[str, str], path: Path) -> list[Any]:
    """Return the annotations as rows of BOXES. In a file from CVAT, boxes may be rotated, and masks are not crowds."""
    from_cvat = coco.is_from_cvat(document)
    rows = []
    for annotation in document["annotations"]:
        class_name = classes[coco.normalise_id(annotation["category_id"])]
        box = coco.parse_annotation(annotation, class_name, str(path), from_cvat)
        image = image_names[coco.normalise_id(annotation["image_id"])]
        rows.append(box_row(image, box._replace(mask=coco.mask_json(box.mask)), None))
    return rows


def _image_row(name: str, entry: dict[str, Any], group: str, file_split: str | None) -> dict[str, Any]:
    """Return an entry of `images` as a row of IMAGES. Its own `split` outranks the one that its file's name gives."""
    split = fold(str(entry.get("split") or ""))
    row: dict[str, Any] = {"name": name, "supplied_split": parse_split_name(split) or split or file_split}
    for side in ("width", "height"):
        row[side] = int(float(entry.get(side) or 0)) or None
    keys_by_column = {"group": group, "unit": "unit", SLICE + DIFFICULTY: DIFFICULTY, SLICE + DIFFICULT: DIFFICULT}
    for column, key in keys_by_column.items():
        if entry.get(key) is not None:
            row[column] = fold(str(entry[key]))
    return row


def _mark_model_labels(dataset: Dataset, file_is_model_labelled: bool) -> Dataset:
    """Mark the images whose labels are a model's, by the tag that a review set puts in a name, or else by the file."""
    labels = labels_by_image(dataset.where(pl.col("name").str.contains(TAG)))

    def is_model_labelled(name: str, width: int | None, height: int | None) -> bool:
        has_model_labels = matches_tag(name, labels.get(name, [])) if has_tag(name) else file_is_model_labelled
        if has_model_labels:
            return True
        # A tag cannot show that labels were corrected once its image has been resized.
        return bool(width and height and is_altered(name, (width, height), None))

    sizes = dataset.images.select("name", "width", "height").rows()
    names = [name for name, width, height in sizes if is_model_labelled(name, width, height)]
    role = pl.when(pl.col("name").is_in(names)).then(pl.lit(MODEL_LABELLED))
    return replace(dataset, images=dataset.images.with_columns(model_role=role))


def _make_distinct(names_by_id: dict[str, str]) -> dict[str, str]:
    """If two ids share a name, put every name's id after it, as in `gun (3)`."""
    if len(set(names_by_id.values())) == len(names_by_id):
        return names_by_id
    return {key: f"{name} ({key})" for key, name in names_by_id.items()}
