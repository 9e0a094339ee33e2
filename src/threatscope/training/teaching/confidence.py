"""How far a teacher's scores are trusted. Each network has a scale of its own, so this is measured."""

import math

import numpy as np

from threatscope.core.detections import Detections
from threatscope.evaluation.average_precision import CocoMatches

MIN_SCORE = 0.05  # A box that scores less is background.
MIN_PRECISION = 0.5  # Of the boxes that score just enough to be confident.


def confident_score(matches: CocoMatches) -> float:
    """Return the score above which a box is right more often than MIN_PRECISION, or infinity if there is none.

    It is the cut with the most right boxes in excess of that share. A box is right at an IoU of 0.5.
    """
    scores = np.concatenate([boxes.scores[~boxes.ignored[0]] for boxes in matches.classes.values()])
    hits = np.concatenate([boxes.hits[0, ~boxes.ignored[0]] for boxes in matches.classes.values()])
    ranked = np.argsort(-scores, kind="stable")
    excess = np.append(0, hits[ranked] - MIN_PRECISION).cumsum()
    return float(np.append(math.inf, scores[ranked])[excess.argmax()])


def soften(detections: Detections, confident_score: float) -> Detections:
    """Return detections as labels. A confident one gets the score 1, and a doubtful one keeps its own."""
    return detections._replace(scores=np.where(detections.scores >= confident_score, 1.0, detections.scores))
