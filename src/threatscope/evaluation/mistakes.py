"""What goes wrong at the alarm threshold: kinds of error, confused classes, and the cases worth looking at."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from threatscope.core.decision import DECISIONS, Decision
from threatscope.datasets.dataset import CORNERS
from threatscope.evaluation.result import EvaluationResult

RIGHT_IOU, NEAR_IOU = 0.5, 0.1
CONFIDENT = 0.6
KINDS = ("Right", "Wrong class", "Loose box", "Duplicate", "On the background", "Unmatched threat")


@dataclass(frozen=True)
class Case:
    row: int
    box_xyxy: tuple[float, ...]
    caption: str


@dataclass(frozen=True)
class MissedThreat:
    """A threat that is missed by either way of counting."""

    image: str
    name: str  # Its class.
    best_score: float  # Among the boxes that land on it.
    caught_at: Decision  # `clear` if it is not caught at all.
    is_matched: bool  # Whether a box that raises the alarm fits it with RIGHT_IOU.
    decision: Decision  # On its unit, or on its image if that has none.


@dataclass
class Mistakes:
    kinds: Counter[str] = field(default_factory=lambda: Counter(dict.fromkeys(KINDS, 0)))
    # (labelled, predicted), with None for the background and for a miss.
    confusion: Counter[tuple[str | None, str | None]] = field(default_factory=Counter)
    matched: set[int] = field(default_factory=set)  # Places in `outcomes.threats`.
    misses: list[Case] = field(default_factory=list)
    false_alarms: list[Case] = field(default_factory=list)
    doubtful_labels: list[Case] = field(default_factory=list)


def find_mistakes(evidence: EvaluationResult) -> Mistakes:
    """Each list of cases has the starkest first."""
    outcomes, mistakes = evidence.outcomes, Mistakes()
    labelled, predicted = outcomes.threats["class"].to_list(), outcomes.boxes["class"].to_list()
    corners = outcomes.boxes.select(CORNERS).to_numpy()
    near = defaultdict(list)
    pairs = outcomes.pairs
    for at in np.flatnonzero(evidence.alarm.boxes[pairs.boxes] & (pairs.ious >= NEAR_IOU)):
        near[pairs.boxes[at]].append((pairs.ious[at], pairs.threats[at]))

    taken = mistakes.matched
    raised = np.flatnonzero(evidence.alarm.boxes)
    for box in raised[np.argsort(-outcomes.scores[raised], kind="stable")]:
        name, score = predicted[box], outcomes.scores[box]
        on = [
            (threat not in taken, labelled[threat] == name, iou, threat)
            for iou, threat in near[box]
            if iou >= RIGHT_IOU
        ]
        free, same, _, threat = max(on, default=(False, False, 0, None))
        where = int(outcomes.box_rows[box]), tuple(corners[box])
        if threat is not None and free:
            taken.add(threat)
            mistakes.kinds["Right" if same else "Wrong class"] += 1
            mistakes.confusion[labelled[threat], name] += 1
            if not same and score >= CONFIDENT:
                mistakes.doubtful_labels.append(
                    Case(*where, f"labelled {labelled[threat]}, seen as {name} ({score:.2f})")
                )
        elif near[box] or outcomes.false[box]:  # What is left lies on a crowd.
            mistakes.kinds["Duplicate" if on else "Loose box" if near[box] else "On the background"] += 1
            mistakes.confusion[None, name] += 1
            if not near[box]:
                mistakes.false_alarms.append(Case(*where, f"{name} ({score:.2f})"))
                if score >= CONFIDENT:
                    mistakes.doubtful_labels.append(Case(*where, f"no label, seen as {name} ({score:.2f})"))
    mistakes.kinds["Unmatched threat"] = len(labelled) - len(taken)
    mistakes.confusion.update((name, None) for threat, name in enumerate(labelled) if threat not in taken)

    best, boxes = outcomes.by_threat(outcomes.scores), outcomes.threats.select(CORNERS).rows()
    for missed in sorted(np.flatnonzero(~evidence.alarm.threats), key=best.__getitem__):
        mistakes.misses.append(
            Case(int(outcomes.threat_rows[missed]), boxes[missed], f"{labelled[missed]}, best score {best[missed]:.2f}")
        )
    return mistakes


def missed_threats(evidence: EvaluationResult, mistakes: Mistakes) -> list[MissedThreat]:
    """Every threat that no alarm catches or no box matches. Those that would go through come first."""
    outcomes = evidence.outcomes
    threat_levels = evidence.review.threats.astype(int) + evidence.alarm.threats
    unit_levels = outcomes.by_unit(evidence.review.images.astype(int) + evidence.alarm.images).astype(int)
    decisions = unit_levels[outcomes.units[outcomes.threat_rows]]
    best_scores = outcomes.by_threat(outcomes.scores)
    labels = outcomes.threats.select("image", "class").rows()
    return [
        MissedThreat(
            image=labels[threat][0],
            name=labels[threat][1],
            best_score=float(best_scores[threat]),
            caught_at=DECISIONS[threat_levels[threat]],
            is_matched=threat in mistakes.matched,
            decision=DECISIONS[decisions[threat]],
        )
        for threat in np.lexsort((best_scores, threat_levels, decisions))
        if not evidence.alarm.threats[threat] or threat not in mistakes.matched
    ]
