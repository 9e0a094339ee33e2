"""Error analysis at the alarm threshold: kinds of error, the confusion matrix, and the cases worth looking at."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from threatscope.core.decision import DECISIONS, Decision
from threatscope.datasets.dataset import CORNERS
from threatscope.evaluation.result import EvaluationResult

MATCH_IOU = 0.5  # A box fits a threat if their IoU is at least this.
NEAR_IOU = 0.1  # A box is on the background if its IoU with every threat is under this.
CONFIDENT_SCORE = 0.6  # A box this confident that disagrees with the labels puts the labels in doubt.
KINDS = ("Right", "Wrong class", "Loose box", "Duplicate", "On the background", "Unmatched threat")


@dataclass(frozen=True)
class Case:
    """A box to show in the report."""

    row: int  # Of its image, in the dataset's images.
    box_xyxy: tuple[float, ...]
    caption: str


@dataclass(frozen=True)
class MissedThreat:
    """A threat that no alarm catches, which lowers Pd, or that no box matches, which lowers recall."""

    image: str
    name: str  # Of its class.
    best_score: float  # Among the boxes that land on it.
    caught_at: Decision  # `clear` if it is not caught at all.
    is_matched: bool  # Whether a box that raises the alarm fits it with MATCH_IOU.
    decision: Decision  # On its unit, or on its image if that has no unit.


@dataclass
class Mistakes:
    """The errors of one model on one test set. Each list of cases has the starkest first."""

    kinds: Counter[str] = field(default_factory=lambda: Counter(dict.fromkeys(KINDS, 0)))
    # Counts by (labelled class, predicted class), with None for the background and for a miss.
    confusion: Counter[tuple[str | None, str | None]] = field(default_factory=Counter)
    matched: set[int] = field(default_factory=set)  # Rows of `Matches.threats`.
    misses: list[Case] = field(default_factory=list)
    false_alarms: list[Case] = field(default_factory=list)
    doubtful_labels: list[Case] = field(default_factory=list)


class _NearThreat(NamedTuple):
    """A threat that a box overlaps."""

    iou: float
    row: int  # In `Matches.threats`.
    name: str  # Of its class.


def find_mistakes(evaluation: EvaluationResult) -> Mistakes:
    """Sort each box that raises the alarm into one of KINDS, by greedy matching from the highest score down."""
    matches = evaluation.matches
    mistakes = Mistakes()
    predicted_classes = matches.boxes["class"].to_list()
    boxes_xyxy = matches.boxes.select(CORNERS).to_numpy()
    near_threats = _threats_near_alarms(evaluation)

    alarms = np.flatnonzero(evaluation.alarm.boxes)
    for box in alarms[np.argsort(-matches.scores[alarms], kind="stable")]:
        name = predicted_classes[box]
        is_confident = matches.scores[box] >= CONFIDENT_SCORE
        prediction = f"{name} ({matches.scores[box]:.2f})"
        place = (int(matches.box_rows[box]), tuple(boxes_xyxy[box]))
        fitting = [threat for threat in near_threats[box] if threat.iou >= MATCH_IOU]
        unmatched = [threat for threat in fitting if threat.row not in mistakes.matched]

        if unmatched:
            threat = _best_match(unmatched, name)
            mistakes.matched.add(threat.row)
            mistakes.kinds["Right" if threat.name == name else "Wrong class"] += 1
            mistakes.confusion[threat.name, name] += 1
            if threat.name != name and is_confident:
                mistakes.doubtful_labels.append(Case(*place, f"labelled {threat.name}, seen as {prediction}"))
        elif near_threats[box]:
            mistakes.kinds["Duplicate" if fitting else "Loose box"] += 1
            mistakes.confusion[None, name] += 1
        elif matches.is_false_box[box]:  # Any other box lies on a crowd, and is no mistake.
            mistakes.kinds["On the background"] += 1
            mistakes.confusion[None, name] += 1
            mistakes.false_alarms.append(Case(*place, prediction))
            if is_confident:
                mistakes.doubtful_labels.append(Case(*place, f"no label, seen as {prediction}"))

    for row, name in enumerate(matches.threats["class"]):
        if row not in mistakes.matched:
            mistakes.kinds["Unmatched threat"] += 1
            mistakes.confusion[name, None] += 1
    mistakes.misses = _uncaught_threats(evaluation)
    return mistakes


def missed_threats(evaluation: EvaluationResult, mistakes: Mistakes) -> list[MissedThreat]:
    """Return every threat that no alarm catches or no box matches. Those that would go through come first."""
    matches = evaluation.matches
    # A level is 0 for `clear`, 1 for `review` and 2 for `alarm`, because every alarm is also raised at review.
    threat_levels = evaluation.review.threats.astype(int) + evaluation.alarm.threats
    unit_levels = evaluation.unit_levels[matches.threat_rows]  # (threats,)
    best_scores = matches.max_per_threat(matches.scores)
    images = matches.threats["image"].to_list()
    names = matches.threats["class"].to_list()
    return [
        MissedThreat(
            image=images[threat],
            name=names[threat],
            best_score=float(best_scores[threat]),
            caught_at=DECISIONS[threat_levels[threat]],
            is_matched=threat in mistakes.matched,
            decision=DECISIONS[unit_levels[threat]],
        )
        for threat in np.lexsort((best_scores, threat_levels, unit_levels))
        if not evaluation.alarm.threats[threat] or threat not in mistakes.matched
    ]


def _threats_near_alarms(evaluation: EvaluationResult) -> defaultdict[int, list[_NearThreat]]:
    """Return the threats that each box overlaps with NEAR_IOU or more, by the row of each box that raises the alarm."""
    pairs = evaluation.matches.pairs
    names = evaluation.matches.threats["class"].to_list()
    near_threats = defaultdict(list)
    for pair in np.flatnonzero(evaluation.alarm.boxes[pairs.boxes] & (pairs.ious >= NEAR_IOU)):
        row = pairs.threats[pair]
        near_threats[pairs.boxes[pair]].append(_NearThreat(pairs.ious[pair], row, names[row]))
    return near_threats


def _best_match(threats: list[_NearThreat], predicted_class: str) -> _NearThreat:
    """Prefer a threat of the predicted class, and then the highest IoU."""
    return max(threats, key=lambda threat: (threat.name == predicted_class, threat.iou, threat.row))


def _uncaught_threats(evaluation: EvaluationResult) -> list[Case]:
    """Return the threats that no alarm catches, lowest score first."""
    matches = evaluation.matches
    best_scores = matches.max_per_threat(matches.scores)
    names = matches.threats["class"].to_list()
    boxes_xyxy = matches.threats.select(CORNERS).rows()
    uncaught = sorted(np.flatnonzero(~evaluation.alarm.threats), key=lambda row: best_scores[row])
    return [
        Case(int(matches.threat_rows[row]), boxes_xyxy[row], f"{names[row]}, best score {best_scores[row]:.2f}")
        for row in uncaught
    ]
