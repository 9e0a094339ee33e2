"""Promotion and rollback: the only two ways into service. Each ends in one entry of the record."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from threatscope.config.params import ModelSettings
from threatscope.core.errors import ThreatscopeError, UsageError
from threatscope.pipeline.promotion.publishing import publish, write_report
from threatscope.pipeline.promotion.smoke_test import load_and_smoke_test
from threatscope.release.audit_log import history
from threatscope.release.audit_log.entries import Action, Entry
from threatscope.release.audit_log.record import Record
from threatscope.release.gate.result import GateResult
from threatscope.release.lineage.git_state import commit_matches, current_user, project_state
from threatscope.release.promotion import requested_version
from threatscope.release.registry.names import CHALLENGER, Reference, Version
from threatscope.release.version_files import PROVENANCE, file_hashes

if TYPE_CHECKING:
    from threatscope.pipeline.promotion.assessment import Assessment

logger = logging.getLogger(__name__)

MOST_BLOCKERS = 8  # In an entry's summary. Its judgement has every check.
_FIGURES = ("map50", "map50_95", "pd", "pfa", "images", "synthetic", "intervals", "decisions", "classes", "notes")


@dataclass(frozen=True)
class Promotion:
    candidate: Version
    entries: list[Entry]  # The record afterwards.
    judgement: GateResult | None = None  # None if the candidate is the champion already, unless in a dry run.
    entry: Entry | None = None  # None for a dry run too.
    report: Path | None = None

    @property
    def is_promoted(self) -> bool:
        return self.entry is not None and self.entry.action in history.GATED


def promote(
    record: Record,
    reference: Reference,
    settings: ModelSettings,
    reason: str | None,
    override: bool = False,
    dry_run: bool = False,
) -> Promotion:
    """Judge a version, and enter the verdict. A bare name means the open request, or else the challenger."""
    # Imported here, because a rollback should not wait for the scoring libraries.
    from threatscope.pipeline.promotion.assessment import Assessment

    entries = record.refresh() if dry_run else record.sync()
    if not dry_run:
        record.refuse_away_from_its_store(entries)
    candidate = _candidate(record, reference, entries, override)
    if not dry_run:
        if history.service_state(entries, candidate.sha256) == "champion":
            return Promotion(candidate, entries)
        _refuse_unnamed_return(reference, candidate, entries)
    assessment = Assessment(record.versions, candidate, entries, settings)
    entry = None if dry_run else _enter_verdict(record, assessment, entries, reason, override)
    report = None
    with _only_warning(record, "The report could not be written."):
        report = _write_reports(record, assessment, entry)
    return Promotion(candidate, record.entries(with_store=False), assessment.judgement, entry, report)


def rollback(record: Record, reason: str | None) -> Entry:
    """Back to the last champion before this one that met the gate. Each rollback goes one further back."""
    entries = record.sync()
    record.versions.refuse_unknown(entries)
    if (earlier := history.rollback_target(entries)) is None:
        raise ThreatscopeError(
            f"{record.name} has no earlier champion that met the gate. `threatscope history {record.name}` shows "
            f"its record, and `threatscope promote {record.name}/VERSION --override` puts any version into service."
        )
    version = Version.from_entry(earlier)
    try:
        load_and_smoke_test(record.versions, version)
    except ThreatscopeError as error:
        raise ThreatscopeError(f"Nothing was rolled back, because {version} cannot be loaded.\n{error}") from None
    return _append(record, entries, "rollback", version, reason)


def _candidate(record: Record, reference: Reference, entries: list[Entry], override: bool) -> Version:
    if not reference.is_bare:
        return record.versions.resolve(reference, entries)
    if (requested := requested_version(record, entries)) is None:
        return record.versions.resolve(Reference(record.name, CHALLENGER), entries)
    if override and requested.number != record.versions.aliases().get(CHALLENGER):
        raise UsageError(
            f"Someone has asked for {requested} in MLflow, and it is not the challenger. "
            f"Say which to override the gate for: {requested} or {record.name}@challenger."
        )
    logger.info(f"Judging {requested}, which someone asked for by moving the alias in MLflow.")
    return requested


def _refuse_unnamed_return(reference: Reference, candidate: Version, entries: list[Entry]) -> None:
    """A withdrawn version is often still the challenger, and would pass the gate as it did before."""
    is_named_by_hash = (
        reference.alias and len(reference.alias) >= 8 and str(candidate.sha256).startswith(reference.alias)
    )
    if reference.number is None and not is_named_by_hash and (entry := history.withdrawal(entries, candidate.sha256)):
        raise ThreatscopeError(
            f"{history.describe_withdrawal(str(candidate), entry)}\n"
            f"To put it back all the same, name it: `threatscope promote {candidate} --reason ...`."
        )


def _enter_verdict(
    record: Record, assessment: "Assessment", entries: list[Entry], reason: str | None, override: bool
) -> Entry:
    judgement = assessment.judgement
    action: Action = "refused"
    if judgement.verdict == "pass":
        action = "promote"
    elif override and assessment.is_loadable:
        action = "override"
    blockers = [f"{check.name}: {check.reason}" for check in judgement.checks if check.blocks]
    return _append(
        record,
        entries,
        action,
        assessment.candidate,
        reason,
        is_loadable=assessment.is_loadable,
        verdict=judgement.verdict,
        blocked_by=blockers[:MOST_BLOCKERS],
        judgement=judgement.model_dump(mode="json"),
        figures={key: assessment.scored.figures[key] for key in _FIGURES} if assessment.scored else None,
        test_sha256=assessment.test_sha256 if assessment.scored else None,
    )


def _append(
    record: Record,
    basis: list[Entry],
    action: Action,
    version: Version,
    reason: str | None,
    is_loadable: bool = True,
    **fields: Any,
) -> Entry:
    project, commit = record.project, version.tags.get("commit")
    if action in history.CHANGES:
        record.versions.save_local_copy(
            version
        )  # Before the entry, so that the record never names a bundle that is not kept.
    if is_loadable:
        files = record.versions.files(version)
        fields["provenance"] = file_hashes(files / PROVENANCE)
        fields["commit_matches"] = commit_matches(project, commit, version.name, files / PROVENANCE)
    entry = Entry(
        model=version.name,
        action=action,
        version=version.number,
        bundle_sha256=version.sha256,
        who=current_user(project),
        reason=reason,
        data_sha256=version.tags.get("data_sha256"),
        commit=commit,
        project=project_state(project),
        tags=dict(version.tags),
        **fields,
    )
    entry = record.append(entry, basis)
    with _only_warning(record, "The entry is made, but releases/ is not up to date. Run `threatscope sync`."):
        publish(record)
    return entry


def _write_reports(record: Record, assessment: "Assessment", entry: Entry | None) -> Path | None:
    """Each verdict has a file of its own, in `releases/` and among the artifacts of the version's run."""
    candidate, catalogue = assessment.candidate, record.versions
    if (page := assessment.report(with_pixels=True)) is None:
        return None
    occasion = f"entry-{entry.number}" if entry else "dry-run"
    name = f"{candidate.name}-{candidate.number}-{str(candidate.sha256)[:8]}-{occasion}.html"
    path = write_report(record, name, page)
    runs = [version.run_id for version in catalogue.in_store() if version.sha256 == candidate.sha256]
    if entry and runs and runs[0]:
        with catalogue.store.translate_errors():
            shown = page if catalogue.settings.pixels else assessment.report(with_pixels=False)
            catalogue.store.client.log_text(runs[0], shown, f"verdicts/{name}")
    return path


@contextmanager
def _only_warning(record: Record, message: str) -> Iterator[None]:
    """For what follows an entry. The entry is in force, so the command must not look as if it had failed."""
    try:
        yield
    except (ThreatscopeError, OSError) as error:
        record.warn(f"{message} {error}")
