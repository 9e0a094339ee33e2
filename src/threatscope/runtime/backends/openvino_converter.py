"""Puts off the import of OpenVINO's model converter, which takes a tenth of a cold scan and which no scan uses."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

_CONVERTER = "openvino.tools.ovc"


@contextmanager
def converter_deferred() -> Iterator[None]:
    """Import OpenVINO in this block. `openvino.convert_model` is then loaded when it is first used."""
    if "openvino" in sys.modules:
        yield
        return
    modules: dict[str, Any] = sys.modules
    modules[_CONVERTER] = None  # Its import then fails, and OpenVINO goes on without it.
    try:
        yield
    finally:
        del modules[_CONVERTER]
    if not hasattr(modules["openvino"], "__getattr__"):
        modules["openvino"].__getattr__ = _load_converter


def _load_converter(name: str) -> Any:
    if name == "convert_model":
        try:
            return import_module(_CONVERTER).convert_model
        except ModuleNotFoundError:  # threatscope-runtime has no converter.
            raise AttributeError("This OpenVINO has no convert_model. Install the whole of it: openvino.") from None
    raise AttributeError(f"module 'openvino' has no attribute {name!r}")
