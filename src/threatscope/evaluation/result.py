"""One model's predictions on one test set, and the figures that can be resampled from them."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from threatscope.core.arrays import Floats
from threatscope.core.decision import ALARM, REVIEW, DecisionRule
from threatscope.core.errors import ThreatscopeError
from threatscope.core.parallel import map_in_threads
from threatscope.datasets.dataset import SLICE, Dataset
from threatscope.evaluation.average_precision import match_coco, mean_over_classes
from threatscope.evaluation.intervals import Resampling
from threatscope.evaluation.matches import Flags, Matches, Referrals


class MetricKey(NamedTuple):
    metric: str
    scope: str = "overall"  # Or "class" or "slice".
    name: str = ""


class EvaluationResult:
    def __init__(
        self, truth: Dataset, predictions: pl.DataFrame, rule: DecisionRule, referrals: Referrals | None = None
    ) -> None:
        self.truth, self.predictions, self.rule = truth, predictions, rule
        self.matches = Matches(truth, predictions, referrals)
        if self.matches.threats.is_empty():
            raise ThreatscopeError(f"The images of {truth.info.shown_as} to score on show no threat. Add some that do.")
        self.coco_matches = match_coco(truth, predictions)
        self.alarm = self.matches.apply_rule(rule, ALARM)
        self.review = self.matches.apply_rule(rule, REVIEW)  # Whatever is not `clear`.
        self.resampling = Resampling.from_images(truth.images)

    @property
    def unit_noun(self) -> str:
        """What gets one decision: `units`, or `images` in a dataset that has none."""
        return "units" if self.truth.images["unit"].count() else "images"

    @cached_property
    def slices(self) -> dict[str, Flags]:
        """The images of each slice, by names such as `difficulty=hard`."""
        columns = {name: self.truth.images[SLICE + name] for name in self.truth.slices}
        return {
            f"{name}={value}": column.eq_missing(value).to_numpy()
            for name, column in columns.items()
            for value in column.drop_nulls().unique().sort()
        }

    def threats_in(self, key: MetricKey) -> Flags:
        if key.scope == "class":
            return (self.matches.threats["class"] == key.name).to_numpy()
        return (
            self.slices[key.name][self.matches.threat_rows]
            if key.scope == "slice"
            else np.ones_like(self.alarm.threats)
        )

    def figures(self, weights: Floats) -> dict[MetricKey, Floats]:
        """mAP50 and Pd overall, by class and by slice, for each row of (R, images) weights."""
        precisions = self.coco_matches.average_precisions(weights)
        by_iou = mean_over_classes(precisions)
        figures = {MetricKey("map50"): by_iou[:, 0], MetricKey("map50_95"): by_iou.mean(1)}
        for column, name in enumerate(self.coco_matches.classes):
            figures[MetricKey("map50", "class", name)] = precisions[:, column, 0]
        for name, members in self.slices.items():
            figures[MetricKey("map50", "slice", name)] = mean_over_classes(
                self.coco_matches.average_precisions(weights * members, 1)
            )[:, 0]
        threat_weights = weights[:, self.matches.threat_rows]
        for key in [key._replace(metric="pd") for key in figures if key.metric == "map50"]:
            figures[key] = _share(threat_weights, self.alarm.threats, self.threats_in(key))
        matches = self.matches
        firsts = np.unique(matches.units, return_index=True)[1]
        figures[MetricKey("pfa")] = _share(
            weights[:, firsts], matches.max_per_unit(self.alarm.images) > 0, matches.clean_units
        )
        return figures

    @cached_property
    def observed(self) -> dict[MetricKey, float]:
        return {key: float(value[0]) for key, value in self.figures(np.ones((1, len(self.alarm.images)))).items()}

    def resampled(self, resamples: int) -> dict[MetricKey, Floats]:
        """The same resamples for every model on this test set, so that differences are paired."""
        pieces = list(map_in_threads(self.figures, self.resampling.weights(resamples)))
        return {key: np.concatenate([piece[key] for piece in pieces]) for key in pieces[0]}


def _share(weights: Floats, hit: Flags, among: Flags) -> Floats:
    total, hits = (weights @ np.column_stack([among, hit & among]).astype(weights.dtype)).astype(float).T
    return np.where(total > 0, hits / np.maximum(total, 1), np.nan)
