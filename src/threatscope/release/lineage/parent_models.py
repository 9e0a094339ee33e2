"""A registered version as the weights that a training starts from."""

import shutil
from pathlib import Path

from threatscope.release.audit_log.record import Record
from threatscope.release.registry.model_versions import ModelVersions, all_champions
from threatscope.release.registry.names import Reference, Version
from threatscope.release.version_files import BUNDLE, PROVENANCE
from threatscope.runtime.bundle import Bundle

PARENT_TAGS = ("donor", "donor_sha256")


def parent_tags(version: Version) -> dict[str, str]:
    return dict(zip(PARENT_TAGS, (str(version), version.tags["bundle_sha256"]), strict=True))


def find_parent(catalogue: ModelVersions, heir: Version) -> tuple[ModelVersions, Version] | None:
    """The version that `heir` started from, with its own model's catalogue. It is found by its bundle's hash."""
    label, sha256 = (heir.tags.get(tag) for tag in PARENT_TAGS)
    if not (label and sha256):
        return None
    record = Record(catalogue.project, catalogue.settings, Reference.parse(label).name, catalogue.uri)
    kept = filter(record.versions.has_local_copy, all_champions(record.entries(with_store=False)))
    for version in (*record.versions.in_store(), *kept):
        if version.sha256 == sha256:
            return record.versions, version
    return None


def save_parent_weights(catalogue: ModelVersions, version: Version, folder: Path) -> None:
    """Its weights, and the images that it has seen: the gate counts those against its heirs too."""
    files = catalogue.files(version)
    Bundle.load(files / BUNDLE).with_changes({}).save(folder)
    shutil.copyfile(files / PROVENANCE / "seen.parquet", folder / "seen.parquet")
