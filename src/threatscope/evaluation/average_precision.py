"""COCO average precision, under any weighting of the images.

hotcoco matches boxes once. Matching happens inside an image, so a slice or a bootstrap resample is only
another weighting of the same matches, and a thousand of them cost little more than one.
"""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import hotcoco
import numpy as np
import orjson
import polars as pl
from numpy.typing import NDArray
from scipy import sparse

from threatscope.core.arrays import Floats
from threatscope.core.detections import MAX_DETECTIONS
from threatscope.datasets.coco_masks import to_rle
from threatscope.datasets.dataset import CORNERS, Dataset

IOUS = 10  # 0.50, 0.55, ... 0.95
RECALLS = np.linspace(0, 1, 101)
SIZES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}  # COCO's, in pixels of OBJECT_AREA
# COCO goes by the annotation's `area`, which is its mask's. The box's stands in where the labels state none.
OBJECT_AREA = pl.col("area").fill_null((pl.col("x2") - pl.col("x1")) * (pl.col("y2") - pl.col("y1")))


@dataclass(frozen=True)
class ClassMatches:
    """One class's predictions, best first."""

    images: NDArray[np.int64]  # (N,): rows of the dataset's images
    scores: Floats  # (N,)
    hits: NDArray[np.bool_]  # (IOUS, N)
    ignored: NDArray[np.bool_]  # (IOUS, N): on a crowd box
    truths: Floats  # (images,): how many objects each image has

    @cached_property
    def _runs(self) -> tuple[NDArray[np.int64], sparse.csr_array]:
        """The boxes that are not plainly false, and how many boxes of each image lie in the run that each ends.

        A false box only lowers the precision at the next hit, so a run of them can be summed beforehand.
        """
        special = (self.hits | self.ignored).any(0)
        runs: NDArray[np.int64] = np.cumsum(special) - special
        shape = special.sum() + 1, len(self.truths)
        return np.flatnonzero(special), sparse.csr_array((np.ones(len(runs), np.float32), (runs, self.images)), shape)

    def precisions(self, weights: Floats, ious: int = IOUS, interpolated: bool = True) -> Floats:
        """Interpolated precision at RECALLS. (images, R) weights give (R, ious, 101); NaN without objects.

        If not `interpolated`, it is the precision at the hit that reaches each recall, not the best from there on.
        """
        places, counts = self._runs
        seen, own = (counts @ weights)[:-1].cumsum(0), weights[self.images[places]]
        objects = (self.truths @ weights).astype(float)
        # The hits that each recall takes, with COCO's own rounding: the fewest for which hits / objects >= recall.
        total = np.maximum(objects, 1)[:, None]
        needed = np.ceil(RECALLS * total) - 1
        needed += needed / total < RECALLS
        needed += needed / total < RECALLS
        if not interpolated:
            needed = np.maximum(needed, 1)
        # Each resample gets a range of its own, so that one search serves them all.
        resamples = np.arange(len(objects))[:, None]
        offsets = resamples * (objects.max() + 2)

        curves = np.empty((len(objects), ious, len(RECALLS)))
        for step in range(ious):
            hits, ignored = self.hits[step, places], self.ignored[step, places]
            judged = seen - (own * ignored[:, None]).cumsum(0) if ignored.any() else seen
            caught = own[hits].cumsum(0)
            precision = np.zeros(
                (len(caught) + 1, len(objects)), weights.dtype
            )  # The last is for recalls never reached.
            np.divide(caught, np.maximum(judged[hits], 1), out=precision[:-1])
            envelope = np.maximum.accumulate(precision[::-1], 0)[::-1] if interpolated else precision
            reached = (caught.T + offsets).ravel().searchsorted(needed + offsets) - resamples * len(caught)
            curves[:, step] = envelope[reached, resamples]
        curves[objects == 0] = np.nan
        return curves


@dataclass(frozen=True)
class CocoMatches:
    """The threat classes that have objects. Context classes count in no figure."""

    classes: dict[str, ClassMatches]
    images: int
    judge: Callable[[Mapping[str, tuple[float, float]]], hotcoco.COCOeval] | None  # Matches all boxes, by area.

    def by_size(self) -> dict[str, dict[str, float]]:
        """Sizes need a matching of their own, in which objects of other sizes are ignored."""
        if self.judge is None:
            return {name: {"map50": 0.0, "map50_95": 0.0} for name in SIZES}
        judge = self.judge(SIZES)
        judge.accumulate()
        curves = (judge.eval or {})["precision"][..., -1]  # (IoUs, recalls, classes, sizes), -1 without objects
        return {
            name: {"map50": float(own[0][own[0] >= 0].mean()), "map50_95": float(own[own >= 0].mean())}
            for name, own in zip(SIZES, np.moveaxis(curves, -1, 0), strict=True)
            if (own >= 0).any()
        }

    def average_precisions(
        self, weights: NDArray[Any] | None = None, ious: int = IOUS, interpolated: bool = True
    ) -> Floats:
        """(R, classes, ious). Without weights, each image counts once."""
        weights = np.ones((1, self.images)) if weights is None else weights
        by_image = np.ascontiguousarray(weights.T, np.float32)  # Whole numbers, so their sums are exact.
        result = np.empty((len(weights), len(self.classes), ious))
        for column, matches in enumerate(self.classes.values()):
            result[:, column] = matches.precisions(by_image, ious, interpolated).mean(2)
        return result

    def mean_ap(self) -> tuple[float, float]:
        """mAP50 and mAP50-95."""
        by_iou = mean_over_classes(self.average_precisions())[0]
        return float(by_iou[0]), float(by_iou.mean())


def mean_over_classes(average_precisions: Floats) -> Floats:
    """The mean over axis 1, of the classes that have objects."""
    present = np.isfinite(average_precisions).sum(1)
    return np.where(present, np.nansum(average_precisions, 1) / np.maximum(present, 1), np.nan)


def threat_rows_of(table: pl.DataFrame, truth: Dataset) -> pl.DataFrame:
    """The threat rows of boxes or predictions, with `row`: their image's place in `truth.images`."""
    rows = truth.images.select(image="name", row=pl.int_range(pl.len()))
    return table.filter(~pl.col("class").is_in(truth.info.context)).join(rows, "image", maintain_order="left")


def match_coco(truth: Dataset, predictions: pl.DataFrame, on: Literal["bbox", "segm"] = "bbox") -> CocoMatches:
    boxes = threat_rows_of(truth.boxes, truth)
    present = set(boxes.filter(~pl.col("crowd"))["class"])
    ids = {name: index for index, name in enumerate(name for name in truth.info.threats if name in present)}
    boxes, found = (
        table.filter(pl.col("class").is_in(list(ids))).with_columns(id=pl.col("class").replace_strict(ids, default=-1))
        for table in (boxes, threat_rows_of(predictions, truth))
    )
    # COCO's order: by score, then by image. It counts the best 100 of each class in an image.
    found = found.sort("score", "row", descending=[True, False], maintain_order=True)
    found = found.filter(pl.int_range(pl.len()).over("row", "id") < MAX_DETECTIONS)
    # A box is false if its image has no object of its class. Leaving those out saves most of the time.
    contenders = found.with_row_index("place").join(boxes, ["row", "id"], how="semi", maintain_order="left")
    matched, ignored = np.zeros((2, IOUS, len(found)), bool)
    if len(contenders):
        judge = _judge(truth, boxes, contenders, len(ids), on, {"all": (0, 1e10)})
        cells = [cell for cell in judge.eval_imgs if cell and cell["dtIds"]]
        places = contenders["place"].to_numpy()[[number - 1 for cell in cells for number in cell["dtIds"]]]
        for flags, key in ((matched, "dtMatches"), (ignored, "dtIgnore")):
            flags[:, places] = [[value for cell in cells for value in cell[key][step]] for step in range(IOUS)]

    classes = {}
    scores, rows, class_ids = (found[column].to_numpy() for column in ("score", "row", "id"))
    for name, class_id in ids.items():
        own, objects = class_ids == class_id, boxes.filter(~pl.col("crowd"), id=class_id)["row"].to_numpy()
        truths = np.bincount(objects, minlength=len(truth.images)).astype(np.float32)
        classes[name] = ClassMatches(
            rows[own], scores[own], matched[:, own] & ~ignored[:, own], ignored[:, own], truths
        )
    return CocoMatches(
        classes, len(truth.images), partial(_judge, truth, boxes, found, len(ids), on) if len(found) else None
    )


def _judge(
    truth: Dataset,
    boxes: pl.DataFrame,
    found: pl.DataFrame,
    classes: int,
    on: str,
    areas: Mapping[str, tuple[float, float]],
) -> hotcoco.COCOeval:
    sizes = truth.images.select("width", "height").fill_null(0).rows()  # Only masks need them.

    def masks(table: pl.DataFrame) -> list[Any]:
        return [to_rle(orjson.loads(mask or "[]"), sizes[row]) for mask, row in table.select("mask", "row").rows()]

    objects = [
        {
            "id": number,
            "image_id": row,
            "category_id": class_id,
            "bbox": box,
            "area": area,
            "iscrowd": int(crowd),
        }
        for number, ((row, class_id, crowd, area), box) in enumerate(
            zip(boxes.select("row", "id", "crowd", OBJECT_AREA).rows(), _xywh(boxes).tolist(), strict=True), 1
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
    judge.params.areaRng, judge.params.areaRngLbl = [list(limits) for limits in areas.values()], list(areas)
    with warnings.catch_warnings(action="ignore"):  # That these are not COCO's own area ranges.
        judge.evaluate()
    return judge


def _xywh(table: pl.DataFrame) -> Floats:
    corners = table.select(CORNERS).to_numpy()
    return np.column_stack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
