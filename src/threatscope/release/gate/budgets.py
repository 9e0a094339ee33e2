"""The gate's checks on false alarms. Without them, a model could buy its Pd with false alarms."""

import math
from collections.abc import Iterator, Mapping

from threatscope.config.package import Budget, Package
from threatscope.core.thresholds import OperatingPoint
from threatscope.evaluation.bounded_metrics import BoundedMetrics
from threatscope.evaluation.bounds import Estimate, EventRate
from threatscope.evaluation.matches import Raised
from threatscope.evaluation.result import MetricKey
from threatscope.release.gate.limit_checks import Limit, LimitChecker
from threatscope.release.gate.result import Check
from threatscope.release.gate.wording import format_count, format_metric

CHECK_NAMES = {"alarm": "false-alarm budget", "review": "review budget"}
PFA_METRICS = {"alarm": "pfa", "review": "pfa_review"}


def budget_checks(
    checker: LimitChecker, candidate: BoundedMetrics, points: Mapping[str, OperatingPoint], budgets: Package | None
) -> Iterator[Check]:
    """Check the false alarms at `alarm` and at `review` against the budgets in `points`.

    A budget is either a Pfa or a number of false boxes an image. If `budgets` gives classes a Pfa of their own, each of
    those is checked too.
    """
    evaluation = candidate.evaluation
    matches = evaluation.matches
    for decision, name in CHECK_NAMES.items():
        budget = points[decision].budget or 0
        raised = evaluation.alarm if decision == "alarm" else evaluation.review
        if points[decision].basis == "false-boxes":
            false_boxes = EventRate(matches.count_false_boxes(raised), len(evaluation.truth.images))
            yield _check_budget(checker, name, false_boxes, budget, "false_boxes", "images")
        elif not matches.clean_units.any():
            yield Check(name, "inconclusive", "the test set has no clean images, so Pfa cannot be measured. Add some")
        else:
            noun = f"clean {evaluation.unit_noun}"
            pfa = candidate.estimate(MetricKey(PFA_METRICS[decision]))
            yield _check_budget(checker, name, pfa, budget, "pfa", noun)
            if budgets:
                yield from _check_class_budgets(checker, candidate, name, raised, getattr(budgets, decision), noun)


def _check_class_budgets(
    checker: LimitChecker, candidate: BoundedMetrics, name: str, raised: Raised, budget: Budget, noun: str
) -> Iterator[Check]:
    """For each set of classes that shares a budget, check the share of clean units that its boxes raise."""
    matches = candidate.evaluation.matches
    class_budgets = budget.shares(candidate.evaluation.truth.info.threats)
    if len(class_budgets) == 1:  # The overall check has covered it.
        return
    for classes, allowed_pfa in class_budgets:
        boxes = raised.boxes & matches.boxes["class"].is_in(classes).to_numpy()
        pfa = candidate.rate_of_units(matches.max_per_image(boxes) > 0, matches.clean_units)
        yield _check_budget(checker, f"{name} of {', '.join(classes)}", pfa, allowed_pfa, "pfa", noun)


def _check_budget(checker: LimitChecker, name: str, estimate: Estimate, budget: float, metric: str, noun: str) -> Check:
    """Check that a budget is observed, on enough images or units. `metric` is `pfa` or `false_boxes`."""
    value = format_metric(metric, estimate.value)
    at_most = format_metric(metric, estimate.upper(checker.confidence))
    observed = f"Pfa is {value}" if metric == "pfa" else f"{value} false boxes an image"
    finding = (
        f"{observed} on {format_count(estimate.count, noun)} (at most {at_most}), "
        f"against a budget of {format_metric(metric, budget)}"
    )
    # The thresholds were chosen to keep the budget with confidence. A second proof would refuse most good models.
    limit = Limit(budget, fails_past=budget, is_ceiling=True)
    check = checker.check(name, estimate, limit, finding, noun)
    missing = checker.least_threats - estimate.count
    if check.result == "pass" and missing > 0:
        reason = f"{finding}. That is too few to judge: it takes {missing} more"
        return Check(name, "inconclusive", reason, more_threats=math.ceil(checker.threats * missing / estimate.count))
    return check
