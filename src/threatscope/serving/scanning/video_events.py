"""Turns the results of a video's frames into events: the stretches in which a threat is seen or a frame is referred."""

from dataclasses import dataclass, field, replace
from typing import Any

from threatscope.core.decision import DECISIONS, Reason
from threatscope.core.results import Result

GAP_SECONDS = 1.0  # A threat that is lost for less than this is still the same event.


@dataclass
class Event:
    """A stretch of frames that are not `clear`. Its worst frame has the highest decision, then the highest score."""

    start: float  # In seconds, like the next two.
    end: float
    time: float  # The start of its worst frame.
    worst: Result
    reasons: set[Reason] = field(default_factory=set)  # Of all its frames.
    best_score: float = 0.0

    def add(self, start: float, end: float, result: Result) -> None:
        """Extend the event by a frame that is shown from `start` to `end`, in seconds."""
        self.end = end
        self.reasons.update(result.reasons)
        self.best_score = max(self.best_score, result.score or 0.0)
        if _severity(result) > _severity(self.worst):
            self.time = start
            self.worst = result

    @property
    def summary(self) -> Result:
        """The worst frame's result, with the reasons of all the event's frames and their best score."""
        return replace(self.worst, reasons=sorted(self.reasons), score=self.best_score)

    def as_json(self) -> dict[str, Any]:
        """Return the event as `scan --json` prints it."""
        times = {name: round(getattr(self, name), 3) for name in ("start", "end", "time")}
        return times | {key: value for key, value in self.summary.as_json().items() if key != "source"}


@dataclass(frozen=True)
class VideoResult(Result):
    """A video's result: the decision and boxes of its worst frame, and the reasons and best score of all frames."""

    events: list[Event] = field(default_factory=list)
    frames: int = 0

    def as_json(self) -> dict[str, Any]:
        """Return the result as `scan --json` prints it."""
        return super().as_json() | {"frames": self.frames, "events": [event.as_json() for event in self.events]}


class Timeline:
    """Gathers the results of a video's frames, in order, into events."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._frames = 0
        self._best_score = 0.0

    def add(self, start: float, end: float, result: Result) -> None:
        """Add the next frame, which is shown from `start` to `end`, in seconds."""
        self._frames += 1
        self._best_score = max(self._best_score, result.score or 0.0)
        if result.decision == "clear":
            return
        if not self.events or start - self.events[-1].end >= GAP_SECONDS:
            self.events.append(Event(start, end, start, result))
        self.events[-1].add(start, end, result)

    def result(self, source: str, error: str | None) -> VideoResult:
        """Return the whole video's result. With an `error`, it still has the events of the frames that were read."""
        reasons = sorted({reason for event in self.events for reason in event.reasons})
        whole = VideoResult(source, "clear", [], reasons=reasons, events=self.events, frames=self._frames)
        if error:
            return replace(whole, decision="error", error=error)
        worst = max((event.worst for event in self.events), key=_severity, default=whole)
        return replace(
            whole,
            decision=worst.decision,
            detections=worst.detections,
            opaque_boxes_xyxy=worst.opaque_boxes_xyxy,
            score=self._best_score,
        )


def _severity(result: Result) -> tuple[int, float]:
    return DECISIONS.index(result.decision), result.score or 0.0
