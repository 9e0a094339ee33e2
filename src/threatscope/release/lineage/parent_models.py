"""Lineage between versions: the parent model, which is a version or a bundle whose weights a training started from."""

import shutil
from pathlib import Path
from typing import NamedTuple

from threatscope.config.training import REGISTERED_MODEL, model_in_folder
from threatscope.release.audit_log.record import Record
from threatscope.release.registry.model_versions import ModelVersions, all_champions
from threatscope.release.registry.names import Reference, Version
from threatscope.release.version_files import BUNDLE, PROVENANCE, SEEN_FILE
from threatscope.runtime.bundle import WEIGHTS, Bundle

# The tags by which a run and a version name their parent. Stores and records hold them under these names.
PARENT_TAG = "donor"  # NAME/VERSION, or a folder as params.yaml gives it.
PARENT_SHA256_TAG = "donor_sha256"
PARENT_TAGS = (PARENT_TAG, PARENT_SHA256_TAG)
# Of a run whose parent is a folder. Packaging a parent again changes its bundle's hash, but not this one.
PARENT_WEIGHTS_TAG = "parent_weights_sha256"


class LocatedVersion(NamedTuple):
    """A version, with the versions of its own model, which can fetch its files."""

    versions: ModelVersions
    version: Version


def parent_tags(parent: Version) -> dict[str, str]:
    """Return the tags for a training that starts from `parent`."""
    return {PARENT_TAG: str(parent), PARENT_SHA256_TAG: parent.tags["bundle_sha256"]}


def parent_folder_tags(label: str, parent: Bundle) -> dict[str, str]:
    """Return the tags for a training that starts from a bundle's folder, which params.yaml calls `label`."""
    return {PARENT_TAG: label, PARENT_SHA256_TAG: parent.sha256, PARENT_WEIGHTS_TAG: parent.manifest.files[WEIGHTS]}


def find_parent(versions: ModelVersions, child: Version) -> LocatedVersion | None:
    """Return the version that `child` started from, or None if it has no parent or the parent's files are gone.

    The parent may belong to another model. It is looked for, by its bundle's hash, in the project and the store that
    `versions` belongs to.
    """
    return find_version(versions, child.tags.get(PARENT_TAG, ""), child.tags.get(PARENT_SHA256_TAG))


def find_version(versions: ModelVersions, label: str, sha256: str | None) -> LocatedVersion | None:
    """Return the version that has this bundle, from the project and the store of `versions`.

    `label` says which model's it is: NAME/VERSION or models/NAME. For any other folder, there is none.
    """
    name = model_in_folder(label) or (Reference.parse(label).name if REGISTERED_MODEL.fullmatch(label) else None)
    if not (name and sha256):
        return None
    record = Record(versions.project, versions.settings, name, versions.uri)
    champions = all_champions(record.entries(with_store=False))
    for version in record.versions.in_store():
        if version.sha256 == sha256:
            return LocatedVersion(record.versions, version)
    for version in champions:
        if version.sha256 == sha256 and record.versions.has_local_copy(version):
            return LocatedVersion(record.versions, version)
    return None


def save_parent_weights(versions: ModelVersions, parent: Version, folder: Path) -> None:
    """Save a version into `folder` as a bundle to start a training from.

    The list of the images that it has seen goes with it, because the gate counts those against its children too.
    """
    files = versions.files(parent)
    Bundle.load(files / BUNDLE).with_changes({}).save(folder)
    shutil.copyfile(files / PROVENANCE / SEEN_FILE, folder / SEEN_FILE)
