"""Anyone's predictions in COCO's results format, and the truth that their ids refer to."""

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
class Truth:
    dataset: Dataset
    image_ids: dict[str, str | None]  # None for an id that could mean two images.
    category_ids: dict[str, str]


def load_truth(
    source: str,
    split: str | None,
    first_category: int,
    context: list[str],
    group: str | None,
    slices: Sequence[str] = (),
) -> tuple[Truth, Dataset]:
    """The whole truth, which gives the ids their meaning, and the part of it to score on."""
    truth = _truth(source, first_category, group, slices)
    about = truth.dataset.info
    if unknown := [name for name in context if name not in about.classes]:
        raise UsageError(
            f"--context names {format_list(unknown)}, but the classes are {format_list(about.classes, 30)}."
        )
    dataset = replace(truth.dataset.in_use(), info=about.model_copy(update={"context": context}))
    return truth, dataset.where(pl.col("supplied_split") == split) if split else dataset


def _sliced_coco_truth(path: Path, group: str | None, slices: Sequence[str]) -> Truth:
    """Each of `slices` is a key of the file's images, and so is `group`."""
    truth = truth_of_coco_file(path, group or "group")
    entries = (
        list(coco.index_by_id(read_json_file(path)["images"], "images", str(path)).values()) if slices or group else []
    )
    for key in filter(None, [group, *slices]):
        if all(entry.get(key) is None for entry in entries):
            known = sorted({name for entry in entries for name in entry})
            raise UsageError(
                f"The images of {path} have no {key!r} to group or slice by. They have: {format_list(known)}."
            )
    images = truth.dataset.images
    for key in slices:
        values = [None if entry.get(key) is None else fold(str(entry[key])) for entry in entries]
        images = images.with_columns(pl.Series(SLICE + attribute_name(key), values, pl.String))
    return replace(truth, dataset=replace(truth.dataset, images=images))


def _truth(source: str, first_category: int, group: str | None, slices: Sequence[str]) -> Truth:
    """A folder in COCO's format has ids of its own. Any other is numbered as `convert --to coco` numbers it."""
    if source.lower().endswith(".json"):
        return _sliced_coco_truth(Path(source), group, slices)
    with open_and_check(source, {"group": group, "slices": list(slices)}) as (folder, dataset):
        stop_on_errors(dataset, lambda _: "convert the dataset with --set-aside, and score that")
        if dataset.info.read_as == ["coco"]:
            tree = FileTree(folder, list_files(folder), source)
            files = coco.main_files(tree)
            if len(files) != 1:
                raise UsageError(
                    f"{source} should have one COCO file of objects, since each has its own ids. "
                    f"Give one of: {format_list(files)}."
                )
            truth = _sliced_coco_truth(folder / files[0], group, slices)
            return replace(truth, dataset=_without_doubted(truth.dataset, dataset, files[0]))
    names = dataset.in_use().images["name"].to_list()
    ids: dict[str, str | None] = {str(number): name for number, name in enumerate(names, 1)}
    for name in names:
        if stem(name).isdecimal() and ids.setdefault(number := str(int(stem(name))), name) != name:
            ids[number] = None
    categories = {str(number): name for number, name in enumerate(dataset.info.classes, first_category)}
    return Truth(dataset, ids, categories)


def _without_doubted(listed: Dataset, checked_folder: Dataset, file: str) -> Dataset:
    """Sets aside the images that the COCO `file` lists as clean, but that the rest of its folder leaves in doubt."""
    reason = pl.col("set_aside").fill_null(pl.when(checked_folder.has_threat()).then(pl.lit(UNREAD)))
    reasons = dict(checked_folder.images.select("name", reason).rows())
    tree = FileTree(Path(), reasons, "")
    without_boxes = listed.images.filter(~listed.has_threat())["name"]
    on_disk = {name: tree.image_named(label_studio.name_on_disk(tree, name), file) for name in without_boxes}
    return listed.with_set_aside({name: reasons[image] for name, image in on_disk.items() if image and reasons[image]})


def read_json_file(path: Path) -> Any:
    if not path.is_file():
        raise UsageError(f"{path} does not exist.")
    return load_json(FileTree(path.parent, [], str(path).removesuffix(path.name)), path.name)


def truth_of_coco_file(path: Path, group: str = "group") -> Truth:
    """The file as it stands: nothing is mended, so that the figures equal those of COCO's own tools.

    Only what CVAT means is read differently: its rotated boxes are rotated, and its masks are not crowds.
    """
    document = read_json_file(path)
    try:
        images, categories = (coco.index_by_id(document[kind], kind, str(path)) for kind in ("images", "categories"))
        classes = _distinct({key: str(entry["name"]) for key, entry in categories.items()})
        names = _distinct({key: str(entry.get("file_name", key)) for key, entry in images.items()})
        split = split_of_file(f"{path.parent.name}/{path.name}")
        rows = [_image_row(names[key], entry, group, split) for key, entry in images.items()]
        boxes = []
        from_cvat = coco.is_from_cvat(document)
        for annotation in document["annotations"]:
            box = coco.parse_annotation(
                annotation, classes[coco.normalise_id(annotation["category_id"])], str(path), from_cvat
            )
            image = names[coco.normalise_id(annotation["image_id"])]
            boxes.append(box_row(image, box._replace(mask=coco.mask_json(box.mask)), None))
    except MALFORMED as error:
        message = f"{path} is not a COCO file of images, categories and annotations: {describe_malformed(error)}."
        raise ThreatscopeError(message) from None
    about = DatasetInfo(classes=list(classes.values()), shown_as=str(path))
    table = pl.DataFrame(rows, IMAGES | {SLICE + DIFFICULTY: pl.String, SLICE + DIFFICULT: pl.String})
    dataset = Dataset(about, table, pl.DataFrame(boxes, BOXES, orient="row"), findings_table([]))
    return Truth(_with_model_roles(dataset, coco.is_model_labelled(document)), dict(names), classes)


def _with_model_roles(dataset: Dataset, is_model_labelled: bool) -> Dataset:
    """Marks the images whose labels are a model's, by their review set's tag or else by what their file says."""
    labels = labels_by_image(dataset.where(pl.col("name").str.contains(TAG)))
    names = [
        name
        for name, width, height in dataset.images.select("name", "width", "height").rows()
        if (matches_tag(name, labels.get(name, [])) if has_tag(name) else is_model_labelled)
        or (width and height and is_altered(name, (width, height), None))
    ]
    role = pl.when(pl.col("name").is_in(names)).then(pl.lit(MODEL_LABELLED))
    return replace(dataset, images=dataset.images.with_columns(model_role=role))


def _image_row(name: str, entry: dict[str, Any], group: str, file_split: str | None) -> dict[str, Any]:
    """The image's own `split` outranks the one that its file's name gives."""
    split = fold(str(entry.get("split") or ""))
    keys = {"group": group, "unit": "unit", SLICE + DIFFICULTY: DIFFICULTY}
    keys[SLICE + DIFFICULT] = DIFFICULT
    sides = {side: int(float(entry.get(side) or 0)) or None for side in ("width", "height")}
    return {
        "name": name,
        "supplied_split": parse_split_name(split) or split or file_split,
        **sides,
        **{column: fold(str(entry[key])) for column, key in keys.items() if entry.get(key) is not None},
    }


def _distinct(names: dict[str, str]) -> dict[str, str]:
    return names if len(set(names.values())) == len(names) else {key: f"{name} ({key})" for key, name in names.items()}
