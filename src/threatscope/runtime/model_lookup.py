"""Finds the bundle that `Detector.load` is asked for: in a bundle's or a lane's folder, or by name in the registry."""

import os
from pathlib import Path
from typing import Protocol

from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import UsageError
from threatscope.runtime.bundle import MANIFEST, Bundle
from threatscope.runtime.full_install import MODEL_RESOLVER, NotInstalledError, is_full_install, needs_full_install
from threatscope.runtime.lane.resolver import LaneResolver
from threatscope.runtime.lane.state import is_lane
from threatscope.runtime.resolved_model import ResolvedModel


class ModelResolver(Protocol):
    """Knows which bundle one name stands for, such as `gema@challenger` in the registry, or a lane's folder."""

    project: ProjectPaths | None  # None for a lane, or if the name is looked up at MLFLOW_TRACKING_URI.

    def resolve(self) -> ResolvedModel:
        """Return the bundle that the name stands for, by the quickest way that is certain."""

    def refresh(self, loaded: Bundle) -> ResolvedModel:
        """Look the name up again. If the name still stands for `loaded`, that same object comes back."""


def find_model(
    model: str | os.PathLike[str], project_folder: str | os.PathLike[str] | None = None
) -> tuple[ResolvedModel, ModelResolver | None]:
    """Return the bundle that `model` means and, if `model` is a name or a lane, the resolver that can follow it."""
    if isinstance(model, os.PathLike):
        return _load_folder(Path(model))

    project = ProjectPaths.containing(Path.cwd()) if project_folder is None else ProjectPaths.at(project_folder)
    has_registry = project is not None or bool(os.environ.get("MLFLOW_TRACKING_URI"))
    if _is_model_folder(model, project):
        if has_registry:
            _refuse_ambiguous_folder(model, project)
        return _load_folder(Path(model))
    if not has_registry:
        remedy = "To load a model by name, go to its project or set MLFLOW_TRACKING_URI."
        if not is_full_install():
            remedy = needs_full_install(MODEL_RESOLVER.purpose)
        raise UsageError(f"{model} is no bundle's folder, and no lane's. {remedy}")
    resolver: ModelResolver = MODEL_RESOLVER.load().RegistryResolver(model, project)
    return resolver.resolve(), resolver


def _load_folder(folder: Path) -> tuple[ResolvedModel, ModelResolver | None]:
    if is_lane(folder):
        resolver = LaneResolver(folder)
        return resolver.resolve(), resolver
    return ResolvedModel(Bundle.load(folder), folder.resolve().name), None


def _is_model_folder(model: str, project: ProjectPaths | None) -> bool:
    # Inside models/, a bare name is also the folder of a model that nobody has promoted. It still means the champion.
    in_models_folder = project is not None and Path.cwd() == project.root / "models"
    if in_models_folder and "/" not in model:
        return False
    return (Path(model) / MANIFEST).exists() or is_lane(Path(model))


def _refuse_ambiguous_folder(folder: str, project: ProjectPaths | None) -> None:
    try:
        registry = MODEL_RESOLVER.load()
    except NotInstalledError:
        return  # Without the registry, the text can only mean the folder.
    registry.refuse_folder_named_like_model(folder, project)
