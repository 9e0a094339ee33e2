"""Takes a record and its champions from a project's own store to the team's server."""

from threatscope.release.audit_log import history
from threatscope.release.registry.catalogue import Catalogue, champions
from threatscope.release.registry.names import Version
from threatscope.release.registry.parent_models import donor_of
from threatscope.release.registry.record import Record
from threatscope.release.registry.runs import parent_run
from threatscope.release.registry.store_copy import StoreCopy
from threatscope.release.registry.versions import create_version, with_bundle


def move_record(own: Record, server: Record) -> Version | None:
    """Return the champion; or None, and do nothing, if the server has a record of the model already."""
    store = server.catalogue.store
    with store.speaking():
        if StoreCopy(store, server.name).read({}):
            return None
        entries = own.sync()
        available = {version.sha256 for version in own.catalogue.stored()}
        # With the versions that they started from, which it takes to train them again.
        wanted: list[tuple[Catalogue, Version]] = []
        for version in champions(entries):
            is_available = version.sha256 in available or own.catalogue.is_kept(version)
            found = (own.catalogue, version) if is_available else None
            while found:
                wanted.append(found)
                found = donor_of(*found)
        # By number, so that each can keep its own.
        for catalogue, version in sorted(wanted, key=lambda pair: pair[1].number):
            if with_bundle(store, version.name, version.sha256) is None:
                files = catalogue.files(version)
                create_version(store, version, parent_run(store, f"{version} {version.sha256}"), files)
    champion = history.champion(server.sync())
    return Version.in_entry(champion) if champion else None
