"""A registered version as the weights that a training starts from."""

import shutil
import tempfile
from pathlib import Path

from threatscope.registry.store import Store
from threatscope.registry.versions import Version, fetch, fetch_bundle


def save_as_donor(store: Store, version: Version, folder: Path) -> None:
    """Its weights, and the images that it has seen: the gate counts those against its heirs too."""
    with tempfile.TemporaryDirectory() as scratch:
        provenance = fetch(store, version, "provenance", Path(scratch))
        fetch_bundle(store, version).changed({}).save(folder)
        shutil.copyfile(provenance / "seen.parquet", folder / "seen.parquet")
