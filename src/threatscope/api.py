"""`Detector`: a model by its name or its folder."""

import os
from pathlib import Path
from typing import Self

from threatscope.config.params import load_params
from threatscope.config.tracking import Tracking
from threatscope.errors import UsageError
from threatscope.inference.bundle import MANIFEST, Bundle
from threatscope.inference.scanner import Scanner
from threatscope.project.layout import Project
from threatscope.registry.lookup import Lookup


class Detector(Scanner):
    """`Detector.load("gema").scan(["bag.png"])`."""

    def __init__(self, bundle: Bundle, version: str, lookup: Lookup | None = None) -> None:
        super().__init__(bundle)
        self.version, self._lookup = version, lookup

    @classmethod
    def load(cls, model: str | os.PathLike[str]) -> Self:
        """`model` is a bundle's folder, NAME (its champion), NAME@ALIAS or NAME/VERSION.

        Names are looked up in the store of the project around the current folder, or at MLFLOW_TRACKING_URI.
        """
        project = Project.around(Path.cwd())
        # Inside models/, a bare name is also the folder of a model that nobody has promoted.
        shadowed = project is not None and Path.cwd() == project.root / "models" and "/" not in str(model)
        if isinstance(model, os.PathLike) or ((Path(model) / MANIFEST).exists() and not shadowed):
            return cls(Bundle.load(Path(model)), Path(model).resolve().name)
        if project is None and not os.environ.get("MLFLOW_TRACKING_URI"):
            raise UsageError(
                f"{model} is no bundle's folder. To load a model by name, go to its project or set MLFLOW_TRACKING_URI."
            )
        tracking = load_params(project.params).tracking if project else Tracking()
        lookup = Lookup(project or Project(Path.cwd()), tracking, model)
        return cls(*lookup.answer(), lookup)

    def latest(self) -> Self:
        """This detector, or a new one if the alias that it was loaded by has moved since."""
        if self._lookup is None:
            return self
        bundle, version = self._lookup.asked(self.bundle)
        return self if bundle is self.bundle else type(self)(bundle, version, self._lookup)
