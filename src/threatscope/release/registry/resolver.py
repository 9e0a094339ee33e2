"""Supplies `Detector.load` with models by name. The runtime imports this module through `runtime.full_install`."""

from pathlib import Path

from threatscope.config.params import load_params
from threatscope.config.paths import ProjectPaths
from threatscope.config.tracking import Tracking
from threatscope.core.errors import ThreatscopeError, UsageError
from threatscope.release.registry.lookup import Lookup
from threatscope.release.registry.model_versions import ModelVersions
from threatscope.release.registry.names import REFERENCE
from threatscope.runtime.bundle import Bundle
from threatscope.runtime.model_lookup import ResolvedModel


class RegistryResolver:
    """Finds NAME, NAME@ALIAS or NAME/VERSION in `project`, or at MLFLOW_TRACKING_URI if there is no project."""

    def __init__(self, model: str, project: ProjectPaths | None) -> None:
        self.project = project
        if project is None:
            self._lookup = Lookup(ProjectPaths(Path.cwd()), Tracking(), model)
        else:
            self._lookup = Lookup(project, load_params(project.params).tracking, model)

    def resolve(self) -> ResolvedModel:
        """Return the bundle that the name stands for."""
        return ResolvedModel(*self._lookup.answer())

    def refresh(self, loaded: Bundle) -> ResolvedModel:
        """Ask the registry again. If the name still stands for `loaded`, that same object comes back."""
        return ResolvedModel(*self._lookup.asked(loaded))


def refuse_folder_named_like_model(folder: str, project: ProjectPaths | None) -> None:
    """Raise a `UsageError` if `folder` is also a model's name, so that it cannot stand in for the registered model."""
    parts = REFERENCE.fullmatch(folder)
    if parts is None:
        return
    name = parts[1]
    try:
        is_model = _is_model_in_project(name, project) if project else _is_model_on_server(name)
    except ThreatscopeError as error:
        raise ThreatscopeError(f"{error}\nIf you mean the folder, write ./{folder}.") from None
    if is_model:
        remedy = f"{name}@champion for the champion" if folder == name else "move the folder to use the model"
        raise UsageError(
            f"{folder} is both a bundle's folder here and a model's name. Write ./{folder} for the folder, or {remedy}."
        )


def _is_model_in_project(name: str, project: ProjectPaths) -> bool:
    has_record = any((place / name).is_dir() for place in (project.releases, project.machine_releases))
    return has_record or name in load_params(project.params).models


def _is_model_on_server(name: str) -> bool:
    return bool(ModelVersions(ProjectPaths(Path.cwd()), Tracking(), name).in_store())
