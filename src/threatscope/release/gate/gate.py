"""Decides whether a model may go into service. The burden of proof is on the candidate."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from threatscope.config.gate import Gate
from threatscope.config.package import Package
from threatscope.core.errors import format_list
from threatscope.core.thresholds import OperatingPoint
from threatscope.evaluation.bounded_metrics import BoundedMetrics
from threatscope.evaluation.intervals import exact_interval
from threatscope.evaluation.result import EvaluationResult, MetricKey
from threatscope.release.gate.budgets import budget_checks
from threatscope.release.gate.floors import floor_checks
from threatscope.release.gate.limit_checks import Referee
from threatscope.release.gate.named_settings import resolve_named_settings
from threatscope.release.gate.non_inferiority import Contest
from threatscope.release.gate.result import Check, GateResult, Verdict

_ORDER = ("fail", "inconclusive", "pass", "unjudged")


class Champion(NamedTuple):
    """A champion, scored on the candidate's test set with its own thresholds."""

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
    other_checks: Sequence[Check] = (),
    other_notes: Sequence[str] = (),
    test_set_uses: int | None = None,
    resamples: int = 1000,
) -> GateResult:
    """Judge `candidate`. It reads no file, and the same arguments give the same judgement.

    `points` has the candidate's `alarm` and `review` operating points, whose budgets it must keep to.
    `budgets` is the `package` section that they were chosen for, which may give classes budgets of their own.
    `champion` is None for a first model. `earlier` has the other versions that were in service and still set the
    standard: all of them, because which is the best depends on the figure. `other_checks` are those that need more
    than evidence (see `preconditions`), and count in the verdict. `other_notes` go before the gate's own.
    `test_set_uses` is the number of earlier judgements on this test set or an earlier state of it.

    Raises ThreatscopeError if `criteria` names a class or slice that the test set does not have.
    """
    classes = candidate.truth.info.threats
    named_floors = resolve_named_settings(criteria.floors.named, classes, candidate.slices, "gate.floors.named")
    named_margins = resolve_named_settings(criteria.margins.named, classes, candidate.slices, "gate.margins.named")
    estimates = BoundedMetrics(candidate, resamples)
    threats = len(candidate.matches.threats)
    referee = Referee(criteria.confidence, criteria.least_threats, threats)
    contest = Contest(referee, estimates, criteria.margins, named_margins)
    champion_estimates = BoundedMetrics(champion.evaluation, resamples) if champion else None
    earlier_estimates = {rival.name: BoundedMetrics(rival.evaluation, resamples) for rival in earlier}

    demanded = {part for part, floors in named_floors.items() if any(floors.model_dump().values())}
    checks = [
        *other_checks,
        _enough_threats(threats, criteria.least_threats),
        *budget_checks(referee, estimates, points, budgets),
        *floor_checks(referee, estimates, criteria.floors, named_floors),
        *_untested_parts(estimates, demanded),
    ]
    comparisons = []
    if champion and champion_estimates:
        checks += contest.against_champion(champion_estimates)
        comparisons.append({"name": champion.name, "role": "champion", "figures": contest.figures(champion_estimates)})
    checks += contest.against_earlier(earlier_estimates, champion_estimates)
    for name, rival in earlier_estimates.items():
        comparisons.append({"name": name, "role": "earlier", "figures": contest.figures(rival)})

    result = overall_verdict(checks)
    needs = [check.more_threats or 0 for check in checks if check.blocks]
    threats_would_settle = result == "inconclusive" and all(needs)
    return GateResult(
        verdict=result,
        checks=sorted(checks, key=lambda check: (_ORDER.index(check.result), check.part is not None)),
        criteria=criteria.model_dump(mode="json"),
        test_set={
            "images": len(candidate.truth.images),
            "threats": threats,
            "synthetic": candidate.truth.info.synthetic,
        },
        test_set_uses=test_set_uses,
        comparisons=comparisons,
        more_threats_needed=max(needs) if threats_would_settle else None,
        notes=[*other_notes, *_notes(estimates, criteria.confidence, test_set_uses)],
    )


def _enough_threats(threats: int, least: int) -> Check:
    name, reason = "size of the test set", f"it has {threats:,} threats, and {least:,} are needed"
    if threats < least:
        return Check(name, "inconclusive", reason, more_threats=least - threats)
    return Check(name, "pass", reason)


def _untested_parts(candidate: BoundedMetrics, demanded: Collection[tuple[str, str]]) -> Iterator[Check]:
    """A class without a test threat is listed. It blocks, as a slice does, if it has a floor by name."""
    classes = [("class", name) for name in candidate.evaluation.truth.info.threats]
    for scope, name in sorted({*classes, *demanded} - {*candidate.parts}):
        part = f"{scope} {name}"
        if (scope, name) in demanded:
            yield Check(part, "inconclusive", "it has a floor by name, but no threat in the test set. Add some", part)
        else:
            yield Check(part, "unjudged", "it has no threat in the test set", part)


def _notes(candidate: BoundedMetrics, confidence: float, test_set_uses: int | None) -> Iterator[str]:
    evaluation = candidate.evaluation
    if test_set_uses == 0:
        yield "This is the first judgement on this test set."
    elif test_set_uses:
        tries = test_set_uses + 1
        yield (
            f"This is judgement number {tries:,} on this test set or an earlier state of it. If every candidate had "
            "been just worse than the gate allows, the chance that luck passes one could be about "
            f"{1 - confidence**tries:.0%}."
        )
    if evaluation.resampling.note:
        yield evaluation.resampling.note
    ties = candidate.threat_ties(MetricKey("pd"))
    if not ties.groups_count_in_full:
        groups = len(set(ties.groups.tolist()))
        unseen_share = exact_interval(0, groups, 2 * confidence - 1)[1]
        yield (
            f"The test threats come from {groups} groups (people or recordings). A fault that strikes whole groups "
            f"could have gone unseen if it strikes under {unseen_share:.0%} of them."
        )
    common, _ = candidate.common_classes(MetricKey("map50"))
    if rare := [name for name, is_common in zip(evaluation.coco_matches.classes, common, strict=True) if not is_common]:
        yield (
            f"Too rare to count in the bounds of mAP50: {format_list(rare)}. "
            "The observed figures of such a class must still keep its floors and its margin."
        )


def overall_verdict(checks: Sequence[Check]) -> Verdict:
    """The worst result among `checks`."""
    results = {check.result for check in checks}
    return "fail" if "fail" in results else "inconclusive" if "inconclusive" in results else "pass"
