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


def find_mistakes(evaluation: EvaluationResult) -> Mistakes:
    """Each list of cases has the starkest first."""
    matches, mistakes = evaluation.matches, Mistakes()
    labelled, predicted = matches.threats["class"].to_list(), matches.boxes["class"].to_list()
    corners = matches.boxes.select(CORNERS).to_numpy()
    near = defaultdict(list)
    pairs = matches.pairs
    for at in np.flatnonzero(evaluation.alarm.boxes[pairs.boxes] & (pairs.ious >= NEAR_IOU)):
        near[pairs.boxes[at]].append((pairs.ious[at], pairs.threats[at]))

    taken = mistakes.matched
    raised = np.flatnonzero(evaluation.alarm.boxes)
    for box in raised[np.argsort(-matches.scores[raised], kind="stable")]:
        name, score = predicted[box], matches.scores[box]
        on = [
            (threat not in taken, labelled[threat] == name, iou, threat)
            for iou, threat in near[box]
            if iou >= RIGHT_IOU
        ]
        free, same, _, threat = max(on, default=(False, False, 0, None))
        where = int(matches.box_rows[box]), tuple(corners[box])
        if threat is not None and free:
            taken.add(threat)
            mistakes.kinds["Right" if same else "Wrong class"] += 1
            mistakes.confusion[labelled[threat], name] += 1
            if not same and score >= CONFIDENT:
                mistakes.doubtful_labels.append(
                    Case(*where, f"labelled {labelled[threat]}, seen as {name} ({score:.2f})")
                )
        elif near[box] or matches.is_false_box[box]:  # What is left lies on a crowd.
            mistakes.kinds["Duplicate" if on else "Loose box" if near[box] else "On the background"] += 1
            mistakes.confusion[None, name] += 1
            if not near[box]:
                mistakes.false_alarms.append(Case(*where, f"{name} ({score:.2f})"))
                if score >= CONFIDENT:
                    mistakes.doubtful_labels.append(Case(*where, f"no label, seen as {name} ({score:.2f})"))
    mistakes.kinds["Unmatched threat"] = len(labelled) - len(taken)
    mistakes.confusion.update((name, None) for threat, name in enumerate(labelled) if threat not in taken)

    best, boxes = matches.max_per_threat(matches.scores), matches.threats.select(CORNERS).rows()
    for missed in sorted(np.flatnonzero(~evaluation.alarm.threats), key=best.__getitem__):
        mistakes.misses.append(
            Case(int(matches.threat_rows[missed]), boxes[missed], f"{labelled[missed]}, best score {best[missed]:.2f}")
        )
    return mistakes


def missed_threats(evaluation: EvaluationResult, mistakes: Mistakes) -> list[MissedThreat]:
    """Every threat that no alarm catches or no box matches. Those that would go through come first."""
    matches = evaluation.matches
    threat_levels = evaluation.review.threats.astype(int) + evaluation.alarm.threats
    unit_levels = matches.max_per_unit(evaluation.review.images.astype(int) + evaluation.alarm.images).astype(int)
    decisions = unit_levels[matches.units[matches.threat_rows]]
    best_scores = matches.max_per_threat(matches.scores)
    labels = matches.threats.select("image", "class").rows()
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
        if not evaluation.alarm.threats[threat] or threat not in mistakes.matched
    ]
