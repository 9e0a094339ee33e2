"""The least that any model must reach, overall, on units, and on each class and slice."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from threatscope.config.gate import Floors, PartFloors
from threatscope.evaluation.bounded_metrics import METRIC_TITLES, BoundedMetrics
from threatscope.evaluation.result import MetricKey
from threatscope.release.gate.limit_checks import Limit, Referee, counted, shown
from threatscope.release.gate.result import Check

UNIT_METRICS = {"pd": "pd_units", "pd_review": "pd_units_review"}


def floor_checks(
    referee: Referee, candidate: BoundedMetrics, floors: Floors, named: Mapping[tuple[str, str], PartFloors]
) -> Iterator[Check]:
    """`named` has the floors of `floors.named`, by the scope and name of their class or slice."""
    overall = floors.model_dump(include=set(PartFloors.model_fields), exclude_none=True)
    for metric, floor in overall.items():
        yield _check(referee, candidate, MetricKey(metric), Limit(floor, fails_past=math.inf, needs_proof=True))

    for_units = floors.units.model_dump(exclude_none=True)
    if for_units or candidate.evaluation.unit_noun == "units":
        for metric, floor in (overall | for_units).items():
            if metric in UNIT_METRICS:
                limit = Limit(floor, fails_past=math.inf, needs_proof=True)
                yield _check(referee, candidate, MetricKey(UNIT_METRICS[metric]), limit, candidate.evaluation.unit_noun)

    for scope, name in candidate.parts:
        usual = overall | (floors.classes if scope == "class" else floors.slices).model_dump(exclude_none=True)
        by_name = named.get((scope, name), PartFloors()).model_dump(exclude_none=True)
        for metric, floor in (usual | by_name).items():
            # Proof on every thin class would stop every model. Who raises a floor by name asks for it, though.
            is_raised = floor > usual.get(metric, 0)
            key, limit = MetricKey(metric, scope, name), Limit(floor, fails_past=floor, needs_proof=is_raised)
            # The mAP50 of a few threats swings on one loose box. Their Pd gets no such benefit of the doubt.
            if metric == "map50" and metric not in by_name and candidate.of(key).count < referee.least_threats:
                limit = replace(limit, doubt_blocks=False)
            yield _check(referee, candidate, key, limit)


def _check(referee: Referee, candidate: BoundedMetrics, key: MetricKey, limit: Limit, noun: str = "threats") -> Check:
    estimate = candidate.of(key)
    finding = f"{shown(key.metric, estimate.value)} on {counted(estimate.count, noun)}"
    if limit.needs_proof and limit.is_kept_by(estimate.value):
        finding += f" (at least {shown(key.metric, estimate.lower(referee.confidence))})"
    finding += f", against a floor of {shown(key.metric, limit.value)}"
    part = None if key.scope == "overall" else f"{key.scope} {key.name}"
    name = f"floor on {METRIC_TITLES[key.metric]}" + (f" for {part}" if part else "")
    return referee.check(name, estimate, limit, finding, noun, part)
