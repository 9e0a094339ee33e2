"""Matches predictions to threats as a screener would count them. Pd and Pfa come from these matches.

A threat is caught when a box of any threat class lands on it. Calling a knife scissors still opens the bag,
but an alarm elsewhere in the image catches nothing. An image that is referred for a reason is examined whole, so
its threats count as caught at `review`. COCO's stricter matching, for mAP, is in `average_precision`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from threatscope.core.arrays import Floats
from threatscope.core.boxes import areas, intersection_areas, iou
from threatscope.core.decision import DecisionRule, Reason, image_levels
from threatscope.datasets.dataset import CORNERS, Dataset
from threatscope.evaluation.average_precision import threat_rows_of

CATCH_IOU = 0.3  # A box lands on a threat if their IoU is at least this.
ON_CROWD_SHARE = 0.5  # A box lies on a crowd if at least this share of its area is inside the crowd's box.

Flags = NDArray[np.bool_]
Indexes = NDArray[np.int64]
Referrals = Mapping[str, Sequence[Reason]]  # The reasons of each image that has any, by the image's name.


@dataclass(frozen=True)
class Pairs:
    """Every pair of a threat and a predicted box in the same image, as three (pairs,) arrays."""

    threats: Indexes  # Rows of `Matches.threats`.
    boxes: Indexes  # Rows of `Matches.boxes`.
    ious: Floats


@dataclass(frozen=True)
class Raised:
    """Flags what reaches one decision, such as `review`, or a higher one."""

    boxes: Flags  # (boxes,)
    threats: Flags  # (threats,): whether each is caught.
    images: Flags  # (images,)


class Matches:
    """Relates one model's predicted boxes to the threats, images and units of a dataset, before any threshold.

    `predictions` is a table of PREDICTIONS. `referrals` is None for a model that has no checks on its images. Context
    classes are left out of both the labels and the predictions.
    """

    def __init__(self, truth: Dataset, predictions: pl.DataFrame, referrals: Referrals | None = None) -> None:
        self.truth = truth
        self.has_image_checks = referrals is not None
        self.referrals = referrals or {}
        self.referred: Flags = truth.images["name"].is_in(list(self.referrals)).to_numpy()  # (images,)

        labels = threat_rows_of(truth.boxes, truth)
        self.threats = labels.filter(~pl.col("crowd"))
        self.threat_rows: Indexes = self.threats["row"].to_numpy()  # (threats,): rows of `truth.images`.
        # (images,). An image with only a crowd on it is not clean, though it has no threat to catch.
        self.clean: Flags = np.bincount(labels["row"], minlength=len(truth.images)) == 0

        self.boxes = threat_rows_of(predictions, truth)
        self.scores: Floats = self.boxes["score"].to_numpy()  # (boxes,)
        self.box_rows: Indexes = self.boxes["row"].to_numpy()  # (boxes,): rows of `truth.images`.

        threat_indexes, box_indexes = self._pair_with_boxes(self.threats)
        ious = iou(_corners(self.threats)[threat_indexes], _corners(self.boxes)[box_indexes])
        self.pairs = Pairs(threat_indexes, box_indexes, ious)
        self._pair_lands = ious >= CATCH_IOU

        self.is_false_box: Flags = np.ones(len(self.boxes), bool)  # (boxes,): it lands on no threat and no crowd.
        self.is_false_box[box_indexes[self._pair_lands]] = False
        self.is_false_box[self._boxes_on_crowds(labels.filter("crowd"))] = False

    @cached_property
    def has_threat(self) -> Flags:
        """(images,): whether each image holds a threat."""
        return np.bincount(self.threat_rows, minlength=len(self.clean)) > 0

    @cached_property
    def units(self) -> Indexes:
        """(images,): the number of each image's unit, from 0. An image without a unit is a unit by itself."""
        key = pl.coalesce("unit:" + pl.col("unit"), "image:" + pl.col("name"))
        return self.truth.images.select(key.rank("dense") - 1).to_series().to_numpy().astype(np.int64)

    @cached_property
    def first_image_of_unit(self) -> Indexes:
        """(units,): the row of each unit's first image."""
        return np.unique(self.units, return_index=True)[1]

    @cached_property
    def clean_units(self) -> Flags:
        """(units,): whether all of each unit's images are clean."""
        return self.max_per_unit(~self.clean) == 0

    def max_per_unit(self, image_values: NDArray[np.generic]) -> Floats:
        """Reduce (images,) values to (units,): the highest among each unit's images."""
        return _max_per_index(image_values, self.units, self.units.max(initial=-1) + 1)

    def max_per_image(self, box_values: NDArray[np.generic]) -> Floats:
        """Reduce (boxes,) values to (images,): the highest among each image's boxes, or 0 if it has none."""
        return _max_per_index(box_values, self.box_rows, len(self.clean))

    def max_per_threat(self, box_values: NDArray[np.generic]) -> Floats:
        """Reduce (boxes,) values to (threats,): the highest among the boxes that land on each threat, or 0."""
        boxes = self.pairs.boxes[self._pair_lands]
        threats = self.pairs.threats[self._pair_lands]
        return _max_per_index(box_values[boxes], threats, len(self.threats))

    def max_per_threat_image_and_unit(self, threat_values: NDArray[np.generic]) -> tuple[Floats, Floats]:
        """Reduce (threats,) values to the highest in each image that holds a threat, and in each such unit."""
        image_values = _max_per_index(threat_values, self.threat_rows, len(self.clean))
        unit_has_threat = self.max_per_unit(self.has_threat) > 0
        return image_values[self.has_threat], self.max_per_unit(image_values)[unit_has_threat]

    def apply_rule(self, rule: DecisionRule, level: int) -> Raised:
        """Return the boxes, threats and images that `rule` raises to `level`, which is ALARM or REVIEW."""
        classes = self.boxes["class"].unique().to_list()
        class_ids = self.boxes["class"].cast(pl.Enum(classes)).to_physical().to_numpy()
        boxes = rule.box_levels(classes, class_ids, self.scores)
        threats = image_levels(self.max_per_threat(boxes), self.referred[self.threat_rows])
        images = image_levels(self.max_per_image(boxes), self.referred)
        return Raised(boxes >= level, threats >= level, images >= level)

    def count_false_boxes(self, raised: Raised) -> int:
        """Count the raised boxes that land on no threat. An image that only a reason raises counts as one more."""
        only_referred = self.referred & raised.images & (self.max_per_image(raised.boxes) == 0)
        return int((raised.boxes & self.is_false_box).sum() + only_referred.sum())

    def _pair_with_boxes(self, labels: pl.DataFrame) -> tuple[Indexes, Indexes]:
        """Return the (pairs,) indexes of the label and of the predicted box, for all pairs that share an image."""
        label_rows = labels.select("row").with_row_index("label")
        box_rows = self.boxes.select("row").with_row_index("box")
        pairs = label_rows.join(box_rows, "row").select("label", "box").to_numpy().astype(np.int64)
        return pairs[:, 0], pairs[:, 1]

    def _boxes_on_crowds(self, crowds: pl.DataFrame) -> Indexes:
        crowd_indexes, box_indexes = self._pair_with_boxes(crowds)
        boxes_xyxy = _corners(self.boxes)[box_indexes]
        shared_areas = intersection_areas(_corners(crowds)[crowd_indexes], boxes_xyxy)
        return box_indexes[shared_areas >= ON_CROWD_SHARE * areas(boxes_xyxy)]


def _corners(table: pl.DataFrame) -> Floats:
    return table.select(CORNERS).to_numpy()


def _max_per_index(values: NDArray[np.generic], indexes: Indexes, length: int) -> Floats:
    """Return (length,): the highest of the values that have each index, or 0."""
    result = np.zeros(length)
    np.maximum.at(result, indexes, values.astype(float))
    return result
