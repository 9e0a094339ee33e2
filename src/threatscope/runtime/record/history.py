"""Answers questions about a record: what is in service, where a rollback goes, and what was in service when.

Every function takes a whole record, oldest entry first. Versions are told apart by their bundles' hashes.
"""

from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise
from typing import Literal

from threatscope.runtime.record.entries import Entry

CHANGES = ("promote", "override", "rollback", "moved")  # The actions that change what is in service.
GATED = ("promote", "override")  # The actions that put a version into service after the gate has judged it.
JUDGED = (*GATED, "refused")  # The actions that carry a verdict of the gate.

Service = Literal["champion", "champion, ungated", "requested", "former champion", "withdrawn", "never in service"]


def changes(entries: Sequence[Entry]) -> list[Entry]:
    """Return the entries that changed what is in service, oldest first."""
    return [entry for entry in entries if entry.action in CHANGES]


def champion(entries: Sequence[Entry]) -> Entry | None:
    """Return the entry that names what is in service, or None if nothing is."""
    for entry in reversed(entries):
        if entry.action in CHANGES:
            return entry if entry.bundle_sha256 else None  # In format 1, removing the alias left no champion.
    return None


def succession(entries: Sequence[Entry]) -> list[Entry]:
    """Return the champions that no rollback has withdrawn, oldest first, as the entries that put them into service.

    Think of a stack: a promotion pushes a champion, and a rollback pops back to the one that it names.
    """
    stack: list[Entry] = []
    for entry in changes(entries):
        if entry.action == "rollback":
            stack = _stack_after_rollback(stack, entry)
        else:
            stack.append(entry)
    return stack


def _stack_after_rollback(stack: list[Entry], rollback: Entry) -> list[Entry]:
    """Cut the stack after the rollback's bundle: after its last gated promotion, if it has had one."""
    below_top = stack[:-1]
    matches = [index for index, entry in enumerate(below_top) if entry.bundle_sha256 == rollback.bundle_sha256]
    if not matches:  # A rollback of format 1 went by number, so its bundle may never have been in service.
        return [*below_top, rollback]
    gated_matches = [index for index in matches if stack[index].action in GATED]
    target = max(gated_matches or matches)
    return stack[: target + 1]


def is_ungated(entries: Sequence[Entry]) -> bool:
    """Return whether the champion came into service without meeting the gate, which only format 1 allowed."""
    return champion(entries) is not None and succession(entries)[-1].action not in GATED


def rollback_target(entries: Sequence[Entry]) -> Entry | None:
    """Return the entry of the last champion before today's that met the gate, or None if there is none."""
    stack = succession(entries)
    for entry in reversed(stack):
        if entry.action in GATED and entry.bundle_sha256 != stack[-1].bundle_sha256:
            return entry
    return None


def champions_to_compare(entries: Sequence[Entry], candidate_sha256: str | None) -> list[Entry]:
    """Return the champions that the gate compares a candidate with, newest first.

    They are the one in service, and those before it back to the last override, gated or not. An override sets a new
    standard on purpose; without that limit, every later candidate would need one too. The champion itself is
    compared with those that it replaced, so that it cannot pass on the strength of its own override.
    """
    stack = [entry for entry in succession(entries) if entry.bundle_sha256]
    while stack and stack[-1].bundle_sha256 == candidate_sha256:
        stack.pop()
    newest_by_bundle: dict[str | None, Entry] = {}
    for entry in reversed(stack):
        newest_by_bundle.setdefault(entry.bundle_sha256, entry)
        if entry.action == "override":
            break
    newest_by_bundle.pop(candidate_sha256, None)
    return list(newest_by_bundle.values())


def withdrawals(entries: Sequence[Entry], sha256: str | None) -> list[Entry]:
    """Return the entries by which someone took a bundle out of service, other than by promoting another."""
    if not sha256:
        return []
    return [
        after
        for before, after in pairwise(changes(entries))
        if before.bundle_sha256 == sha256 and after.bundle_sha256 != sha256 and after.action not in GATED
    ]


def current_withdrawal(entries: Sequence[Entry], sha256: str | None) -> Entry | None:
    """Return the entry that withdrew a bundle, or None if none did or the bundle has been in service since."""
    all_withdrawals = withdrawals(entries, sha256)
    if not all_withdrawals:
        return None
    last = all_withdrawals[-1]
    later_entries = entries[last.number :]  # Numbers start at 1.
    has_returned = any(entry.bundle_sha256 == sha256 for entry in changes(later_entries))
    return None if has_returned else last


def describe_withdrawal(version: str, entry: Entry) -> str:
    """Return a sentence that says who withdrew `version` (NAME/VERSION) in this entry, when and why."""
    reason = f'with the reason "{entry.reason}"' if entry.reason else "with no reason given"
    return f"{version} was withdrawn from service on {_time_of(entry).date()} by {entry.who}, {reason}."


def open_request(entries: Sequence[Entry]) -> Entry | None:
    """Return the last request for a version, unless that has been judged since or the champion has changed."""
    request = None
    for entry in entries:
        refuses_request = request and entry.action == "refused" and entry.bundle_sha256 == request.bundle_sha256
        if entry.action == "requested" and entry.version is not None:
            request = entry
        elif entry.action in CHANGES or refuses_request:
            request = None
    return request


def last_verdict(entries: Sequence[Entry], sha256: str | None) -> Entry | None:
    """Return the last entry in which the gate judged a bundle, or None if it never has.

    A refusal for which the bundle could not even be scored counts only if there is no other verdict.
    """
    verdicts = [entry for entry in entries if entry.action in JUDGED and entry.bundle_sha256 == sha256]
    for entry in reversed(verdicts):
        if entry.action in GATED or was_scored(entry):
            return entry
    return verdicts[-1] if verdicts else None


def service_state(entries: Sequence[Entry], sha256: str | None) -> Service:
    """Return where a bundle stands today, in the words of its `service` tag in MLflow."""
    in_service = champion(entries)
    if in_service and in_service.bundle_sha256 == sha256:
        return "champion, ungated" if is_ungated(entries) else "champion"
    request = open_request(entries)
    if request and request.bundle_sha256 == sha256:
        return "requested"
    if sha256 is None or all(entry.bundle_sha256 != sha256 for entry in changes(entries)):
        return "never in service"
    return "withdrawn" if current_withdrawal(entries, sha256) else "former champion"


def was_scored(entry: Entry) -> bool:
    """Return whether the entry is a verdict that rests on test images. In format 1, every verdict did."""
    return entry.action in JUDGED and (entry.format == 1 or entry.figures is not None)


def uses_of_test_set(entries: Sequence[Entry]) -> int:
    """Return how many verdicts have used the test set.

    Test images never leave their split, so a test set with a new hash has still been through the earlier verdicts.
    """
    return sum(was_scored(entry) for entry in entries)


def in_service_between(entries: Sequence[Entry], start: datetime, end: datetime) -> list[Entry]:
    """Return the entries whose versions were in service at some time from `start` to `end`, oldest first."""
    changes_until_end = [entry for entry in changes(entries) if _time_of(entry) <= end]
    count_until_start = sum(_time_of(entry) <= start for entry in changes_until_end)
    in_service_at_start = max(count_until_start - 1, 0)
    return changes_until_end[in_service_at_start:]


def uncertainties(entries: Sequence[Entry], start: datetime, end: datetime) -> list[str]:
    """Return sentences that say why `in_service_between` may not be the whole truth about that time."""
    sentences = []
    began_in_format_1 = bool(entries) and entries[0].format == 1
    was_upgraded_by_start = any(entry.format > 1 and _time_of(entry) <= start for entry in entries)
    if began_in_format_1 and not was_upgraded_by_start:
        sentences.append(
            "The record was in format 1 then, when an alias alone could put a version into service. "
            "Such a move has no exact date, and one that was undone left no entry."
        )
    merges_since_start = [entry for entry in entries if entry.set_aside and _time_of(entry) >= start]
    for merge in merges_since_start:
        for set_aside in merge.set_aside:
            when = datetime.fromisoformat(set_aside["when"])
            if set_aside["action"] in CHANGES and when <= end:
                sentences.append(
                    f"Another copy of the record put version {set_aside['version']} into service at "
                    f"{when:%Y-%m-%dT%H:%M:%S}. Entry {merge.number} set that aside."
                )
    return sentences


def _time_of(entry: Entry) -> datetime:
    return datetime.fromisoformat(entry.when)
