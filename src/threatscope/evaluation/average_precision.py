"""COCO average precision (AP and mAP), under any weighting of the images.

Boxes are matched once, by `coco_matching`. Matching happens inside an image, so a slice or a bootstrap resample is
only another weighting of the same matches, and a thousand of them cost little more than one.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import hotcoco
import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy import sparse

from threatscope.core.arrays import Floats
from threatscope.core.detections import MAX_DETECTIONS
from threatscope.datasets.dataset import Dataset
from threatscope.evaluation.coco_matching import (
    IOU_STEPS,
    LARGEST_AREA,
    IouType,
    match_predictions,
    run_coco_evaluator,
)

RECALLS = np.linspace(0, 1, 101)
# COCO's ranges of object area, in pixels.
COCO_SIZES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, LARGEST_AREA)}


@dataclass(frozen=True)
class ClassMatches:
    """The N predictions of one class, highest score first, and whether each is a true positive."""

    image_rows: NDArray[np.int64]  # (N,): each prediction's row in the dataset's images.
    scores: Floats  # (N,)
    hits: NDArray[np.bool_]  # (IOU_STEPS, N): whether it is a true positive at each IoU threshold.
    ignored: NDArray[np.bool_]  # (IOU_STEPS, N): whether it lies on a crowd, and so is neither true nor false.
    objects_per_image: Floats  # (images,): the number of labelled objects of the class.

    def precision_curves(self, weights: Floats, iou_steps: int = IOU_STEPS, interpolated: bool = True) -> Floats:
        """Return the precision at each of RECALLS, as (R, iou_steps, 101), for (images, R) weights.

        Each of the R columns of `weights` says how often each image counts. The result is NaN for a column that holds
        no object. Interpolated precision is COCO's: the best precision at that recall or a higher one. Otherwise it
        is the precision at the hit that reaches the recall.
        """
        positions, boxes_per_run = self._runs
        boxes_so_far = (boxes_per_run @ weights)[:-1].cumsum(0)
        box_weights = weights[self.image_rows[positions]]
        objects = (self.objects_per_image @ weights).astype(float)
        hits_needed = _hits_needed(objects)
        if not interpolated:
            hits_needed = np.maximum(hits_needed, 1)
        # Each resample's counts are shifted into a range of their own, so that one binary search serves them all.
        resamples = np.arange(len(objects))[:, None]
        offsets = resamples * (objects.max() + 2)

        curves = np.empty((len(objects), iou_steps, len(RECALLS)))
        for step in range(iou_steps):
            hits = self.hits[step, positions]
            ignored = self.ignored[step, positions]
            counted_so_far = boxes_so_far
            if ignored.any():
                counted_so_far = boxes_so_far - (box_weights * ignored[:, None]).cumsum(0)
            hits_so_far = box_weights[hits].cumsum(0)

            # There is a row for each hit, and a last row of zeros for the recalls that are never reached.
            precision = np.zeros((len(hits_so_far) + 1, len(objects)), weights.dtype)
            np.divide(hits_so_far, np.maximum(counted_so_far[hits], 1), out=precision[:-1])
            if interpolated:
                precision = np.maximum.accumulate(precision[::-1], 0)[::-1]

            flat_rows = (hits_so_far.T + offsets).ravel().searchsorted(hits_needed + offsets)
            curves[:, step] = precision[flat_rows - resamples * len(hits_so_far), resamples]
        curves[objects == 0] = np.nan
        return curves

    @cached_property
    def _runs(self) -> tuple[NDArray[np.int64], sparse.csr_array]:
        """Cut the predictions into runs, each of which ends with a box that is a hit or ignored at some IoU.

        Returns the positions of those K boxes, and a (K + 1, images) count of each image's boxes in each run. A false
        box only lowers the precision at the next hit, so a run of false boxes can be summed beforehand.
        """
        ends_run = (self.hits | self.ignored).any(0)
        runs: NDArray[np.int64] = np.cumsum(ends_run) - ends_run
        shape = (ends_run.sum() + 1, len(self.objects_per_image))
        boxes_per_run = sparse.csr_array((np.ones(len(runs), np.float32), (runs, self.image_rows)), shape)
        return np.flatnonzero(ends_run), boxes_per_run


def _hits_needed(objects: Floats) -> Floats:
    """Return (R, 101): the fewest hits for which hits / objects >= each of RECALLS, for (R,) counts of objects."""
    total = np.maximum(objects, 1)[:, None]
    # COCO compares in floating point. Counting up from one too few, with the same comparison, rounds as it does.
    needed: Floats = np.ceil(RECALLS * total) - 1
    needed += needed / total < RECALLS
    needed += needed / total < RECALLS
    return needed


@dataclass(frozen=True)
class CocoMatches:
    """Predictions matched to labels by COCO's rules, for each threat class that has a labelled object."""

    classes: dict[str, ClassMatches]
    image_count: int
    # Matches all boxes again, within named ranges of area. It is None if there are no predictions.
    match_by_area: Callable[[Mapping[str, tuple[float, float]]], hotcoco.COCOeval] | None

    def average_precisions(
        self, weights: NDArray[Any] | None = None, iou_steps: int = IOU_STEPS, interpolated: bool = True
    ) -> Floats:
        """Return AP as (R, classes, iou_steps), for (R, images) whole-number weights. By default R is 1, with all 1."""
        if weights is None:
            weights = np.ones((1, self.image_count))
        image_weights = np.ascontiguousarray(weights.T, np.float32)  # Whole numbers, so their sums are exact.
        result = np.empty((len(weights), len(self.classes), iou_steps))
        for column, matches in enumerate(self.classes.values()):
            result[:, column] = matches.precision_curves(image_weights, iou_steps, interpolated).mean(2)
        return result

    def mean_ap(self) -> tuple[float, float]:
        """Return mAP50 and mAP50-95."""
        map_by_iou = mean_over_classes(self.average_precisions())[0]
        return float(map_by_iou[0]), float(map_by_iou.mean())

    def mean_ap_by_size(self) -> dict[str, dict[str, float]]:
        """Return `map50` and `map50_95` for each of COCO_SIZES that has an object.

        Sizes need a matching of their own, in which objects of other sizes are ignored.
        """
        if self.match_by_area is None:
            return {name: {"map50": 0.0, "map50_95": 0.0} for name in COCO_SIZES}
        evaluator = self.match_by_area(COCO_SIZES)
        evaluator.accumulate()
        curves = (evaluator.eval or {})["precision"][..., -1]  # (IoUs, recalls, classes, sizes); -1 without objects.
        by_size = {}
        for name, precision in zip(COCO_SIZES, np.moveaxis(curves, -1, 0), strict=True):
            has_objects = precision >= 0
            if has_objects.any():
                by_size[name] = {
                    "map50": float(precision[0][has_objects[0]].mean()),
                    "map50_95": float(precision[has_objects].mean()),
                }
        return by_size


def mean_over_classes(average_precisions: Floats) -> Floats:
    """Average (R, classes, ...) APs over the classes. A class without objects is NaN, and is left out."""
    present = np.isfinite(average_precisions).sum(1)
    return np.where(present, np.nansum(average_precisions, 1) / np.maximum(present, 1), np.nan)


def threat_rows_of(table: pl.DataFrame, truth: Dataset) -> pl.DataFrame:
    """Return the labels or predictions in `table` that are of threats, with `row`, their place in `truth.images`."""
    rows = truth.images.select(image="name", row=pl.int_range(pl.len()))
    return table.filter(~pl.col("class").is_in(truth.info.context)).join(rows, "image", maintain_order="left")


def match_coco(truth: Dataset, predictions: pl.DataFrame, iou_type: IouType = "bbox") -> CocoMatches:
    """Match a table of PREDICTIONS to the labels of `truth` by COCO's rules, on boxes or on masks."""
    labels = threat_rows_of(truth.boxes, truth)
    present = set(labels.filter(~pl.col("crowd"))["class"])
    names = [name for name in truth.info.threats if name in present]
    class_ids = {name: class_id for class_id, name in enumerate(names)}
    labels = _with_class_ids(labels, class_ids)
    ranked = _in_coco_order(_with_class_ids(threat_rows_of(predictions, truth), class_ids))
    matched, ignored = match_predictions(truth, labels, ranked, len(names), iou_type)

    image_rows = ranked["row"].to_numpy()
    scores = ranked["score"].to_numpy()
    predicted_ids = ranked["class_id"].to_numpy()
    classes = {}
    for name, class_id in class_ids.items():
        in_class = predicted_ids == class_id
        object_rows = labels.filter(~pl.col("crowd"), class_id=class_id)["row"].to_numpy()
        classes[name] = ClassMatches(
            image_rows=image_rows[in_class],
            scores=scores[in_class],
            hits=matched[:, in_class] & ~ignored[:, in_class],
            ignored=ignored[:, in_class],
            objects_per_image=np.bincount(object_rows, minlength=len(truth.images)).astype(np.float32),
        )
    match_by_area = partial(run_coco_evaluator, truth, labels, ranked, len(names), iou_type) if len(ranked) else None
    return CocoMatches(classes, len(truth.images), match_by_area)


def _with_class_ids(table: pl.DataFrame, class_ids: dict[str, int]) -> pl.DataFrame:
    """Keep the rows of these classes, and add `class_id`."""
    known = table.filter(pl.col("class").is_in(list(class_ids)))
    return known.with_columns(class_id=pl.col("class").replace_strict(class_ids, default=-1))


def _in_coco_order(predictions: pl.DataFrame) -> pl.DataFrame:
    """Sort by score and then by image, and keep the best MAX_DETECTIONS of each class in an image, as COCO does."""
    ranked = predictions.sort("score", "row", descending=[True, False], maintain_order=True)
    return ranked.filter(pl.int_range(pl.len()).over("row", "class_id") < MAX_DETECTIONS)
