"""The result of evaluating one model on one test set. Metrics, comparisons, reports and the gate all start from it."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from threatscope.core.arrays import Floats
from threatscope.core.decision import ALARM, DECISIONS, REVIEW, DecisionRule, Levels
from threatscope.core.errors import ThreatscopeError
from threatscope.core.parallel import map_in_threads
from threatscope.datasets.dataset import SLICE, Dataset
from threatscope.evaluation.average_precision import match_coco, mean_over_classes
from threatscope.evaluation.intervals import Resampling
from threatscope.evaluation.matches import Flags, Matches, Referrals


class MetricKey(NamedTuple):
    """Names a metric and the part of the test set that it covers, such as ("pd", "class", "gun")."""

    metric: str
    scope: str = "overall"  # Or "class" or "slice".
    name: str = ""  # Of the class or slice.

    @property
    def part(self) -> str | None:
        """The class or slice in words, such as `class gun`, or None for the whole test set."""
        return None if self.scope == "overall" else f"{self.scope} {self.name}"


class EvaluationResult:
    """One model's predictions, matched to the labels of a test set and put through its decision rule.

    `predictions` is a table of PREDICTIONS. `referrals` is None for a model that has no checks on its images.
    Raises ThreatscopeError if the test set shows no threat.
    """

    def __init__(
        self, truth: Dataset, predictions: pl.DataFrame, rule: DecisionRule, referrals: Referrals | None = None
    ) -> None:
        self.truth = truth
        self.predictions = predictions
        self.rule = rule
        self.matches = Matches(truth, predictions, referrals)  # For Pd and Pfa.
        if self.matches.threats.is_empty():
            raise ThreatscopeError(f"The images of {truth.info.shown_as} to score on show no threat. Add some that do.")
        self.coco_matches = match_coco(truth, predictions)  # For mAP, precision and recall.
        self.alarm = self.matches.apply_rule(rule, ALARM)
        self.review = self.matches.apply_rule(rule, REVIEW)  # Whatever is not `clear`, so it includes the alarms.
        self.resampling = Resampling.from_images(truth.images)

    @property
    def unit_noun(self) -> str:
        """The word for what gets one decision: `units`, or `images` in a dataset that has no units."""
        return "units" if self.truth.images["unit"].count() else "images"

    @property
    def image_levels(self) -> Levels:
        """(images,): CLEAR, REVIEW or ALARM. They are a sum, because every alarm is also raised at review."""
        return self.review.images.astype(np.int64) + self.alarm.images

    @property
    def unit_levels(self) -> Levels:
        """(images,): the level of each image's unit, which is the highest among that unit's images."""
        return self.matches.max_per_unit(self.image_levels).astype(np.int64)[self.matches.units]

    @cached_property
    def decisions(self) -> pl.DataFrame:
        """A row for each `image`: whether it `has_threat`, its `decision`, its `unit`, and that `unit_decision`."""
        return self.truth.images.select(
            image="name",
            has_threat=pl.Series(self.matches.has_threat),
            decision=pl.Series(np.take(DECISIONS, self.image_levels)),
            unit="unit",
            unit_decision=pl.Series(np.take(DECISIONS, self.unit_levels)),
        )

    @cached_property
    def slices(self) -> dict[str, Flags]:
        """The (images,) flags of each slice, by names such as `difficulty=hard`."""
        slices = {}
        for attribute in self.truth.slices:
            column = self.truth.images[SLICE + attribute]
            for value in column.drop_nulls().unique().sort():
                slices[f"{attribute}={value}"] = column.eq_missing(value).to_numpy()
        return slices

    def threats_in(self, key: MetricKey) -> Flags:
        """Return which (threats,) are in the class or slice of `key`. Overall, all are."""
        if key.scope == "class":
            return (self.matches.threats["class"] == key.name).to_numpy()
        if key.scope == "slice":
            return self.slices[key.name][self.matches.threat_rows]
        return np.ones_like(self.alarm.threats)

    @cached_property
    def observed(self) -> dict[MetricKey, float]:
        """The metrics on the test set as it is. A metric that it cannot measure is NaN.

        They are mAP50 and Pd (overall, by class and by slice), mAP50-95 and Pfa. Pd and Pfa are at `alarm`.
        """
        equal_weights = np.ones((1, len(self.truth.images)))
        return {key: float(values[0]) for key, values in self._weighted_metrics(equal_weights).items()}

    def bootstrap(self, resamples: int) -> dict[MetricKey, Floats]:
        """Return the (resamples,) values of each metric of `observed`, by a cluster bootstrap.

        Every model on this test set gets the same resamples, so that differences between models are paired.
        """
        batches = list(map_in_threads(self._weighted_metrics, self.resampling.weights(resamples)))
        return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}

    def _weighted_metrics(self, weights: Floats) -> dict[MetricKey, Floats]:
        """Return the (R,) values of each metric, for (R, images) weights that say how often each image counts."""
        metrics = self._weighted_maps(weights)

        threat_weights = weights[:, self.matches.threat_rows]
        pd_keys = [key._replace(metric="pd") for key in metrics if key.metric == "map50"]
        for key in pd_keys:
            metrics[key] = _weighted_share(threat_weights, self.alarm.threats, self.threats_in(key))

        unit_weights = weights[:, self.matches.first_image_of_unit]
        unit_alarms = self.matches.max_per_unit(self.alarm.images) > 0
        metrics[MetricKey("pfa")] = _weighted_share(unit_weights, unit_alarms, self.matches.clean_units)
        return metrics

    def _weighted_maps(self, weights: Floats) -> dict[MetricKey, Floats]:
        """Return the (R,) values of mAP50-95, and of mAP50 overall, by class and by slice."""
        average_precisions = self.coco_matches.average_precisions(weights)
        map_by_iou = mean_over_classes(average_precisions)
        maps = {MetricKey("map50"): map_by_iou[:, 0], MetricKey("map50_95"): map_by_iou.mean(1)}
        for column, name in enumerate(self.coco_matches.classes):
            maps[MetricKey("map50", "class", name)] = average_precisions[:, column, 0]
        for name, in_slice in self.slices.items():
            slice_ap50 = self.coco_matches.average_precisions(weights * in_slice, iou_steps=1)
            maps[MetricKey("map50", "slice", name)] = mean_over_classes(slice_ap50)[:, 0]
        return maps


def _weighted_share(weights: Floats, is_hit: Flags, among: Flags) -> Floats:
    """Return the (R,) share of the items `among` (N,) that are hits, for (R, N) weights. It is NaN without items."""
    indicators = np.column_stack([among, is_hit & among]).astype(weights.dtype)
    totals, hits = (weights @ indicators).astype(float).T
    return np.where(totals > 0, hits / np.maximum(totals, 1), np.nan)
