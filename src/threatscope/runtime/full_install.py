"""The one place where the lane's code reaches the parts that only a full install of threatscope has.

`serving`, `runtime`, `io`, `config` and `core` must run without the packages above them, so they import none of those.
Three features need them all the same: a model by its name, the PyTorch backend, and heat maps. Each is imported here
by its module's name, when it is first used.
"""

import importlib
from collections.abc import Collection
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from threatscope.core.errors import ThreatscopeError


class NotInstalledError(ThreatscopeError):
    """A feature needs the full install, and this one can only scan and serve."""


def is_full_install() -> bool:
    """Return whether this is the distribution `threatscope`, and not `threatscope-runtime`."""
    return (Path(__file__).parents[1] / "pipeline").is_dir()


def needs_full_install(feature: str) -> str:
    """Return the message for a feature that `threatscope-runtime` lacks. `feature` is its subject."""
    return f"{feature} needs more than threatscope-runtime has. Install the full threatscope package."


class OptionalPart(NamedTuple):
    """A module outside the lane's code. `purpose` starts the error that users see if it is missing."""

    module_name: str
    purpose: str

    def load(self) -> ModuleType:
        """Import the module. Raises `NotInstalledError` if it, or a library that it needs, is missing."""
        try:
            return importlib.import_module(self.module_name)
        except ModuleNotFoundError as error:
            if not is_full_install():
                raise NotInstalledError(needs_full_install(self.purpose)) from None
            raise NotInstalledError(
                f"{self.purpose} needs {error.name}, which is not installed. Install the full threatscope package."
            ) from None


class MissingNamesFinder:
    """An entry for `sys.meta_path` that says why `from threatscope import Project` fails in `threatscope-runtime`.

    Python drops the message of the `AttributeError` there, and then looks for a module of that name.
    """

    def __init__(self, names: Collection[str]) -> None:
        self._dotted_names = {f"threatscope.{name}" for name in names}

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> None:
        """Raise `ImportError` for one of the missing names. No module is ever found."""
        if fullname in self._dotted_names:
            raise ImportError(needs_full_install(fullname), name=fullname)


MODEL_RESOLVER = OptionalPart("threatscope.release.registry.resolver", "Finding a model by its name")
TORCH_BACKEND = OptionalPart("threatscope.models.torch_backend", "Running a bundle in PyTorch")
HEAT_MAPS = OptionalPart("threatscope.models.heat_maps", "Drawing heat maps")
