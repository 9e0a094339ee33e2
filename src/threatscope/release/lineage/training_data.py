"""Finds the list of images that a loaded model was trained and tuned on. A bundle itself does not hold it."""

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
from threatscope.release.version_files import PROVENANCE
from threatscope.runtime.bundle import Bundle

SEEN_FILE = "seen.parquet"
_SAMPLING = {"split": "", "balance": ", resampled to balance the classes", "bootstrap": ", balanced and bootstrapped"}


def load_seen_images(version: str, bundle: Bundle, project: ProjectPaths | None) -> pl.DataFrame | None:
    """`version` is a detector's: NAME/VERSION, or a folder's name. None for a folder outside a project's `models/`."""
    if "/" in version:
        return _of_registered(version, bundle.sha256, project)
    folder = bundle.folder.resolve()
    if (project := ProjectPaths.containing(folder)) is None:
        return None
    folders = project.model(folder.name)
    path = folders.run / SEEN_FILE
    return read_seen(path) if folders.bundle == folder and path.is_file() else None


def _of_registered(label: str, sha256: str, project: ProjectPaths | None) -> pl.DataFrame:
    """It is found by the bundle's hash, because the store may number it differently than the record does."""
    tracking = load_params(project.params).tracking if project else Tracking()
    name, _, number = label.partition("/")
    catalogue = ModelVersions(project or ProjectPaths(Path.cwd()), tracking, name)
    return read_seen(catalogue.files(Version(name, int(number), {"bundle_sha256": sha256})) / PROVENANCE / SEEN_FILE)


def describe_training_data(train: Mapping[str, Any]) -> str:
    """In words, which images a model trains on. `train` is that section of params.yaml."""
    words = f"the training split of {train['dataset']}{_SAMPLING.get(train['data'], '')}"
    if only := train.get("only"):
        words += ", only where " + " and ".join(f"{name} is {value}" for name, value in only.items())
    return words
