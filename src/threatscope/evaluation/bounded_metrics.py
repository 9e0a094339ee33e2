"""One model's figures on a test set, each with bounds that allow for ties between images."""

from functools import cached_property

import numpy as np

from threatscope.core.arrays import Floats
from threatscope.evaluation.average_precision import mean_over_classes
from threatscope.evaluation.bounds import Rate, Resampled, Ties
from threatscope.evaluation.matches import Flags, Indexes
from threatscope.evaluation.result import EvaluationResult, MetricKey

METRIC_TITLES = {
    "map50": "mAP50",
    "map50_95": "mAP50-95",
    "pd": "Pd",  # At `alarm`, as is `pfa`.
    "pd_review": "Pd at review",
    "pd_units": "Pd by unit",
    "pd_units_review": "Pd by unit at review",
    "stopped": "share stopped",  # Of the images or units that hold a threat, those that are not `clear`.
    "pfa": "Pfa",
    "pfa_review": "Pfa at review",
}
# A class is too rare for the bounds of mAP50 if one of its threats is more than this share of the mean.
RARE_WEIGHT = 1 / 200


class BoundedMetrics:
    def __init__(self, evaluation: EvaluationResult, resamples: int) -> None:
        self.evaluation = evaluation
        self.resamples = resamples
        self._estimates: dict[MetricKey, Rate | Resampled] = {}
        self._draws: dict[str, Floats] = {}  # By slice, the resampled precisions of all classes.

    @cached_property
    def parts(self) -> list[tuple[str, str]]:
        """The scope and name of each class and slice that has a threat."""
        keys = [key for key in self.evaluation.observed if key.metric == "pd" and key.scope != "overall"]
        return [(key.scope, key.name) for key in keys if self.evaluation.threats_in(key).any()]

    def of(self, key: MetricKey) -> Rate | Resampled:
        """The figure that `key` names: any of TITLES but mAP50-95, and by class or slice, mAP50 and Pd only."""
        if key not in self._estimates:
            self._estimates[key] = self._map50(key) if key.metric == "map50" else self._rate(key)
        return self._estimates[key]

    def change_from(self, other: "BoundedMetrics", key: MetricKey) -> Rate | Resampled:
        """This model's figure minus that of `other`, on the same test set."""
        mine, theirs = self.of(key), other.of(key)
        if isinstance(mine, Rate) and isinstance(theirs, Rate):
            return mine.minus(theirs)
        assert isinstance(mine, Resampled) and isinstance(theirs, Resampled)
        return mine.minus(theirs)

    def rate_of_units(self, images: Flags, among: Flags) -> Rate:
        """The share of the units `among` (units,) that have one of `images` (images,). A lone image is a unit."""
        matches = self.evaluation.matches
        first_images = np.unique(matches.units, return_index=True)[1]
        return Rate(matches.max_per_unit(images)[among], self._ties(first_images[among]))

    def threat_ties(self, key: MetricKey) -> Ties:
        return self._ties(self.evaluation.matches.threat_rows[self.evaluation.threats_in(key)])

    def common_classes(self, key: MetricKey) -> tuple[Flags, float]:
        """The classes that the bounds of a mean over classes rest on, and the most that one of their threats weighs.

        Every class has the same weight in mAP, so a class of five threats would leave it unknown however many the
        others have. Rare classes are left out, rarest first, as long as that helps. This looks at the labels only.
        """
        names = self.evaluation.matches.threats["class"].filter(self.evaluation.threats_in(key))
        counts = np.array([(names == name).sum() for name in self.evaluation.coco_matches.classes])

        def weight(least: int) -> float:
            return float(1 / (least * (counts >= least).sum()))

        least = min(np.unique(counts[counts > 0]), key=lambda count: max(weight(count), RARE_WEIGHT))
        return counts >= least, weight(least)

    def _rate(self, key: MetricKey) -> Rate:
        matches = self.evaluation.matches
        raised = self.evaluation.review if key.metric.endswith("_review") else self.evaluation.alarm
        match key.metric.removesuffix("_review"):
            case "pd":
                return Rate(raised.threats[self.evaluation.threats_in(key)].astype(float), self.threat_ties(key))
            case "pfa":
                return self.rate_of_units(raised.images, matches.clean_units)
            case "pd_units":
                return self.rate_of_units(self._images_with(raised.threats), self._units_with_threats)
            case "stopped":
                return self.rate_of_units(self.evaluation.review.images, self._units_with_threats)
        raise KeyError(key)

    def _map50(self, key: MetricKey) -> Resampled:
        """The bounds rest on precision that is not interpolated.

        Interpolation flatters a model with confident false boxes, the more so the smaller the test set, and a
        bootstrap cannot see that.
        """
        common, weight = self.common_classes(key)
        slice_name = key.name if key.scope == "slice" else ""

        def draw() -> Floats:
            if slice_name not in self._draws:
                pieces = self.evaluation.resampling.weights(self.resamples)
                self._draws[slice_name] = np.concatenate([self._precisions(weights, slice_name) for weights in pieces])
            return mean_over_classes(self._draws[slice_name][:, common])

        value = self.evaluation.observed[key]
        each_once = np.ones((1, len(self.evaluation.truth.images)))
        offset = value - float(self._precisions(each_once, slice_name)[0, common].mean())
        # A wrong class is a miss in one class and a false box in another.
        least_unseen = 2 if common.sum() > 1 else 1
        return Resampled(value, draw, self.threat_ties(key), weight, offset=offset, least_unseen=least_unseen)

    def _precisions(self, weights: Floats, slice_name: str) -> Floats:
        """(R, classes): AP50 without interpolation for (R, images) weights, on one slice or on all images."""
        members = self.evaluation.slices[slice_name] if slice_name else 1
        return self.evaluation.coco_matches.average_precisions(weights * members, ious=1, interpolated=False)[..., 0]

    def _ties(self, image_rows: Indexes) -> Ties:
        resampling = self.evaluation.resampling
        return Ties(resampling.owners[image_rows], resampling.units[image_rows])

    def _images_with(self, threats: Flags) -> Flags:
        matches = self.evaluation.matches
        return np.bincount(matches.threat_rows[threats], minlength=len(matches.clean)) > 0

    @cached_property
    def _units_with_threats(self) -> Flags:
        every_threat = np.ones_like(self.evaluation.alarm.threats)
        return self.evaluation.matches.max_per_unit(self._images_with(every_threat)) > 0
