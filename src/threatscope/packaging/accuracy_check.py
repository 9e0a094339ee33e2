"""The accuracy check that chooses a variant: the first that scores as well as the reference on validation data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from threatscope.datasets.dataset import Dataset
from threatscope.datasets.storage import Shards
from threatscope.evaluation.matches import Matches, Referrals
from threatscope.evaluation.result import EvaluationResult, MetricKey
from threatscope.evaluation.scoring import predict_dataset
from threatscope.evaluation.validation_subset import validation_subset
from threatscope.packaging.calibration import calibrate
from threatscope.packaging.score_agreement import Scores, measure_agreement
from threatscope.packaging.variant_candidates import VariantCandidates
from threatscope.runtime.detector import Detector
from threatscope.runtime.variant import Target

MAX_LOSS = 0.005  # Of mAP50, and of Pd at either threshold.
# Rounding moves the threshold and the threats beside it, and so Pd, by about 0.2 / sqrt(threats). A variant whose
# scores are all but the reference's may lose twice that besides, up to a limit.
CHANCE_LOSS_FOR_ONE_THREAT = 0.4
MAX_CHANCE_LOSS = 0.02


@dataclass(frozen=True)
class ScoredVariant:
    """A variant's predictions on validation images, and its figures at thresholds that were calibrated on them."""

    detector: Detector  # It has those thresholds.
    image_count: int
    predictions: pl.DataFrame
    referrals: Referrals | None
    scores: Scores
    map50: float
    pd: float  # At the alarm threshold.
    pd_review: float  # At the review threshold. A threat that is not caught there goes through.

    def scores_as_well_as(self, reference: "ScoredVariant") -> bool:
        """Return whether none of the three figures is further under the reference's than is allowed."""
        losses = reference.map50 - self.map50, reference.pd - self.pd, reference.pd_review - self.pd_review
        return round(max(losses), 9) <= self.allowed_loss(reference)  # Rounded, so that exactly the limit passes.

    def allowed_loss(self, reference: "ScoredVariant") -> float:
        """Return how far each figure may lie under the reference's."""
        if not measure_agreement(self.scores, reference.scores).is_close:
            return MAX_LOSS
        return MAX_LOSS + min(CHANCE_LOSS_FOR_ONE_THREAT / math.sqrt(len(self.scores.threats)), MAX_CHANCE_LOSS)

    def as_json(self, reference: "ScoredVariant") -> dict[str, Any]:
        """Return the variant's entry in `variants.json`."""
        entry = {
            "variant": str(self.detector.manifest.variant),
            "val_map50": self.map50,
            "val_pd": self.pd,
            "val_pd_review": self.pd_review,
        }
        if self is reference:
            return entry
        noise = measure_agreement(self.scores, reference.scores).noise
        return entry | {
            "score_noise": noise if math.isfinite(noise) else None,
            "allowed_loss": self.allowed_loss(reference),
        }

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
        return [variant.as_json(self.reference) for variant in self.all_scored]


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
    matches = Matches(validation, predictions, referrals)
    bundle = calibrate(detector.bundle, matches)
    evaluation = EvaluationResult(validation, predictions, bundle.rule, referrals)
    return ScoredVariant(
        detector=Detector(bundle, detector.runner),
        image_count=len(validation.images),
        predictions=predictions,
        referrals=referrals,
        scores=Scores.from_matches(matches, min(bundle.rule.review.values())),
        map50=evaluation.observed[MetricKey("map50")],
        pd=float(evaluation.alarm.threats.mean()),
        pd_review=float(evaluation.review.threats.mean()),
    )
