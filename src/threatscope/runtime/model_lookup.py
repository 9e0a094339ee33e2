"""Finds the bundle that `Detector.load` is asked for: in a folder, or by a model's name through the registry."""

import os
from pathlib import Path
from typing import NamedTuple, Protocol

from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import UsageError
from threatscope.runtime.bundle import MANIFEST, Bundle
from threatscope.runtime.full_install import MODEL_RESOLVER, NotInstalledError


class ResolvedModel(NamedTuple):
    """A bundle, and what to call it: NAME/VERSION for a registered model, and the folder's name otherwise."""

    bundle: Bundle
    version: str


class ModelResolver(Protocol):
    """Knows which bundle one name, such as `gema@challenger`, stands for. The registry supplies it."""

    project: ProjectPaths | None  # None if the name is looked up at MLFLOW_TRACKING_URI.

    def resolve(self) -> ResolvedModel:
        """Return the bundle that the name stands for, by the quickest way that is certain."""

    def refresh(self, loaded: Bundle) -> ResolvedModel:
        """Ask the registry again. If the name still stands for `loaded`, that same object comes back."""


def find_model(
    model: str | os.PathLike[str], project_folder: str | os.PathLike[str] | None = None
) -> tuple[ResolvedModel, ModelResolver | None]:
    """Return the bundle that `model` means and, if `model` is a name, the resolver that can follow it."""
    if isinstance(model, os.PathLike):
        return _load_folder(Path(model)), None

    project = ProjectPaths.containing(Path.cwd()) if project_folder is None else ProjectPaths.at(project_folder)
    has_registry = project is not None or bool(os.environ.get("MLFLOW_TRACKING_URI"))
    if _is_bundle_folder(model, project):
        if has_registry:
            _refuse_ambiguous_folder(model, project)
        return _load_folder(Path(model)), None
    if not has_registry:
        raise UsageError(
            f"{model} is no bundle's folder. To load a model by name, go to its project or set MLFLOW_TRACKING_URI."
        )
    resolver: ModelResolver = MODEL_RESOLVER.load().RegistryResolver(model, project)
    return resolver.resolve(), resolver


def _load_folder(folder: Path) -> ResolvedModel:
    return ResolvedModel(Bundle.load(folder), folder.resolve().name)


def _is_bundle_folder(model: str, project: ProjectPaths | None) -> bool:
    # Inside models/, a bare name is also the folder of a model that nobody has promoted. It still means the champion.
    in_models_folder = project is not None and Path.cwd() == project.root / "models"
    if in_models_folder and "/" not in model:
        return False
    return (Path(model) / MANIFEST).exists()


def _refuse_ambiguous_folder(folder: str, project: ProjectPaths | None) -> None:
    try:
        registry = MODEL_RESOLVER.load()
    except NotInstalledError:
        return  # Without the registry, the text can only mean the folder.
    registry.refuse_folder_named_like_model(folder, project)
