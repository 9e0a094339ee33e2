"""What a record's entries add up to: the champion, the way back, open requests, and what was in service when.

Every function takes a whole record, oldest entry first. Versions are told apart by their bundles' hashes.
"""

from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise
from typing import Literal

from threatscope.release.entries import Entry

CHANGES = ("promote", "override", "rollback", "moved")  # The actions that change what is in service.
GATED = ("promote", "override")
JUDGED = (*GATED, "refused")

Service = Literal["champion", "champion, ungated", "requested", "former champion", "withdrawn", "never in service"]


def changes(entries: Sequence[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.action in CHANGES]


def champion(entries: Sequence[Entry]) -> Entry | None:
    """The entry that names what is in service."""
    last = next((entry for entry in reversed(entries) if entry.action in CHANGES), None)
    return last if last and last.bundle_sha256 else None


def succession(entries: Sequence[Entry]) -> list[Entry]:
    """The champions that no rollback has withdrawn, with today's last. Each is the entry that put it into service."""
    line: list[Entry] = []
    for entry in changes(entries):
        if entry.action != "rollback":
            line.append(entry)
            continue
        places = [place for place, earlier in enumerate(line[:-1]) if earlier.bundle_sha256 == entry.bundle_sha256]
        gated = [place for place in places if line[place].action in GATED]
        # A rollback of format 1 went by number, so its bundle may never have been in service.
        line = line[: (gated or places)[-1] + 1] if places else [*line[:-1], entry]
    return line


def is_ungated(entries: Sequence[Entry]) -> bool:
    """Whether the champion came into service without meeting the gate, which only format 1 allowed."""
    return champion(entries) is not None and succession(entries)[-1].action not in GATED


def way_back(entries: Sequence[Entry]) -> Entry | None:
    """Where a rollback goes: to the last champion before today's that met the gate."""
    line = succession(entries)
    earlier = [entry for entry in line if entry.action in GATED and entry.bundle_sha256 != line[-1].bundle_sha256]
    return earlier[-1] if earlier else None


def rivals(entries: Sequence[Entry], candidate_sha256: str | None) -> list[Entry]:
    """The champions that a candidate is compared with, newest first.

    They are the one in service, and those before it back to the last override. An override sets a new standard on
    purpose; without that limit, every later candidate would need one too.
    """
    line = [entry for entry in succession(entries) if entry.bundle_sha256]
    found: dict[str | None, Entry] = {}
    for entry in reversed(line):
        if entry.action in GATED or entry is line[-1]:
            found.setdefault(entry.bundle_sha256, entry)
        if entry.action == "override":
            break
    return [entry for sha256, entry in found.items() if sha256 != candidate_sha256]


def withdrawn(entries: Sequence[Entry]) -> set[str | None]:
    """The bundles that someone took out of service, and that have not come back."""
    taken_out: set[str | None] = set()
    for before, after in pairwise(changes(entries)):
        if after.action not in GATED:
            taken_out.add(before.bundle_sha256)
        taken_out.discard(after.bundle_sha256)
    return taken_out


def open_request(entries: Sequence[Entry]) -> Entry | None:
    """The last request, unless its version has been judged since or the champion has changed."""
    request = None
    for entry in entries:
        if entry.action == "requested" and entry.version is not None:
            request = entry
        elif entry.action in CHANGES or (
            request and entry.action == "refused" and entry.bundle_sha256 == request.bundle_sha256
        ):
            request = None
    return request


def last_verdict(entries: Sequence[Entry], sha256: str | None) -> Entry | None:
    """The last entry in which the gate judged this bundle."""
    judged = [entry for entry in entries if entry.action in JUDGED and entry.bundle_sha256 == sha256]
    return judged[-1] if judged else None


def service_of(entries: Sequence[Entry], sha256: str | None) -> Service:
    """Where a bundle stands today."""
    current, request = champion(entries), open_request(entries)
    if current and current.bundle_sha256 == sha256:
        return "champion, ungated" if is_ungated(entries) else "champion"
    if request and request.bundle_sha256 == sha256:
        return "requested"
    if sha256 is None or all(entry.bundle_sha256 != sha256 for entry in changes(entries)):
        return "never in service"
    return "withdrawn" if sha256 in withdrawn(entries) else "former champion"


def uses_of_test_set(entries: Sequence[Entry], test_sha256: str) -> int:
    return sum(entry.action in JUDGED and entry.test_sha256 == test_sha256 for entry in entries)


def in_force(entries: Sequence[Entry], start: datetime, end: datetime) -> list[Entry]:
    """The entries whose versions were in service at some time from `start` to `end`."""
    until_end = [entry for entry in changes(entries) if _time(entry) <= end]
    before_start = sum(_time(entry) <= start for entry in until_end)
    return until_end[max(before_start - 1, 0) :]


def doubts(entries: Sequence[Entry], start: datetime, end: datetime) -> list[str]:
    """Why `in_force` may not be the whole truth about that time, as sentences."""
    found = []
    chained_before = any(entry.format > 1 and _time(entry) <= start for entry in entries)
    if entries and entries[0].format == 1 and not chained_before:
        found.append(
            "The record was in format 1 then, when an alias alone could put a version into service. "
            "Such a move has no exact date, and one that was undone left no entry."
        )
    for entry in (entry for entry in entries if _time(entry) >= start):
        for aside in entry.set_aside:
            if aside["action"] in CHANGES and datetime.fromisoformat(aside["when"]) <= end:
                found.append(
                    f"Another copy of the record put version {aside['version']} into service at {aside['when'][:19]}. "
                    f"Entry {entry.number} set that aside."
                )
    return found


def _time(entry: Entry) -> datetime:
    return datetime.fromisoformat(entry.when)
