"""Two models on the same test images and the same resamples."""

import math
from dataclasses import dataclass
from typing import Any

from threatscope.datasets.dataset import CORNERS
from threatscope.evaluation.bounded_metrics import BoundedMetrics
from threatscope.evaluation.bounds import Estimate, Resampled
from threatscope.evaluation.matches import Flags
from threatscope.evaluation.result import EvaluationResult, MetricKey


@dataclass(frozen=True)
class Difference:
    """The second model's figure minus the first's."""

    key: MetricKey
    first: float
    second: float
    change: Estimate
    threats: int

    @property
    def value(self) -> float:
        return self.second - self.first

    def interval(self, confidence: float = 0.95) -> list[float]:
        each_side = (1 + confidence) / 2
        return [self.change.lower(each_side), self.change.upper(each_side)]


@dataclass(frozen=True)
class Comparison:
    first: EvaluationResult
    second: EvaluationResult
    differences: dict[MetricKey, Difference]

    @classmethod
    def from_results(cls, first: EvaluationResult, second: EvaluationResult, resamples: int) -> "Comparison":
        before, after = first.resampled(resamples), second.resampled(resamples)
        first_estimates, second_estimates = BoundedMetrics(first, resamples), BoundedMetrics(second, resamples)
        differences = {}
        for key, value in first.observed.items():
            if not math.isfinite(value):
                continue
            change: Estimate
            if key.metric.startswith("map"):
                _, weight = first_estimates.common_classes(key)
                draws = after[key] - before[key]
                ties = first_estimates.threat_ties(key)
                change = Resampled(second.observed[key] - value, draws.copy, ties, weight, lowest=-1)
            else:
                change = second_estimates.change_from(first_estimates, key)
            differences[key] = Difference(key, value, second.observed[key], change, int(first.threats_in(key).sum()))
        return cls(first, second, differences)

    @property
    def better(self) -> str | None:
        """`first` or `second`, if the 95% interval of the difference in mAP50 leaves out 0."""
        low, high = self.differences[MetricKey("map50")].interval()
        return "second" if low > 0 else "first" if high < 0 else None

    def as_json(self) -> dict[str, Any]:
        return {
            "better": self.better,
            "images": len(self.first.alarm.images),
            "synthetic": self.first.truth.info.synthetic,
            "differences": [
                {
                    **key._asdict(),
                    "first": own.first,
                    "second": own.second,
                    "difference": own.value,
                    "interval": own.interval(),
                    "threats": own.threats,
                }
                for key, own in self.differences.items()
            ],
            "only_first_catches": self._threats(self.first.alarm.threats & ~self.second.alarm.threats),
            "only_second_catches": self._threats(self.second.alarm.threats & ~self.first.alarm.threats),
            "notes": list(filter(None, [self.first.resampling.note])),
        }

    def _threats(self, which: Flags) -> list[dict[str, Any]]:
        rows = self.first.matches.threats.filter(which).select("image", "class", *CORNERS).rows()
        return [{"image": image, "class": name, "box_xyxy": box} for image, name, *box in rows]
