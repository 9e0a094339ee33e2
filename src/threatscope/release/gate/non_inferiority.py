"""The gate's checks against champions: the candidate may be worse than any of them by no more than a margin."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from threatscope.config.gate import Margins
from threatscope.evaluation.bounded_metrics import METRIC_TITLES, BoundedMetrics
from threatscope.evaluation.result import MetricKey
from threatscope.release.gate.limit_checks import Limit, LimitChecker
from threatscope.release.gate.named_settings import Part
from threatscope.release.gate.result import Check
from threatscope.release.gate.wording import format_change, format_count, format_metric

PART_METRICS = ("map50", "pd", "pd_review")
# Two models with the same Pd can clear different numbers of bags, if one spends its catches on fewer of them.
OVERALL_METRICS = (*PART_METRICS, "stopped")


@dataclass(frozen=True)
class NonInferiorityTest:
    """Paired non-inferiority tests of one candidate. Each holds its change from a baseline against minus a margin."""

    checker: LimitChecker
    candidate: BoundedMetrics
    margins: Margins
    named_margins: Mapping[Part, float]  # `margins.named`, resolved.

    def against_champion(self, champion: BoundedMetrics | None) -> Iterator[Check]:
        """Check every metric against the champion, overall and on each class and slice. A first model has none."""
        if champion is None:
            return
        for key in self._metric_keys():
            suffix = " against the champion" if key.scope == "overall" else ""
            yield self._check_margin(key, champion, suffix)

    def against_earlier(
        self, earlier: Mapping[str, BoundedMetrics], champion: BoundedMetrics | None
    ) -> Iterator[Check]:
        """Check each metric against the earlier champion that is hardest to match, so small losses cannot add up.

        A class or slice is left out where the current champion is as good, because its check has covered that.
        """
        if not earlier:
            return
        for key in self._metric_keys():
            hardest = min(earlier, key=lambda name: self._deciding_change(earlier[name], key))
            baseline = earlier[hardest]
            if key.part and champion and champion.estimate(key).value >= baseline.estimate(key).value:
                continue
            yield self._check_margin(key, baseline, f" against the earlier champion {hardest}")

    def comparison(self, name: str, role: str, baseline: BoundedMetrics) -> dict[str, Any]:
        """Return an entry of `GateResult.comparisons`, with both models' metrics and the change in each."""
        keys = self._metric_keys()
        if self.candidate.evaluation.matches.clean_units.any():
            keys += [MetricKey("pfa"), MetricKey("pfa_review")]
        return {"name": name, "role": role, "figures": [self._compare_metric(key, baseline) for key in keys]}

    def _metric_keys(self) -> list[MetricKey]:
        """Return the metrics that have a margin."""
        keys = [MetricKey(metric) for metric in OVERALL_METRICS]
        for scope, name in self.candidate.parts:
            keys += [MetricKey(metric, scope, name) for metric in PART_METRICS]
        return keys

    def _limit(self, key: MetricKey) -> Limit:
        """Return the limit on a change. Overall it must be proven. A class or slice must keep it as observed."""
        if key.scope == "overall":
            return Limit(-self.margins.overall, fails_past=0, needs_proof=True)
        default_margin = self.margins.classes if key.scope == "class" else self.margins.slices
        return Limit(-self.named_margins.get((key.scope, key.name), default_margin), fails_past=0)

    def _deciding_change(self, baseline: BoundedMetrics, key: MetricKey) -> float:
        """Return the number that must keep the margin: the change's lower bound overall, and otherwise the change."""
        change = self.candidate.change_from(baseline, key)
        return change.lower(self.checker.confidence) if key.scope == "overall" else change.value

    def _check_margin(self, key: MetricKey, baseline: BoundedMetrics, name_suffix: str) -> Check:
        change = self.candidate.change_from(baseline, key)
        limit = self._limit(key)
        noun = f"{self.candidate.evaluation.unit_noun} with a threat" if key.metric == "stopped" else "threats"

        before = format_metric(key.metric, baseline.estimate(key).value)
        after = format_metric(key.metric, self.candidate.estimate(key).value)
        finding = f"from {before} to {after} on {format_count(change.count, noun)}"
        if limit.needs_proof:
            finding += f" (at worst {format_change(key.metric, change.lower(self.checker.confidence))})"
        finding += f", against a margin of {format_change(key.metric, limit.value).lstrip('+-')}"

        name = METRIC_TITLES[key.metric]
        if key.part:
            name += f" on {key.part}"
        return self.checker.check(name + name_suffix, change, limit, finding, noun, key.part)

    def _compare_metric(self, key: MetricKey, baseline: BoundedMetrics) -> dict[str, Any]:
        """Return both models' values of one metric. Only an overall change has its two one-sided bounds."""
        change = self.candidate.change_from(baseline, key)
        bounds = None
        if key.scope == "overall":
            bounds = [change.lower(self.checker.confidence), change.upper(self.checker.confidence)]
        return {
            **key._asdict(),
            "champion": baseline.estimate(key).value,
            "candidate": self.candidate.estimate(key).value,
            "change": change.value,
            "bounds": bounds,
            "count": change.count,
        }
