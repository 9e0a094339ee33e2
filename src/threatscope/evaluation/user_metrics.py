"""Measures the metrics of `evaluate.metrics`, with bounds of the same kind as those of mAP50.

A metric is a black box, so its bounds come from calling it on altered tables. Resamples of whole groups give its
spread. Those cannot show an error that the test set happens to lack, so the bounds add the unseen observation of
`bounds`, whose weight is the most that getting one unit wrong takes from the metric.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from threatscope.config.evaluation import Evaluate
from threatscope.config.parts import Part
from threatscope.core.errors import ThreatscopeError
from threatscope.evaluation.bounds import BootstrapEstimate, Ties
from threatscope.evaluation.intervals import CONFIDENCE, bootstrap_interval
from threatscope.evaluation.metric_tables import MetricTables
from threatscope.evaluation.result import EvaluationResult
from threatscope.user_code.loading import definition_error, explain_errors
from threatscope.user_code.metrics import load_metric
from threatscope.user_code.sources import read_sources


@dataclass(frozen=True)
class UserMetric:
    """One of the user's metrics on one test set."""

    name: str
    part: Part
    code_sha256: str | None = None
    value: float | None = None  # None if the function failed, or gave no finite number.
    interval: list[float] | None = None
    estimate: BootstrapEstimate | None = None  # Only for a metric from 0 to 1.
    error: str | None = None

    def as_json(self) -> dict[str, Any]:
        """Return the metric's entry in `metrics.json` and in the record."""
        return {
            "name": self.name,
            **self.part.model_dump(),
            "code_sha256": self.code_sha256,
            "value": self.value,
            "interval": self.interval,
            "error": self.error,
        }


def measure_user_metrics(evaluation: EvaluationResult, settings: Evaluate) -> list[UserMetric]:
    """Return each metric of `settings`. One that cannot be loaded, or that raises, has an `error` and no value."""
    metrics = []
    for name, part in settings.metrics.items():
        sha256 = None
        try:
            sha256 = read_sources(part).sha256
            metrics.append(_measure(name, part, sha256, evaluation, settings.resamples))
        except ThreatscopeError as error:
            metrics.append(UserMetric(name, part, sha256, error=str(error)))
    return metrics


def user_metric_figures(metrics: Sequence[UserMetric]) -> dict[str, Any]:
    """Return the keys that the metrics add to `metrics.json`: their values by name, and their details."""
    if not metrics:
        return {}
    return {
        "custom": {metric.name: metric.value for metric in metrics},
        "custom_details": [metric.as_json() for metric in metrics],
    }


def _measure(name: str, part: Part, sha256: str, evaluation: EvaluationResult, resamples: int) -> UserMetric:
    function = load_metric(part)
    tables = MetricTables.from_evaluation(evaluation)
    with explain_errors(part):
        result = function(*(table.clone() for table in tables))
    if result is not None and not isinstance(result, Real):
        raise definition_error(part, f"it returned a {type(result).__name__}, but must return one number.")
    if result is None or not math.isfinite(result):
        return UserMetric(name, part, sha256)

    value = float(result)
    all_counts = (counts for batch in evaluation.resampling.weights(resamples) for counts in batch.astype(np.int64))
    draws = np.array([_value_or_nan(function, tables.resample(counts)) for counts in all_counts])
    if not 0 <= value <= 1 or (draws < 0).any() or (draws > 1).any():
        return UserMetric(name, part, sha256, value, bootstrap_interval(draws))

    ties = Ties(evaluation.resampling.groups, evaluation.resampling.units)
    weight = _weight_of_an_image(function, tables, value, evaluation, resamples)
    # A resample on which the metric has no value counts as the worst, so that a rare case proves nothing.
    estimate = BootstrapEstimate(value, lambda: np.nan_to_num(draws, nan=0.0), ties, weight)
    one_sided = (1 + CONFIDENCE) / 2
    return UserMetric(name, part, sha256, value, [estimate.lower(one_sided), estimate.upper(one_sided)], estimate)


def _weight_of_an_image(
    function: Callable[..., Any], tables: MetricTables, value: float, evaluation: EvaluationResult, most_calls: int
) -> float:
    """Return the most that one unit's errors take from the metric, divided by the images of a typical unit.

    If there are more units than `most_calls`, several are wrong at a time, which can only overstate the weight.
    """
    units = evaluation.resampling.units
    classes = evaluation.truth.info.threats
    batches = units % most_calls
    lowest = value
    for batch in np.unique(batches):
        spoiled = _value_or_nan(function, tables.with_errors(batches == batch, classes[batch % len(classes)]))
        lowest = min(lowest, spoiled if spoiled >= 0 else 0.0)
    typical_unit_size = float(np.bincount(units)[units].mean())
    return max((value - lowest) / typical_unit_size, 1 / len(units))


def _value_or_nan(function: Callable[..., Any], tables: MetricTables) -> float:
    """Return the metric on altered tables. Those may lack a class that it divides by, so a failure is no error."""
    try:
        value = float(function(*tables))
    except Exception:
        return math.nan
    return value if math.isfinite(value) else math.nan
