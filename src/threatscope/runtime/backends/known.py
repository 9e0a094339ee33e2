"""The backends that this version has, by the name that a bundle's variant gives."""

from threatscope.core.errors import ThreatscopeError, format_list
from threatscope.runtime.backends.onnx import OnnxBackend
from threatscope.runtime.backends.openvino import OpenVinoBackend
from threatscope.runtime.backends.protocol import Backend
from threatscope.runtime.backends.pytorch import TorchBackend
from threatscope.runtime.variant import Target

_BACKENDS: dict[str, Backend] = {
    "onnx": OnnxBackend(),
    "openvino": OpenVinoBackend(),
    "torch": TorchBackend(),
}


def backend_named(name: str) -> Backend:
    """Return the backend that has this name."""
    if name not in _BACKENDS:
        raise ThreatscopeError(
            f"The bundle needs the backend {name}, but this version has only {format_list(_BACKENDS)}. "
            "Upgrade threatscope."
        )
    return _BACKENDS[name]


def is_available(target: Target) -> bool:
    """Return whether this machine has the target's backend and device."""
    return backend_named(target.backend).available(target.device)
