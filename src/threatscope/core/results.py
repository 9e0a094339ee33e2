"""What a scan says of an image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from threatscope.core.arrays import Pixels
from threatscope.core.decision import REASONS, Decision, Reason
from threatscope.core.errors import ImageError, UsageError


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


class Plotter(Protocol):
    """Finds a result's image and draws on it. Both methods raise `UsageError` if that image is not to be had."""

    def plot(self, result: "Result", image: Any = None) -> Pixels:
        """Return the annotated image as RGB, at its own size. `image` stands in for one that was not kept."""

    def picture_uri(self, result: "Result") -> str:
        """Return a small annotated picture as a `data:` address."""


@dataclass(frozen=True)
class Result:
    """The decision on one image, with the detections and the reasons behind it.

    `source` names the image. With the decision `error`, `error` says why the image could not be read.

    The arrays have a row for each of the N `detections`, best first. No rows does not mean `clear`: an image can be
    referred for one of `reasons` alone, so act on `decision`. An `error` result has no arrays, and asking for one
    raises `ImageError`.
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
    classes: Sequence[str] = field(default=(), repr=False, compare=False)  # All of the model's, in the order of ids.

    # This is no field, so that `==`, `asdict` and `replace` see only what the scan said.
    _plotter: ClassVar[Plotter | None] = None

    @property
    def boxes_xyxy(self) -> NDArray[np.float64]:
        """The boxes (N, 4), as x1, y1, x2, y2 in pixels of the upright original image."""
        self._raise_if_error()
        return np.array([detection.box_xyxy for detection in self.detections], np.float64).reshape(-1, 4)

    @property
    def scores(self) -> NDArray[np.float64]:
        """The scores (N,), from 0 to 1."""
        self._raise_if_error()
        return np.array([detection.score for detection in self.detections], np.float64)

    @property
    def class_ids(self) -> NDArray[np.int64]:
        """Each detection's index (N,) in `classes`."""
        self._raise_if_error()
        return np.array([self.classes.index(detection.name) for detection in self.detections], np.int64)

    @property
    def class_names(self) -> NDArray[np.str_]:
        """Each detection's class name (N,)."""
        self._raise_if_error()
        return np.array([detection.name for detection in self.detections], np.str_)

    def plot(self, image: Any = None) -> Pixels:
        """Return the image as RGB (H, W, 3), with the boxes and the reasons drawn as `scan --annotate` draws them.

        A file is read again, and refused if it has changed. If the result does not hold its pixels, as after
        `Detector.stream` or a pickle, give the `image` that was scanned.
        """
        self._raise_if_error()
        if self._plotter is None:
            raise UsageError("Only a result of Detector.scan or Detector.stream can draw itself.")
        return self._plotter.plot(self, image)

    def to_supervision(self) -> Any:
        """Return the detections as `supervision.Detections`, with masks if the network has them.

        That type has no place for the decision or its reasons. It needs the extra `threatscope[supervision]`.
        """
        from threatscope.core.supervision_export import to_supervision

        return to_supervision(self)

    def attach_plotter(self, plotter: Plotter) -> None:
        """Give a new result the means to draw itself. The detector calls this."""
        object.__setattr__(self, "_plotter", plotter)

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

    def _raise_if_error(self) -> None:
        if self.decision == "error":
            raise ImageError(f"{self.source} was not scanned, so it may hold a threat: {self.error}.")

    def _repr_html_(self) -> str:
        from threatscope.core.pages import render

        picture = None
        why_no_picture = None
        try:
            picture = self._plotter.picture_uri(self) if self._plotter else None
        except UsageError as error:
            why_no_picture = str(error)
        return render(__file__, result=self, reasons=REASONS, picture=picture, why_no_picture=why_no_picture)
