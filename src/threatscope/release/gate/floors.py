"""The gate's checks on floors: the least mAP50 and Pd that any model must reach, whatever the champion does."""

import math
from collections.abc import Iterator, Mapping

from threatscope.config.gate import Floors, PartFloors
from threatscope.evaluation.bounded_metrics import METRIC_TITLES, BoundedMetrics
from threatscope.evaluation.result import MetricKey
from threatscope.release.gate.limit_checks import Limit, LimitChecker
from threatscope.release.gate.named_settings import Part
from threatscope.release.gate.result import Check
from threatscope.release.gate.wording import format_count, format_metric

# For each floor that applies to units, the metric that it is held against.
UNIT_METRICS = {"pd": "pd_units", "pd_review": "pd_units_review"}


def floor_checks(
    checker: LimitChecker, candidate: BoundedMetrics, floors: Floors, named: Mapping[Part, PartFloors]
) -> Iterator[Check]:
    """Check the floors overall, on units, and on each class and slice. `named` is `floors.named`, resolved.

    A floor that is not set for units, a class or a slice is the overall one.
    """
    overall = floors.model_dump(include=set(PartFloors.model_fields), exclude_none=True)
    for metric, floor in overall.items():
        yield _check_floor(checker, candidate, MetricKey(metric), _overall_limit(floor))

    unit_noun = candidate.evaluation.unit_noun
    unit_floors = floors.units.model_dump(exclude_none=True)
    if unit_floors or unit_noun == "units":
        for metric, floor in (overall | unit_floors).items():
            if metric in UNIT_METRICS:
                key = MetricKey(UNIT_METRICS[metric])
                yield _check_floor(checker, candidate, key, _overall_limit(floor), unit_noun)

    for scope, name in candidate.parts:
        scope_floors = floors.classes if scope == "class" else floors.slices
        default_floors = overall | scope_floors.model_dump(exclude_none=True)
        named_floors = named.get((scope, name), PartFloors()).model_dump(exclude_none=True)
        yield from _check_part(checker, candidate, (scope, name), default_floors, named_floors)


def _overall_limit(floor: float) -> Limit:
    """Return a floor that must be proven. A metric that is observed under it always fails."""
    return Limit(floor, fails_past=math.inf, needs_proof=True)


def _check_part(
    checker: LimitChecker,
    candidate: BoundedMetrics,
    part: Part,
    default_floors: dict[str, float],
    named_floors: dict[str, float],
) -> Iterator[Check]:
    """Check one class or slice. Both sets of floors are by metric, and one that is set by name takes precedence."""
    for metric, floor in (default_floors | named_floors).items():
        key = MetricKey(metric, *part)
        # Asking for proof on every thin class would stop every model. Someone who raises a floor by name wants it.
        needs_proof = floor > default_floors.get(metric, 0)
        # The mAP50 of a few threats swings on one loose box. Their Pd gets no such benefit of the doubt.
        is_thin = candidate.estimate(key).count < checker.least_threats
        gets_benefit_of_doubt = is_thin and metric == "map50" and metric not in named_floors
        limit = Limit(floor, fails_past=floor, needs_proof=needs_proof, doubt_blocks=not gets_benefit_of_doubt)
        yield _check_floor(checker, candidate, key, limit)


def _check_floor(
    checker: LimitChecker, candidate: BoundedMetrics, key: MetricKey, limit: Limit, noun: str = "threats"
) -> Check:
    estimate = candidate.estimate(key)
    finding = f"{format_metric(key.metric, estimate.value)} on {format_count(estimate.count, noun)}"
    if limit.needs_proof and limit.is_kept_by(estimate.value):
        finding += f" (at least {format_metric(key.metric, estimate.lower(checker.confidence))})"
    finding += f", against a floor of {format_metric(key.metric, limit.value)}"
    name = f"floor on {METRIC_TITLES[key.metric]}"
    if key.part:
        name += f" for {key.part}"
    return checker.check(name, estimate, limit, finding, noun, key.part)
