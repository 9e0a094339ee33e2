"""Finds entries in the decision log: those about a bag, an image, a day or a kind of decision."""

import heapq
import logging
import posixpath
import re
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

READ_BYTES = 64 << 10

Entry = dict[str, Any]


@dataclass(frozen=True)
class Query:
    """What to look for. An entry must meet every part that is given."""

    text: str = ""  # A unit's, a file's or a sender's name, in any letter case, or an entry's id.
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
        """Return whether an entry, which comes with its images, has the name. Bag 7 is neither bag 17 nor bag 70."""
        text = self.text.casefold()
        names = {part.get(key, "").casefold() for part in parts for key in ("unit", "bag", "source", "sender")}
        file_names = [posixpath.basename(part.get("source", "")).casefold() for part in parts]
        if text in names or text in file_names:
            return True
        # An image that was decided alone has its bag's name, if anywhere, as a word of its file's name.
        return "unit" not in parts[0] and bool(re.search(rf"(?<![^\W_]){re.escape(text)}(?![^\W_])", file_names[0]))


def parse_period(text: str) -> tuple[datetime, datetime]:
    """Return the start and the end of a day, such as 2027-03-01, or twice a moment. Both are in UTC by default."""
    is_whole_day = len(text) <= len("2027-03-01")
    try:
        start = datetime.fromisoformat(text)
        start = start if start.tzinfo else start.replace(tzinfo=UTC)
        return start, start + timedelta(days=is_whole_day)
    except (ValueError, OverflowError):
        raise UsageError(f"{text!r} is no date. Write it as 2027-03-01, or as 2027-03-01T14:30+01:00.") from None


def find_entries(folder: Path, query: Query) -> Iterator[Entry]:
    """Yield the entries that `query` asks for, oldest first. A line that cannot be read is named in a warning."""
    days = files_by_day(folder)
    if not days:
        raise UsageError(f"{folder} holds no decision log. Give the log's folder with --log.")
    for day, paths in days.items():
        if query.includes_day(day):
            yield from heapq.merge(*(_find_in_file(path, query) for path in paths), key=lambda entry: entry["time"])


def _find_in_file(path: Path, query: Query) -> Iterator[Entry]:
    for number, line in enumerate(_read_lines(path), 1):
        if line.isspace():
            continue
        if not line.endswith(b"\n"):
            logger.info(f"{path} ends in a line that was cut short. Its answer was not given.")
            return
        try:
            entry = orjson.loads(line)
            refuse_newer(path, entry["format"], FORMAT)
            if query.matches(entry):
                yield entry
            elif "withheld" in entry:  # What is looked for may be among those.
                logger.warning(f"The log has a gap: {entry['error']}.")
        except (ValueError, KeyError, TypeError, AttributeError):
            logger.warning(f"{path}, line {number}, is damaged. An entry may be lost.")


def _read_lines(path: Path) -> Iterator[bytes]:
    """Yield a file's lines. It is not kept open in between, because a day may have thousands of files."""
    offset = 0
    while True:
        with path.open("rb") as file:
            file.seek(offset)
            lines = file.readlines(READ_BYTES)
            offset = file.tell()
        if not lines:
            return
        yield from lines
