"""A paired comparison of two models, on the same test images and the same bootstrap resamples."""

import math
from dataclasses import dataclass
from typing import Any

from threatscope.datasets.dataset import CORNERS
from threatscope.evaluation.bounded_metrics import BoundedMetrics
from threatscope.evaluation.bounds import BootstrapEstimate, Estimate
from threatscope.evaluation.intervals import CONFIDENCE
from threatscope.evaluation.matches import Flags
from threatscope.evaluation.result import EvaluationResult, MetricKey


@dataclass(frozen=True)
class Difference:
    """One metric of both models, and the estimate of the second model's value minus the first's."""

    key: MetricKey
    first: float
    second: float
    change: Estimate
    threats: int  # In the class or slice of `key`, or in the whole test set.

    @property
    def value(self) -> float:
        return self.second - self.first

    def interval(self, confidence: float = CONFIDENCE) -> list[float]:
        """Return the two-sided confidence interval of the difference, as [low, high]."""
        one_sided = (1 + confidence) / 2
        return [self.change.lower(one_sided), self.change.upper(one_sided)]

    def as_json(self) -> dict[str, Any]:
        """Return an entry of `differences` in the output of `compare --json`."""
        return {
            **self.key._asdict(),
            "first": self.first,
            "second": self.second,
            "difference": self.value,
            "interval": self.interval(),
            "threats": self.threats,
        }


@dataclass(frozen=True)
class Comparison:
    """The differences between two models in mAP, Pd and Pfa: overall, by class and by slice."""

    first: EvaluationResult
    second: EvaluationResult
    differences: dict[MetricKey, Difference]

    @classmethod
    def from_results(cls, first: EvaluationResult, second: EvaluationResult, resamples: int) -> "Comparison":
        """Compare two evaluations on one test set. A metric that the test set cannot measure is left out."""
        first_draws = first.bootstrap(resamples)
        second_draws = second.bootstrap(resamples)
        first_metrics = BoundedMetrics(first, resamples)
        second_metrics = BoundedMetrics(second, resamples)
        differences = {}
        for key, first_value in first.observed.items():
            if not math.isfinite(first_value):
                continue
            second_value = second.observed[key]
            change: Estimate
            if key.metric.startswith("map"):
                _, threat_weight = first_metrics.common_classes(key)
                draws = second_draws[key] - first_draws[key]
                ties = first_metrics.threat_ties(key)
                change = BootstrapEstimate(second_value - first_value, draws.copy, ties, threat_weight, lowest=-1)
            else:
                change = second_metrics.change_from(first_metrics, key)
            differences[key] = Difference(key, first_value, second_value, change, int(first.threats_in(key).sum()))
        return cls(first, second, differences)

    @property
    def better(self) -> str | None:
        """The model with the higher mAP50, `first` or `second`. It is None if the 95% interval includes 0."""
        low, high = self.differences[MetricKey("map50")].interval()
        if low > 0:
            return "second"
        if high < 0:
            return "first"
        return None

    def as_json(self) -> dict[str, Any]:
        """Return the comparison as `compare --json` prints it."""
        first_catches = self.first.alarm.threats
        second_catches = self.second.alarm.threats
        note = self.first.resampling.note
        return {
            "better": self.better,
            "images": len(self.first.truth.images),
            "synthetic": self.first.truth.info.synthetic,
            "differences": [difference.as_json() for difference in self.differences.values()],
            "only_first_catches": self._list_threats(first_catches & ~second_catches),
            "only_second_catches": self._list_threats(second_catches & ~first_catches),
            "notes": [note] if note else [],
        }

    def _list_threats(self, is_listed: Flags) -> list[dict[str, Any]]:
        rows = self.first.matches.threats.filter(is_listed).select("image", "class", *CORNERS).rows()
        return [{"image": image, "class": name, "box_xyxy": box} for image, name, *box in rows]
