"""Two models on the same test images and the same resamples."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from threatscope.data.dataset import CORNERS
from threatscope.data.geometry import Floats
from threatscope.evaluation.evidence import Evidence, Key
from threatscope.evaluation.intervals import bootstrap_interval
from threatscope.evaluation.outcomes import Flags

TITLES = {"map50": "mAP50", "map50_95": "mAP50-95", "pd": "Pd", "pfa": "Pfa"}


@dataclass(frozen=True)
class Difference:
    """The second model's figure minus the first's."""

    key: Key
    first: float
    second: float
    resampled: Floats
    threats: int

    @property
    def value(self) -> float:
        return self.second - self.first

    def interval(self, confidence: float = 0.95) -> list[float]:
        return bootstrap_interval(self.resampled, confidence) or [-1.0, 1.0]

    def p_value(self, margin: float) -> float:
        """Against "worse by no more than `margin`". Normal, because Holm's levels lie beyond the resamples' tail."""
        error = float(np.nanstd(self.resampled))
        return float(special.ndtr((self.value + margin) / error)) if error else float(self.value >= -margin)


@dataclass(frozen=True)
class Comparison:
    first: Evidence
    second: Evidence
    differences: dict[Key, Difference]

    @classmethod
    def of(cls, first: Evidence, second: Evidence, resamples: int) -> "Comparison":
        before, after = first.resampled(resamples), second.resampled(resamples)
        differences = {
            key: Difference(
                key, value, second.observed[key], after[key] - before[key], int(first.threats_in(key).sum())
            )
            for key, value in first.observed.items()
            if math.isfinite(value)
        }
        return cls(first, second, differences)

    @property
    def better(self) -> str | None:
        """`first` or `second`, if the 95% interval of the difference in mAP50 leaves out 0."""
        low, high = self.differences[Key("map50")].interval()
        return "second" if low > 0 else "first" if high < 0 else None

    def as_json(self) -> dict[str, Any]:
        return {
            "better": self.better,
            "images": len(self.first.alarm.images),
            "synthetic": self.first.truth.about.synthetic,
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
        rows = self.first.outcomes.threats.filter(which).select("image", "class", *CORNERS).rows()
        return [{"image": image, "class": name, "box_xyxy": box} for image, name, *box in rows]
