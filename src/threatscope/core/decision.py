"""The decision rule. Calibration, evaluation, the gate and every way of scanning decide through this module.

A box has the level of the highest threshold that its score reaches. An image has the highest level of its boxes,
and at least `review` if there is a reason to doubt that the model could judge it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

Decision = Literal["clear", "review", "alarm", "error"]
Reason = Literal["blank", "opaque", "unfamiliar"]
Levels = NDArray[np.int64]

CLEAR, REVIEW, ALARM = range(3)
DECISIONS: tuple[Decision, ...] = ("clear", "review", "alarm")  # By level.
REASONS: dict[Reason, str] = {
    "blank": "The image is flat: it shows nothing.",
    "opaque": "A region is too dense to see through, and larger than those in the validation bags.",
    "unfamiliar": "The image is not like those that the model was validated on.",
}


@dataclass(frozen=True)
class DecisionRule:
    """The thresholds of each threat class. A class that has none, such as a context class, decides nothing."""

    alarm: Mapping[str, float]
    review: Mapping[str, float]

    @classmethod
    def shared(cls, threats: Sequence[str], alarm: float, review: float | None = None) -> "DecisionRule":
        """Return a rule with the same thresholds for all `threats`. Without `review`, only an alarm is reviewed."""
        return cls(dict.fromkeys(threats, alarm), dict.fromkeys(threats, alarm if review is None else review))

    def box_levels(self, classes: Sequence[str], class_ids: NDArray[Any], scores: NDArray[Any]) -> Levels:
        """Return CLEAR, REVIEW or ALARM for each of N boxes. `class_ids` (N,) index `classes`. `scores` is (N,)."""

        def reaches(thresholds: Mapping[str, float]) -> NDArray[np.bool_]:
            return scores >= np.array([thresholds.get(name, np.inf) for name in classes])[class_ids]

        return np.where(reaches(self.alarm), ALARM, np.where(reaches(self.review), REVIEW, CLEAR))


def image_levels(highest_box_levels: ArrayLike, referred: ArrayLike) -> Levels:
    """Return each image's level, from the highest level among its boxes and from whether a check refers it."""
    return np.maximum(highest_box_levels, np.where(referred, REVIEW, CLEAR)).astype(np.int64)


def decide(box_levels: Levels, reasons: Sequence[str]) -> Decision:
    """Return the decision on one image or unit, from the levels of its boxes and the reasons to refer it."""
    return DECISIONS[int(image_levels(box_levels.max(initial=CLEAR), bool(reasons)))]
