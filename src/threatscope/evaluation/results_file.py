"""Anyone's predictions in COCO's results format, and the truth that their ids refer to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import polars as pl

from threatscope.config.service import Evaluate
from threatscope.core.decision import DecisionRule
from threatscope.data.checks import stop_on_errors
from threatscope.data.dataset import BOXES, IMAGES, SLICE, About, Dataset, findings_table
from threatscope.data.formats import coco
from threatscope.data.formats.labels import attribute_name, numbers
from threatscope.data.formats.tree import Ambiguous, Tree, fold, list_files, stem
from threatscope.data.outside import checked
from threatscope.data.slices import DIFFICULTY
from threatscope.errors import ThreatscopeError, UsageError, listing
from threatscope.evaluation.evidence import Evidence
from threatscope.evaluation.metrics import Figures, measure
from threatscope.evaluation.operating_point import OperatingPoint
from threatscope.evaluation.predictions import PREDICTIONS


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
    truth, dataset = load_truth(source, split, first_category, context, group)
    predictions = results_covering(results, truth, dataset)
    rule = DecisionRule.shared(dataset.about.threats, threshold)
    points = {"alarm": OperatingPoint(thresholds=dict(rule.alarm))}
    return measure(Evidence(dataset, predictions, rule), points, Evaluate(resamples=resamples))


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
        raise UsageError(f"--context names {listing(unknown)}, but the classes are {listing(about.classes, 30)}.")
    dataset = replace(truth.dataset.in_use(), about=about.model_copy(update={"context": context}))
    return truth, dataset.where(pl.col("supplied_split") == split) if split else dataset


def results_covering(results: Path, truth: Truth, dataset: Dataset) -> pl.DataFrame:
    """The predictions in `results`, which must not leave out a whole split of `dataset`."""
    predictions = read_results(results, truth)
    covered = dataset.images.filter(pl.col("name").is_in(predictions["image"].implode()))["supplied_split"]
    if len(predictions) and (idle := set(dataset.images["supplied_split"].drop_nulls()) - set(covered)):
        raise UsageError(
            f"{results} has no prediction for {listing(sorted(idle))}. Say which split it covers, with --split."
        )
    return predictions


def _sliced_coco_truth(path: Path, group: str | None, slices: Sequence[str]) -> Truth:
    """Each of `slices` is a key of the file's images, and so is `group`."""
    truth = truth_of_coco_file(path, group or "group")
    entries = list(coco.by_id(_json(path)["images"], "images", str(path)).values()) if slices or group else []
    for key in filter(None, [group, *slices]):
        if all(entry.get(key) is None for entry in entries):
            known = sorted({name for entry in entries for name in entry})
            raise UsageError(f"The images of {path} have no {key!r} to group or slice by. They have: {listing(known)}.")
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
            files = coco.files(Tree(folder, list_files(folder), source))
            if len(files) > 1:
                raise UsageError(
                    f"{source} has several COCO files, each with its own ids. Give one of {listing(files)}."
                )
            return _sliced_coco_truth(folder / files[0], group, slices)
    names = dataset.in_use().images["name"].to_list()
    ids: dict[str, str | None] = {str(number): name for number, name in enumerate(names, 1)}
    for name in names:
        if stem(name).isdecimal() and ids.setdefault(number := str(int(stem(name))), name) != name:
            ids[number] = None
    categories = {str(number): name for number, name in enumerate(dataset.about.classes, first_category)}
    return Truth(dataset, ids, categories)


def _json(path: Path) -> Any:
    if not path.is_file():
        raise UsageError(f"{path} does not exist.")
    return coco.parse(Tree(path.parent, [], str(path.parent)).text(path.name), str(path))


def truth_of_coco_file(path: Path, group: str = "group") -> Truth:
    """The file as it stands: nothing is mended, so that the figures equal those of COCO's own tools."""
    document = _json(path)
    try:
        images, categories = (coco.by_id(document[kind], kind, str(path)) for kind in ("images", "categories"))
        classes = _distinct({key: str(entry["name"]) for key, entry in categories.items()})
        names = _distinct({key: str(entry.get("file_name", key)) for key, entry in images.items()})
        rows = [_image_row(names[key], entry, group) for key, entry in images.items()]
        boxes = []
        for annotation in document["annotations"]:
            box = coco.box_of(annotation, classes[coco.identity(annotation["category_id"])], str(path))
            image = names[coco.identity(annotation["image_id"])]
            boxes.append((image, box.name, None, *box.xyxy, box.crowd, coco.mask_json(box.mask), None, None))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ThreatscopeError(f"{path} is not a COCO file of images, categories and annotations: {problem}.") from None
    about = About(classes=list(classes.values()), shown_as=str(path))
    table = pl.DataFrame(rows, IMAGES | {SLICE + DIFFICULTY: pl.String})
    dataset = Dataset(about, table, pl.DataFrame(boxes, BOXES, orient="row"), findings_table([]))
    return Truth(dataset, dict(names), classes)


def _image_row(name: str, entry: dict[str, Any], group: str) -> dict[str, Any]:
    keys = {"group": group, "unit": "unit", "supplied_split": "split", SLICE + DIFFICULTY: DIFFICULTY}
    sides = {side: int(float(entry.get(side) or 0)) or None for side in ("width", "height")}
    return {
        "name": name,
        **sides,
        **{column: str(entry[key]) for column, key in keys.items() if entry.get(key) is not None},
    }


def _distinct(names: dict[str, str]) -> dict[str, str]:
    return names if len(set(names.values())) == len(names) else {key: f"{name} ({key})" for key, name in names.items()}


def read_results(path: Path, truth: Truth) -> pl.DataFrame:
    document = _json(path)
    entries = document.get("annotations") if isinstance(document, dict) else document
    if not isinstance(entries, list):
        raise ThreatscopeError(f"{path} should be a list of objects with image_id, category_id, bbox and score.")
    image_of, rows = _image_finder(truth), []
    for place, entry in enumerate(entries, 1):
        try:
            if (category := coco.identity(entry["category_id"])) not in truth.category_ids:
                raise ValueError(f"category_id is {category}, but the truth's are {listing(truth.category_ids)}")
            box = coco.box_of(entry, truth.category_ids[category], str(path))
            (score,) = numbers([entry["score"]])
            if not 0 <= score <= 1:
                raise ValueError(f"score is {score:g}, but should be from 0 to 1")
            rows.append((image_of(entry), box.name, score, *box.xyxy, coco.mask_json(box.mask)))
        except (KeyError, TypeError, ValueError, Ambiguous) as error:
            problem = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ThreatscopeError(f"{path}, prediction {place}: {problem}.") from None
    return pl.DataFrame(rows, PREDICTIONS, orient="row")


def _image_finder(truth: Truth) -> Callable[[dict[str, Any]], str]:
    """A `file_name` decides where there is one; then `image_id`, as the truth's id or as a file's name."""
    tree = Tree(Path(), truth.dataset.images["name"], "")

    def find(entry: dict[str, Any]) -> str:
        given = entry.get("file_name") or entry["image_id"]
        if "file_name" not in entry and (key := coco.identity(given)) in truth.image_ids:
            if (image := truth.image_ids[key]) is None:
                raise ValueError(f"image_id {given} is one image's number and another's name. Give file_name too")
            return image
        if not isinstance(given, str) or (image := tree.image_named(given, "")) is None:
            raise ValueError(f"the truth has no image {given!r}")
        return image

    return find
