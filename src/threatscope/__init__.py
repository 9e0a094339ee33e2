"""Threat detectors, from labelled images to a registered model."""

from typing import TYPE_CHECKING, Any

from threatscope.core.environment import stay_offline

if TYPE_CHECKING:
    from threatscope.runtime.detector import Detector

__all__ = ["Detector"]

# The libraries read these switches when they are imported, and any of our modules may be the first to do so.
stay_offline()


def __getattr__(name: str) -> Any:
    if name == "Detector":
        from threatscope.runtime.detector import Detector

        return Detector
    raise AttributeError(f"module 'threatscope' has no attribute {name!r}")
