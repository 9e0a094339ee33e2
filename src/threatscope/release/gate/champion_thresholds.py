"""Keeps a comparison of results files fair when the champion's own thresholds are not known.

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
from threatscope.release.gate.limit_checks import FLOAT_TOLERANCE


def fair_threshold(
    candidate: EvaluationResult, champion: EvaluationResult, point: OperatingPoint, criteria: Gate
) -> float | None:
    """Return a lower threshold for the champion if the candidate's, in `point`, understates it. Otherwise return None.

    The lower threshold is the champion's best within the budget of `point`. Even a copy of the candidate would catch
    more at a threshold that was tuned on the test set, so both models are tuned, and two leads in Pd are measured: the
    champion's after tuning, and the candidate's before. The champion is understated if they add up to more than the
    overall margin, and if one of them is beyond chance.
    """
    shared_threshold = min(point.thresholds.values())
    candidate_best = min(shared_threshold, _best_threshold(candidate, point))
    champion_best = min(shared_threshold, _best_threshold(champion, point))
    ties = BoundedMetrics(candidate, resamples=0).threat_ties(MetricKey("pd"))

    def pd_at(model: EvaluationResult, threshold: float) -> Rate:
        scores = model.matches.max_per_threat(_threat_scores(model))
        is_caught = (scores >= threshold) & (scores > 0)
        return Rate(is_caught.astype(float), ties)

    champion_lead = pd_at(champion, champion_best).minus(pd_at(candidate, candidate_best))
    candidate_lead = pd_at(candidate, shared_threshold).minus(pd_at(champion, shared_threshold))
    is_large = champion_lead.value + max(candidate_lead.value, 0) > criteria.margins.overall
    is_beyond_chance = any(lead.lower(criteria.confidence) > 0 for lead in (champion_lead, candidate_lead))
    if is_large and is_beyond_chance and champion_best < shared_threshold:
        return champion_best
    return None


def _best_threshold(model: EvaluationResult, point: OperatingPoint) -> float:
    """Return the lowest score of a threat at which the test set keeps the budget of `point`, or infinity if none."""
    matches = model.matches
    scores = _threat_scores(model)
    if point.basis == "false-boxes":
        false_scores = scores[matches.is_false_box]
        trials = len(model.truth.images)
    else:
        false_scores = matches.max_per_unit(matches.max_per_image(scores))[matches.clean_units]
        trials = len(false_scores)
    allowed_false_alarms = math.floor((point.budget or 0) * trials + FLOAT_TOLERANCE)
    highest_over_budget = np.sort(false_scores)[::-1][allowed_false_alarms:].max(initial=0)
    threat_scores = matches.max_per_threat(scores)
    return float(threat_scores[threat_scores > highest_over_budget].min(initial=math.inf))


def _threat_scores(model: EvaluationResult) -> Floats:
    """Return the (boxes,) scores, with 0 for a box whose class is no threat."""
    is_threat = model.matches.boxes["class"].is_in(model.truth.info.threats).to_numpy()
    return np.where(is_threat, model.matches.scores, 0.0)
