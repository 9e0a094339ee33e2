"""Measures the metrics of `evaluate.metrics`, with bounds of the same kind as those of mAP50.

A metric is a black box, so its bounds come from calling it on altered tables. Resamples of whole groups give its
spread. Those cannot show an error that the test set happens to lack, so the bounds add the unseen observation of
`bounds`, whose weight is the most that getting one group wrong takes from the metric. A metric that errors do not
lower has no such bounds, and so can prove no floor.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from threatscope.config.evaluation import Evaluate
from threatscope.config.parts import Part
from threatscope.core.errors import ThreatscopeError
from threatscope.evaluation.bounds import BootstrapEstimate, Ties
from threatscope.evaluation.intervals import CONFIDENCE, bootstrap_interval
from threatscope.evaluation.matches import Flags, Indexes
from threatscope.evaluation.metric_tables import MetricTables
from threatscope.evaluation.result import EvaluationResult
from threatscope.user_code.loading import definition_error, explain_errors
from threatscope.user_code.metrics import load_metric
from threatscope.user_code.sources import read_sources

MAX_GROUP_BATCHES = 1000  # With more groups than this, several are made wrong at a time, which widens the bounds.
LEAST_CHANGE = 1e-9  # A smaller change in a metric is rounding.

Score = Callable[[MetricTables], float]  # The metric on altered tables, or NaN if it has no value there.
MakeErrors = Callable[[MetricTables, Flags], MetricTables]  # Makes the flagged (images,) wrong in one way.


class UnprovableMetricError(Exception):
    """Says why no floor can be proven for a metric, and what to do about it."""


@dataclass(frozen=True)
class UserMetric:
    """One of the user's metrics on one test set."""

    name: str
    part: Part
    code_sha256: str | None = None
    value: float | None = None  # None if the function failed, or gave no finite number.
    interval: list[float] | None = None
    estimate: BootstrapEstimate | None = None  # Only for a metric from 0 to 1 that errors lower.
    error: str | None = None
    why_unprovable: str | None = None  # For a metric from 0 to 1 that has no `estimate`.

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

    try:
        weight = _weight_of_a_group(partial(_value_or_nan, function), tables, value, evaluation)
    except UnprovableMetricError as error:
        # Resamples that all agree do not show that the value is certain.
        interval = bootstrap_interval(draws) if len(np.unique(draws)) > 1 else None
        return UserMetric(name, part, sha256, value, interval, why_unprovable=str(error))

    # The weight is that of a whole group already, so the ties must not multiply it by a group's size.
    each_alone = np.arange(len(tables.images))
    # A resample on which the metric has no value counts as the worst, so that a rare case proves nothing.
    estimate = BootstrapEstimate(value, lambda: np.nan_to_num(draws, nan=0.0), Ties(each_alone, each_alone), weight)
    one_sided = (1 + CONFIDENCE) / 2
    return UserMetric(name, part, sha256, value, [estimate.lower(one_sided), estimate.upper(one_sided)], estimate)


def _weight_of_a_group(score: Score, tables: MetricTables, value: float, evaluation: EvaluationResult) -> float:
    """Return the most that one group's errors take from the metric. For a rate of n independent trials it is 1 / n.

    Raises UnprovableMetricError if errors raise the metric, or do not lower it.
    """
    false_alarms = _costliest_false_alarms(score, tables, evaluation.truth.info.threats)
    errors_on_threats = _check_that_errors_lower(score, tables, value, false_alarms)
    groups = evaluation.resampling.groups
    clean = tables.images["clean"].to_numpy()

    def cost(altered: MetricTables) -> float:
        return value - float(np.nan_to_num(score(altered), nan=0.0))

    costs = []
    for is_wrong in _group_batches(groups):
        altered = false_alarms(tables, is_wrong)
        if errors_on_threats and not clean[is_wrong].all():
            costs += [cost(make_errors(altered, is_wrong)) for make_errors in errors_on_threats]
        elif altered is not tables:
            costs.append(cost(altered))

    # In a metric such as the lowest recall of any class, a rare class shows only when several of its groups are wrong.
    for threats in tables.truth.partition_by("class"):
        class_groups = np.unique(groups[threats["image"].to_numpy()])
        is_wrong = np.isin(groups, class_groups)
        costs += [cost(make_errors(tables, is_wrong)) / len(class_groups) for make_errors in errors_on_threats]

    weight = max(costs, default=0.0)
    if weight < LEAST_CHANGE:
        raise UnprovableMetricError(
            "no one wrong image or group lowers it, so it has no bound. Return a share, and not a median or a yes or no"
        )
    return weight


def _costliest_false_alarms(score: Score, tables: MetricTables, classes: Sequence[str]) -> MakeErrors:
    """Return the way of raising false alarms that lowers the metric most, since it may count only some boxes."""
    everywhere = np.ones(len(tables.images), bool)
    boxes = list(tables.possible_false_boxes(classes).iter_slices(1))
    values = [score(tables.with_false_alarms(everywhere, box)) for box in boxes]
    costliest = boxes[int(np.nan_to_num(values, nan=math.inf).argmin())]
    return partial(MetricTables.with_false_alarms, false_box=costliest)


def _check_that_errors_lower(
    score: Score, tables: MetricTables, value: float, false_alarms: MakeErrors
) -> list[MakeErrors]:
    """Score three wholly wrong models, and return the kinds of error on threats that change the metric.

    Raises UnprovableMetricError if one of the models scores higher than `value`, or none scores lower.
    """
    errors: dict[str, MakeErrors] = {
        "misses every threat": MetricTables.with_misses,
        "puts every box off its threat": MetricTables.with_boxes_off_target,
        "raises an alarm on every clean image": false_alarms,
    }
    everywhere = np.ones(len(tables.images), bool)
    wrong_values = {words: score(make_errors(tables, everywhere)) for words, make_errors in errors.items()}
    for words, wrong_value in wrong_values.items():
        if wrong_value > value + LEAST_CHANGE:
            raise UnprovableMetricError(
                f"a model that {words} would score higher, at {wrong_value:.3f}. A floor needs a metric that no error "
                "raises: if lower is better, return 1 minus it, and count false alarms on clean images only"
            )
    if not any(wrong_value < value - LEAST_CHANGE for wrong_value in wrong_values.values()):
        raise UnprovableMetricError(
            "a wholly wrong model would score no lower. Check that 1 is the best, and that the test set holds the "
            "classes, slices and images that the metric selects, under those names"
        )
    changing = [errors[words] for words, wrong_value in wrong_values.items() if wrong_value != value]
    return [make_errors for make_errors in changing if make_errors is not false_alarms]


def _group_batches(groups: Indexes) -> Iterator[Flags]:
    """Yield the (images,) flags of each group, or of several groups at a time if there are very many."""
    batches = groups % MAX_GROUP_BATCHES
    for batch in np.unique(batches):
        yield batches == batch


def _value_or_nan(function: Callable[..., Any], tables: MetricTables) -> float:
    """Return the metric on altered tables. Those may lack a class that it divides by, so a failure is no error."""
    try:
        value = float(function(*tables))
    except Exception:
        return math.nan
    return value if math.isfinite(value) else math.nan
