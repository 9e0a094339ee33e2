"""Finds the list of images that a loaded model was trained and tuned on. A bundle itself does not hold it."""

import tempfile
from pathlib import Path

import polars as pl

from threatscope.config.params import load_params
from threatscope.config.tracking import Tracking
from threatscope.data.seen import read_seen
from threatscope.project.layout import Project

SEEN_FILE = "seen.parquet"


def seen_by(version: str, bundle_folder: Path) -> pl.DataFrame | None:
    """`version` is a detector's: NAME/VERSION, or a folder's name. None for a folder outside a project's `models/`."""
    if "/" in version:
        return _of_registered(version)
    folder = bundle_folder.resolve()
    if (project := Project.around(folder)) is None:
        return None
    folders = project.model(folder.name)
    path = folders.run / SEEN_FILE
    return read_seen(path) if folders.bundle == folder and path.is_file() else None


def _of_registered(version: str) -> pl.DataFrame:
    # Imported here, because MLflow takes seconds to load and a folder does without it.
    from threatscope.registry.store import Store
    from threatscope.registry.versions import fetch, resolve

    project = Project.around(Path.cwd())
    store = Store(project or Project(Path.cwd()), load_params(project.params).tracking if project else Tracking())
    with store.speaking(), tempfile.TemporaryDirectory() as scratch:
        return read_seen(fetch(store, resolve(store, version), "provenance", Path(scratch)) / SEEN_FILE)
