"""The one rule by which a figure is held against a floor, a margin or a budget."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

from threatscope.evaluation.bounds import Estimate
from threatscope.release.gate.result import Check, Verdict

ROUNDING = 1e-9  # One threat lost in 20 is within a margin of 0.05, whatever the floats say.
LARGEST_SCALE = 1024


@dataclass(frozen=True)
class Limit:
    """A figure that is observed on the wrong side of `value` never passes.

    It fails if its bound is past `fails_past` as well. Otherwise chance could explain it, and it is inconclusive.
    """

    value: float
    fails_past: float
    needs_proof: bool = False  # Whether the bound must be on the right side too, and not only the observed figure.
    is_ceiling: bool = False
    doubt_blocks: bool = True  # If not, what would be inconclusive is listed as unjudged.

    def is_kept_by(self, figure: float) -> bool:
        return figure <= self.value + ROUNDING if self.is_ceiling else figure >= self.value - ROUNDING

    def result(self, estimate: Estimate, confidence: float, scale: float = 1) -> Verdict:
        worst, best = (estimate.upper, estimate.lower) if self.is_ceiling else (estimate.lower, estimate.upper)
        if self.is_kept_by(estimate.value):
            return "pass" if not self.needs_proof or self.is_kept_by(worst(confidence, scale)) else "inconclusive"
        at_best = best(confidence, scale)
        is_past = at_best > self.fails_past if self.is_ceiling else at_best < self.fails_past
        return "fail" if is_past else "inconclusive"


@dataclass(frozen=True)
class Referee:
    """Makes the checks of one candidate on one test set."""

    confidence: float
    least_threats: int
    threats: int  # In the whole test set.

    def check(
        self, name: str, estimate: Estimate, limit: Limit, finding: str, noun: str = "threats", part: str | None = None
    ) -> Check:
        """`finding` states the figure and its limit. `noun` is what it counts, and `part` its class or slice."""
        result = limit.result(estimate, self.confidence)
        if result == "inconclusive" and not limit.doubt_blocks:
            return Check(name, "unjudged", f"{finding}. Too few {noun} to tell that from chance", part)
        if result == "inconclusive":
            return self._inconclusive(name, estimate, limit, finding, noun, part)
        if result == "pass" and part and not limit.needs_proof and estimate.count < self.least_threats:
            return Check(name, "unjudged", f"{finding}. Too few {noun} to show more than that", part)
        return Check(name, result, finding, part)

    def _inconclusive(
        self, name: str, estimate: Estimate, limit: Limit, finding: str, noun: str, part: str | None
    ) -> Check:
        is_kept = limit.is_kept_by(estimate.value)
        doubt = "That is not proven" if is_kept else "That cannot pass, though it may be chance"
        scale = _least_scale(lambda scale: limit.result(estimate, self.confidence, scale) != "inconclusive")
        if scale is None:
            return Check(name, "inconclusive", f"{finding}. {doubt}, and too close for more {noun} to settle", part)
        more = math.ceil((scale - 1) * estimate.count)
        reason = f"{finding}. {doubt}: about {counted(more, f'more {noun}')} would settle it"
        return Check(name, "inconclusive", reason, part, math.ceil((scale - 1) * self.threats))


def _least_scale(settles: Callable[[float], bool]) -> float | None:
    """How many times larger the test set must be, to within 1%, if its figures stay as they are."""
    low, high = 1.0, float(LARGEST_SCALE)
    if not settles(high):
        return None
    while high > 1.01 * low:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if settles(middle) else (middle, high)
    return high


def counted(count: int, noun: str) -> str:
    """`noun` is in the plural, as in `3 images with a threat`."""
    return f"{count:,} {noun}" if count != 1 else "1 " + re.sub(r"s\b", "", noun, count=1)


def shown(metric: str, value: float) -> str:
    """mAP and false boxes are plain numbers, and all other figures are percentages."""
    return f"{value:.3f}" if metric in ("map50", "false_boxes") else f"{value:.1%}"


def shown_change(metric: str, value: float) -> str:
    return f"{value:+.3f}" if metric == "map50" else f"{100 * value:+.1f} points"
