"""Anyone's predictions in COCO's results format, and the truth that their ids refer to."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import polars as pl

from threatscope.config.names import attribute_name
from threatscope.config.service import Evaluate
from threatscope.core.decision import DecisionRule
from threatscope.core.errors import ThreatscopeError, UsageError, format_list
from threatscope.core.thresholds import OperatingPoint
from threatscope.datasets.dataset import BOXES, IMAGES, MODEL_LABELLED, SLICE, About, Dataset, findings_table
from threatscope.datasets.external import checked
from threatscope.datasets.formats import coco, label_studio
from threatscope.datasets.formats.documents import MALFORMED, load_json, problem
from threatscope.datasets.formats.labels import DIFFICULT, numbers
from threatscope.datasets.formats.tree import Ambiguous, Tree, fold, list_files, split_named, split_of_file
from threatscope.datasets.formats.unread import UNREAD
from threatscope.datasets.ingestion.boxes import box_row
from threatscope.datasets.ingestion.model_labels import labels_by_image
from threatscope.datasets.slices import DIFFICULTY
from threatscope.datasets.validation.checks import stop_on_errors
from threatscope.evaluation.metrics import Figures, measure
from threatscope.evaluation.predictions import PREDICTIONS
from threatscope.evaluation.result import EvaluationResult
from threatscope.evaluation.scan_results import (
    cut_note,
    has_faint_boxes,
    is_from_scan,
    scanned_images,
    with_faint_boxes,
)
from threatscope.io.file_names import stem
from threatscope.io.review_tags import TAG, has_tag, is_altered, matches_tag

_NAME_KEYS = ("category_name", "class_name", "category")


@dataclass(frozen=True)
class Truth:
    dataset: Dataset
    image_ids: dict[str, str | None]  # None for an id that could mean two images.
    category_ids: dict[str, str]


def score(
    source: str,
    results: Path,
    threshold: float,
    split: str | None,
    first_category: int,
    context: list[str],
    group: str | None,
    resamples: int,
) -> Figures:
    document = _json(results)
    truth, dataset = load_truth(source, split, first_category, context, group)
    if is_from_scan(document):  # What is context to the model is no threat.
        known = set(map(fold, document["info"].get("context", [])))
        context = list(dict.fromkeys([*context, *(name for name in dataset.about.classes if fold(name) in known)]))
        dataset = replace(dataset, about=dataset.about.model_copy(update={"context": context}))
    predictions = _covering(document, results, truth, dataset)
    rule = DecisionRule.shared(dataset.about.threats, threshold)
    points = {"alarm": OperatingPoint(thresholds=dict(rule.alarm))}
    notes = cut_note(document, predictions, threshold)
    if is_from_scan(document):
        total, dataset = len(dataset.images), _only_scanned(dataset, document)
        if left_out := total - len(dataset.images):
            notes.append(f"The scan did not read {left_out:,} of the truth's {total:,} images. They are left out.")
    figures = measure(EvaluationResult(dataset, predictions, rule), points, Evaluate(resamples=resamples))
    return figures | {"notes": [*notes, *figures["notes"]]}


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
    about = truth.dataset.about
    if unknown := [name for name in context if name not in about.classes]:
        raise UsageError(
            f"--context names {format_list(unknown)}, but the classes are {format_list(about.classes, 30)}."
        )
    dataset = replace(truth.dataset.in_use(), about=about.model_copy(update={"context": context}))
    return truth, dataset.where(pl.col("supplied_split") == split) if split else dataset


def results_covering(results: Path, truth: Truth, dataset: Dataset) -> pl.DataFrame:
    """The predictions in `results`, which must be of all of `dataset`, as far as the file lets us tell."""
    document = _json(results)
    if is_from_scan(document) and (unread := len(dataset.images) - len(_only_scanned(dataset, document).images)):
        raise ThreatscopeError(
            f"{results} is of a scan that did not read {unread:,} of the test images. Scan them all."
        )
    return _covering(document, results, truth, dataset)


def _covering(document: Any, results: Path, truth: Truth, dataset: Dataset) -> pl.DataFrame:
    """The predictions in `document`, which must not leave out a whole split of `dataset`."""
    predictions = _predictions(document, results, truth)
    covered = dataset.images.filter(pl.col("name").is_in(predictions["image"].implode()))["supplied_split"]
    if len(predictions) and (idle := set(dataset.images["supplied_split"].drop_nulls()) - set(covered)):
        raise UsageError(
            f"{results} has no prediction for {format_list(sorted(idle))}. Say which split it covers, with --split."
        )
    return predictions


def _only_scanned(dataset: Dataset, document: dict[str, Any]) -> Dataset:
    """An image that the scan never read would count as one in which the model found nothing."""
    tree = Tree(Path(), dataset.images["name"], "")
    names = []
    for image in scanned_images(document):
        if "error" not in image:
            with suppress(Ambiguous):
                names.append(tree.image_named(image["file_name"], ""))
    return dataset.where(pl.col("name").is_in([name for name in names if name]))


def _sliced_coco_truth(path: Path, group: str | None, slices: Sequence[str]) -> Truth:
    """Each of `slices` is a key of the file's images, and so is `group`."""
    truth = truth_of_coco_file(path, group or "group")
    entries = list(coco.by_id(_json(path)["images"], "images", str(path)).values()) if slices or group else []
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
    with checked(source, {"group": group, "slices": list(slices)}) as (folder, dataset):
        stop_on_errors(dataset, lambda _: "convert the dataset with --set-aside, and score that")
        if dataset.about.read_as == ["coco"]:
            tree = Tree(folder, list_files(folder), source)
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
    categories = {str(number): name for number, name in enumerate(dataset.about.classes, first_category)}
    return Truth(dataset, ids, categories)


def _without_doubted(listed: Dataset, checked_folder: Dataset, file: str) -> Dataset:
    """Sets aside the images that the COCO `file` lists as clean, but that the rest of its folder leaves in doubt."""
    reason = pl.col("set_aside").fill_null(pl.when(checked_folder.has_threat()).then(pl.lit(UNREAD)))
    reasons = dict(checked_folder.images.select("name", reason).rows())
    tree = Tree(Path(), reasons, "")
    without_boxes = listed.images.filter(~listed.has_threat())["name"]
    on_disk = {name: tree.image_named(label_studio.name_on_disk(tree, name), file) for name in without_boxes}
    return listed.setting_aside({name: reasons[image] for name, image in on_disk.items() if image and reasons[image]})


def _json(path: Path) -> Any:
    if not path.is_file():
        raise UsageError(f"{path} does not exist.")
    return load_json(Tree(path.parent, [], str(path).removesuffix(path.name)), path.name)


def truth_of_coco_file(path: Path, group: str = "group") -> Truth:
    """The file as it stands: nothing is mended, so that the figures equal those of COCO's own tools.

    Only what CVAT means is read differently: its rotated boxes are rotated, and its masks are not crowds.
    """
    document = _json(path)
    try:
        images, categories = (coco.by_id(document[kind], kind, str(path)) for kind in ("images", "categories"))
        classes = _distinct({key: str(entry["name"]) for key, entry in categories.items()})
        names = _distinct({key: str(entry.get("file_name", key)) for key, entry in images.items()})
        split = split_of_file(f"{path.parent.name}/{path.name}")
        rows = [_image_row(names[key], entry, group, split) for key, entry in images.items()]
        boxes = []
        from_cvat = coco.is_from_cvat(document)
        for annotation in document["annotations"]:
            box = coco.box_of(annotation, classes[coco.identity(annotation["category_id"])], str(path), from_cvat)
            image = names[coco.identity(annotation["image_id"])]
            boxes.append(box_row(image, box._replace(mask=coco.mask_json(box.mask)), None))
    except MALFORMED as error:
        message = f"{path} is not a COCO file of images, categories and annotations: {problem(error)}."
        raise ThreatscopeError(message) from None
    about = About(classes=list(classes.values()), shown_as=str(path))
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
        "supplied_split": split_named(split) or split or file_split,
        **sides,
        **{column: fold(str(entry[key])) for column, key in keys.items() if entry.get(key) is not None},
    }


def _distinct(names: dict[str, str]) -> dict[str, str]:
    return names if len(set(names.values())) == len(names) else {key: f"{name} ({key})" for key, name in names.items()}


def read_results(path: Path, truth: Truth) -> pl.DataFrame:
    """A table of PREDICTIONS. Each result needs a `bbox` or a `segmentation`."""
    return _predictions(_json(path), path, truth)


def _predictions(document: Any, path: Path, truth: Truth) -> pl.DataFrame:
    entries = document.get("annotations") if isinstance(document, dict) else document
    if not isinstance(entries, list):
        raise ThreatscopeError(f"{path} should be a list of objects with image_id, category_id, bbox and score.")
    try:
        entries = with_faint_boxes(document) if has_faint_boxes(document) else entries
    except MALFORMED as error:
        raise ThreatscopeError(f"{path} is not as a scan wrote it: {problem(error)}. Scan again.") from None
    class_of = _class_finder(truth, _declared(document, "categories", "name", path))
    image_of = _image_finder(truth, _declared(document, "images", "file_name", path))
    rows = []
    for place, entry in enumerate(entries, 1):
        try:
            box = coco.box_of(entry, class_of(entry), str(path))
            (score,) = numbers([entry["score"]])
            if not 0 <= score <= 1:
                raise ValueError(f"score is {score:g}, but should be from 0 to 1")
            rows.append((image_of(entry), box.name, score, *box.xyxy, coco.mask_json(box.mask)))
        except Ambiguous as error:
            raise ThreatscopeError(f"{path}, prediction {place}: {error}") from None
        except MALFORMED as error:
            raise ThreatscopeError(f"{path}, prediction {place}: {problem(error)}.") from None
    return pl.DataFrame(rows, PREDICTIONS, orient="row")


def _declared(document: Any, kind: str, name_key: str, path: Path) -> dict[str, str]:
    """The names that results in the form of a whole COCO file give to their own ids of images or categories."""
    try:
        listed = document.get(kind, []) if isinstance(document, dict) else []
        return {coco.identity(entry["id"]): str(entry[name_key]) for entry in listed if entry.get(name_key)}
    except MALFORMED:
        raise ThreatscopeError(f"{path}: `{kind}` should be a list of objects with id and {name_key}.") from None


def _class_finder(truth: Truth, declared: dict[str, str]) -> Callable[[dict[str, Any]], str]:
    """A class's name decides where there is one, because models and datasets number their classes differently."""
    by_name = {fold(name): name for name in truth.category_ids.values()}

    def find(entry: dict[str, Any]) -> str:
        category = coco.identity(entry.get("category_id"))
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
    tree = Tree(Path(), truth.dataset.images["name"], "")

    def find(entry: dict[str, Any]) -> str:
        # A truth whose images have only ids has no names to go by.
        if "file_name" not in entry and tree.images and (name := declared.get(coco.identity(entry["image_id"]))):
            entry = entry | {"file_name": name}
        given = entry.get("file_name") or entry["image_id"]
        if "file_name" not in entry and (key := coco.identity(given)) in truth.image_ids:
            if (image := truth.image_ids[key]) is None:
                raise ValueError(f"image_id {given} is one image's number and another's name. Give file_name too")
            return image
        if not isinstance(given, str) or (image := tree.image_named(given, "")) is None:
            raise ValueError(f"the truth has no image {given!r}")
        return image

    return find
