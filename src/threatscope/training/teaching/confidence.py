"""How far a teacher's scores are trusted. Each network and each class has a scale of its own, so this is measured."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from threatscope.core.arrays import Floats
from threatscope.core.detections import Detections
from threatscope.evaluation.average_precision import ClassMatches, CocoMatches

MIN_SCORE = 0.05  # A box that scores less is background.


def confident_scores(matches: CocoMatches, classes: Sequence[str]) -> Floats:
    """Return for each class the score above which its boxes are right more often than wrong, at an IoU of 0.5.

    A class for which `matches` show no such score gets that of all classes together, or failing that, infinity.
    """
    pooled = _confident_score(matches.classes.values())
    by_class = {name: _confident_score([boxes]) for name, boxes in matches.classes.items()}
    scores = np.array([by_class.get(name, math.inf) for name in classes])
    return np.where(np.isfinite(scores), scores, pooled)


def soften(detections: Detections, confident_scores: Floats) -> Detections:
    """Return detections as labels. A confident one gets the score 1.

    Below that, the score falls with the square, about as the share of right boxes does.
    """
    shares = detections.scores / confident_scores[detections.class_ids]
    return detections._replace(scores=np.minimum(shares, 1) ** 2)


def _confident_score(classes: Collection[ClassMatches]) -> float:
    """Return the threshold at which the right boxes outnumber the wrong ones by most."""
    scores = np.concatenate([boxes.scores[~boxes.ignored[0]] for boxes in classes])
    hits = np.concatenate([boxes.hits[0, ~boxes.ignored[0]] for boxes in classes])
    ranked = np.argsort(-scores, kind="stable")
    lead = np.append(0, np.where(hits[ranked], 1, -1)).cumsum()
    return float(np.append(math.inf, scores[ranked])[lead.argmax()])
