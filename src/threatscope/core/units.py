"""One decision for a unit, such as a bag with two views.

A unit has the highest level among its images, which is how calibration and evaluation count it. It is at least
`review` if it did not come with the views that the thresholds were chosen for.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field

from threatscope.core.decision import DECISIONS, Decision, Reason, decide
from threatscope.core.errors import UsageError
from threatscope.core.results import Result
from threatscope.core.settings import Section

UnitReason = Literal["missing-view", "unreadable-view", "extra-view", "late-view", "mixed-views", "no-unit"]

UNIT_REASONS: dict[UnitReason, str] = {
    "missing-view": "Fewer different views came than are expected.",
    "unreadable-view": "A view cannot be read.",
    "extra-view": "More views came than are expected, so two units may share a name.",
    "late-view": "The unit has been decided before, without one of these views.",
    "mixed-views": "The views' headers name different bags.",
    "no-unit": "It is not known which unit this file belongs to.",
}


class ViewCount(Section):
    """How many views a whole unit has."""

    least: Annotated[int, Field(ge=1)]
    most: Annotated[int, Field(ge=1)]

    @classmethod
    def exactly(cls, views: int) -> Self:
        """Return the count that a user has stated."""
        if views < 1:
            raise UsageError(f"views is {views}, but a unit has at least one.")
        return cls(least=views, most=views)

    def __str__(self) -> str:
        return str(self.least) if self.least == self.most else f"{self.least} to {self.most}"


class ViewMarks(NamedTuple):
    """What is known of an image besides its result. Images that share any of the first four are the same view."""

    sha256: str | None = None  # Of its file, or of its values.
    instance: str | None = None  # Its UID in DICOS.
    file: str | None = None  # Its path, without an image's suffix.
    position: str | None = None  # Such as `top`.
    bag: str | None = None  # The bag's id in its header.


@dataclass(frozen=True)
class UnitResult:
    """The decision on one bag or person, with the result of each of its images.

    `reasons` has those of all the images, and the unit's own. The decision is `error` only if no view was judged, so
    that an unreadable view cannot hide an alarm in another.
    """

    unit: str
    decision: Decision
    images: list[Result]
    reasons: list[Reason | UnitReason] = field(default_factory=list)
    error: str | None = None

    @property
    def score(self) -> float | None:
        """The best threat's score in any view, or None if no view was judged."""
        return max((image.score for image in self.images if image.score is not None), default=None)

    def as_json(self) -> dict[str, Any]:
        """Return the result as `scan --unit --json` prints it."""
        content: dict[str, Any] = {
            "unit": self.unit,
            "decision": self.decision,
            "reasons": self.reasons,
            "score": self.score,
            "images": [image.as_json() for image in self.images],
        }
        if self.error:
            content["error"] = self.error
        return content


def count_different_views(marks: Sequence[ViewMarks]) -> int:
    """Return how many different views the images with these marks are."""
    seen: set[tuple[int, str]] = set()
    count = 0
    for image in marks:
        telling = image.sha256, image.instance, image.file, image.position
        known = {(kind, mark) for kind, mark in enumerate(telling) if mark}
        count += seen.isdisjoint(known)
        seen |= known
    return count


def decide_unit(
    name: str,
    images: Sequence[Result],
    marks: Sequence[ViewMarks],
    expected: ViewCount | None,
    doubts: Sequence[UnitReason] = (),
) -> UnitResult:
    """Return the decision on a unit, from its images' results and marks.

    Without `expected`, any number of views will do. `doubts` are further reasons, which only the caller can know.
    """
    judged = [image for image in images if image.decision != "error"]
    reasons: set[Reason | UnitReason] = {*doubts, *(reason for image in images for reason in image.reasons)}
    if len(judged) < len(images):
        reasons.add("unreadable-view")
    if len({image.bag for image in marks if image.bag}) > 1:
        reasons.add("mixed-views")
    view_count = count_different_views(marks)
    if view_count < (expected.least if expected else 1):
        reasons.add("missing-view")
    if expected and view_count > expected.most:
        reasons.add("extra-view")
    if not judged:
        error = images[0].error if images else "the unit has no image"
        return UnitResult(name, "error", list(images), sorted(reasons), error)
    levels = np.array([DECISIONS.index(image.decision) for image in judged])
    return UnitResult(name, decide(levels, sorted(reasons)), list(images), sorted(reasons))
