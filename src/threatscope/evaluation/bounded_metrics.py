"""One model's metrics on a test set, each with the confidence bounds that the gate relies on.

This module picks the data for each metric, and says which images are tied together. `bounds` has the statistics.
"""

from functools import cached_property

import numpy as np

from threatscope.core.arrays import Floats
from threatscope.evaluation.average_precision import mean_over_classes
from threatscope.evaluation.bounds import BootstrapEstimate, Rate, Ties
from threatscope.evaluation.matches import Flags, Indexes
from threatscope.evaluation.result import EvaluationResult, MetricKey

METRIC_TITLES = {
    "map50": "mAP50",
    "map50_95": "mAP50-95",
    "pd": "Pd",  # At the alarm threshold, as is `pfa`.
    "pd_review": "Pd at review",
    "pd_units": "Pd by unit",
    "pd_units_review": "Pd by unit at review",
    "stopped": "share stopped",  # Of the images or units that hold a threat, the share that is not `clear`.
    "pfa": "Pfa",
    "pfa_review": "Pfa at review",
}
# A class is too rare for the bounds of mAP50 if one of its threats is more than this share of the mean.
MAX_THREAT_WEIGHT = 1 / 200


class BoundedMetrics:
    """Estimates the metrics of one evaluation on demand, and keeps them. mAP50 uses `resamples` bootstrap resamples."""

    def __init__(self, evaluation: EvaluationResult, resamples: int) -> None:
        self.evaluation = evaluation
        self.resamples = resamples
        self._estimates: dict[MetricKey, Rate | BootstrapEstimate] = {}
        self._ap50_draws: dict[str, Floats] = {}  # (resamples, classes) by slice, with "" for all images.

    @cached_property
    def parts(self) -> list[tuple[str, str]]:
        """The scope and name of each class and slice that has a threat, such as ("class", "gun")."""
        keys = [key for key in self.evaluation.observed if key.metric == "pd" and key.scope != "overall"]
        return [(key.scope, key.name) for key in keys if self.evaluation.threats_in(key).any()]

    def estimate(self, key: MetricKey) -> Rate | BootstrapEstimate:
        """Return the metric that `key` names, with its bounds.

        Overall, that is any of METRIC_TITLES but mAP50-95. On a class or slice, it is `map50`, `pd` or `pd_review`.
        """
        if key not in self._estimates:
            self._estimates[key] = self._map50(key) if key.metric == "map50" else self._rate(key)
        return self._estimates[key]

    def change_from(self, baseline: "BoundedMetrics", key: MetricKey) -> Rate | BootstrapEstimate:
        """Return this model's metric minus that of `baseline`, paired on the same test set."""
        after = self.estimate(key)
        before = baseline.estimate(key)
        if isinstance(after, Rate) and isinstance(before, Rate):
            return after.minus(before)
        assert isinstance(after, BootstrapEstimate) and isinstance(before, BootstrapEstimate)
        return after.minus(before)

    def rate_of_units(self, flagged_images: Flags, among_units: Flags) -> Rate:
        """Estimate the share of `among_units` (units,) that hold one of `flagged_images` (images,)."""
        matches = self.evaluation.matches
        is_flagged = matches.max_per_unit(flagged_images)
        return Rate(is_flagged[among_units], self._ties(matches.first_image_of_unit[among_units]))

    def threat_ties(self, key: MetricKey) -> Ties:
        """Return the groups and units of the threats in the class or slice of `key`."""
        return self._ties(self.evaluation.matches.threat_rows[self.evaluation.threats_in(key)])

    def common_classes(self, key: MetricKey) -> tuple[Flags, float]:
        """Return which (classes,) the bounds of mAP rest on, and the most that one of their threats weighs in mAP.

        Every class has the same weight in mAP, so a class of five threats would leave it unknown however many the
        others have. Rare classes are left out, rarest first, as long as that helps. This looks at the labels only.
        """
        threat_classes = self.evaluation.matches.threats["class"].filter(self.evaluation.threats_in(key))
        counts = np.array([(threat_classes == name).sum() for name in self.evaluation.coco_matches.classes])

        def heaviest_threat(min_count: int) -> float:
            """Return the weight of a threat of the rarest class, if classes with fewer threats are left out."""
            return float(1 / (min_count * (counts >= min_count).sum()))

        # Weights under the limit tie, and `min` takes the first of them, which leaves out the fewest classes.
        min_count = min(np.unique(counts[counts > 0]), key=lambda count: max(heaviest_threat(count), MAX_THREAT_WEIGHT))
        return counts >= min_count, heaviest_threat(min_count)

    def _rate(self, key: MetricKey) -> Rate:
        """Estimate Pd, Pfa, Pd by unit or the share stopped."""
        evaluation = self.evaluation
        raised = evaluation.review if key.metric.endswith("_review") else evaluation.alarm
        match key.metric.removesuffix("_review"):
            case "pd":
                return Rate(raised.threats[evaluation.threats_in(key)].astype(float), self.threat_ties(key))
            case "pfa":
                return self.rate_of_units(raised.images, evaluation.matches.clean_units)
            case "pd_units":
                return self.rate_of_units(self._images_holding(raised.threats), self._units_with_threats)
            case "stopped":
                return self.rate_of_units(evaluation.review.images, self._units_with_threats)
        raise KeyError(key)

    def _map50(self, key: MetricKey) -> BootstrapEstimate:
        """Estimate mAP50. The value is COCO's, and the bounds come from a bootstrap of AP without interpolation.

        Interpolation flatters a model with confident false boxes, the more so the smaller the test set, and a
        bootstrap cannot see that.
        """
        is_common, threat_weight = self.common_classes(key)
        slice_name = key.name if key.scope == "slice" else ""

        def draw() -> Floats:
            return mean_over_classes(self._bootstrap_ap50(slice_name)[:, is_common])

        value = self.evaluation.observed[key]
        equal_weights = np.ones((1, len(self.evaluation.truth.images)))
        uninterpolated = float(self._uninterpolated_ap50(equal_weights, slice_name)[0, is_common].mean())
        # With several classes, the worst error is a wrong class: a miss in one class and a false box in another.
        least_unseen = 2 if is_common.sum() > 1 else 1
        return BootstrapEstimate(
            value, draw, self.threat_ties(key), threat_weight, offset=value - uninterpolated, least_unseen=least_unseen
        )

    def _bootstrap_ap50(self, slice_name: str) -> Floats:
        """Return (resamples, classes): AP50 without interpolation on each bootstrap resample."""
        if slice_name not in self._ap50_draws:
            batches = self.evaluation.resampling.weights(self.resamples)
            draws = [self._uninterpolated_ap50(weights, slice_name) for weights in batches]
            self._ap50_draws[slice_name] = np.concatenate(draws)
        return self._ap50_draws[slice_name]

    def _uninterpolated_ap50(self, weights: Floats, slice_name: str) -> Floats:
        """Return (R, classes) AP50 for (R, images) weights, on one slice, or on all images if its name is empty."""
        if slice_name:
            weights = weights * self.evaluation.slices[slice_name]
        return self.evaluation.coco_matches.average_precisions(weights, iou_steps=1, interpolated=False)[..., 0]

    def _ties(self, image_rows: Indexes) -> Ties:
        resampling = self.evaluation.resampling
        return Ties(resampling.groups[image_rows], resampling.units[image_rows])

    def _images_holding(self, threats: Flags) -> Flags:
        """Return which (images,) hold one of the flagged (threats,)."""
        matches = self.evaluation.matches
        return np.bincount(matches.threat_rows[threats], minlength=len(matches.clean)) > 0

    @cached_property
    def _units_with_threats(self) -> Flags:
        matches = self.evaluation.matches
        return matches.max_per_unit(matches.has_threat) > 0
