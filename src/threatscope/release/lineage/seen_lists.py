"""Finds the list of the images that a bundle has seen, so that a model which learns from it inherits that list."""

from pathlib import Path

import polars as pl

from threatscope.config.paths import ProjectPaths
from threatscope.core.files import read_json
from threatscope.datasets.splitting.seen_images import read_seen, unlisted
from threatscope.release.version_files import BUNDLE, PROVENANCE, SEEN_FILE
from threatscope.runtime.bundle import MANIFEST, WEIGHTS


def find_seen_list(project: ProjectPaths, bundle_folder: Path) -> Path | None:
    """Return the file that lists what the bundle in a folder has seen, or None if there is none.

    It lies in that folder, in the provenance beside it, or in the run that left these very weights. A folder's name
    proves nothing: the model may have been trained again since, or the bundle may be another project's.
    """
    folder = bundle_folder.resolve()
    if (folder / SEEN_FILE).is_file():
        return folder / SEEN_FILE
    in_provenance = folder.parent / PROVENANCE / SEEN_FILE
    if folder.name == BUNDLE and in_provenance.is_file():
        return in_provenance
    if not (folder / MANIFEST).is_file():
        return None
    for owner in filter(None, (project, ProjectPaths.containing(folder))):
        for path in sorted(owner.root.glob(f"runs/*/{SEEN_FILE}")):
            if _weights_hash(path.parent) == _weights_hash(folder):
                return path
    return None


def seen_by_bundle(project: ProjectPaths, bundle_folder: Path, description: str) -> pl.DataFrame:
    """Return the images that a bundle has seen. If those are not known, the table says so, by the `description`."""
    path = find_seen_list(project, bundle_folder)
    return read_seen(path) if path else unlisted(description)


def _weights_hash(bundle_folder: Path) -> str:
    return read_json(bundle_folder / MANIFEST)["files"][WEIGHTS]
