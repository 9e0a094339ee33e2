"""False alarms against their budgets. Without these checks, a model could buy its Pd with false alarms."""

import math
from collections.abc import Iterator, Mapping

from threatscope.config.package import Budget, Package
from threatscope.core.thresholds import OperatingPoint
from threatscope.evaluation.bounded_metrics import BoundedMetrics
from threatscope.evaluation.bounds import Estimate, EventRate
from threatscope.evaluation.matches import Raised
from threatscope.evaluation.result import MetricKey
from threatscope.release.gate.limit_checks import Limit, Referee, counted, shown
from threatscope.release.gate.result import Check

NAMES = {"alarm": "false-alarm budget", "review": "review budget"}


def budget_checks(
    referee: Referee, candidate: BoundedMetrics, points: Mapping[str, OperatingPoint], budgets: Package | None
) -> Iterator[Check]:
    for decision, name in NAMES.items():
        point = points[decision]
        estimate = _false_alarms(candidate, decision, point)
        if estimate is None:
            reason = "the test set has no clean images, so Pfa cannot be measured. Add some"
            yield Check(name, "inconclusive", reason)
        elif isinstance(estimate, EventRate):
            yield _check(referee, name, estimate, point.budget or 0, "false_boxes", "images")
        else:
            noun = f"clean {candidate.evaluation.unit_noun}"
            yield _check(referee, name, estimate, point.budget or 0, "pfa", noun)
            if budgets:
                for classes, rate, pfa in _by_class(candidate, decision, getattr(budgets, decision)):
                    yield _check(referee, f"{name} of {', '.join(classes)}", rate, pfa, "pfa", noun)


def _false_alarms(model: BoundedMetrics, decision: str, point: OperatingPoint) -> Estimate | None:
    """The false alarms of `model` at `alarm` or `review`, as the budget of `point` counts them, if they can be."""
    matches = model.evaluation.matches
    if point.basis == "false-boxes":
        return EventRate(matches.count_false_boxes(_raised(model, decision)), len(matches.clean))
    if not matches.clean_units.any():
        return None
    return model.of(MetricKey("pfa" if decision == "alarm" else "pfa_review"))


def _by_class(model: BoundedMetrics, decision: str, budget: Budget) -> Iterator[tuple[list[str], Estimate, float]]:
    """The classes that share a budget, the share of clean units that their boxes raise, and that budget."""
    matches = model.evaluation.matches
    shares = budget.shares(model.evaluation.truth.info.threats)
    if len(shares) == 1:
        return
    for classes, pfa in shares:
        boxes = _raised(model, decision).boxes & matches.boxes["class"].is_in(classes).to_numpy()
        yield classes, model.rate_of_units(matches.max_per_image(boxes) > 0, matches.clean_units), pfa


def _raised(model: BoundedMetrics, decision: str) -> Raised:
    return model.evaluation.alarm if decision == "alarm" else model.evaluation.review


def _check(referee: Referee, name: str, estimate: Estimate, budget: float, metric: str, noun: str) -> Check:
    value, at_most = (shown(metric, figure) for figure in (estimate.value, estimate.upper(referee.confidence)))
    figure = f"Pfa is {value}" if metric == "pfa" else f"{value} false boxes an image"
    finding = (
        f"{figure} on {counted(estimate.count, noun)} (at most {at_most}), against a budget of {shown(metric, budget)}"
    )
    # The thresholds were chosen to keep the budget with confidence. A second proof would refuse most good models.
    limit = Limit(budget, fails_past=budget, is_ceiling=True)
    check = referee.check(name, estimate, limit, finding, noun)
    missing = referee.least_threats - estimate.count
    if check.result == "pass" and missing > 0:
        reason = f"{finding}. That is too few to judge: it takes {missing} more"
        return Check(name, "inconclusive", reason, more_threats=math.ceil(referee.threats * missing / estimate.count))
    return check
