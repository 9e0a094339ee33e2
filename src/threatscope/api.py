"""`Detector`: a model by its name or its folder."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Self

from threatscope.config.tracking import Tracking
from threatscope.errors import UsageError
from threatscope.inference.bundle import MANIFEST, Bundle
from threatscope.inference.scanner import Scanner
from threatscope.project.layout import Project

if TYPE_CHECKING:
    from threatscope.registry.store import Store


class Detector(Scanner):
    """`Detector.load("gema").scan(["bag.png"])`."""

    def __init__(self, bundle: Bundle, version: str, named: tuple["Store", str] | None = None) -> None:
        super().__init__(bundle)
        self.version, self._named = version, named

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

        from threatscope.config.params import load_params
        from threatscope.registry.store import Store

        store = Store(project or Project(Path.cwd()), load_params(project.params).tracking if project else Tracking())
        return cls._named_now(store, model, None)

    def latest(self) -> Self:
        """This detector, or a new one if the alias that it was loaded by has moved since."""
        return self._named_now(*self._named, self) if self._named else self

    @classmethod
    def _named_now(cls, store: "Store", model: str, loaded: Self | None) -> Self:
        from threatscope.registry.versions import fetch_bundle, resolve

        with store.speaking():
            version = resolve(store, model)
            if loaded and loaded.bundle.sha256 == version.tags.get("bundle_sha256"):
                return loaded
            return cls(fetch_bundle(store, version), str(version), (store, model))
