"""The one rule by which the gate holds a metric against a floor, a margin or a budget.

| The observed metric | Its confidence bound                                       | Result         |
| Keeps the limit     | Keeps it too, or the limit needs no proof                  | `pass`         |
| Keeps the limit     | Does not keep it, and the limit needs proof                | `inconclusive` |
| Breaks the limit    | Is past `fails_past` even at best, so it is not by chance  | `fail`         |
| Breaks the limit    | Leaves room for chance                                     | `inconclusive` |
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from threatscope.evaluation.bounds import Estimate
from threatscope.release.gate.result import Check, Verdict
from threatscope.release.gate.wording import format_count

FLOAT_TOLERANCE = 1e-9  # One threat lost in 20 is within a margin of 0.05, whatever floating point says.
MAX_TEST_SET_GROWTH = 1024  # The largest factor by which the gate will suggest that the test set should grow.


@dataclass(frozen=True)
class Limit:
    """The least that a metric may be, or the most if `is_ceiling`. A metric on the wrong side never passes."""

    value: float
    fails_past: float  # A metric that breaks the limit fails only if its more favourable bound is past this too.
    needs_proof: bool = False  # Whether the less favourable bound must keep the limit, and not only the metric.
    is_ceiling: bool = False
    doubt_blocks: bool = True  # If not, a check that would be inconclusive is listed as unjudged.

    def is_kept_by(self, metric: float) -> bool:
        """Return whether a value is on the right side of the limit, or on it."""
        if self.is_ceiling:
            return metric <= self.value + FLOAT_TOLERANCE
        return metric >= self.value - FLOAT_TOLERANCE

    def result(self, estimate: Estimate, confidence: float, scale: float = 1) -> Verdict:
        """Apply the rule at the top of this module, as if the test set were `scale` times as large."""
        if self.is_kept_by(estimate.value):
            if not self.needs_proof:
                return "pass"
            at_worst = estimate.upper(confidence, scale) if self.is_ceiling else estimate.lower(confidence, scale)
            return "pass" if self.is_kept_by(at_worst) else "inconclusive"

        if self.is_ceiling:
            is_beyond_chance = estimate.lower(confidence, scale) > self.fails_past
        else:
            is_beyond_chance = estimate.upper(confidence, scale) < self.fails_past
        return "fail" if is_beyond_chance else "inconclusive"


@dataclass(frozen=True)
class LimitChecker:
    """Turns a metric and its limit into a `Check` with a reason, for one candidate on one test set."""

    confidence: float
    least_threats: int  # A class or slice with fewer threats is thin: keeping a limit on it shows nothing.
    threats: int  # In the whole test set.

    def check(
        self, name: str, estimate: Estimate, limit: Limit, finding: str, noun: str = "threats", part: str | None = None
    ) -> Check:
        """Return the check called `name`.

        `finding` states the metric and its limit in words, and begins the reason. `noun` is what the metric counts, in
        the plural. `part` is its class or slice, if it has one.
        """
        result = limit.result(estimate, self.confidence)
        if result == "inconclusive" and not limit.doubt_blocks:
            return Check(name, "unjudged", f"{finding}. Too few {noun} to tell that from chance", part)
        if result == "inconclusive":
            return self._inconclusive_check(name, estimate, limit, finding, noun, part)
        is_thin_part = part is not None and estimate.count < self.least_threats
        if result == "pass" and is_thin_part and not limit.needs_proof:
            return Check(name, "unjudged", f"{finding}. Too few {noun} to show more than that", part)
        return Check(name, result, finding, part)

    def _inconclusive_check(
        self, name: str, estimate: Estimate, limit: Limit, finding: str, noun: str, part: str | None
    ) -> Check:
        """Return an inconclusive check that says how much more test data would settle it."""
        is_kept = limit.is_kept_by(estimate.value)
        doubt = "That is not proven" if is_kept else "That cannot pass, though it may be chance"
        scale = _least_growth(lambda scale: limit.result(estimate, self.confidence, scale) != "inconclusive")
        if scale is None:
            return Check(name, "inconclusive", f"{finding}. {doubt}, and too close for more {noun} to settle", part)
        more_items = format_count(math.ceil((scale - 1) * estimate.count), f"more {noun}")
        reason = f"{finding}. {doubt}: about {more_items} would settle it"
        return Check(name, "inconclusive", reason, part, more_threats=math.ceil((scale - 1) * self.threats))


def _least_growth(settles: Callable[[float], bool]) -> float | None:
    """Find by bisection, to within 1%, the least factor on the test set's size that `settles` a check, if any does."""
    too_small = 1.0
    large_enough = float(MAX_TEST_SET_GROWTH)
    if not settles(large_enough):
        return None
    while large_enough > 1.01 * too_small:
        middle = math.sqrt(too_small * large_enough)
        if settles(middle):
            large_enough = middle
        else:
            too_small = middle
    return large_enough
