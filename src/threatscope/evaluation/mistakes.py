"""What goes wrong at the alarm threshold: kinds of error, confused classes, and the cases worth looking at."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from threatscope.data.dataset import CORNERS
from threatscope.evaluation.evidence import Evidence

RIGHT_IOU, NEAR_IOU = 0.5, 0.1
CONFIDENT = 0.6
KINDS = ("Right", "Wrong class", "Loose box", "Duplicate", "On the background", "Unmatched threat")


@dataclass(frozen=True)
class Case:
    row: int
    box_xyxy: tuple[float, ...]
    caption: str


@dataclass
class Mistakes:
    kinds: Counter[str] = field(default_factory=lambda: Counter(dict.fromkeys(KINDS, 0)))
    # (labelled, predicted), with None for the background and for a miss.
    confusion: Counter[tuple[str | None, str | None]] = field(default_factory=Counter)
    misses: list[Case] = field(default_factory=list)
    false_alarms: list[Case] = field(default_factory=list)
    doubtful_labels: list[Case] = field(default_factory=list)


def find_mistakes(evidence: Evidence) -> Mistakes:
    """Each list of cases has the starkest first."""
    outcomes, mistakes = evidence.outcomes, Mistakes()
    labelled, predicted = outcomes.threats["class"].to_list(), outcomes.boxes["class"].to_list()
    corners = outcomes.boxes.select(CORNERS).to_numpy()
    near = defaultdict(list)
    pairs = outcomes.pairs
    for at in np.flatnonzero(evidence.alarm.boxes[pairs.boxes] & (pairs.ious >= NEAR_IOU)):
        near[pairs.boxes[at]].append((pairs.ious[at], pairs.threats[at]))

    taken: set[int] = set()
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
