"""The one place where the lane's code reaches the parts that only a full install of threatscope has.

`serving`, `runtime`, `io`, `config` and `core` must run without the packages above them, so they import none of those.
Three features need them all the same: a model by its name, the PyTorch backend, and heat maps. Each is imported here
by its module's name, when it is first used.
"""

import importlib
from types import ModuleType
from typing import NamedTuple

from threatscope.core.errors import ThreatscopeError


class NotInstalledError(ThreatscopeError):
    """A feature needs the full install, and this one can only scan and serve."""


class OptionalPart(NamedTuple):
    """A module outside the lane's code. `purpose` starts the error that users see if it is missing."""

    module_name: str
    purpose: str

    def load(self) -> ModuleType:
        """Import the module. Raises `NotInstalledError` if it, or a library that it needs, is missing."""
        try:
            return importlib.import_module(self.module_name)
        except ModuleNotFoundError as error:
            raise NotInstalledError(
                f"{self.purpose} needs {error.name}, which is not installed. Install the full threatscope package."
            ) from None


MODEL_RESOLVER = OptionalPart("threatscope.release.registry.resolver", "Finding a model by its name")
TORCH_BACKEND = OptionalPart("threatscope.models.torch_backend", "Running a bundle in PyTorch")
HEAT_MAPS = OptionalPart("threatscope.models.heat_maps", "Drawing heat maps")
