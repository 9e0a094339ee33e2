"""Threat detectors, from labelled images to a model in service. docs/python.md is the guide to these names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from threatscope.core.environment import limit_threads, stay_offline
from threatscope.core.errors import ImageError, ThreatscopeError, UsageError
from threatscope.core.logs import logging_to_stderr
from threatscope.runtime.full_install import is_full_install, refuse_name

if TYPE_CHECKING:
    from threatscope.api.datasets import DatasetCheck, DatasetDiff, check, convert, diff
    from threatscope.api.deliveries import Delivery
    from threatscope.api.evaluation import Evaluation, ModelComparison, evaluate
    from threatscope.api.project import Project
    from threatscope.api.releases import History, PromotionResult
    from threatscope.api.shipments import Shipment
    from threatscope.api.status import Status
    from threatscope.api.upgrades import Upgrade
    from threatscope.config.networks import Network
    from threatscope.core.model_interface import ModelInterface
    from threatscope.core.results import Detection, Result
    from threatscope.core.units import UnitResult
    from threatscope.models.batch import Batch, Loss, Targets
    from threatscope.models.candidates import CandidateBatch, best_classes
    from threatscope.models.protocol import Model, Traits
    from threatscope.runtime.detector import Detector
    from threatscope.runtime.explanations import Explanation

    # At run time `__getattr__` gives this list, without the names that threatscope-runtime lacks.
    __all__ = [
        "Batch",
        "CandidateBatch",
        "DatasetCheck",
        "DatasetDiff",
        "Delivery",
        "Detection",
        "Detector",
        "Evaluation",
        "Explanation",
        "History",
        "ImageError",
        "Loss",
        "Model",
        "ModelComparison",
        "ModelInterface",
        "Network",
        "Project",
        "PromotionResult",
        "Result",
        "Shipment",
        "Status",
        "Targets",
        "ThreatscopeError",
        "Traits",
        "UnitResult",
        "Upgrade",
        "UsageError",
        "best_classes",
        "check",
        "convert",
        "diff",
        "evaluate",
        "logging_to_stderr",
    ]

# Each module is imported on the first use of one of its names. A lane that only scans never loads the pipeline.
_NAMES_BY_MODULE = {
    "threatscope.config.networks": ("Network",),
    "threatscope.core.model_interface": ("ModelInterface",),
    "threatscope.core.results": ("Detection", "Result"),
    "threatscope.core.units": ("UnitResult",),
    "threatscope.runtime.detector": ("Detector",),
    "threatscope.runtime.explanations": ("Explanation",),
}
_FULL_INSTALL_NAMES_BY_MODULE = {
    "threatscope.api.datasets": ("DatasetCheck", "DatasetDiff", "check", "convert", "diff"),
    "threatscope.api.deliveries": ("Delivery",),
    "threatscope.api.evaluation": ("Evaluation", "ModelComparison", "evaluate"),
    "threatscope.api.project": ("Project",),
    "threatscope.api.releases": ("History", "PromotionResult"),
    "threatscope.api.shipments": ("Shipment",),
    "threatscope.api.status": ("Status",),
    "threatscope.api.upgrades": ("Upgrade",),
    "threatscope.models.batch": ("Batch", "Loss", "Targets"),
    "threatscope.models.candidates": ("CandidateBatch", "best_classes"),
    "threatscope.models.protocol": ("Model", "Traits"),
}

# The libraries read these switches when they are imported, and any of our modules may be the first to do so.
stay_offline()
limit_threads()


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return __dir__()
    for module, names in _installed_names_by_module().items():
        if name in names:
            return getattr(import_module(module), name)
    if any(name in names for names in _FULL_INSTALL_NAMES_BY_MODULE.values()):
        refuse_name(f"threatscope.{name}")
    raise AttributeError(f"module 'threatscope' has no attribute {name!r}")


def __dir__() -> list[str]:
    lazy_names = [name for names in _installed_names_by_module().values() for name in names]
    return sorted(["ImageError", "ThreatscopeError", "UsageError", "logging_to_stderr", *lazy_names])


def _installed_names_by_module() -> dict[str, tuple[str, ...]]:
    return _NAMES_BY_MODULE | _FULL_INSTALL_NAMES_BY_MODULE if is_full_install() else _NAMES_BY_MODULE
