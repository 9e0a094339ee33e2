"""A registered version as the weights that a training starts from."""

import shutil
import tempfile
from pathlib import Path

from threatscope.registry.store import Store
from threatscope.registry.versions import Version, fetch, fetch_bundle, versions

DONOR_TAGS = ("donor", "donor_sha256")


def tags_for_heirs(version: Version) -> dict[str, str]:
    return dict(zip(DONOR_TAGS, (str(version), version.tags["bundle_sha256"]), strict=True))


def donor_of(store: Store, heir: Version) -> Version | None:
    """It is known by its bundle, because another store numbers the versions differently."""
    name, sha256 = (heir.tags.get(tag) for tag in DONOR_TAGS)
    known = versions(store, name.partition("/")[0]) if name and sha256 else []
    return next((version for version in known if version.tags.get("bundle_sha256") == sha256), None)


def save_as_donor(store: Store, version: Version, folder: Path) -> None:
    """Its weights, and the images that it has seen: the gate counts those against its heirs too."""
    with tempfile.TemporaryDirectory() as scratch:
        provenance = fetch(store, version, "provenance", Path(scratch))
        fetch_bundle(store, version).changed({}).save(folder)
        shutil.copyfile(provenance / "seen.parquet", folder / "seen.parquet")
