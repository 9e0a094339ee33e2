"""The three tables that a user's metric is given, and the altered copies of them from which its bounds come."""

from typing import NamedTuple, Self

import numpy as np
import polars as pl

from threatscope.datasets.dataset import CORNERS, SLICE
from threatscope.evaluation.matches import Flags, Indexes
from threatscope.evaluation.result import EvaluationResult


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

    def with_errors(self, is_wrong: Flags, false_class: str) -> Self:
        """Return the tables as if the model had got the flagged (images,) wholly wrong.

        Their threats go through as `clear`, and the clean ones raise an alarm with a box of `false_class`.
        """
        wrong = pl.col("image").is_in(np.flatnonzero(is_wrong).tolist())
        worst_decision = pl.when("clean").then(pl.lit("alarm")).otherwise(pl.lit("clear"))
        images = self.images.with_columns(decision=pl.when(wrong).then(worst_decision).otherwise("decision"))
        truth = self.truth.with_columns(decision=pl.when(wrong).then(pl.lit("clear")).otherwise("decision"))
        false_box = {"class": false_class, "score": 1.0, "x1": 0.0, "y1": 0.0, "x2": 1.0, "y2": 1.0}
        false_box |= {"decision": "alarm", "on_threat": False}
        false_boxes = images.filter(wrong & pl.col("clean")).select(
            "image", *(pl.lit(value).alias(name) for name, value in false_box.items())
        )
        predictions = pl.concat([self.predictions.filter(~wrong), false_boxes], how="vertical_relaxed")
        return type(self)(images, truth, predictions.sort("image", maintain_order=True))


def _decisions(is_alarm: Flags, is_raised: Flags) -> pl.Series:
    return pl.Series("decision", ["clear", "review", "alarm"]).gather(np.where(is_alarm, 2, is_raised.astype(int)))


def _repeat(counts: Indexes) -> tuple[Indexes, Indexes]:
    """Return each index as often as `counts` says, and beside it which repeat that is, from 0."""
    indexes = np.repeat(np.arange(len(counts)), counts)
    return indexes, np.arange(len(indexes)) - (np.cumsum(counts) - counts)[indexes]
