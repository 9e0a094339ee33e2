"""Keeps a comparison fair when a champion's thresholds are not known.

Two models need not score on one scale. At the candidate's thresholds, a good champion may catch nothing.
"""

import math

import numpy as np

from threatscope.config.gate import Gate
from threatscope.core.arrays import Floats
from threatscope.core.thresholds import OperatingPoint
from threatscope.evaluation.bounded_metrics import BoundedMetrics
from threatscope.evaluation.bounds import Rate
from threatscope.evaluation.result import EvaluationResult, MetricKey


def fair_threshold(
    candidate: EvaluationResult, champion: EvaluationResult, point: OperatingPoint, criteria: Gate
) -> float | None:
    """The champion's best threshold within the budget of `point`, if the threshold of `point` sells it short.

    Even a copy of the candidate would catch more at a threshold that was tuned on the test set, so both models are
    tuned. The champion is sold short if its lead then, and the candidate's lead before, add up to more than the
    margin, and one of them is beyond chance. Otherwise the result is None.
    """
    shared = min(point.thresholds.values())
    candidate_best, champion_best = (min(shared, _best_threshold(model, point)) for model in (candidate, champion))
    ties = BoundedMetrics(candidate, resamples=0).threat_ties(MetricKey("pd"))

    def caught(model: EvaluationResult, threshold: float) -> Rate:
        scores = model.matches.max_per_threat(_threat_scores(model))
        return Rate(((scores >= threshold) & (scores > 0)).astype(float), ties)

    champion_lead = caught(champion, champion_best).minus(caught(candidate, candidate_best))
    candidate_lead = caught(candidate, shared).minus(caught(champion, shared))
    is_large = champion_lead.value + max(candidate_lead.value, 0) > criteria.margins.overall
    is_beyond_chance = any(lead.lower(criteria.confidence) > 0 for lead in (champion_lead, candidate_lead))
    return champion_best if is_large and is_beyond_chance and champion_best < shared else None


def _best_threshold(model: EvaluationResult, point: OperatingPoint) -> float:
    """The lowest score of a caught threat at which the test set keeps the budget of `point`, or else infinity."""
    matches, scores = model.matches, _threat_scores(model)
    if point.basis == "false-boxes":
        false_scores, chances = scores[matches.is_false_box], len(matches.clean)
    else:
        false_scores = matches.max_per_unit(matches.max_per_image(scores))[matches.clean_units]
        chances = len(false_scores)
    allowed = math.floor((point.budget or 0) * chances + 1e-9)
    first_too_many = np.sort(false_scores)[::-1][allowed:].max(initial=0)
    on_threats = matches.max_per_threat(scores)
    return float(on_threats[on_threats > first_too_many].min(initial=math.inf))


def _threat_scores(model: EvaluationResult) -> Floats:
    """Each box's score, or 0 for a context class."""
    is_threat = model.matches.boxes["class"].is_in(model.truth.info.threats).to_numpy()
    return np.where(is_threat, model.matches.scores, 0.0)
