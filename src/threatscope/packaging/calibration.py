"""Chooses thresholds on validation data, so that they keep to a false-alarm budget on new data.

Whatever the scores' distribution, a threshold that lets k of n clean units alarm exceeds a rate p on new data
with a probability of at most P(Binomial(n, p) <= k) (Tong, Feng and Li 2018).
"""

import math

import numpy as np
from scipy import special

from threatscope.config.package import Budget, Package
from threatscope.core.arrays import Floats
from threatscope.core.decision import ALARM, CLEAR, REVIEW, image_levels
from threatscope.core.detections import SCORE_FLOOR
from threatscope.core.thresholds import OperatingPoint
from threatscope.evaluation.intervals import LEAST_GROUPS
from threatscope.evaluation.matches import Matches


def choose_thresholds(validation: Matches, settings: Package) -> tuple[OperatingPoint, OperatingPoint]:
    """The alarm and review points. Whatever raises an alarm is also up for review.

    Images that the checks refer use up a part of the review budget, and scores may spend only the rest.
    """
    alarm = _point(validation, ALARM, settings.alarm, settings.confidence)
    review = _point(validation, REVIEW, settings.review, settings.confidence)
    lower = {name: min(threshold, alarm.thresholds[name]) for name, threshold in review.thresholds.items()}
    return alarm, review.model_copy(update={"thresholds": lower})


def clean_units_needed(pfa: float, confidence: float) -> int:
    return math.ceil(math.log1p(-confidence) / math.log1p(-pfa))


def threshold_for_pfa(clean: Floats, caught: Floats, pfa: float, confidence: float, spent: int = 0) -> float:
    """From the highest score on each clean unit, and on each threat. `spent` units are raised whatever their score."""
    return _above(clean, _allowed(len(clean), pfa, confidence) - spent, caught)


def _allowed(units: int, pfa: float, confidence: float) -> int:
    """How many of these clean units may be raised. It is -1 if they are too few to show that the budget holds."""
    return int((special.bdtr(np.arange(units), units, pfa) <= 1 - confidence).sum()) - 1


def _point(validation: Matches, level: int, budget: Budget, confidence: float) -> OperatingPoint:
    threats, scores = validation.truth.info.threats, validation.scores
    referred = image_levels(CLEAR, validation.referred) >= level  # The images that are raised whatever their scores.
    if not validation.clean_units.any():
        false = scores[validation.is_false_box]
        spent = int(referred.sum())
        risks = special.pdtr(np.arange(len(false) + spent + 1), budget.false_boxes * len(validation.clean))
        allowed = int((risks <= 1 - confidence).sum()) - 1
        threshold = _above(false, allowed - spent, validation.max_per_threat(scores))
        note = (
            "Pfa cannot be measured: the validation split has no clean images. "
            f"The threshold allows {budget.false_boxes:g} false boxes an image instead."
        )
        notes = [note, *_overspent(spent, allowed, len(referred))]
        return OperatingPoint(
            thresholds=dict.fromkeys(threats, threshold), basis="false-boxes", budget=budget.false_boxes, notes=notes
        )

    shares = budget.shares(threats)
    thresholds: dict[str, float] = {}
    notes = []
    referred_units = validation.max_per_unit(referred)[validation.clean_units] > 0
    for names, pfa in shares:
        own = scores * validation.boxes["class"].is_in(names).to_numpy()
        clean = validation.max_per_unit(validation.max_per_image(own))[validation.clean_units]
        clean[referred_units] = 0  # They are counted once, as referrals, which the largest budget pays for.
        spent = int(referred_units.sum()) if (names, pfa) == max(shares, key=lambda share: share[1]) else 0
        threshold = threshold_for_pfa(clean, validation.max_per_threat(own), pfa, confidence, spent)
        thresholds |= dict.fromkeys(names, threshold)
        notes += _overspent(spent, _allowed(len(clean), pfa, confidence), len(clean))
        if len(clean) < (needed := clean_units_needed(pfa, confidence)):
            kind = "units" if validation.truth.images["unit"].count() else "images"
            notes.append(
                f"A Pfa of {100 * pfa:g}% at {100 * confidence:g}% confidence needs {needed:,} clean validation "
                f"{kind}, and there are "
                f"{len(clean):,}. The threshold lies above them all, which supports "
                f"{1 - (1 - confidence) ** (1 / len(clean)):.1%}."
            )
    if 0 < (groups := validation.truth.images["group"].drop_nulls().n_unique()) < LEAST_GROUPS:
        notes.append(
            f"The thresholds were chosen on {groups} group{'s' * (groups > 1)} only. "
            "The budget holds for more images of the same people or recordings, and may not for others."
        )
    total = min(1.0, sum(pfa for _, pfa in shares))
    return OperatingPoint(thresholds=thresholds, basis="pfa", budget=total, notes=list(dict.fromkeys(notes)))


def _overspent(referred: int, allowed: int, total: int) -> list[str]:
    if referred <= max(allowed, 0):
        return []
    return [
        f"The checks on images refer {referred:,} of {total:,} validation cases, which alone is more than the review "
        "budget allows. Raise package.review, or look at those images."
    ]


def _above(false: Floats, allowed: int, caught: Floats) -> float:
    """A threshold that at most `allowed` false scores reach.

    It goes halfway to the next threat's score: that loses no threat here, and drops noise.
    """
    ranked = np.sort(false)[::-1][max(allowed, 0) :]
    highest = max(float(ranked[0]) if len(ranked) else 0.0, SCORE_FLOOR)
    next_threat = float(caught[caught > highest].min(initial=1.0))
    return max((highest + next_threat) / 2, math.nextafter(highest, 2))
