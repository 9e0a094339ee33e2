"""What a screener would see: which threats are caught, and which clean images raise an alarm.

A threat is caught when a box of any threat class lands on it. Calling a knife scissors still opens the bag,
but an alarm elsewhere in the image catches nothing. An image that is referred for a reason is examined whole, so
its threats count as caught at `review`.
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

LANDS_IOU = 0.3
Flags = NDArray[np.bool_]
Indexes = NDArray[np.int64]
Referrals = Mapping[str, Sequence[Reason]]  # By name, the images that have a reason.


@dataclass(frozen=True)
class Pairs:
    """Each threat with each box in its image."""

    threats: Indexes
    boxes: Indexes
    ious: Floats


@dataclass(frozen=True)
class Raised:
    """What reaches one decision, or a higher one."""

    boxes: Flags  # For each predicted box.
    threats: Flags  # For each threat: whether it is caught.
    images: Flags  # For each image.


class Matches:
    def __init__(self, truth: Dataset, predictions: pl.DataFrame, referrals: Referrals | None = None) -> None:
        self.truth = truth
        self.checked = referrals is not None  # Whether the model has checks on its images at all.
        self.referrals = referrals or {}
        self.referred: Flags = truth.images["name"].is_in(list(self.referrals)).to_numpy()
        labels = threat_rows_of(truth.boxes, truth)
        self.threats = labels.filter(~pl.col("crowd"))
        self.boxes = threat_rows_of(predictions, truth)
        self.scores: Floats = self.boxes["score"].to_numpy()
        self.box_rows: Indexes = self.boxes["row"].to_numpy()
        self.threat_rows: Indexes = self.threats["row"].to_numpy()
        self.clean: Flags = np.bincount(labels["row"], minlength=len(truth.images)) == 0

        threats, boxes, *corners = self._paired(self.threats)
        self.pairs = Pairs(threats, boxes, iou(*corners))
        self._landing = self.pairs.ious >= LANDS_IOU
        self.is_false_box: Flags = np.ones(len(self.boxes), bool)
        self.is_false_box[boxes[self._landing]] = False
        _, boxes, crowd, box = self._paired(labels.filter("crowd"))
        self.is_false_box[boxes[intersection_areas(crowd, box) >= 0.5 * areas(box)]] = False

    def _paired(self, labels: pl.DataFrame) -> tuple[Indexes, Indexes, Floats, Floats]:
        sides = labels.select("row").with_row_index("label"), self.boxes.select("row").with_row_index("box")
        first, second = sides[0].join(sides[1], "row").select("label", "box").to_numpy().astype(np.int64).T
        return (first, second, labels.select(CORNERS).to_numpy()[first], self.boxes.select(CORNERS).to_numpy()[second])

    @cached_property
    def units(self) -> Indexes:
        """Each image's unit. An image with none is its own."""
        key = pl.coalesce("unit:" + pl.col("unit"), "image:" + pl.col("name"))
        return self.truth.images.select(key.rank("dense") - 1).to_series().to_numpy().astype(np.int64)

    @cached_property
    def clean_units(self) -> Flags:
        return self.max_per_unit(~self.clean) == 0

    def max_per_unit(self, per_image: NDArray[np.generic]) -> Floats:
        return _highest(per_image, self.units, self.units.max(initial=-1) + 1)

    def max_per_image(self, per_box: NDArray[np.generic]) -> Floats:
        """The highest value among each image's boxes, or 0."""
        return _highest(per_box, self.box_rows, len(self.clean))

    def max_per_threat(self, per_box: NDArray[np.generic]) -> Floats:
        """The highest value among the boxes that land on each threat, or 0."""
        return _highest(per_box[self.pairs.boxes[self._landing]], self.pairs.threats[self._landing], len(self.threats))

    def over_images_and_units(self, per_threat: NDArray[np.generic]) -> tuple[Floats, Floats]:
        """The highest value among the threats of each image that has any, and of each such unit."""
        images = _highest(per_threat, self.threat_rows, len(self.clean))
        armed = np.bincount(self.threat_rows, minlength=len(self.clean)) > 0
        return images[armed], self.max_per_unit(images)[self.max_per_unit(armed) > 0]

    def apply_rule(self, rule: DecisionRule, level: int) -> Raised:
        """What `rule` raises to `level`, which is ALARM or REVIEW."""
        classes = self.boxes["class"].unique().to_list()
        class_ids = self.boxes["class"].cast(pl.Enum(classes)).to_physical().to_numpy()
        boxes = rule.box_levels(classes, class_ids, self.scores)
        threats = image_levels(self.max_per_threat(boxes), self.referred[self.threat_rows])
        images = image_levels(self.max_per_image(boxes), self.referred)
        return Raised(boxes >= level, threats >= level, images >= level)

    def count_false_boxes(self, raised: Raised) -> int:
        """The raised boxes that land on no threat. An image that only a reason raises counts as one more."""
        referred = self.referred & raised.images & (self.max_per_image(raised.boxes) == 0)
        return int((raised.boxes & self.is_false_box).sum() + referred.sum())


def _highest(values: NDArray[np.generic], owners: Indexes, count: int) -> Floats:
    result = np.zeros(count)
    np.maximum.at(result, owners, values.astype(float))
    return result
