"""COCO average precision, under any weighting of the images.

hotcoco matches boxes once. Matching happens inside an image, so a slice or a bootstrap resample is only
another weighting of the same matches, and a thousand of them cost little more than one.
"""

import warnings
from dataclasses import dataclass
from typing import Any, Literal

import hotcoco
import numpy as np
import orjson
import polars as pl
from numpy.typing import NDArray
from scipy import sparse

from threatscope.data.dataset import CORNERS, Dataset
from threatscope.data.geometry import Floats, as_rle

IOUS = 10  # 0.50, 0.55, ... 0.95
RECALLS = np.linspace(0, 1, 101)
SIZES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}  # COCO's, by the box's area


@dataclass(frozen=True)
class ClassMatches:
    """One class's predictions, best first."""

    images: NDArray[np.int64]  # (N,): rows of the dataset's images
    scores: Floats  # (N,)
    hits: NDArray[np.bool_]  # (IOUS, N)
    ignored: NDArray[np.bool_]  # (IOUS, N): on a crowd box
    truths: Floats  # (images,): how many objects each image has

    def precisions(self, weights: Floats, ious: int = IOUS) -> Floats:
        """Interpolated precision at RECALLS. (R, images) weights give (R, ious, 101); NaN without objects."""
        # A plain false box only lowers the precision at the next hit, so each run of them is summed beforehand.
        special = (self.hits | self.ignored)[:ious].any(0)
        runs: NDArray[np.int64] = np.cumsum(special) - special
        places = np.flatnonzero(special)
        counts = sparse.csr_array((np.ones(len(runs)), (runs, self.images)), (len(places) + 1, len(self.truths)))
        seen = np.ascontiguousarray((counts @ weights.T).T[:, :-1]).cumsum(1)
        own = weights[:, self.images[places]]
        objects = weights @ self.truths

        curves = np.zeros((len(weights), ious, len(RECALLS)))
        for step in range(ious):
            hits, ignored = self.hits[step, places], self.ignored[step, places]
            judged = seen - (own * ignored).cumsum(1) if ignored.any() else seen
            caught = own.compress(hits, 1).cumsum(1)
            precision = np.zeros((len(weights), caught.shape[1] + 1))  # The last is for recalls never reached.
            np.divide(caught, np.maximum(judged.compress(hits, 1), 1e-12), out=precision[:, :-1])
            envelope = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
            for row in np.flatnonzero(objects):
                curves[row, step] = envelope[row, (caught[row] / objects[row]).searchsorted(RECALLS)]
        curves[objects == 0] = np.nan
        return curves


@dataclass(frozen=True)
class Matches:
    """The threat classes that have objects. Context classes count in no figure."""

    classes: dict[str, ClassMatches]
    images: int
    judge: hotcoco.COCOeval | None = None

    def by_size(self) -> dict[str, dict[str, float]]:
        """Sizes need a matching of their own, in which objects of other sizes are ignored."""
        if self.judge is None:
            return {name: {"map50": 0.0, "map50_95": 0.0} for name in SIZES}
        self.judge.params.areaRng, self.judge.params.areaRngLbl = (
            [list(limits) for limits in SIZES.values()],
            list(SIZES),
        )
        with warnings.catch_warnings(action="ignore"):
            self.judge.evaluate()
            self.judge.accumulate()
        curves = (self.judge.eval or {})["precision"][..., -1]  # (IoUs, recalls, classes, sizes), -1 without objects
        return {
            name: {"map50": float(own[0][own[0] >= 0].mean()), "map50_95": float(own[own >= 0].mean())}
            for name, own in zip(SIZES, np.moveaxis(curves, -1, 0), strict=True)
            if (own >= 0).any()
        }

    def average_precisions(self, weights: NDArray[Any] | None = None, ious: int = IOUS) -> Floats:
        """(R, classes, ious). Without weights, each image counts once."""
        weights = np.ones((1, self.images)) if weights is None else np.asarray(weights, float)
        result = np.empty((len(weights), len(self.classes), ious))
        for column, matches in enumerate(self.classes.values()):
            result[:, column] = matches.precisions(weights, ious).mean(2)
        return result

    def mean_ap(self) -> tuple[float, float]:
        """mAP50 and mAP50-95."""
        by_iou = over_classes(self.average_precisions())[0]
        return float(by_iou[0]), float(by_iou.mean())


def over_classes(average_precisions: Floats) -> Floats:
    """The mean over axis 1, of the classes that have objects."""
    present = np.isfinite(average_precisions).sum(1)
    return np.where(present, np.nansum(average_precisions, 1) / np.maximum(present, 1), np.nan)


def with_rows(table: pl.DataFrame, truth: Dataset) -> pl.DataFrame:
    """The threat rows of boxes or predictions, with `row`: their image's place in `truth.images`."""
    rows = truth.images.select(image="name", row=pl.int_range(pl.len()))
    return table.filter(~pl.col("class").is_in(truth.about.context)).join(rows, "image", maintain_order="left")


def match(truth: Dataset, predictions: pl.DataFrame, on: Literal["bbox", "segm"] = "bbox") -> Matches:
    boxes = with_rows(truth.boxes, truth)
    present = set(boxes.filter(~pl.col("crowd"))["class"])
    ids = {name: index for index, name in enumerate(name for name in truth.about.threats if name in present)}
    boxes, found = (
        table.filter(pl.col("class").is_in(list(ids))).with_columns(id=pl.col("class").replace_strict(ids, default=-1))
        for table in (boxes, with_rows(predictions, truth))
    )
    judge = _judge(truth, boxes, found, len(ids), on) if len(found) else None
    # A record for each image and class, in the images' order.
    cells = [cell for cell in judge.eval_imgs if cell and cell["dtIds"]] if judge else []
    scores, rows = found["score"].to_numpy(), found["row"].to_numpy()

    classes = {}
    for name, class_id in ids.items():
        own = [cell for cell in cells if cell["category_id"] == class_id]
        places = np.array([place - 1 for cell in own for place in cell["dtIds"]], int)
        order = np.argsort(-scores[places], kind="stable")
        matched, ignored = (
            np.concatenate([np.zeros((IOUS, 0), bool), *(np.array(cell[key], bool) for cell in own)], 1)[:, order]
            for key in ("dtMatches", "dtIgnore")
        )
        objects = boxes.filter(~pl.col("crowd"), id=class_id)["row"].to_numpy()
        truths = np.bincount(objects, minlength=len(truth.images)).astype(float)
        classes[name] = ClassMatches(rows[places][order], scores[places][order], matched & ~ignored, ignored, truths)
    return Matches(classes, len(truth.images), judge)


def _judge(truth: Dataset, boxes: pl.DataFrame, found: pl.DataFrame, classes: int, on: str) -> hotcoco.COCOeval:
    sizes = truth.images.select("width", "height").rows()

    def masks(table: pl.DataFrame) -> list[Any]:
        return [as_rle(orjson.loads(mask or "[]"), sizes[row]) for mask, row in table.select("mask", "row").rows()]

    objects = [
        {
            "id": number,
            "image_id": row,
            "category_id": class_id,
            "bbox": box,
            "area": box[2] * box[3],
            "iscrowd": int(crowd),
        }
        for number, (row, class_id, crowd, box) in enumerate(
            zip(boxes["row"], boxes["id"], boxes["crowd"], _xywh(boxes).tolist(), strict=True), 1
        )
    ]
    if on == "segm":
        objects = [entry | {"segmentation": mask} for entry, mask in zip(objects, masks(boxes), strict=True)]
    labels = hotcoco.COCO(
        {
            "images": [{"id": row, "width": width, "height": height} for row, (width, height) in enumerate(sizes)],
            "categories": [{"id": class_id, "name": str(class_id)} for class_id in range(classes)],
            "annotations": objects,
        }
    )
    results = np.column_stack([found["row"], _xywh(found), found["score"], found["id"]]).astype(float)
    judge = hotcoco.COCOeval(labels, labels.load_res(results, segmentation=masks(found) if on == "segm" else None), on)
    judge.params.areaRng, judge.params.areaRngLbl = [[0, 1e10]], ["all"]
    with warnings.catch_warnings(action="ignore"):  # That these are not COCO's own area ranges.
        judge.evaluate()
    return judge


def _xywh(table: pl.DataFrame) -> Floats:
    corners = table.select(CORNERS).to_numpy()
    return np.column_stack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
