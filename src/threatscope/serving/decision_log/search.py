"""Finds entries in the decision log: those about a bag, an image, a day or a kind of decision."""

import heapq
import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Any

import orjson

from threatscope.core.errors import UsageError, refuse_newer
from threatscope.serving.decision_log.files import files_by_day
from threatscope.serving.decision_log.writer import FORMAT

logger = logging.getLogger(__name__)

Entry = dict[str, Any]


@dataclass(frozen=True)
class Query:
    """What to look for. An entry must meet every part that is given."""

    text: str = ""  # A part of a unit's, a file's or a source's name, in any letter case. Or a whole id.
    sha256: str | None = None  # Of one of its images.
    decisions: Collection[str] = ()
    start: datetime | None = None
    end: datetime | None = None  # The first moment that is left out.

    def includes_day(self, day: date) -> bool:
        """Return whether any of this day in UTC lies between `start` and `end`."""
        midnight = datetime.combine(day, datetime.min.time(), UTC)
        is_before = self.start is not None and midnight + timedelta(days=1) <= self.start
        is_after = self.end is not None and midnight >= self.end
        return not (is_before or is_after)

    def matches(self, entry: Entry) -> bool:
        """Return whether the entry is one of those looked for."""
        if self.decisions and entry["decision"] not in self.decisions:
            return False
        parts = [entry, *entry.get("images", [])]
        if self.sha256 and all(part.get("sha256") != self.sha256 for part in parts):
            return False
        if self.text and self.text != entry["id"] and not self._is_named(parts):
            return False
        when = datetime.fromisoformat(entry["time"])
        return (self.start is None or when >= self.start) and (self.end is None or when < self.end)

    def _is_named(self, parts: list[Entry]) -> bool:
        text = self.text.casefold()
        return any(text in part.get(key, "").casefold() for part in parts for key in ("unit", "source", "sender"))


def parse_period(text: str) -> tuple[datetime, datetime]:
    """Return the start and the end of a day, such as 2027-03-01, or twice a moment. Both are in UTC by default."""
    try:
        start = datetime.fromisoformat(text)
    except ValueError:
        raise UsageError(f"{text!r} is no date. Write it as 2027-03-01, or as 2027-03-01T14:30+01:00.") from None
    start = start if start.tzinfo else start.replace(tzinfo=UTC)
    is_whole_day = len(text) <= len("2027-03-01")
    return start, start + timedelta(days=is_whole_day)


def find_entries(folder: Path, query: Query) -> Iterator[Entry]:
    """Yield the entries that `query` asks for, oldest first. A line that cannot be read is named in a warning."""
    days = files_by_day(folder)
    if not days:
        raise UsageError(f"{folder} holds no decision log. Give the log's folder with --log.")
    for day, paths in days.items():
        if query.includes_day(day):
            yield from heapq.merge(*(_find_in_file(path, query) for path in paths), key=lambda entry: entry["time"])


def _find_in_file(path: Path, query: Query) -> Iterator[Entry]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.isspace():
                continue
            try:
                entry = orjson.loads(line)
                refuse_newer(path, entry["format"], FORMAT)
                if query.matches(entry):
                    yield entry
            except (ValueError, KeyError, TypeError, AttributeError):
                if line.endswith(b"\n"):
                    logger.warning(f"{path}, line {number}, is damaged. An entry may be lost.")
                else:
                    logger.info(f"{path} ends in a line that was cut short. Its answer was never given.")
