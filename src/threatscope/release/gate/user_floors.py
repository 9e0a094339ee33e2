"""The gate's floors on the user's own metrics. Each must be proven, as the overall floors must."""

import math
from collections.abc import Iterator, Mapping, Sequence

from threatscope.evaluation.user_metrics import UserMetric
from threatscope.release.gate.limit_checks import Limit, LimitChecker
from threatscope.release.gate.result import Check
from threatscope.release.gate.wording import format_count


def user_floor_checks(
    checker: LimitChecker, metrics: Sequence[UserMetric], floors: Mapping[str, float]
) -> Iterator[Check]:
    """Check each floor of `gate.floors.metrics`. A metric that has no value, or no bound, never passes."""
    metrics_by_name = {metric.name: metric for metric in metrics}
    for name, floor in floors.items():
        title = f"floor on the metric {name}"
        metric = metrics_by_name.get(name)
        limit = Limit(floor, fails_past=math.inf, needs_proof=True)
        if metric is None:
            yield Check(title, "inconclusive", "it was not measured. Name it in evaluate.metrics")
        elif metric.value is None:
            yield Check(title, "inconclusive", metric.error or f"{metric.part.path} gave no finite number")
        elif metric.why_unprovable:
            reason = f"it is {metric.value:.3f}, against a floor of {floor:.3f}, and {metric.why_unprovable}"
            yield Check(title, "inconclusive" if limit.is_kept_by(metric.value) else "fail", reason)
        elif metric.estimate is None:
            reason = f"it is {metric.value:.3f}, but a floor can be proven only for a metric that stays from 0 to 1"
            yield Check(title, "inconclusive", reason)
        else:
            finding = f"{metric.value:.3f} on {format_count(metric.estimate.count, 'images')}"
            if limit.is_kept_by(metric.value):
                lower = metric.estimate.lower(checker.confidence)
                finding += (
                    f" (at least {lower:.3f}; one wrong image or group costs {metric.estimate.threat_weight:.3f})"
                )
            yield checker.check(title, metric.estimate, limit, f"{finding}, against a floor of {floor:.3f}", "images")
