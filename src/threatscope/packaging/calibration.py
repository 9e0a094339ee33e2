"""Calibration: chooses thresholds on validation data, so that they keep to a false-alarm budget on new data.

Whatever the scores' distribution, a threshold that lets k of n clean units alarm exceeds a rate p on new data
with a probability of at most P(Binomial(n, p) <= k) (Tong, Feng and Li 2018). A unit is a bag or a person, or else an
image. Pfa is the share of clean units that are raised.
"""

import math

import numpy as np
from numpy.typing import NDArray
from scipy import special

from threatscope.config.package import Budget, Package
from threatscope.core.arrays import Floats
from threatscope.core.decision import ALARM, CLEAR, REVIEW, image_levels
from threatscope.core.detections import SCORE_FLOOR
from threatscope.core.thresholds import OperatingPoint
from threatscope.core.units import ViewCount
from threatscope.datasets.dataset import Dataset
from threatscope.evaluation.intervals import LEAST_GROUPS
from threatscope.evaluation.matches import Matches
from threatscope.runtime.bundle import Bundle

FIXED_VIEWS_SHARE = 0.75  # If this share of the units have the same number of views, all should.


def calibrate(bundle: Bundle, validation: Matches) -> Bundle:
    """Return the bundle with thresholds for its budgets, chosen on its own predictions for the validation images."""
    alarm, review = choose_thresholds(validation, bundle.manifest.package)
    return bundle.with_changes(bundle.files, alarm=alarm, review=review, views=count_views(validation.truth))


def count_views(validation: Dataset) -> ViewCount | None:
    """Return how many views a whole unit has, judging by the dataset's units. Return None if it has none.

    If nearly all units have the same number, those with fewer have lost a view, and do not lower it.
    """
    counts = validation.images["unit"].drop_nulls().unique_counts().to_numpy()
    if not len(counts):
        return None
    usual = int(np.bincount(counts).argmax())
    is_fixed = np.mean(counts == usual) >= FIXED_VIEWS_SHARE
    return ViewCount(least=usual if is_fixed else int(counts.min()), most=int(counts.max()))


def choose_thresholds(validation: Matches, settings: Package) -> tuple[OperatingPoint, OperatingPoint]:
    """Return the alarm and the review operating points. Whatever raises an alarm is also up for review.

    Images that the checks refer use up a part of the review budget, and scores may spend only the rest.
    """
    alarm = _operating_point(validation, ALARM, settings.alarm, settings.confidence)
    review = _operating_point(validation, REVIEW, settings.review, settings.confidence)
    review_thresholds = {name: min(threshold, alarm.thresholds[name]) for name, threshold in review.thresholds.items()}
    return alarm, review.model_copy(update={"thresholds": review_thresholds})


def clean_units_needed(pfa: float, confidence: float) -> int:
    """Return the fewest clean units that can show a false-alarm rate of at most `pfa`, if none of them alarms."""
    return math.ceil(math.log1p(-confidence) / math.log1p(-pfa))


def threshold_for_pfa(
    clean_scores: Floats, threat_scores: Floats, pfa: float, confidence: float, spent: int = 0
) -> float:
    """Return a threshold that keeps to `pfa`, from the highest score on each clean unit and on each threat.

    `spent` clean units are raised whatever their score, and count against the budget.
    """
    allowed = _allowed_false_alarms(len(clean_scores), pfa, confidence)
    return _threshold_allowing(allowed - spent, clean_scores, threat_scores)


def _operating_point(validation: Matches, level: int, budget: Budget, confidence: float) -> OperatingPoint:
    # A referral raises an image to `review` whatever its scores, and never to `alarm`.
    always_raised = image_levels(CLEAR, validation.referred) >= level
    if validation.clean_units.any():
        return _point_for_pfa(validation, always_raised, budget, confidence)
    return _point_for_false_boxes(validation, always_raised, budget, confidence)


def _point_for_pfa(
    validation: Matches, always_raised: NDArray[np.bool_], budget: Budget, confidence: float
) -> OperatingPoint:
    """Choose one threshold for each set of classes that shares a Pfa. `always_raised` has a flag for each image."""
    shares = budget.shares(validation.truth.info.threats)
    largest_share = max(shares, key=lambda share: share[1])
    referred_units = validation.max_per_unit(always_raised)[validation.clean_units] > 0
    unit_count = len(referred_units)
    thresholds: dict[str, float] = {}
    notes = []
    for class_names, pfa in shares:
        box_scores = validation.scores * validation.boxes["class"].is_in(class_names).to_numpy()
        clean_scores = validation.max_per_unit(validation.max_per_image(box_scores))[validation.clean_units]
        # Referred units are counted once, as referrals, and the largest budget pays for them.
        clean_scores[referred_units] = 0
        spent = int(referred_units.sum()) if (class_names, pfa) == largest_share else 0
        threshold = threshold_for_pfa(clean_scores, validation.max_per_threat(box_scores), pfa, confidence, spent)
        thresholds |= dict.fromkeys(class_names, threshold)
        notes += _note_too_many_referrals(spent, _allowed_false_alarms(unit_count, pfa, confidence), unit_count)
        notes += _note_too_few_clean_units(validation, unit_count, pfa, confidence)
    notes += _note_too_few_groups(validation)
    total_pfa = min(1.0, sum(pfa for _, pfa in shares))
    return OperatingPoint(thresholds=thresholds, basis="pfa", budget=total_pfa, notes=list(dict.fromkeys(notes)))


def _point_for_false_boxes(
    validation: Matches, always_raised: NDArray[np.bool_], budget: Budget, confidence: float
) -> OperatingPoint:
    """Choose one threshold for all classes from a budget of false boxes per image, taken as a Poisson count."""
    false_scores = validation.scores[validation.is_false_box]
    image_count = len(always_raised)
    spent = int(always_raised.sum())
    risks = special.pdtr(np.arange(len(false_scores) + spent + 1), budget.false_boxes * image_count)
    allowed = int((risks <= 1 - confidence).sum()) - 1
    threshold = _threshold_allowing(allowed - spent, false_scores, validation.max_per_threat(validation.scores))
    note = (
        "Pfa cannot be measured: the validation split has no clean images. "
        f"The threshold allows {budget.false_boxes:g} false boxes an image instead."
    )
    return OperatingPoint(
        thresholds=dict.fromkeys(validation.truth.info.threats, threshold),
        basis="false-boxes",
        budget=budget.false_boxes,
        notes=[note, *_note_too_many_referrals(spent, allowed, image_count)],
    )


def _allowed_false_alarms(units: int, pfa: float, confidence: float) -> int:
    """Return how many of these clean units may be raised. It is -1 if they are too few to show that `pfa` holds."""
    risks = special.bdtr(np.arange(units), units, pfa)
    return int((risks <= 1 - confidence).sum()) - 1


def _threshold_allowing(allowed: int, false_scores: Floats, threat_scores: Floats) -> float:
    """Return a threshold that at most `allowed` of the false scores reach.

    It lies halfway from the highest false score that must stay out to the next threat's score. That loses no threat
    here, and drops noise.
    """
    kept_out = np.sort(false_scores)[::-1][max(allowed, 0) :]
    highest_kept_out = float(kept_out.max(initial=0))
    lower_bound = max(highest_kept_out, SCORE_FLOOR)
    next_threat = float(threat_scores[threat_scores > lower_bound].min(initial=1.0))
    return max((lower_bound + next_threat) / 2, math.nextafter(lower_bound, math.inf))


def _note_too_many_referrals(referred: int, allowed: int, total: int) -> list[str]:
    if referred <= max(allowed, 0):
        return []
    return [
        f"The checks on images refer {referred:,} of {total:,} validation cases, which alone is more than the review "
        "budget allows. Raise package.review, or look at those images."
    ]


def _note_too_few_clean_units(validation: Matches, unit_count: int, pfa: float, confidence: float) -> list[str]:
    needed = clean_units_needed(pfa, confidence)
    if unit_count >= needed:
        return []
    kind = "units" if validation.truth.images["unit"].count() else "images"
    supported_pfa = 1 - (1 - confidence) ** (1 / unit_count)
    return [
        f"A Pfa of {100 * pfa:g}% at {100 * confidence:g}% confidence needs {needed:,} clean validation {kind}, "
        f"and there are {unit_count:,}. The threshold lies above them all, which supports {supported_pfa:.1%}."
    ]


def _note_too_few_groups(validation: Matches) -> list[str]:
    group_count = validation.truth.images["group"].drop_nulls().n_unique()
    if not 0 < group_count < LEAST_GROUPS:
        return []
    groups = "1 group" if group_count == 1 else f"{group_count} groups"
    return [
        f"The thresholds were chosen on {groups} only. "
        "The budget holds for more images of the same people or recordings, and may not for others."
    ]
