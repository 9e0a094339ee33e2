"""The one place where the lane's code reaches the parts that only a full install of threatscope has.

`serving`, `runtime`, `io`, `config` and `core` must run without the packages above them, so they import none of those.
Three features need them all the same: a model by its name, the PyTorch backend, and heat maps. Each is imported here
by its module's name, when it is first used.
"""

import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import NamedTuple, NoReturn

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


def refuse_name(dotted_name: str) -> NoReturn:
    """Raise `AttributeError` for a public name that `threatscope-runtime` lacks, such as `threatscope.Project`.

    `from threatscope import Project` drops that error and looks for a module of the name, so a finder says it again.
    """
    finder = _RefusingFinder(dotted_name)
    if finder not in sys.meta_path:
        sys.meta_path.append(finder)
    raise AttributeError(needs_full_install(dotted_name))


class _RefusingFinder(NamedTuple):
    """An entry for `sys.meta_path` that finds no module, and explains the absence of one name."""

    dotted_name: str

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> None:
        if fullname == self.dotted_name:
            raise ImportError(needs_full_install(fullname), name=fullname)


MODEL_RESOLVER = OptionalPart("threatscope.release.registry.resolver", "Finding a model by its name")
TORCH_BACKEND = OptionalPart("threatscope.models.torch_backend", "Running a bundle in PyTorch")
HEAT_MAPS = OptionalPart("threatscope.models.heat_maps", "Drawing heat maps")
