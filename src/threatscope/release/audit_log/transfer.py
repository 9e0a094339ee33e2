"""Takes a record and its champions from a project's own store to the team's server."""

from threatscope.release.audit_log import history
from threatscope.release.audit_log.mlflow_copy import MlflowCopy
from threatscope.release.audit_log.record import Record
from threatscope.release.lineage.parent_models import find_parent
from threatscope.release.registry.mlflow_versions import create_version, find_by_bundle
from threatscope.release.registry.model_versions import ModelVersions, all_champions
from threatscope.release.registry.names import Version
from threatscope.release.registry.runs import parent_run


def transfer_record(own: Record, server: Record) -> Version | None:
    """Return the champion; or None, and do nothing, if the server has a record of the model already."""
    store = server.versions.store
    with store.translate_errors():
        if MlflowCopy(store, server.name).read({}):
            return None
        entries = own.sync()
        available = {version.sha256 for version in own.versions.in_store()}
        # With the versions that they started from, which it takes to train them again.
        wanted: list[tuple[ModelVersions, Version]] = []
        for version in all_champions(entries):
            is_available = version.sha256 in available or own.versions.has_local_copy(version)
            found = (own.versions, version) if is_available else None
            while found:
                wanted.append(found)
                found = find_parent(*found)
        # By number, so that each can keep its own.
        for catalogue, version in sorted(wanted, key=lambda pair: pair[1].number):
            if find_by_bundle(store, version.name, version.sha256) is None:
                files = catalogue.files(version)
                create_version(store, version, parent_run(store, f"{version} {version.sha256}"), files)
    champion = history.champion(server.sync())
    return Version.from_entry(champion) if champion else None
