"""The rules of promotion and rollback."""

from threatscope.release.audit_log import history
from threatscope.release.audit_log.entries import Entry
from threatscope.release.audit_log.record import Record
from threatscope.release.lineage.git_state import current_user, project_state
from threatscope.release.registry.names import Version


def requested_version(record: Record, entries: list[Entry]) -> Version | None:
    """The version that the open request asks for, unless it has been deleted since."""
    if (request := history.open_request(entries)) is None:
        return None
    same = [version for version in record.versions.in_store() if version.sha256 == request.bundle_sha256]
    return next((version for version in same if version.sha256 or version.number == request.version), None)


def merge_copies(record: Record, keep: str, reason: str | None) -> Entry | None:
    """Keep one copy of a record whose copies disagree. Returns the entry that says so, if any entry was set aside."""
    project = record.project
    state = project_state(project)
    entry = Entry(model=record.name, action="merged", who=current_user(project), reason=reason, project=state)
    return record.merge(keep, entry)
