"""Puts the gate's confidence bounds into the metrics that are shown beside a verdict, so that the two agree.

The intervals of rates in `metrics.json` take all threats as independent, even those in one image or group.
"""

import copy

import numpy as np

from threatscope.evaluation.bounded_metrics import BoundedMetrics
from threatscope.evaluation.intervals import CONFIDENCE
from threatscope.evaluation.matches import Indexes
from threatscope.evaluation.metrics import Metrics, expected_precision
from threatscope.evaluation.result import EvaluationResult, MetricKey


def with_gate_bounds(metrics: Metrics, evaluation: EvaluationResult, resamples: int) -> Metrics:
    """Return a copy of `compute_metrics`'s result in which the gate's bounds are the two-sided 95% intervals.

    A rate that the gate has no bound for keeps its interval only if its items are independent.
    """
    metrics = copy.deepcopy(metrics)
    bounded = BoundedMetrics(evaluation, resamples)
    image_groups = evaluation.resampling.groups

    for entry in metrics["decisions"]:
        suffix = "" if entry["decision"] == "alarm" else "_review"
        for metric in ("pd", "pd_units", "pfa"):
            if entry[metric]["of"]:
                entry[metric]["interval"] = _interval(bounded, MetricKey(metric + suffix))
        if precision := entry["expected_precision"]:
            entry["expected_precision"] = expected_precision(entry["pd_units"], entry["pfa"], precision["prevalence"])
        _drop_interval_if_tied(entry["pd_images"], image_groups)
        _drop_interval_if_tied(entry["pfa_images"], image_groups)
        if entry["decision"] == "alarm":
            metrics["intervals"]["pd"] = entry["pd"]["interval"]
            metrics["intervals"]["pfa"] = entry["pfa"]["interval"]
    metrics["intervals"]["map50"] = _interval(bounded, MetricKey("map50"))

    for scope, rows in (("class", metrics["classes"]), ("slice", metrics["slices"])):
        for row in rows:
            if (scope, row["name"]) in bounded.parts:
                row["pd"]["interval"] = _interval(bounded, MetricKey("pd", scope, row["name"]))
                row["map50_interval"] = _interval(bounded, MetricKey("map50", scope, row["name"]))
    for row in metrics["slices"]:
        _drop_interval_if_tied(row["pfa"], image_groups)
    for row in metrics["sizes"]:
        _drop_interval_if_tied(row["pd"], image_groups[evaluation.matches.threat_rows])
    return metrics


def _interval(bounded: BoundedMetrics, key: MetricKey) -> list[float]:
    one_sided = (1 + CONFIDENCE) / 2
    estimate = bounded.estimate(key)
    return [estimate.lower(one_sided), estimate.upper(one_sided)]


def _drop_interval_if_tied(rate: Metrics, groups: Indexes) -> None:
    """Remove the interval of `rate` if any two of its items, whose (N,) groups these are, share a group."""
    if len(np.unique(groups)) < len(groups):
        rate["interval"] = None
