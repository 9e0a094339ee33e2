"""Whether two variants of one model give all but the same scores. If so, a difference in their Pd is chance."""

import math
from typing import NamedTuple

import numpy as np

from threatscope.core.arrays import Floats
from threatscope.core.detections import SCORE_FLOOR
from threatscope.evaluation.matches import Matches

MIN_COMPARED_IMAGES = 100  # Fewer do not show that scores are close.
MAX_SCORE_NOISE = 0.1  # In logits. A model's threats spread over more than ten times as much.
LARGE_MOVE = 0.5  # In logits.
MAX_FALLEN_SHARE = 0.005


class Scores(NamedTuple):
    """A variant's best score in each validation image and on each threat. It is 0 where there is no box."""

    images: Floats
    threats: Floats
    review_threshold: float  # The lowest of its classes'.

    @classmethod
    def from_matches(cls, matches: Matches, review_threshold: float) -> "Scores":
        """Read the scores off a variant's matched predictions."""
        return cls(matches.max_per_image(matches.scores), matches.max_per_threat(matches.scores), review_threshold)


class Agreement(NamedTuple):
    """How far a variant's scores are from the reference's, where either reaches its review threshold."""

    # The standard deviation of the change in an image's best logit. It is infinite if there are too few images.
    noise: float
    fallen_share: float  # The share of the threats whose logit fell by a large move, less the share that rose by one.

    @property
    def is_close(self) -> bool:
        """Whether the variant differs from the reference by no more than rounding explains."""
        return self.noise <= MAX_SCORE_NOISE and self.fallen_share <= MAX_FALLEN_SHARE


def measure_agreement(variant: Scores, reference: Scores) -> Agreement:
    """Compare two variants' scores on the same images. A shift of all scores is left out, as calibration undoes it."""

    def logit_changes(scores: Floats, reference_scores: Floats) -> Floats:
        matters = (scores >= variant.review_threshold) | (reference_scores >= reference.review_threshold)
        return (_logits(scores) - _logits(reference_scores))[matters]

    by_image = logit_changes(variant.images, reference.images)
    if len(by_image) < MIN_COMPARED_IMAGES:
        return Agreement(math.inf, 0.0)
    by_threat = logit_changes(variant.threats, reference.threats) - by_image.mean()
    fallen = int((by_threat < -LARGE_MOVE).sum() - (by_threat > LARGE_MOVE).sum())
    return Agreement(float(by_image.std()), fallen / len(variant.threats))


def _logits(scores: Floats) -> Floats:
    scores = scores.clip(SCORE_FLOOR, 1 - SCORE_FLOOR)
    return np.log(scores / (1 - scores))
