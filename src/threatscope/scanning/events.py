"""A video's result: the stretches in which a threat is seen."""

from dataclasses import dataclass, field
from typing import Any

from threatscope.core.results import Result

GAP_SECONDS = 1.0  # A threat that is lost for less than this is still the same event.


@dataclass
class Event:
    start: float
    end: float
    time: float  # Of its worst frame.
    worst: Result

    def as_json(self) -> dict[str, Any]:
        times = {name: round(getattr(self, name), 3) for name in ("start", "end", "time")}
        return times | {key: value for key, value in self.worst.as_json().items() if key != "source"}


@dataclass(frozen=True)
class VideoResult(Result):
    """Its decision and detections are those of its worst frame."""

    events: list[Event] = field(default_factory=list)
    frames: int = 0

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"frames": self.frames, "events": [event.as_json() for event in self.events]}


def gravity(result: Result) -> tuple[bool, float]:
    return result.decision == "alarm", result.statistics["score"]


def extend(events: list[Event], start: float, end: float, result: Result) -> None:
    """Enter a frame that is not clear."""
    if not events or start - events[-1].end >= GAP_SECONDS:
        events.append(Event(start, end, start, result))
    event = events[-1]
    event.end = end
    if gravity(result) > gravity(event.worst):
        event.time, event.worst = start, result
