"""A video's result: the stretches in which a threat is seen, or the model cannot judge."""

from dataclasses import dataclass, field, replace
from typing import Any

from threatscope.core.decision import DECISIONS, Reason
from threatscope.core.results import Result

GAP_SECONDS = 1.0  # A threat that is lost for less than this is still the same event.


@dataclass
class Event:
    start: float
    end: float
    time: float  # Of its worst frame.
    worst: Result
    reasons: set[Reason] = field(default_factory=set)  # Of all its frames.
    best_score: float = 0.0

    def add(self, start: float, end: float, result: Result) -> None:
        self.end = end
        self.reasons.update(result.reasons)
        self.best_score = max(self.best_score, result.score or 0.0)
        if _gravity(result) > _gravity(self.worst):
            self.time, self.worst = start, result

    @property
    def summary(self) -> Result:
        """Its worst frame's result, with the reasons of all its frames and their best score."""
        return replace(self.worst, reasons=sorted(self.reasons), score=self.best_score)

    def as_json(self) -> dict[str, Any]:
        times = {name: round(getattr(self, name), 3) for name in ("start", "end", "time")}
        return times | {key: value for key, value in self.summary.as_json().items() if key != "source"}


@dataclass(frozen=True)
class VideoResult(Result):
    """Its decision and boxes are those of its worst frame. It has the reasons of all frames, and their best score."""

    events: list[Event] = field(default_factory=list)
    frames: int = 0

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"frames": self.frames, "events": [event.as_json() for event in self.events]}


class Timeline:
    """Gathers the results of a video's frames, in order."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._frames = 0
        self._best_score = 0.0

    def add(self, start: float, end: float, result: Result) -> None:
        """`start` and `end` are the frame's, in seconds."""
        self._frames += 1
        self._best_score = max(self._best_score, result.score or 0.0)
        if result.decision == "clear":
            return
        if not self.events or start - self.events[-1].end >= GAP_SECONDS:
            self.events.append(Event(start, end, start, result))
        self.events[-1].add(start, end, result)

    def result(self, source: str, error: str | None) -> VideoResult:
        """With an `error`, it has the events and reasons of the frames that could be read."""
        reasons = sorted({reason for event in self.events for reason in event.reasons})
        whole = VideoResult(source, "clear", [], reasons=reasons, events=self.events, frames=self._frames)
        if error:
            return replace(whole, decision="error", error=error)
        worst = max((event.worst for event in self.events), key=_gravity, default=whole)
        return replace(
            whole,
            decision=worst.decision,
            detections=worst.detections,
            opaque_boxes_xyxy=worst.opaque_boxes_xyxy,
            score=self._best_score,
        )


def _gravity(result: Result) -> tuple[int, float]:
    return DECISIONS.index(result.decision), result.score or 0.0
