"""The gate: the checks that a model must pass before it goes into service, and the verdict that follows from them.

The burden of proof is on the candidate. A limit is "observed" when the test set's own figure keeps it, and "proven"
when the one-sided confidence bound keeps it too. `limit_checks` has the rule that all floors, margins and budgets use.

| Check                   | Passes when                                                        | Module            |
| Data validation         | The dataset has not changed since it was validated.                | `preconditions`   |
| Unseen test set         | No model was trained or tuned on a test image.                     | `preconditions`   |
| Current budgets         | The thresholds were chosen for today's budgets, or tighter ones.   | `preconditions`   |
| Device and latency      | The model was judged as it will be served, and is fast enough.     | `preconditions`   |
| Size of the test set    | There are at least `least_threats` threats.                        | here              |
| False-alarm budgets     | The budgets are observed, at `alarm` and at `review`.              | `budgets`         |
| Floors                  | mAP50 and Pd are proven overall, and observed by class and slice.  | `floors`          |
| Users' own metrics      | Each floor on one is proven.                                       | `user_floors`     |
| Untested parts          | Each class or slice that has a floor by name has a test threat.    | here              |
| Champion                | The margins are proven overall, and observed by class and slice.   | `non_inferiority` |
| Earlier champions       | The same margins hold against the hardest of them to match.        | `non_inferiority` |

Each check ends as `pass`, `fail`, `inconclusive` or `unjudged`. The verdict is `fail` if any check fails. Otherwise it
is `inconclusive` if any check is inconclusive, and otherwise `pass`. An unjudged check is listed and does not count.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from threatscope.config.gate import Gate, PartFloors
from threatscope.config.package import Package
from threatscope.core.thresholds import OperatingPoint
from threatscope.evaluation.bounded_metrics import BoundedMetrics
from threatscope.evaluation.result import EvaluationResult
from threatscope.evaluation.user_metrics import UserMetric
from threatscope.release.gate.budgets import budget_checks
from threatscope.release.gate.caveats import verdict_caveats
from threatscope.release.gate.floors import floor_checks
from threatscope.release.gate.limit_checks import LimitChecker
from threatscope.release.gate.named_settings import Part, resolve_named_settings
from threatscope.release.gate.non_inferiority import NonInferiorityTest
from threatscope.release.gate.result import Check, GateResult, Verdict
from threatscope.release.gate.user_floors import user_floor_checks

_LISTING_ORDER = ("fail", "inconclusive", "pass", "unjudged")


class Champion(NamedTuple):
    """A model that is or was in service, evaluated on the candidate's test set with its own thresholds."""

    name: str  # As people know it, such as `gema/3`.
    evaluation: EvaluationResult


def run_gate(
    candidate: EvaluationResult,
    points: Mapping[str, OperatingPoint],
    criteria: Gate,
    *,
    champion: Champion | None = None,
    earlier: Sequence[Champion] = (),
    budgets: Package | None = None,
    user_metrics: Sequence[UserMetric] = (),
    other_checks: Sequence[Check] = (),
    other_notes: Sequence[str] = (),
    test_set_uses: int | None = None,
    resamples: int = 1000,
) -> GateResult:
    """Run every check on `candidate`, and return the verdict. The same arguments always give the same result.

    Args:
        points: The candidate's `alarm` and `review` operating points, whose budgets it must keep to.
        criteria: The `gate` section of params.yaml.
        champion: The model in service, or None for a first model.
        earlier: The other versions that were in service and still set the standard. All are needed, because which is
            the best depends on the metric.
        budgets: The `package` section that `points` were chosen for, which may give classes budgets of their own.
        user_metrics: The candidate's results on the user's own metrics.
        other_checks: The checks that need more than test results (see `preconditions`). They count in the verdict.
        other_notes: Notes to put before the gate's own.
        test_set_uses: The number of earlier verdicts on this test set or an earlier state of it.
        resamples: The number of bootstrap resamples behind the bounds of mAP50.

    Raises ThreatscopeError if `criteria` names a class or slice that the test set does not have.
    """
    classes = candidate.truth.info.threats
    named_floors = resolve_named_settings(criteria.floors.named, classes, candidate.slices, "gate.floors.named")
    named_margins = resolve_named_settings(criteria.margins.named, classes, candidate.slices, "gate.margins.named")
    threats = len(candidate.matches.threats)
    checker = LimitChecker(criteria.confidence, criteria.least_threats, threats)

    metrics = BoundedMetrics(candidate, resamples)
    champion_metrics = BoundedMetrics(champion.evaluation, resamples) if champion else None
    earlier_metrics = {name: BoundedMetrics(evaluation, resamples) for name, evaluation in earlier}
    non_inferiority = NonInferiorityTest(checker, metrics, criteria.margins, named_margins)

    checks = [
        *other_checks,
        _check_test_set_size(threats, criteria.least_threats),
        *budget_checks(checker, metrics, points, budgets),
        *floor_checks(checker, metrics, criteria.floors, named_floors),
        *user_floor_checks(checker, user_metrics, criteria.floors.metrics),
        *_check_untested_parts(metrics, named_floors),
        *non_inferiority.against_champion(champion_metrics),
        *non_inferiority.against_earlier(earlier_metrics, champion_metrics),
    ]

    comparisons = []
    if champion and champion_metrics:
        comparisons.append(non_inferiority.comparison(champion.name, "champion", champion_metrics))
    for name, baseline in earlier_metrics.items():
        comparisons.append(non_inferiority.comparison(name, "earlier", baseline))

    return GateResult(
        verdict=overall_verdict(checks),
        checks=sorted(checks, key=lambda check: (_LISTING_ORDER.index(check.result), check.part is not None)),
        criteria=criteria.model_dump(mode="json"),
        test_set={
            "images": len(candidate.truth.images),
            "threats": threats,
            "synthetic": candidate.truth.info.synthetic,
        },
        test_set_uses=test_set_uses,
        comparisons=comparisons,
        user_metrics=[metric.as_json() for metric in user_metrics],
        more_threats_needed=_more_threats_needed(checks),
        notes=[*other_notes, *verdict_caveats(metrics, criteria.confidence, test_set_uses)],
    )


def overall_verdict(checks: Sequence[Check]) -> Verdict:
    """Return the worst result among `checks`. An unjudged check does not count."""
    results = {check.result for check in checks}
    if "fail" in results:
        return "fail"
    if "inconclusive" in results:
        return "inconclusive"
    return "pass"


def _check_test_set_size(threats: int, least_threats: int) -> Check:
    name = "size of the test set"
    reason = f"it has {threats:,} threats, and {least_threats:,} are needed"
    if threats < least_threats:
        return Check(name, "inconclusive", reason, more_threats=least_threats - threats)
    return Check(name, "pass", reason)


def _check_untested_parts(candidate: BoundedMetrics, named_floors: Mapping[Part, PartFloors]) -> Iterator[Check]:
    """List each class without a test threat. A class or slice without one blocks if it has a floor by name."""
    classes = {("class", name) for name in candidate.evaluation.truth.info.threats}
    with_named_floor = {part for part, floors in named_floors.items() if any(floors.model_dump().values())}
    for scope, name in sorted((classes | with_named_floor) - set(candidate.parts)):
        part = f"{scope} {name}"
        if (scope, name) in with_named_floor:
            yield Check(part, "inconclusive", "it has a floor by name, but no threat in the test set. Add some", part)
        else:
            yield Check(part, "unjudged", "it has no threat in the test set", part)


def _more_threats_needed(checks: Sequence[Check]) -> int | None:
    """Return about how many more test threats would settle an inconclusive verdict, or None if they would not."""
    if overall_verdict(checks) != "inconclusive":
        return None
    needs = [check.more_threats or 0 for check in checks if check.blocks]
    return max(needs) if all(needs) else None
