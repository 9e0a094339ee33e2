"""Supplies `Detector.load` with models by name. The runtime imports this module through `runtime.full_install`."""

from contextlib import suppress
from pathlib import Path

from threatscope.config.params import load_params
from threatscope.config.paths import ProjectPaths
from threatscope.config.tracking import Tracking
from threatscope.core.errors import ThreatscopeError, UsageError
from threatscope.release.audit_log.record import Record
from threatscope.release.registry.model_versions import ModelVersions
from threatscope.release.registry.names import REFERENCE, Reference, Version
from threatscope.runtime.bundle import Bundle
from threatscope.runtime.record import history
from threatscope.runtime.resolved_model import ResolvedModel


class RegistryResolver:
    """Finds NAME, NAME@ALIAS or NAME/VERSION in `project`, or at MLFLOW_TRACKING_URI if there is no project."""

    def __init__(self, model: str, project: ProjectPaths | None) -> None:
        self.project = project
        self._reference = Reference.parse(model)
        settings = load_params(project.params).tracking if project else Tracking()
        self._record = Record(project or ProjectPaths(Path.cwd()), settings, self._reference.name)

    def resolve(self) -> ResolvedModel:
        """Return the bundle that the name stands for.

        In a project with its own store, the champion comes from files alone, without importing MLflow.
        """
        versions = self._record.versions
        if versions.is_shared or not self._reference.is_champion:
            return self._fetch(self._record.resolve(self._reference))
        champion = history.champion(self._record.entries(with_store=False))
        version = Version.from_entry(champion) if champion else self._record.resolve(self._reference)
        bundle = versions.bundle(version)
        if not any(folder.version_folder(bundle.sha256).exists() for folder in versions.folders.values()):
            with suppress(OSError):  # The copy spares the next scan MLflow, but a full disk must not stop this one.
                versions.save_local_copy(version)
        versions.delete_downloads()
        return ResolvedModel(bundle, str(version))

    def refresh(self, loaded: Bundle) -> ResolvedModel:
        """Ask the record and the store again. If the name still stands for `loaded`, that object comes back."""
        version = self._record.resolve(self._reference)
        if loaded.sha256 == version.sha256:
            return ResolvedModel(loaded, str(version))
        return self._fetch(version)

    def _fetch(self, version: Version) -> ResolvedModel:
        try:
            return ResolvedModel(self._record.versions.bundle(version), str(version))
        finally:
            self._record.versions.delete_downloads()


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
