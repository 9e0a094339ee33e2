"""The three tables that a user's metric is given, and the altered copies of them from which its bounds come."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from threatscope.datasets.dataset import CORNERS, SLICE
from threatscope.evaluation.matches import Flags, Indexes
from threatscope.evaluation.result import EvaluationResult

COPIED_BOXES_PER_CLASS = 10  # The most of a model's boxes of one class that are tried as false alarms.


class MetricTables(NamedTuple):
    """A test set and a model's results on it, at the model's thresholds. docs/extending.md lists the columns.

    The column `image` is a row number of `images`, and all three tables are sorted by it.
    """

    images: pl.DataFrame
    truth: pl.DataFrame
    predictions: pl.DataFrame

    @classmethod
    def from_evaluation(cls, evaluation: EvaluationResult) -> Self:
        """Return the tables of the whole test set."""
        matches = evaluation.matches
        alarm = evaluation.alarm
        review = evaluation.review
        slices = [SLICE + attribute for attribute in evaluation.truth.slices]
        images = evaluation.truth.images.select(
            pl.int_range(pl.len(), dtype=pl.Int64).alias("image"),
            "name",
            pl.Series("unit", matches.units),
            "width",
            "height",
            pl.Series("clean", matches.clean),
            _decisions(alarm.images, review.images),
            *slices,
        )
        image = pl.col("row").cast(pl.Int64).alias("image")
        truth = matches.threats.select(image, "class", *CORNERS, _decisions(alarm.threats, review.threats))
        predictions = matches.boxes.select(
            image,
            "class",
            "score",
            *CORNERS,
            _decisions(alarm.boxes, review.boxes),
            pl.Series("on_threat", ~matches.is_false_box),
        ).filter(pl.col("decision") != "clear")
        return cls(images, truth.sort("image", maintain_order=True), predictions.sort("image", maintain_order=True))

    def resample(self, counts: Indexes) -> Self:
        """Return the tables with each image (images,) `counts` times. Each copy is an image and a unit of its own."""
        source_rows, copy_numbers = _repeat(counts)
        units = self.images["unit"].to_numpy()
        images = self.images[source_rows].with_columns(
            image=np.arange(len(source_rows)), unit=units[source_rows] + copy_numbers * len(units)
        )

        def resample_boxes(boxes: pl.DataFrame) -> pl.DataFrame:
            per_image = np.bincount(boxes["image"].to_numpy(), minlength=len(counts))
            first_boxes = np.cumsum(per_image) - per_image
            new_images, places = _repeat(per_image[source_rows])
            return boxes[first_boxes[source_rows][new_images] + places].with_columns(image=new_images)

        return type(self)(images, resample_boxes(self.truth), resample_boxes(self.predictions))

    def with_misses(self, is_wrong: Flags) -> Self:
        """Return the tables as if the threats of the flagged (images,) had gone through as `clear`, without a box."""
        is_missed_image = is_wrong & ~self.images["clean"].to_numpy()
        is_lost_box = _on_images(self.predictions, is_wrong) & self.predictions["on_threat"].to_numpy()
        return type(self)(
            _with_decision(self.images, is_missed_image, "clear"),
            _with_decision(self.truth, _on_images(self.truth, is_wrong), "clear"),
            self.predictions.filter(~is_lost_box),
        )

    def with_boxes_off_target(self, is_wrong: Flags) -> Self:
        """Return the tables as if no box of the flagged (images,) had landed on a threat.

        Each box keeps its class, score, corners and decision, so it stays in whatever subset a metric looks at.
        """
        on_threat = self.predictions["on_threat"].to_numpy() & ~_on_images(self.predictions, is_wrong)
        truth = _with_decision(self.truth, _on_images(self.truth, is_wrong), "clear")
        return type(self)(self.images, truth, self.predictions.with_columns(on_threat=on_threat))

    def with_false_alarms(self, is_wrong: Flags, false_box: pl.DataFrame) -> Self:
        """Return the tables as if each clean one of the flagged (images,) had raised an alarm.

        Each of those images gains a copy of `false_box`, which is one row of `possible_false_boxes`.
        """
        is_false_alarm = is_wrong & self.images["clean"].to_numpy()
        rows = np.flatnonzero(is_false_alarm)
        if not len(rows):
            return self
        false_boxes = false_box[np.zeros_like(rows)].with_columns(image=rows)
        predictions = pl.concat([self.predictions, false_boxes]).sort("image", maintain_order=True)
        return type(self)(_with_decision(self.images, is_false_alarm, "alarm"), self.truth, predictions)

    def possible_false_boxes(self, classes: Sequence[str]) -> pl.DataFrame:
        """Return rows like those of `predictions`, with false boxes of many sizes and scores for each class.

        They are a tiny box, a box as large as an image, and copies of the model's boxes from across its scores.
        """
        longest_side = self.images.select(pl.max_horizontal("width", "height").max()).item()
        extremes = [(0, name, 1.0, 0, 0, side, side, "alarm", False) for name in classes for side in (1, longest_side)]
        boxes = [pl.DataFrame(extremes, schema=self.predictions.schema, orient="row")]
        for of_class in self.predictions.sort("score", maintain_order=True).partition_by("class"):
            boxes.append(of_class.gather_every(math.ceil(len(of_class) / COPIED_BOXES_PER_CLASS)))
        return pl.concat(boxes).with_columns(on_threat=False)


def _on_images(boxes: pl.DataFrame, image_flags: Flags) -> Flags:
    """Return the (boxes,) flag of each box's image."""
    flags: Flags = image_flags[boxes["image"].to_numpy()]
    return flags


def _with_decision(table: pl.DataFrame, row_flags: Flags, decision: str) -> pl.DataFrame:
    return table.with_columns(decision=pl.when(pl.Series(row_flags)).then(pl.lit(decision)).otherwise("decision"))


def _decisions(is_alarm: Flags, is_raised: Flags) -> pl.Series:
    return pl.Series("decision", ["clear", "review", "alarm"]).gather(np.where(is_alarm, 2, is_raised.astype(int)))


def _repeat(counts: Indexes) -> tuple[Indexes, Indexes]:
    """Return each index as often as `counts` says, and beside it which repeat that is, from 0."""
    indexes = np.repeat(np.arange(len(counts)), counts)
    return indexes, np.arange(len(indexes)) - (np.cumsum(counts) - counts)[indexes]
