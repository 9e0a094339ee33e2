"""The rules of promotion and rollback: what may be entered in a model's record, and when.

These are the only two ways into service, and each ends in one entry. Nothing here runs a model: the caller does, and
hands in the result.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from threatscope.core.errors import ThreatscopeError, UsageError
from threatscope.release.audit_log.record import Record
from threatscope.release.gate.result import GateResult
from threatscope.release.lineage.git_state import commit_matches, current_user, project_state
from threatscope.release.registry.names import CHALLENGER, Reference, Version
from threatscope.release.version_files import PROVENANCE, file_hashes
from threatscope.runtime.record import history
from threatscope.runtime.record.entries import Action, Entry

logger = logging.getLogger(__name__)

MAX_BLOCKERS = 8  # In an entry's summary. Its judgement has every check.
# The keys of metrics.json that an entry keeps.
_FIGURES = ("map50", "map50_95", "pd", "pfa", "images", "synthetic", "intervals", "decisions", "classes", "notes")


@dataclass(frozen=True)
class JudgedCandidate:
    """A candidate with the gate's result, and the evidence that its entry keeps."""

    version: Version
    gate_result: GateResult
    is_loadable: bool  # Whether its files are whole, and its network runs.
    # These two are None if it could not be scored.
    figures: Mapping[str, Any] | None = None  # On the test set, as in metrics.json.
    test_sha256: str | None = None


def choose_candidate(record: Record, reference: Reference, entries: list[Entry], override: bool) -> Version:
    """Return the version to judge. A model's name alone means the open request, or else the challenger.

    An override must say which it means if those two differ, because anyone with an MLflow account can make a request.
    """
    if not reference.is_bare:
        return record.versions.resolve(reference, entries)
    requested = requested_version(record, entries)
    if requested is None:
        return record.versions.resolve(Reference(record.name, CHALLENGER), entries)
    if override and requested.number != record.versions.aliases().get(CHALLENGER):
        raise UsageError(
            f"Someone has asked for {requested} in MLflow, and it is not the challenger. "
            f"Say which to override the gate for: {requested} or {record.name}@challenger."
        )
    logger.info(f"Judging {requested}, which someone asked for by moving the alias in MLflow.")
    return requested


def requested_version(record: Record, entries: list[Entry]) -> Version | None:
    """Return the version that the open request asks for, or None if there is none or it has been deleted since."""
    request = history.open_request(entries)
    if request is None:
        return None
    for version in record.versions.in_store():
        if version.sha256 != request.bundle_sha256:
            continue
        # Versions that threatscope did not register have no hash, so only their numbers tell them apart.
        if version.sha256 or version.number == request.version:
            return version
    return None


def require_name_if_withdrawn(reference: Reference, candidate: Version, entries: list[Entry]) -> None:
    """Raise ThreatscopeError if the candidate has been withdrawn, and is not named by its number or its hash.

    A withdrawn version is often still the challenger, and would pass the gate as it did before.
    """
    if reference.number is not None or reference.is_hash_of(candidate):
        return
    if withdrawal := history.current_withdrawal(entries, candidate.sha256):
        raise ThreatscopeError(
            f"{history.describe_withdrawal(str(candidate), withdrawal)}\n"
            f"To put it back all the same, name it: `threatscope promote {candidate} --reason ...`."
        )


def enter_verdict(
    record: Record, basis: list[Entry], candidate: JudgedCandidate, reason: str | None, override: bool
) -> Entry:
    """Enter the gate's verdict, whatever it is, and return the entry. `basis` is the record that it was reached on.

    A pass promotes. Any other verdict refuses, unless it is overridden; and a candidate that cannot be loaded is
    refused even then.
    """
    result = candidate.gate_result
    action: Action
    if result.verdict == "pass":
        action = "promote"
    elif override and candidate.is_loadable:
        action = "override"
    else:
        action = "refused"
    blockers = [f"{check.name}: {check.reason}" for check in result.checks if check.blocks]
    gate_fields: dict[str, Any] = {
        "verdict": result.verdict,
        "blocked_by": blockers[:MAX_BLOCKERS],
        "judgement": result.model_dump(mode="json"),
        "test_sha256": candidate.test_sha256,
    }
    if candidate.figures is not None:
        gate_fields["figures"] = {key: candidate.figures[key] for key in _FIGURES}
    if action in history.CHANGES:
        _secure_files(record, candidate.version)
    if candidate.is_loadable:
        gate_fields |= _provenance_fields(record, candidate.version)
    return record.append(_new_entry(record, action, candidate.version, reason, gate_fields), basis)


def choose_rollback_version(record: Record, entries: list[Entry]) -> Version:
    """Return the last champion before today's that met the gate. Each rollback goes one further back."""
    record.versions.refuse_unknown(entries)
    target = history.rollback_target(entries)
    if target is None:
        raise ThreatscopeError(
            f"{record.name} has no earlier champion that met the gate. `threatscope history {record.name}` shows "
            f"its record, and `threatscope promote {record.name}/VERSION --override` puts any version into service."
        )
    return Version.from_entry(target)


def enter_rollback(record: Record, basis: list[Entry], version: Version, reason: str | None) -> Entry:
    """Put `version` back into service, and return the entry. `basis` is the record that it was chosen from."""
    _secure_files(record, version)
    entry = _new_entry(record, "rollback", version, reason, _provenance_fields(record, version))
    return record.append(entry, basis)


def merge_copies(record: Record, keep: str, reason: str | None) -> Entry | None:
    """Keep one copy of a record whose copies disagree. Returns the entry that says so, if any entry was set aside."""
    project = record.project
    entry = Entry(
        model=record.name, action="merged", who=current_user(project), reason=reason, project=project_state(project)
    )
    return record.merge(keep, entry)


def _secure_files(record: Record, version: Version) -> None:
    """Copy a new champion to this machine before its entry is made, so that the record never names a lost bundle."""
    record.versions.save_local_copy(version)


def _provenance_fields(record: Record, version: Version) -> dict[str, Any]:
    """Return two fields of an entry: the provenance files' hashes, and whether the commit matches those files."""
    provenance = record.versions.files(version) / PROVENANCE
    return {
        "provenance": file_hashes(provenance),
        "commit_matches": commit_matches(record.project, version.tags.get("commit"), version.name, provenance),
    }


def _new_entry(
    record: Record, action: Action, version: Version, reason: str | None, further_fields: Mapping[str, Any]
) -> Entry:
    """Return an entry about `version` by the current user, with `further_fields`. It has no place in the chain yet."""
    return Entry(
        model=version.name,
        action=action,
        version=version.number,
        bundle_sha256=version.sha256,
        who=current_user(record.project),
        reason=reason,
        data_sha256=version.tags.get("data_sha256"),
        commit=version.tags.get("commit"),
        project=project_state(record.project),
        tags=dict(version.tags),
        **further_fields,
    )
