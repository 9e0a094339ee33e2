"""A registered version as the weights that a training starts from."""

import shutil
from pathlib import Path

from threatscope.release.audit_log.folders import BUNDLE, PROVENANCE
from threatscope.release.registry.catalogue import Catalogue, champions
from threatscope.release.registry.names import Reference, Version
from threatscope.release.registry.record import Record
from threatscope.runtime.bundle import Bundle

DONOR_TAGS = ("donor", "donor_sha256")


def tags_for_heirs(version: Version) -> dict[str, str]:
    return dict(zip(DONOR_TAGS, (str(version), version.tags["bundle_sha256"]), strict=True))


def donor_of(catalogue: Catalogue, heir: Version) -> tuple[Catalogue, Version] | None:
    """The version that `heir` started from, with its own model's catalogue. It is found by its bundle's hash."""
    label, sha256 = (heir.tags.get(tag) for tag in DONOR_TAGS)
    if not (label and sha256):
        return None
    record = Record(catalogue.project, catalogue.settings, Reference.parse(label).name, catalogue.uri)
    kept = filter(record.catalogue.is_kept, champions(record.entries(with_store=False)))
    for version in (*record.catalogue.stored(), *kept):
        if version.sha256 == sha256:
            return record.catalogue, version
    return None


def save_as_donor(catalogue: Catalogue, version: Version, folder: Path) -> None:
    """Its weights, and the images that it has seen: the gate counts those against its heirs too."""
    files = catalogue.files(version)
    Bundle.load(files / BUNDLE).changed({}).save(folder)
    shutil.copyfile(files / PROVENANCE / "seen.parquet", folder / "seen.parquet")
