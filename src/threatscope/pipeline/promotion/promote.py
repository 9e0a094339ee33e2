"""Carries out a promotion or a rollback in a project. `release.promotion` has the rules on what is entered."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from threatscope.config.params import ModelSettings
from threatscope.core.errors import ThreatscopeError
from threatscope.pipeline.promotion.publishing import publish
from threatscope.pipeline.promotion.smoke_test import load_and_smoke_test
from threatscope.release import promotion as rules
from threatscope.release.audit_log.record import Record
from threatscope.release.gate.result import GateResult
from threatscope.release.registry.names import Reference, Version
from threatscope.runtime.record import history
from threatscope.runtime.record.entries import Entry


@dataclass(frozen=True)
class Promotion:
    """What came of putting a candidate before the gate."""

    candidate: Version
    entries: list[Entry]  # The record afterwards.
    judgement: GateResult | None = None  # None if the candidate is the champion already, unless in a dry run.
    entry: Entry | None = None  # None for a dry run too.
    report: Path | None = None  # The HTML report with the verdict, if the candidate could be scored.

    @property
    def is_promoted(self) -> bool:
        """Whether this call put the candidate into service, by a pass or by an override."""
        return self.entry is not None and self.entry.action in history.GATED


def promote(
    record: Record,
    reference: Reference,
    settings: ModelSettings,
    reason: str | None,
    override: bool = False,
    dry_run: bool = False,
) -> Promotion:
    """Score a version and the champions on today's test set, run the gate, and enter its verdict in the record.

    A model's name alone means the open request, or else the challenger. A dry run judges even the champion, and
    enters nothing.
    """
    # Imported here, because a rollback should not wait for the scoring libraries.
    from threatscope.pipeline.promotion.assessment import Assessment
    from threatscope.pipeline.promotion.verdict_report import save_verdict_report

    if dry_run:
        entries = record.refresh()
        candidate = rules.choose_candidate(record, reference, entries, override)
    else:
        entries = record.sync()
        record.require_its_shared_store(entries)
        candidate = rules.choose_candidate(record, reference, entries, override)
        if history.service_state(entries, candidate.sha256) == "champion":
            return Promotion(candidate, entries)
        rules.require_name_if_withdrawn(reference, candidate, entries)

    assessment = Assessment(record.versions, candidate, entries, settings)
    entry = None
    if not dry_run:
        entry = rules.enter_verdict(record, entries, assessment.judged_candidate(), reason, override)
        _publish_or_warn(record)
    report = None
    with _errors_as_warnings(record, "The report could not be written."):
        report = save_verdict_report(record, assessment, entry)
    return Promotion(candidate, record.entries(with_store=False), assessment.gate_result, entry, report)


def rollback(record: Record, reason: str | None) -> Entry:
    """Put the last champion before today's that met the gate back into service, if it runs, and return the entry."""
    entries = record.sync()
    version = rules.choose_rollback_version(record, entries)
    try:
        load_and_smoke_test(record.versions, version)
    except ThreatscopeError as error:
        raise ThreatscopeError(f"Nothing was rolled back, because {version} cannot be loaded.\n{error}") from None
    entry = rules.enter_rollback(record, entries, version, reason)
    _publish_or_warn(record)
    return entry


def _publish_or_warn(record: Record) -> None:
    with _errors_as_warnings(record, "The entry is made, but releases/ is not up to date. Run `threatscope sync`."):
        publish(record)


@contextmanager
def _errors_as_warnings(record: Record, message: str) -> Iterator[None]:
    """Use this for what follows an entry. The entry is in force, so the command must not look as if it had failed."""
    try:
        yield
    except (ThreatscopeError, OSError) as error:
        record.warn_once(f"{message} {error}")
