"""The accuracy check that chooses a variant: the first that scores as well as the reference on validation data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from threatscope.core.detections import SCORE_FLOOR
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.storage import Shards
from threatscope.evaluation.matches import Matches, Referrals
from threatscope.evaluation.result import EvaluationResult, MetricKey
from threatscope.evaluation.scoring import predict_dataset
from threatscope.evaluation.validation_subset import validation_subset
from threatscope.packaging.calibration import calibrate
from threatscope.packaging.variant_candidates import VariantCandidates
from threatscope.runtime.detector import Detector
from threatscope.runtime.variant import Target

MAX_LOSS = 0.005  # Of mAP50, and of Pd at either threshold.
# With a few hundred threats, rounding alone moves those figures by a point either way. So a variant whose scores
# are all but the reference's may lose more. Noise of this size in a logit costs under 0.2 points on average.
MAX_SCORE_NOISE = 0.1
MAX_LOSS_BY_CHANCE = 0.025
MIN_COMPARED_IMAGES = 100  # Fewer do not show that scores are close.


@dataclass(frozen=True)
class ScoredVariant:
    """A variant's predictions on validation images, and its figures at thresholds that were calibrated on them."""

    detector: Detector  # It has those thresholds.
    image_count: int
    predictions: pl.DataFrame
    referrals: Referrals | None
    map50: float
    pd: float  # At the alarm threshold.
    pd_review: float  # At the review threshold. A threat that is not caught there goes through.

    def scores_as_well_as(self, reference: "ScoredVariant") -> bool:
        """Return whether none of the three figures is further under the reference's than is allowed."""
        losses = reference.map50 - self.map50, reference.pd - self.pd, reference.pd_review - self.pd_review
        allowed = MAX_LOSS_BY_CHANCE if self.score_noise(reference) <= MAX_SCORE_NOISE else MAX_LOSS
        return round(max(losses), 9) <= allowed  # Rounded, so that a loss of exactly the limit passes.

    def score_noise(self, reference: "ScoredVariant") -> float:
        """Return the standard deviation of the difference between two variants in an image's best score, as a logit.

        It is taken over the images that either would refer. If those are too few to tell, it is infinite.
        """
        best_scores = [variant.predictions.group_by("image").agg(pl.max("score")) for variant in (self, reference)]
        both = best_scores[0].join(best_scores[1], on="image", how="full", coalesce=True).sort("image")
        scores = both.drop("image").fill_null(SCORE_FLOOR).to_numpy().astype(float)
        review_thresholds = [min(variant.detector.bundle.rule.review.values()) for variant in (self, reference)]
        referred = scores[(scores >= review_thresholds).any(1)].clip(SCORE_FLOOR, 1 - SCORE_FLOOR)
        if len(referred) < MIN_COMPARED_IMAGES:
            return math.inf
        return float(np.diff(np.log(referred / (1 - referred))).std())

    def as_json(self) -> dict[str, Any]:
        """Return the variant's entry in `variants.json`."""
        variant = str(self.detector.manifest.variant)
        return {"variant": variant, "val_map50": self.map50, "val_pd": self.pd, "val_pd_review": self.pd_review}

    def __str__(self) -> str:
        return (
            f"{self.detector.manifest.variant}: validation mAP50 {self.map50:.3f}, "
            f"Pd {self.pd:.1%} at alarm and {self.pd_review:.1%} at review"
        )


@dataclass(frozen=True)
class VariantComparison:
    """The variants that were scored against the reference. `accepted` is None if all of them lost too much."""

    reference: ScoredVariant
    refused: list[ScoredVariant]
    accepted: ScoredVariant | None

    @property
    def all_scored(self) -> list[ScoredVariant]:
        """The reference, and then the others in the order in which they were tried."""
        scored = [self.reference, *self.refused]
        if self.accepted:
            scored.append(self.accepted)
        return scored

    def as_json(self) -> list[dict[str, Any]]:
        """Return the content of `variants.json`."""
        return [variant.as_json() for variant in self.all_scored]


def compare_variants(
    candidates: VariantCandidates, targets: Sequence[Target], dataset: Dataset, images: Shards
) -> VariantComparison:
    """Score each target's variant in order, on the validation subset, until one scores as well as the reference."""
    subset = validation_subset(dataset.in_split("val"))
    reference = score_variant(candidates.reference(), subset, images)
    refused: list[ScoredVariant] = []
    for target in targets:
        scored = score_variant(candidates.for_target(target), subset, images)
        if scored.scores_as_well_as(reference):
            return VariantComparison(reference, refused, accepted=scored)
        refused.append(scored)
    return VariantComparison(reference, refused, accepted=None)


def score_variant(detector: Detector, validation: Dataset, images: Shards) -> ScoredVariant:
    """Run a variant on validation images, calibrate thresholds for it, and measure it at those.

    Each variant gets thresholds of its own because quantisation shifts scores, which alone loses no threat.
    """
    predictions, referrals = predict_dataset(detector, validation, images)
    bundle = calibrate(detector.bundle, Matches(validation, predictions, referrals))
    evaluation = EvaluationResult(validation, predictions, bundle.rule, referrals)
    return ScoredVariant(
        detector=Detector(bundle, detector.runner),
        image_count=len(validation.images),
        predictions=predictions,
        referrals=referrals,
        map50=evaluation.observed[MetricKey("map50")],
        pd=float(evaluation.alarm.threats.mean()),
        pd_review=float(evaluation.review.threats.mean()),
    )
