"""Gives the figures that stand beside a verdict the gate's bounds as their ranges."""

import copy

import numpy as np

from threatscope.evaluation.bounded_metrics import BoundedMetrics
from threatscope.evaluation.intervals import CONFIDENCE
from threatscope.evaluation.metrics import Metrics
from threatscope.evaluation.result import EvaluationResult, MetricKey


def with_gate_bounds(figures: Metrics, evaluation: EvaluationResult, resamples: int) -> Metrics:
    """A copy of `metrics.measure`'s figures, whose own ranges take threats in one image or group as independent.

    The ranges stay two-sided. One that the gate has no bound for is left out, unless its items are independent.
    """
    figures = copy.deepcopy(figures)
    estimates = BoundedMetrics(evaluation, resamples)
    one_sided = (1 + CONFIDENCE) / 2

    def bounds(key: MetricKey) -> list[float]:
        return [estimates.of(key).lower(one_sided), estimates.of(key).upper(one_sided)]

    def drop_if_tied(rate: Metrics, owners: np.ndarray) -> None:
        if len(np.unique(owners)) < len(owners):
            rate["interval"] = None

    image_owners = evaluation.resampling.owners
    for decision in figures["decisions"]:
        suffix = "" if decision["decision"] == "alarm" else "_review"
        for metric in ("pd", "pd_units", "pfa"):
            if decision[metric]["of"]:
                decision[metric]["interval"] = bounds(MetricKey(metric + suffix))
            if not suffix and metric in figures["intervals"]:
                figures["intervals"][metric] = decision[metric]["interval"]
        drop_if_tied(decision["pd_images"], image_owners)
        drop_if_tied(decision["pfa_images"], image_owners)
    figures["intervals"]["map50"] = bounds(MetricKey("map50"))
    for scope, rows in (("class", figures["classes"]), ("slice", figures["slices"])):
        for row in rows:
            if (scope, row["name"]) in estimates.parts:
                row["pd"]["interval"] = bounds(MetricKey("pd", scope, row["name"]))
                row["map50_interval"] = bounds(MetricKey("map50", scope, row["name"]))
    for row in figures["slices"]:
        drop_if_tied(row["pfa"], image_owners)
    for row in figures["sizes"]:
        drop_if_tied(row["pd"], image_owners[evaluation.matches.threat_rows])
    return figures
