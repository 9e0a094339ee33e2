"""Lineage of data: which images a model was trained and tuned on. A bundle itself does not say."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import polars as pl

from threatscope.config.params import load_params
from threatscope.config.paths import ProjectPaths
from threatscope.config.tracking import Tracking
from threatscope.datasets.splitting.seen_images import read_seen
from threatscope.release.registry.model_versions import ModelVersions
from threatscope.release.registry.names import Version
from threatscope.release.version_files import PROVENANCE, SEEN_FILE
from threatscope.runtime.bundle import Bundle

# Words for each value of `train.data`.
_SAMPLING = {"split": "", "balance": ", resampled to balance the classes", "bootstrap": ", balanced and bootstrapped"}


def describe_training_data(train: Mapping[str, Any]) -> str:
    """Return, in words, which images a model trains on. `train` is that section of params.yaml."""
    words = f"the training split of {train['dataset']}{_SAMPLING.get(train['data'], '')}"
    if only := train.get("only"):
        words += ", only where " + " and ".join(f"{name} is {value}" for name, value in only.items())
    return words


def load_seen_images(version: str, bundle: Bundle, project: ProjectPaths | None) -> pl.DataFrame | None:
    """Return the table of the images that a loaded model was trained and tuned on, as `read_seen` gives it.

    `version` is the detector's: NAME/VERSION, or a folder's name. `project` is the one in which a name was looked up,
    if any. For a lane, or a folder outside a project's `models/`, the images are not known, and the result is None.
    """
    is_from_registry = "/" in version and bundle.folder == Path(version)  # A lane's bundle keeps its real folder.
    if is_from_registry:
        return _load_from_registry(version, bundle.sha256, project)
    folder = bundle.folder.resolve()
    folders_project = ProjectPaths.containing(folder)
    if folders_project is None:
        return None
    model_folders = folders_project.model(folder.name)
    path = model_folders.run / SEEN_FILE
    return read_seen(path) if model_folders.bundle == folder and path.is_file() else None


def _load_from_registry(label: str, sha256: str, project: ProjectPaths | None) -> pl.DataFrame:
    """The version is found by the bundle's hash, because the store may number it differently than the record does."""
    settings = load_params(project.params).tracking if project else Tracking()
    name, _, number = label.partition("/")
    versions = ModelVersions(project or ProjectPaths(Path.cwd()), settings, name)
    files = versions.files(Version(name, int(number), {"bundle_sha256": sha256}))
    return read_seen(files / PROVENANCE / SEEN_FILE)
