"""What a scan says of an image."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from threatscope.core.decision import Decision, Reason


@dataclass(frozen=True)
class Detection:
    name: str
    score: float
    box_xyxy: list[float]  # Pixels in the upright original image.
    polygons: list[list[float]] | None = None  # From a network with masks: x, y, x, y, ... for each part.

    def scaled(self, factor: float) -> "Detection":
        polygons = self.polygons and [[value * factor for value in part] for part in self.polygons]
        return Detection(self.name, self.score, [value * factor for value in self.box_xyxy], polygons)

    def as_json(self) -> dict[str, Any]:
        polygons = {} if self.polygons is None else {"polygons": self.polygons}
        return {"class": self.name, "score": self.score, "box_xyxy": self.box_xyxy, **polygons}


@dataclass(frozen=True)
class Result:
    source: str
    decision: Decision
    detections: list[Detection]
    error: str | None = None
    size_wh: tuple[int, int] = (0, 0)
    statistics: Mapping[str, float] = field(default_factory=dict, repr=False)  # What drift is judged on.
    reasons: list[Reason] = field(default_factory=list)  # With any, the decision is at least `review`.
    score: float | None = None  # The best threat's, however low. None if the image could not be read.
    opaque_boxes_xyxy: list[list[float]] = field(default_factory=list)  # The regions behind the reason `opaque`.
    faint: list[Detection] | None = field(default=None, repr=False)  # If asked for, the threats under `review`.

    def as_json(self) -> dict[str, Any]:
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
