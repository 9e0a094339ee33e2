"""Copies a record and its champions from a project's own store to the team's server."""

from threatscope.release.audit_log.mlflow_copy import MlflowCopy
from threatscope.release.audit_log.record import Record
from threatscope.release.lineage.parent_models import LocatedVersion, find_parent
from threatscope.release.lineage.teachers import find_teacher
from threatscope.release.registry.mlflow_versions import create_version, find_by_bundle
from threatscope.release.registry.model_versions import ModelVersions, all_champions
from threatscope.release.registry.names import Version
from threatscope.release.registry.runs import placeholder_run
from threatscope.runtime.record import history
from threatscope.runtime.record.entries import Entry


def transfer_record(local: Record, server: Record) -> Version | None:
    """Copy one model's record, every champion, and their parents and teachers from the store of `local` to `server`.

    Returns the champion, if there is one. If the server has a record of the model already, nothing is done, and the
    result is None.
    """
    store = server.versions.store
    with store.translate_errors():
        if MlflowCopy(store, server.name).read({}):
            return None
        to_copy = _champions_and_their_parents(local.versions, local.sync())
        # By number, so that each can keep its own.
        for source, version in sorted(to_copy, key=lambda located: located.version.number):
            if find_by_bundle(store, version.name, version.sha256) is None:
                files = source.files(version)
                create_version(store, version, placeholder_run(store, version), files)
    champion = history.champion(server.sync())
    return Version.from_entry(champion) if champion else None


def _champions_and_their_parents(versions: ModelVersions, entries: list[Entry]) -> list[LocatedVersion]:
    """Return the champions whose files can be had, and the versions that it takes to train them again."""
    hashes_in_store = {version.sha256 for version in versions.in_store()}
    located: dict[tuple[str, str | None], LocatedVersion] = {}
    for champion in all_champions(entries):
        if champion.sha256 not in hashes_in_store and not versions.has_local_copy(champion):
            continue
        waiting = [LocatedVersion(versions, champion)]
        while waiting:
            ancestor = waiting.pop()
            key = (ancestor.version.name, ancestor.version.sha256)
            if key not in located:  # A version may be both the parent and the teacher of the next.
                located[key] = ancestor
                waiting += filter(None, (find_parent(*ancestor), find_teacher(*ancestor)))
    return list(located.values())
