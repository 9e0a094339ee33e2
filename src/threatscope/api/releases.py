"""The results of promoting a model and of reading its record."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from threatscope.api.verdicts import describe_checks
from threatscope.core.display import Block, Displayable, Table
from threatscope.core.errors import UsageError
from threatscope.release.audit_log.record import Record
from threatscope.release.audit_log.status import notices
from threatscope.release.gate.result import Check, Verdict
from threatscope.runtime.record import history
from threatscope.runtime.record.entries import Entry

if TYPE_CHECKING:
    from threatscope.pipeline.promotion.promote import Promotion

HOW_TO_SHARE = "To share it, commit releases/ and run `dvc push`."
HASH_DIGITS_SHOWN = 8


@dataclass(frozen=True, repr=False)
class PromotionResult(Displayable):
    """The gate's verdict on one version, and what became of that version."""

    _promotion: "Promotion"

    @property
    def model(self) -> str:
        """The model's name."""
        return self._promotion.candidate.name

    @property
    def version(self) -> int:
        """The number of the version that was judged."""
        return self._promotion.candidate.number

    @property
    def verdict(self) -> Verdict | None:
        """`pass`, `fail` or `inconclusive`. It is None if the version is the champion already, and was not judged."""
        judgement = self._promotion.judgement
        return judgement.verdict if judgement else None

    @property
    def promoted(self) -> bool:
        """Whether this call made the version the champion."""
        return self._promotion.is_promoted

    @property
    def checks(self) -> list[Check]:
        """Each check's `name`, `result` and `reason`. Those that block a pass come first."""
        judgement = self._promotion.judgement
        return judgement.checks if judgement else []

    @property
    def report(self) -> Path | None:
        """The HTML report with this verdict in it, if one was written."""
        return self._promotion.report

    def as_json(self) -> dict[str, Any]:
        judgement = self._promotion.judgement
        champion = history.champion(self._promotion.entries)
        return {
            "checks": [],
            **(judgement.model_dump(mode="json") if judgement else {}),
            "model": self.model,
            "version": self.version,
            "verdict": self.verdict,
            "promoted": self.promoted,
            "champion": champion.version if champion else None,
            "report": str(self.report) if self.report else None,
        }

    def blocks(self) -> list[Block]:
        candidate = self._promotion.candidate
        judgement = self._promotion.judgement
        if judgement is None:
            return [f"{candidate} is the champion already."]
        caveat = ", on synthetic images" if judgement.test_set["synthetic"] else ""
        blocks = [f"Verdict: {self.verdict}{caveat}. {candidate} {self._outcome()}.", "", *describe_checks(judgement)]
        if self.report:
            blocks.append(f"The report is {self.report}")
        if entry := self._promotion.entry:
            blocks += _describe_git_state(entry)
            blocks.append(f"This is entry {entry.number} of the record. {HOW_TO_SHARE}")
        return blocks

    def _outcome(self) -> str:
        if self.promoted:
            return "is now the champion" if self.verdict == "pass" else "is now the champion, by override"
        state = history.service_state(self._promotion.entries, self._promotion.candidate.sha256)
        if state == "champion":
            return "is the champion already, and a dry run does not change that"
        if state == "champion, ungated":
            return "was not promoted, and stays in service, ungated, until it is replaced or rolled back"
        return "was not promoted"


def _describe_git_state(entry: Entry) -> list[str]:
    notes = []
    if entry.project and entry.project["dirty"]:
        notes.append("The project has uncommitted changes, and the entry says so.")
    if entry.commit_matches is False:
        notes.append(f"It was trained at commit {_short(entry.commit)}, which does not hold its settings and data.")
    return notes


@dataclass(frozen=True, repr=False)
class History(Displayable):
    """A model's record: who promoted what, when and why."""

    model: str
    entries: list[Entry]  # Oldest first. docs/release.md explains their fields.
    champion: int | None  # The version in service.
    bundle_sha256: str | None  # The hash of that version's bundle.
    ungated: bool  # Whether that version came into service without meeting the gate.
    uncertainties: list[str]  # Why the record may not tell the whole truth about the time that was asked for.
    notices: list[str]  # What someone should act on.
    at: str | None  # The time that was asked for. None means today.

    @classmethod
    def read(cls, record: Record, at: str | date | None, reason: str | None) -> Self:
        """Read `record`, or the part of it that was in service `at` some time, whose reasons contain `reason`."""
        at = at.isoformat() if isinstance(at, date) else at
        span = _time_span(at) if at else None
        all_entries = record.refresh()
        record.versions.refuse_unknown(all_entries)
        entries = history.in_service_between(all_entries, *span) if span else all_entries
        champion = history.champion(entries)
        words = (reason or "").casefold()
        return cls(
            model=record.name,
            entries=[entry for entry in entries if words in (entry.reason or "").casefold()],
            champion=champion.version if champion else None,
            bundle_sha256=champion.bundle_sha256 if champion else None,
            ungated=champion is not None and history.is_ungated(all_entries[: champion.number]),
            uncertainties=history.uncertainties(all_entries, *span) if span else [],
            notices=notices(record),
            at=at,
        )

    def as_json(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "champion": self.champion,
            "bundle_sha256": self.bundle_sha256,
            "ungated": self.ungated,
            "certain": not self.uncertainties,
            "entries": [entry.model_dump() for entry in self.entries],
        }

    def blocks(self) -> list[Block]:
        in_service = f"{self.model}/{self.champion}" if self.bundle_sha256 else "nothing"
        if self.ungated:
            in_service += ", ungated"
        when = f"at the end of {self.at}" if self.at else "now"
        headings = ["When (UTC)", "Action", "Version", "Verdict", "Who", "Bundle", "Data", "Commit", "Flags", "Reason"]
        return [
            f"In service {when}: {in_service}",
            *(f"This is uncertain. {sentence}" for sentence in self.uncertainties),
            "",
            Table(headings, map(_history_row, self.entries)),
            *self.notices,
        ]


def _history_row(entry: Entry) -> list[object]:
    """Return an entry as a row of the table that `history` prints."""
    flags = []
    if entry.project and entry.project["dirty"]:
        flags.append("dirty")
    if entry.commit_matches is False:
        flags.append("not-in-commit")
    if entry.action == "moved" and entry.version is not None:
        flags.append("ungated")
    return [
        f"{datetime.fromisoformat(entry.when):%Y-%m-%d %H:%M:%S}",
        entry.action,
        entry.version,
        entry.verdict,
        entry.who,
        _short(entry.bundle_sha256),
        _short(entry.data_sha256),
        _short(entry.commit),
        ",".join(flags) or None,
        entry.reason,
    ]


def _short(digest: str | None) -> str | None:
    return digest[:HASH_DIGITS_SHOWN] if digest else None


def _time_span(text: str) -> tuple[datetime, datetime]:
    """Return the first and last instants that an ISO date or time covers: a whole day, or a whole second."""
    try:
        start = datetime.fromisoformat(text)
    except ValueError:
        raise UsageError(f"{text!r} is not a date such as 2027-03-01 or 2027-03-01T14:30.") from None
    start = start.replace(tzinfo=start.tzinfo or UTC)
    if len(text) <= len("2027-03-01"):
        return start, datetime.combine(start, time.max, start.tzinfo)
    return start, start.replace(microsecond=start.microsecond or 999_999)
