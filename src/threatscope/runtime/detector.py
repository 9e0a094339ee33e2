"""`Detector`: a model by its name or its folder."""

import os
from pathlib import Path
from typing import Self

from threatscope.config.params import load_params
from threatscope.config.paths import ProjectPaths
from threatscope.config.tracking import Tracking
from threatscope.core.errors import ThreatscopeError, UsageError
from threatscope.release.registry.lookup import Lookup
from threatscope.release.registry.model_versions import ModelVersions
from threatscope.release.registry.names import REFERENCE
from threatscope.runtime.bundle import MANIFEST, Bundle
from threatscope.runtime.scanner import Scanner


class Detector(Scanner):
    """`Detector.load("gema").scan(["bag.png"])`."""

    def __init__(self, bundle: Bundle, version: str, lookup: Lookup | None = None) -> None:
        super().__init__(bundle)
        self.version, self._lookup = version, lookup

    @classmethod
    def load(cls, model: str | os.PathLike[str]) -> Self:
        """`model` is a bundle's folder, NAME (its champion), NAME@ALIAS or NAME/VERSION.

        Names are looked up in the project around the current folder, or at MLFLOW_TRACKING_URI. The champion is the
        one that the record names, wherever MLflow's alias points.
        Text that is both a model's name and a bundle's folder is refused. A `Path` is always a folder.
        """
        project = ProjectPaths.containing(Path.cwd())
        # Inside models/, a bare name is also the folder of a model that nobody has promoted.
        shadowed = project is not None and Path.cwd() == project.root / "models" and "/" not in str(model)
        if isinstance(model, os.PathLike) or ((Path(model) / MANIFEST).exists() and not shadowed):
            if isinstance(model, str):
                _refuse_ambiguous(project, model)
            return cls(Bundle.load(Path(model)), Path(model).resolve().name)
        if project is None and not os.environ.get("MLFLOW_TRACKING_URI"):
            raise UsageError(
                f"{model} is no bundle's folder. To load a model by name, go to its project or set MLFLOW_TRACKING_URI."
            )
        tracking = load_params(project.params).tracking if project else Tracking()
        lookup = Lookup(project or ProjectPaths(Path.cwd()), tracking, model)
        return cls(*lookup.answer(), lookup)

    def latest(self) -> Self:
        """This detector, or a new one if the name that it was loaded by means another bundle now."""
        if self._lookup is None:
            return self
        bundle, version = self._lookup.asked(self.bundle)
        return self if bundle is self.bundle else type(self)(bundle, version, self._lookup)


def _refuse_ambiguous(project: ProjectPaths | None, folder: str) -> None:
    """A folder must not stand in for the registered model that has its name."""
    if not (parts := REFERENCE.fullmatch(folder)):
        return
    name = parts[1]
    if project:
        has_record = any((place / name).is_dir() for place in (project.releases, project.machine_releases))
        is_model = has_record or name in load_params(project.params).models
    elif os.environ.get("MLFLOW_TRACKING_URI"):
        try:
            is_model = bool(ModelVersions(ProjectPaths(Path.cwd()), Tracking(), name).in_store())
        except ThreatscopeError as error:
            raise ThreatscopeError(f"{error}\nIf you mean the folder, write ./{folder}.") from None
    else:
        is_model = False
    if is_model:
        registered = f"{name}@champion for the champion" if folder == name else "move the folder to use the model"
        raise UsageError(
            f"{folder} is both a bundle's folder here and a model's name. Write ./{folder} for the folder, "
            f"or {registered}."
        )
