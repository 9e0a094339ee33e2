"""One-sided confidence bounds that stay sound on small test sets, and when two models never disagree.

A plain bootstrap can only repeat what the test set shows. If no threat was lost, no resample loses one, and the
interval shrinks to a point. These bounds therefore add one pseudo-observation, called the unseen observation, that is
as bad as can be. They then give all observations random weights, as the Bayesian bootstrap does. For one rate of
independent trials, the result is exactly the Clopper-Pearson bound.

| Quantity                        | Class               | Method                                               |
| Pd, Pfa, or a change in either  | `Rate`              | Bayesian bootstrap of groups, computed without draws |
| mAP, or a change in it          | `BootstrapEstimate` | Paired bootstrap of groups, widened                  |
| False boxes an image            | `EventRate`         | Exact Poisson (Garwood) bounds                       |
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
BOOTSTRAP_WIDENING = 1.2

_ROOT_TOLERANCE = 1e-9
# The grid on which a characteristic function is integrated. It is even in the logarithm of the frequency.
_LOG_FREQUENCY_STEP = 0.02
_FREQUENCIES = np.exp(np.arange(-18, 12, _LOG_FREQUENCY_STEP))[:, None]


class Estimate(Protocol):
    """A metric that was measured on a test set, with one-sided confidence bounds on its true value.

    `scale` gives the bound that a test set so many times as large would have, if the metric stayed as it is.
    """

    @property
    def value(self) -> float:
        """The metric as observed on the test set."""

    @property
    def count(self) -> int:
        """The number of threats, images or units that the metric was measured on."""

    def lower(self, confidence: float, scale: float = 1) -> float:
        """Return the value that the true metric is at or above, with this confidence."""

    def upper(self, confidence: float, scale: float = 1) -> float:
        """Return the value that the true metric is at or below, with this confidence."""


@dataclass(frozen=True)
class Ties:
    """Says which of N items, such as threats, are not independent and may succeed or fail together."""

    groups: NDArray[np.int64]  # (N,): the number of each item's widest tie, such as its person.
    units: NDArray[np.int64]  # (N,): the number of each item's closest tie, such as its image or bag.

    def unseen_size(self, scale: float = 1) -> float:
        """Return how many items the unseen observation holds: a typical group, capped, but at least a typical unit."""
        cap = max(self._typical_unit_size, UNSEEN_ITEMS, UNSEEN_SHARE * len(self.groups) * scale)
        return min(self._typical_group_size, cap)

    @property
    def groups_count_in_full(self) -> bool:
        """Whether the bounds allow for a fault that strikes a whole group that was not tested."""
        return self.unseen_size() == self._typical_group_size

    @cached_property
    def _typical_group_size(self) -> float:
        """The mean, over the items, of the size of an item's group."""
        return float(np.bincount(self.groups)[self.groups].mean())

    @cached_property
    def _typical_unit_size(self) -> float:
        return float(np.bincount(self.units)[self.units].mean())


@dataclass(frozen=True)
class Rate:
    """Estimates the share of N items that succeed, or the change in that share between two models.

    The bounds are quantiles of a Bayesian bootstrap of whole groups, with the unseen observation as one more group.
    """

    successes: Floats  # (N,): 0 or 1. For a change, -1 (lost), 0 (the same) or 1 (gained).
    ties: Ties
    lowest: float = 0  # The worst value that an item can have: 0, or -1 for a change.

    @property
    def value(self) -> float:
        return float(self.successes.mean())

    @property
    def count(self) -> int:
        return len(self.successes)

    def minus(self, other: Self) -> Self:
        """Return the paired difference from another model's rate on the same items."""
        return replace(self, successes=self.successes - other.successes, lowest=-1)

    def lower(self, confidence: float, scale: float = 1) -> float:
        """Return the lower bound, for which the unseen observation has the value `lowest`."""
        totals, sizes, counts = self._kinds_of_group
        return _lower_ratio_bound(totals, sizes, counts * scale, self.lowest, self.ties.unseen_size(scale), confidence)

    def upper(self, confidence: float, scale: float = 1) -> float:
        """Return the upper bound, which is minus the lower bound of the negated rate."""
        totals, sizes, counts = self._kinds_of_group
        negated = _lower_ratio_bound(-totals, sizes, counts * scale, -1, self.ties.unseen_size(scale), confidence)
        return 0.0 - negated  # A plain minus could give -0.0.

    @cached_property
    def _kinds_of_group(self) -> tuple[Floats, Floats, Floats]:
        """Three (K,) arrays: the distinct pairs of a group's total and its size, and how many groups have each."""
        totals = np.bincount(self.ties.groups, self.successes)
        sizes = np.bincount(self.ties.groups)
        # Each pair is packed into a complex number, because np.unique is much faster on those than on rows.
        kinds, counts = np.unique((totals + 1j * sizes)[sizes > 0], return_counts=True)
        return kinds.real, kinds.imag, counts.astype(float)


@dataclass(frozen=True)
class BootstrapEstimate:
    """Estimates a metric from 0 to 1 that is no simple rate, such as mAP50, or its change between two models.

    The bounds are quantiles of bootstrap resamples that are widened, and then mixed with the unseen observation.
    """

    value: float
    draw: Callable[[], Floats]  # Returns the metric on each resample. It is called only if a bound is asked for.
    ties: Ties  # Of the threats.
    threat_weight: float  # The most that losing one threat takes from the metric.
    lowest: float = 0  # The worst value that the metric can have: 0, or -1 for a change.
    # If `draw` resamples a slightly different statistic: `value` minus that statistic. It widens one of the bounds.
    offset: float = 0
    least_unseen: float = 1  # The unseen observation costs at least as much as losing this many threats.

    @property
    def count(self) -> int:
        return len(self.ties.groups)

    def minus(self, other: Self) -> Self:
        """Return the paired difference from another model's estimate, which must use the same resamples."""
        return replace(
            self,
            value=self.value - other.value,
            draw=lambda: self.draw() - other.draw(),
            lowest=-1,
            offset=self.offset - other.offset,
        )

    def lower(self, confidence: float, scale: float = 1) -> float:
        """Return the lower bound, which is never above `value`."""
        draws = self._finite_draws + min(self.offset, 0)
        return min(self.value, self._lower_quantile(draws, self.lowest, confidence, scale))

    def upper(self, confidence: float, scale: float = 1) -> float:
        """Return the upper bound, which is minus the lower bound of the negated metric, and never under `value`."""
        draws = self._finite_draws + max(self.offset, 0)
        return max(self.value, 0.0 - self._lower_quantile(-draws, -1, confidence, scale))

    @cached_property
    def _finite_draws(self) -> Floats:
        draws = self.draw()
        return draws[np.isfinite(draws)]

    def _lower_quantile(self, draws: Floats, worst: float, confidence: float, scale: float) -> float:
        """Return the (1 - confidence) quantile of the (resamples,) draws, after the unseen observation is mixed in.

        The unseen observation has the value `worst`, and takes a random share S ~ Beta(1, n) of the weight, where n is
        the size of the test set in observations like it. A draw that is h above `worst` thus becomes (1 - S) * h,
        which is under x with the probability (x / h) ** n. The quantile is the root of the mean of that over the draws.
        """
        observations = scale / (self.threat_weight * max(self.ties.unseen_size(scale), self.least_unseen))
        deviations = BOOTSTRAP_WIDENING * (draws - draws.mean()) / np.sqrt(scale)
        heights = np.maximum(draws.mean() + deviations - worst, 1e-12)  # Above 0, because they are divided by.

        def excess_risk(height: float) -> float:
            chance_under = float(np.mean(np.minimum(height / heights, 1) ** observations))
            return chance_under - (1 - confidence)

        return worst + float(optimize.brentq(excess_risk, 0, heights.max(), xtol=_ROOT_TOLERANCE))


@dataclass(frozen=True)
class EventRate:
    """Estimates the mean number of events an image, such as false boxes, with exact Poisson (Garwood) bounds."""

    events: int
    count: int  # Of images.

    @property
    def value(self) -> float:
        return self.events / self.count

    def lower(self, confidence: float, scale: float = 1) -> float:
        """Return the lower bound: a quantile of Gamma(events), divided by the number of images."""
        if not self.events:
            return 0.0
        return float(special.gammaincinv(self.events * scale, 1 - confidence)) / (self.count * scale)

    def upper(self, confidence: float, scale: float = 1) -> float:
        """Return the upper bound: a quantile of Gamma(events + 1), divided by the number of images."""
        return float(special.gammaincinv(self.events * scale + 1, confidence)) / (self.count * scale)


def _lower_ratio_bound(
    totals: Floats, sizes: Floats, counts: Floats, worst: float, unseen_size: float, confidence: float
) -> float:
    """Return the (1 - confidence) quantile of sum(w * totals) / sum(w * sizes), with w ~ Exponential for each group.

    The (K,) arrays have an entry for each kind of group, and `counts` says how many groups are of that kind. One more
    group is added, of `unseen_size` items with the value `worst`.

    The ratio is under r exactly when sum(w * (totals - r * sizes)) is negative, so the quantile is the r at which that
    has the probability 1 - confidence.
    """
    if (totals == worst * sizes).all():
        return worst
    totals = np.append(totals, worst * unseen_size)
    sizes = np.append(sizes, unseen_size)
    counts = np.append(counts, 1)

    def excess_risk(ratio: float) -> float:
        return _chance_of_negative_sum(totals - ratio * sizes, counts) - (1 - confidence)

    mean = counts @ totals / (counts @ sizes)
    standard_error = np.sqrt(counts @ (totals - mean * sizes) ** 2) / (counts @ sizes)
    # The search stays near the mean, because far from it the integrand oscillates faster than its grid.
    search_from = max(worst, float(mean - 15 * standard_error))
    search_to = mean + 2 * standard_error
    if excess_risk(search_from) >= 0:
        return search_from
    return float(optimize.brentq(excess_risk, search_from, search_to, xtol=_ROOT_TOLERANCE))


def _chance_of_negative_sum(factors: Floats, shapes: Floats) -> float:
    """Return P(sum(factors * G) < 0) for (K,) independent G ~ Gamma(shapes).

    It inverts the sum's characteristic function by the Gil-Pelaez formula, so it needs no random draws.
    """
    scaled = _FREQUENCIES * factors / np.sqrt(shapes @ factors**2)  # (frequencies, K), for a sum of variance 1.
    phase = np.arctan(scaled) @ shapes
    modulus = np.exp(-0.5 * np.log1p(scaled**2) @ shapes)
    return 0.5 - float(np.sin(phase) @ modulus) * _LOG_FREQUENCY_STEP / np.pi
