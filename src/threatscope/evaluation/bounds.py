"""One-sided confidence bounds that stay sound on small test sets, and when two models never disagree.

A plain bootstrap can only repeat what the test set shows. If no threat was lost, no resample loses one, and the
interval shrinks to a point. These bounds therefore add one unseen observation that is as bad as can be, and then
weight all observations at random. For one rate of independent trials, that is exactly Clopper and Pearson's bound.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

from threatscope.core.arrays import Floats

# An unseen group counts as no more than 10 items or 1% of all items, whichever is more. Without this limit, no
# number of threats could prove anything about a test set of a few dozen people.
UNSEEN_ITEMS = 10
UNSEEN_SHARE = 0.01
# On few errors a bootstrap is too narrow. With this factor, mAP50's bound keeps its confidence in simulation.
WIDENING = 1.2

_STEP = 0.02
_FREQUENCIES = np.exp(np.arange(-18, 12, _STEP))[:, None]


class Estimate(Protocol):
    """A figure and its bounds. A `scale` of 2 gives the bound on a test set twice as large, with the same figure."""

    @property
    def value(self) -> float: ...

    @property
    def count(self) -> int:
        """How many threats, images or units it was measured on."""

    def lower(self, confidence: float, scale: float = 1) -> float: ...

    def upper(self, confidence: float, scale: float = 1) -> float: ...


@dataclass(frozen=True)
class Ties:
    """Which of N items, such as threats, may succeed or fail together."""

    groups: NDArray[np.int64]  # (N,): the widest tie, such as a person.
    units: NDArray[np.int64]  # (N,): the closest tie, such as an image or a bag.

    @cached_property
    def _typical_sizes(self) -> tuple[float, float]:
        """The mean size of an item's group, and of its unit."""
        group, unit = (float(np.bincount(owners)[owners].mean()) for owners in (self.groups, self.units))
        return group, unit

    def unseen_size(self, scale: float = 1) -> float:
        """How many items the unseen observation holds."""
        group, unit = self._typical_sizes
        return min(group, max(unit, UNSEEN_ITEMS, UNSEEN_SHARE * len(self.groups) * scale))

    @property
    def groups_count_in_full(self) -> bool:
        """Whether the bounds allow for a fault that strikes a whole group, in a group that was not tested."""
        return self.unseen_size() == self._typical_sizes[0]


@dataclass(frozen=True)
class Rate:
    """The share of items that succeed, or the change in that share between two models on the same items."""

    outcomes: Floats  # (N,): 0 or 1. For a change, -1 (lost), 0 or 1 (gained).
    ties: Ties
    lowest: float = 0

    @property
    def value(self) -> float:
        return float(self.outcomes.mean())

    @property
    def count(self) -> int:
        return len(self.outcomes)

    def minus(self, other: Self) -> Self:
        return replace(self, outcomes=self.outcomes - other.outcomes, lowest=-1)

    def lower(self, confidence: float, scale: float = 1) -> float:
        totals, sizes, counts = self._kinds
        return _ratio_bound(totals, sizes, counts * scale, self.lowest, self.ties.unseen_size(scale), confidence)

    def upper(self, confidence: float, scale: float = 1) -> float:
        totals, sizes, counts = self._kinds
        return 0.0 - _ratio_bound(-totals, sizes, counts * scale, -1, self.ties.unseen_size(scale), confidence)

    @cached_property
    def _kinds(self) -> tuple[Floats, Floats, Floats]:
        """The distinct pairs of a group's total and size, and how many groups have each."""
        totals, sizes = np.bincount(self.ties.groups, self.outcomes), np.bincount(self.ties.groups)
        kinds, counts = np.unique((totals + 1j * sizes)[sizes > 0], return_counts=True)
        return kinds.real, kinds.imag, counts.astype(float)


@dataclass(frozen=True)
class Resampled:
    """A figure from 0 to 1 that only a bootstrap can bound, such as mAP50, or its change between two models."""

    value: float
    draw: Callable[[], Floats]  # Gives the (resamples,) figures. It is called only if a bound is asked for.
    ties: Ties  # Of the threats.
    weight: float  # The most that losing one threat takes from the figure.
    lowest: float = 0
    # `value` minus the observed figure of what is resampled, if that is another one. It widens one bound.
    offset: float = 0
    least_unseen: float = 1  # The unseen observation costs at least as much as losing this many threats.

    @property
    def count(self) -> int:
        return len(self.ties.groups)

    def minus(self, other: Self) -> Self:
        """Both must use the same resamples."""
        value, offset = self.value - other.value, self.offset - other.offset
        return replace(self, value=value, draw=lambda: self.draw() - other.draw(), lowest=-1, offset=offset)

    def lower(self, confidence: float, scale: float = 1) -> float:
        draws = self._draws + min(self.offset, 0)
        return min(self.value, self._bound(draws, self.lowest, confidence, scale))

    def upper(self, confidence: float, scale: float = 1) -> float:
        draws = self._draws + max(self.offset, 0)
        return max(self.value, 0.0 - self._bound(-draws, -1, confidence, scale))

    @cached_property
    def _draws(self) -> Floats:
        draws = self.draw()
        return draws[np.isfinite(draws)]

    def _bound(self, draws: Floats, worst: float, confidence: float, scale: float) -> float:
        """Each resample is moved towards `worst` by the unseen observation's share, which is Beta(1, size)."""
        size = scale / (self.weight * max(self.ties.unseen_size(scale), self.least_unseen))
        deviations = WIDENING * (draws - draws.mean()) / np.sqrt(scale)
        heights = np.maximum(draws.mean() + deviations - worst, 1e-12)

        def excess_risk(height: float) -> float:
            return float(np.mean(np.minimum(height / heights, 1) ** size)) - (1 - confidence)

        return worst + float(optimize.brentq(excess_risk, 0, heights.max(), xtol=1e-9))


@dataclass(frozen=True)
class EventRate:
    """Events an image, such as false boxes, with Poisson's exact bounds."""

    events: int
    count: int

    @property
    def value(self) -> float:
        return self.events / self.count

    def lower(self, confidence: float, scale: float = 1) -> float:
        if not self.events:
            return 0.0
        return float(special.gammaincinv(self.events * scale, 1 - confidence)) / (self.count * scale)

    def upper(self, confidence: float, scale: float = 1) -> float:
        return float(special.gammaincinv(self.events * scale + 1, confidence)) / (self.count * scale)


def _ratio_bound(
    totals: Floats, sizes: Floats, counts: Floats, worst: float, unseen_size: float, confidence: float
) -> float:
    """The lower quantile of sum(w * totals) / sum(w * sizes), where each group has an exponential weight w.

    The arrays have one entry for each kind of group, and `counts` says how many groups are of that kind.
    """
    if (totals == worst * sizes).all():
        return worst
    totals = np.append(totals, worst * unseen_size)
    sizes = np.append(sizes, unseen_size)
    counts = np.append(counts, 1)

    def excess_risk(ratio: float) -> float:
        return _chance_of_negative_sum(totals - ratio * sizes, counts) - (1 - confidence)

    # The search stays near the centre, because far from it the integrand oscillates faster than its grid.
    centre = counts @ totals / (counts @ sizes)
    spread = np.sqrt(counts @ (totals - centre * sizes) ** 2) / (counts @ sizes)
    low = max(worst, float(centre - 15 * spread))
    if excess_risk(low) >= 0:
        return low
    return float(optimize.brentq(excess_risk, low, centre + 2 * spread, xtol=1e-9))


def _chance_of_negative_sum(factors: Floats, shapes: Floats) -> float:
    """P(sum of factors * Gamma(shapes) < 0), by inverting the characteristic function. It needs no random draws."""
    scaled = _FREQUENCIES * factors / np.sqrt(shapes @ factors**2)
    phase = np.arctan(scaled) @ shapes
    modulus = np.exp(-0.5 * np.log1p(scaled**2) @ shapes)
    return 0.5 - float(np.sin(phase) @ modulus) * _STEP / np.pi
