"""Decides whether a model may go into service: pass, fail or inconclusive, with reasons."""

from collections.abc import Sequence

from scipy import special

from threatscope.config.service import Gate
from threatscope.errors import ThreatscopeError, listing
from threatscope.evaluation.comparison import TITLES, Comparison, Difference
from threatscope.evaluation.evidence import Evidence, Key
from threatscope.evaluation.intervals import exact_interval
from threatscope.evaluation.operating_point import OperatingPoint
from threatscope.release.judgement import Check

_check = Check.of


def floors(evidence: Evidence, alarm: OperatingPoint, gate: Gate) -> list[Check]:
    checks = []
    for metric, floor in gate.floors.model_dump().items():
        value = evidence.observed[Key(metric)]
        checks.append(_check(f"floor on {TITLES[metric]}", value >= floor, f"{value:.3f} against a floor of {floor:g}"))
    return [*checks, _within_budget(evidence, alarm, gate.confidence)]


def _within_budget(evidence: Evidence, alarm: OperatingPoint, confidence: float) -> Check:
    """Without this, a model could buy its Pd with false alarms. It fails only if it is significantly over."""
    name, outcomes, budget = "false-alarm budget", evidence.outcomes, alarm.budget or 0.0
    if alarm.basis == "false-boxes":
        false, images = int((evidence.alarm.boxes & outcomes.false).sum()), len(outcomes.clean)
        low = float(special.gammaincinv(false, 1 - confidence)) / images if false else 0.0  # Poisson's exact bound
        return _check(
            name,
            low <= budget,
            f"{false / images:.3f} false boxes an image (one-sided bound {low:.3f}) against a budget of {budget:g}",
        )
    alarms = outcomes.by_unit(evidence.alarm.images)[outcomes.clean_units] > 0
    if not len(alarms):
        return Check(name, "unjudged", "Pfa cannot be measured: the test set has no clean images")
    low, _ = exact_interval(int(alarms.sum()), len(alarms), 2 * confidence - 1)
    return _check(
        name, low <= budget, f"Pfa is {alarms.mean():.1%} (one-sided bound {low:.1%}) against a budget of {budget:.1%}"
    )


def against_champion(comparison: Comparison, gate: Gate) -> list[Check]:
    """`comparison` has the champion first."""
    judged = [own for key, own in comparison.differences.items() if key.metric in ("map50", "pd")]
    known = [*comparison.first.truth.about.threats, *comparison.first.slices]
    if unknown := [name for name in gate.margins.named if name not in known]:
        raise ThreatscopeError(
            f"gate.margins.named has {listing(unknown)}, but the classes and slices are {listing(known, 30)}."
        )
    checks = [_not_inferior(own, gate) for own in judged if own.key.scope == "overall"]

    parts = [own for own in judged if own.key.scope != "overall"]
    thick = [own for own in parts if own.threats >= gate.least_threats]
    margins = [
        gate.margins.named.get(own.key.name, gate.margins.classes if own.key.scope == "class" else gate.margins.slices)
        for own in thick
    ]
    worse = holm([own.p_value(margin) for own, margin in zip(thick, margins, strict=True)], 1 - gate.confidence)
    for own, margin, is_worse in zip(thick, margins, worse, strict=True):
        finding = "significantly worse than" if is_worse else "not significantly worse than"
        reason = f"{own.first:.3f} to {own.second:.3f}: {finding} the margin of {margin:g} allows"
        checks.append(_check(f"{TITLES[own.key.metric]} on {own.key.scope} {own.key.name}", not is_worse, reason))
    for own in parts:
        if own.threats < gate.least_threats and own.key.metric == "pd":
            reason = f"too thin to judge: {own.threats} threats, and {gate.least_threats} are needed"
            checks.append(Check(f"{own.key.scope} {own.key.name}", "unjudged", reason))
    return checks


def _not_inferior(own: Difference, gate: Gate) -> Check:
    name, margin = f"{TITLES[own.key.metric]} against the champion", gate.margins.overall
    low, high = own.interval(2 * gate.confidence - 1)  # Each end is a one-sided test.
    reason = f"{own.first:.3f} to {own.second:.3f}; the change lies between {low:+.3f} and {high:+.3f}"
    if own.threats < gate.least_threats:
        return Check(
            name, "inconclusive", f"the test set has {own.threats} threats, and {gate.least_threats} are needed"
        )
    if low >= -margin:
        return Check(name, "pass", f"{reason}, within the margin of {margin:g}")
    if high < 0:
        return Check(name, "fail", f"{reason}: worse, and not within the margin of {margin:g}")
    return Check(
        name, "inconclusive", f"{reason}. More test images would tell whether it is within the margin of {margin:g}"
    )


def holm(p_values: Sequence[float], level: float) -> list[bool]:
    """Which hypotheses to reject, with a chance of at most `level` of rejecting any that is true."""
    rejected = [False] * len(p_values)
    for step, place in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        if p_values[place] > level / (len(p_values) - step):
            break
        rejected[place] = True
    return rejected
