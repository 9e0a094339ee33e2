"""What a record's entries add up to: the champion, the way back, open requests, and what was in service when.

Every function takes a whole record, oldest entry first. Versions are told apart by their bundles' hashes.
"""

from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise
from typing import Literal

from threatscope.release.audit_log.entries import Entry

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


def rollback_target(entries: Sequence[Entry]) -> Entry | None:
    """Where a rollback goes: to the last champion before today's that met the gate."""
    line = succession(entries)
    earlier = [entry for entry in line if entry.action in GATED and entry.bundle_sha256 != line[-1].bundle_sha256]
    return earlier[-1] if earlier else None


def champions_to_compare(entries: Sequence[Entry], candidate_sha256: str | None) -> list[Entry]:
    """The champions that a candidate is compared with, newest first.

    They are the one in service, and those before it back to the last override, gated or not. An override sets a new
    standard on purpose; without that limit, every later candidate would need one too. The champion itself is
    compared with those that it replaced, so that it cannot pass on the strength of its own override.
    """
    line = [entry for entry in succession(entries) if entry.bundle_sha256]
    while line and line[-1].bundle_sha256 == candidate_sha256:
        line.pop()
    found: dict[str | None, Entry] = {}
    for entry in reversed(line):
        found.setdefault(entry.bundle_sha256, entry)
        if entry.action == "override":
            break
    return [entry for sha256, entry in found.items() if sha256 != candidate_sha256]


def withdrawals(entries: Sequence[Entry], sha256: str | None) -> list[Entry]:
    """The entries by which someone took this bundle out of service, other than by promoting another."""
    return [
        after
        for before, after in pairwise(changes(entries))
        if sha256 and before.bundle_sha256 == sha256 != after.bundle_sha256 and after.action not in GATED
    ]


def withdrawal(entries: Sequence[Entry], sha256: str | None) -> Entry | None:
    """The entry that withdrew this bundle, unless it has been in service since."""
    if not (found := withdrawals(entries, sha256)):
        return None
    has_returned = any(entry.bundle_sha256 == sha256 for entry in changes(entries[found[-1].number :]))
    return None if has_returned else found[-1]


def describe_withdrawal(version: str, entry: Entry) -> str:
    reason = f'with the reason "{entry.reason}"' if entry.reason else "with no reason given"
    return f"{version} was withdrawn from service on {entry.when[:10]} by {entry.who}, {reason}."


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
    """The last entry in which the gate judged this bundle. One that could not score it displaces no other."""
    judged = [entry for entry in entries if entry.action in JUDGED and entry.bundle_sha256 == sha256]
    judged = [entry for entry in judged if entry.action in GATED or was_scored(entry)] or judged
    return judged[-1] if judged else None


def service_state(entries: Sequence[Entry], sha256: str | None) -> Service:
    """Where a bundle stands today."""
    current, request = champion(entries), open_request(entries)
    if current and current.bundle_sha256 == sha256:
        return "champion, ungated" if is_ungated(entries) else "champion"
    if request and request.bundle_sha256 == sha256:
        return "requested"
    if sha256 is None or all(entry.bundle_sha256 != sha256 for entry in changes(entries)):
        return "never in service"
    return "withdrawn" if withdrawal(entries, sha256) else "former champion"


def was_scored(entry: Entry) -> bool:
    """Whether the entry is a verdict that rests on test images. In format 1, every verdict did."""
    return entry.action in JUDGED and (entry.format == 1 or entry.figures is not None)


def uses_of_test_set(entries: Sequence[Entry]) -> int:
    """Test images never leave their split, so a test set with a new hash has still been through these verdicts."""
    return sum(map(was_scored, entries))


def in_service_between(entries: Sequence[Entry], start: datetime, end: datetime) -> list[Entry]:
    """The entries whose versions were in service at some time from `start` to `end`."""
    until_end = [entry for entry in changes(entries) if _time(entry) <= end]
    before_start = sum(_time(entry) <= start for entry in until_end)
    return until_end[max(before_start - 1, 0) :]


def uncertainties(entries: Sequence[Entry], start: datetime, end: datetime) -> list[str]:
    """Why `in_service_between` may not be the whole truth about that time, as sentences."""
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
