"""The candidate against the champion, and against the best of the champions before it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from threatscope.config.gate import Margins
from threatscope.evaluation.bounded_metrics import METRIC_TITLES, BoundedMetrics
from threatscope.evaluation.result import MetricKey
from threatscope.release.gate.limit_checks import Limit, Referee, counted, shown, shown_change
from threatscope.release.gate.result import Check

PART_METRICS = ("map50", "pd", "pd_review")
# Two models with the same Pd can clear different numbers of bags, if one spends its catches on fewer of them.
OVERALL_METRICS = (*PART_METRICS, "stopped")


@dataclass(frozen=True)
class Contest:
    referee: Referee
    candidate: BoundedMetrics
    margins: Margins
    named: Mapping[tuple[str, str], float]  # `margins.named`, by the scope and name of their class or slice.

    @property
    def keys(self) -> list[MetricKey]:
        parts = [MetricKey(metric, *part) for part in self.candidate.parts for metric in PART_METRICS]
        return [*map(MetricKey, OVERALL_METRICS), *parts]

    def limit(self, key: MetricKey) -> Limit:
        """Overall, the margin must be proven. A class or slice must keep it as observed, however thin it is."""
        if key.scope == "overall":
            return Limit(-self.margins.overall, fails_past=0, needs_proof=True)
        usual = self.margins.classes if key.scope == "class" else self.margins.slices
        return Limit(-self.named.get((key.scope, key.name), usual), fails_past=0)

    def against_champion(self, champion: BoundedMetrics) -> Iterator[Check]:
        for key in self.keys:
            suffix = " against the champion" if key.scope == "overall" else ""
            yield self._check(key, champion, suffix)

    def against_earlier(
        self, earlier: Mapping[str, BoundedMetrics], champion: BoundedMetrics | None
    ) -> Iterator[Check]:
        """For each figure, the earlier champion that is hardest to match. Small losses therefore cannot add up."""
        if not earlier:
            return
        for key in self.keys:
            hardest = min(earlier, key=lambda name: self._worst_change(earlier[name], key))
            if key.scope == "overall" or not champion or earlier[hardest].of(key).value > champion.of(key).value:
                yield self._check(key, earlier[hardest], f" against the earlier champion {hardest}")

    def figures(self, rival: BoundedMetrics) -> list[dict[str, Any]]:
        """Both models' figures, for the record. The overall ones have the two one-sided bounds of their change."""
        keys = self.keys
        if self.candidate.evaluation.matches.clean_units.any():
            keys += [MetricKey("pfa"), MetricKey("pfa_review")]
        rows = []
        for key in keys:
            change = self.candidate.change_from(rival, key)
            bounds = None
            if key.scope == "overall":
                bounds = [change.lower(self.referee.confidence), change.upper(self.referee.confidence)]
            values = {"champion": rival.of(key).value, "candidate": self.candidate.of(key).value}
            rows.append({**key._asdict(), **values, "change": change.value, "bounds": bounds, "count": change.count})
        return rows

    def _worst_change(self, rival: BoundedMetrics, key: MetricKey) -> float:
        change = self.candidate.change_from(rival, key)
        return change.lower(self.referee.confidence) if key.scope == "overall" else change.value

    def _check(self, key: MetricKey, rival: BoundedMetrics, suffix: str) -> Check:
        change, limit = self.candidate.change_from(rival, key), self.limit(key)
        before, after = (shown(key.metric, model.of(key).value) for model in (rival, self.candidate))
        noun = f"{self.candidate.evaluation.unit_noun} with a threat" if key.metric == "stopped" else "threats"
        finding = f"from {before} to {after} on {counted(change.count, noun)}"
        if limit.needs_proof:
            finding += f" (at worst {shown_change(key.metric, change.lower(self.referee.confidence))})"
        finding += f", against a margin of {shown_change(key.metric, limit.value).lstrip('+-')}"
        part = None if key.scope == "overall" else f"{key.scope} {key.name}"
        name = METRIC_TITLES[key.metric] + (f" on {part}" if part else "") + suffix
        return self.referee.check(name, change, limit, finding, noun, part)
