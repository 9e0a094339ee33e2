"""What a scan says of an image."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from threatscope.core.decision import Decision, Reason


@dataclass(frozen=True)
class Detection:
    """One object that a scan found: its class's name, its score from 0 to 1, and where it is."""

    name: str
    score: float
    box_xyxy: list[float]  # Pixels in the upright original image.
    polygons: list[list[float]] | None = None  # From a network with masks: x, y, x, y, ... for each part.

    def scaled(self, factor: float) -> "Detection":
        """Return this detection as it lies in a copy of the image that is `factor` times as large."""
        polygons = self.polygons and [[value * factor for value in part] for part in self.polygons]
        return Detection(self.name, self.score, [value * factor for value in self.box_xyxy], polygons)

    def as_json(self) -> dict[str, Any]:
        """Return the detection as `scan --json` prints it."""
        polygons = {} if self.polygons is None else {"polygons": self.polygons}
        return {"class": self.name, "score": self.score, "box_xyxy": self.box_xyxy, **polygons}


@dataclass(frozen=True)
class Result:
    """The decision on one image, with the detections and the reasons behind it.

    `source` names the image. With the decision `error`, `error` says why the image could not be read.
    """

    source: str
    decision: Decision
    detections: list[Detection]
    error: str | None = None
    size_wh: tuple[int, int] = (0, 0)  # Of the upright original image.
    statistics: Mapping[str, float] = field(default_factory=dict, repr=False)  # What drift is judged on.
    reasons: list[Reason] = field(default_factory=list)  # With any, the decision is at least `review`.
    score: float | None = None  # The best threat's, however low. None if the image could not be read.
    opaque_boxes_xyxy: list[list[float]] = field(default_factory=list)  # The regions behind the reason `opaque`.
    faint: list[Detection] | None = field(default=None, repr=False)  # If asked for, the threats under `review`.

    def as_json(self) -> dict[str, Any]:
        """Return the result as `scan --json` prints it."""
        content: dict[str, Any] = {
            "source": self.source,
            "decision": self.decision,
            "reasons": self.reasons,
            "score": self.score,
            "detections": [detection.as_json() for detection in self.detections],
        }
        if self.opaque_boxes_xyxy:
            content["opaque_boxes_xyxy"] = self.opaque_boxes_xyxy
        if self.error:
            content["error"] = self.error
        return content
