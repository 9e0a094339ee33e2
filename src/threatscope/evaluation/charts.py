"""Lays the curves out as the charts of the model report, which its template draws as SVG."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from threatscope.evaluation import curves
from threatscope.evaluation.average_precision import RECALLS
from threatscope.evaluation.metrics import Metrics
from threatscope.evaluation.result import EvaluationResult

HISTOGRAM_BINS = 20

Point = tuple[float, float]


@dataclass(frozen=True)
class Chart:
    """A line chart. Its y axis runs from 0 to 1, and its x axis from 0 to `x_max`."""

    title: str
    x_label: str
    y_label: str
    lines: dict[str, list[Point]]
    marks: dict[str, Point] = field(default_factory=dict)  # Labelled dots, such as the operating points.
    x_max: float = 1.0


def build_charts(evaluation: EvaluationResult, decisions: Mapping[str, Metrics]) -> list[Chart]:
    """Return the report's charts in order. `decisions` has the entries of `metrics["decisions"]`, by decision."""
    precisions = _lines(RECALLS, curves.precision_by_class(evaluation))
    by_confidence = _lines(curves.CONFIDENCES, curves.box_metrics_by_confidence(evaluation))
    return [
        *_roc_charts(evaluation, decisions),
        Chart("Precision against recall, at IoU 0.5", "recall", "precision", precisions),
        Chart("Boxes by confidence", "confidence", "", by_confidence),
        _score_chart(evaluation),
    ]


def _roc_charts(evaluation: EvaluationResult, decisions: Mapping[str, Metrics]) -> list[Chart]:
    """Return the ROC curve by image, and the one by unit if the dataset has clean units."""
    roc = curves.roc(evaluation)

    def roc_chart(title: str, x_metric: str, x_label: str, y_metrics: Mapping[str, str]) -> Chart:
        """Draw a line for each of `y_metrics`, and mark the operating points on the first."""
        marked_metric = next(iter(y_metrics.values()))
        marks = {name: (_value(entry[x_metric]), _value(entry[marked_metric])) for name, entry in decisions.items()}
        x_max = max(1.0, *(float(math.ceil(x)) for x, _ in marks.values()))
        xs = [point[x_metric] for point in roc]
        ys = {name: [point[metric] for point in roc] for name, metric in y_metrics.items()}
        return Chart(title, x_label, "Pd", _lines(xs, ys, x_max), marks, x_max)

    title = "Detection against false alarms (ROC)"
    pd_metrics = {"threats": "pd", "images": "pd_images"}
    if evaluation.matches.clean.any():
        charts = [roc_chart(title, "pfa_images", "Pfa per image", pd_metrics)]
    else:
        charts = [roc_chart(title, "false_boxes_per_image", "false boxes per image", pd_metrics)]
    if evaluation.unit_noun == "units" and evaluation.matches.clean_units.any():
        charts.append(roc_chart("The same, by unit", "pfa", "Pfa per unit", {"units": "pd_units"}))
    return charts


def _score_chart(evaluation: EvaluationResult) -> Chart:
    """Return the histograms of scores as step lines, with a point at each end of each bin."""
    edges = np.linspace(0, 1, HISTOGRAM_BINS + 1)
    steps = {name: np.repeat(shares, 2) for name, shares in curves.score_histograms(evaluation, edges).items()}
    return Chart("Score distributions", "best score", "share", _lines(np.repeat(edges, 2)[1:-1], steps))


def _lines(xs: Any, ys_by_name: Mapping[str, Any], x_max: float = 1.0) -> dict[str, list[Point]]:
    """Pair `xs` with each line's values, and drop the points that are NaN or beyond `x_max`."""
    lines = {}
    for name, ys in ys_by_name.items():
        lines[name] = [(float(x), float(y)) for x, y in zip(xs, ys, strict=True) if np.isfinite(y) and x <= x_max]
    return lines


def _value(metric: Any) -> float:
    """Return the number in an entry of `metrics.json`, which is either a rate with its interval or a plain number."""
    return float(metric["value"] if isinstance(metric, dict) else metric)
