"""Threat detectors, from labelled images to a model in service. docs/python.md is the guide to these names."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from threatscope.core.environment import limit_threads, stay_offline
from threatscope.core.errors import ImageError, ThreatscopeError, UsageError
from threatscope.core.logs import logging_to_stderr
from threatscope.runtime.full_install import MissingNamesFinder, is_full_install, needs_full_install

if TYPE_CHECKING:
    from threatscope.api.datasets import DatasetCheck, DatasetDiff, check, convert, diff
    from threatscope.api.deliveries import Delivery
    from threatscope.api.evaluation import Evaluation, ModelComparison, evaluate
    from threatscope.api.project import Project
    from threatscope.api.releases import History, PromotionResult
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
    "threatscope.api.status": ("Status",),
    "threatscope.api.upgrades": ("Upgrade",),
    "threatscope.models.batch": ("Batch", "Loss", "Targets"),
    "threatscope.models.candidates": ("CandidateBatch", "best_classes"),
    "threatscope.models.protocol": ("Model", "Traits"),
}
_MISSING_NAMES: list[str] = []

if not is_full_install():
    _MISSING_NAMES = [name for names in _FULL_INSTALL_NAMES_BY_MODULE.values() for name in names]
    __all__ = [name for name in __all__ if name not in _MISSING_NAMES]
    sys.meta_path.append(MissingNamesFinder(_MISSING_NAMES))

# The libraries read these switches when they are imported, and any of our modules may be the first to do so.
stay_offline()
limit_threads()


def __getattr__(name: str) -> Any:
    if name in _MISSING_NAMES:
        raise AttributeError(needs_full_install(f"threatscope.{name}"))
    for module, names in (_NAMES_BY_MODULE | _FULL_INSTALL_NAMES_BY_MODULE).items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'threatscope' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
