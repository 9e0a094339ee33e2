"""What the look-up of a model gives, whether it goes to a folder, a lane or the registry."""

from typing import NamedTuple

from threatscope.runtime.bundle import Bundle


class ResolvedModel(NamedTuple):
    """A bundle, and what to call it: NAME/VERSION if it is registered or shipped, and otherwise its folder's name."""

    bundle: Bundle
    version: str
