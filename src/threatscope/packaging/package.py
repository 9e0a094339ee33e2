"""Weights to bundle: chooses how the network is run, calibrates its thresholds, and fits its checks on images."""

from typing import NamedTuple

import polars as pl

from threatscope.config.package import Package
from threatscope.core.errors import ThreatscopeError
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.storage import Shards
from threatscope.packaging.accuracy_check import VariantComparison, compare_variants
from threatscope.packaging.finishing import finish_bundle
from threatscope.packaging.variant_candidates import VariantCandidates
from threatscope.runtime.backends.known import is_available
from threatscope.runtime.bundle import Bundle
from threatscope.runtime.variant import NAMED_TARGETS, Target
from threatscope.user_code.loading import explain_errors

# The targets that each value of `package.runtime` tries, in order. The reference is a built-in network's last resort.
TARGETS_BY_RUNTIME = {
    "cuda": ["cuda"],
    "int8": ["int8", "int8-backbone", "openvino"],
    "openvino": ["openvino"],
    "torch": [],
}
ASPECT_QUANTILE = 0.99  # Stands for the most elongated training images, so that a stray one decides nothing.


class PackagedModel(NamedTuple):
    """A bundle that is ready to be saved, and how it came about."""

    bundle: Bundle
    val_map50: float  # On all validation images.
    comparison: VariantComparison


def package_weights(
    trained: Bundle, dataset: Dataset, images: Shards, settings: Package, is_quick_run: bool = False
) -> PackagedModel:
    """Make the bundle to serve from the one that training left. `images` holds the dataset's original files.

    The variant is the first, in a fixed order, that scores as well as PyTorch on validation data. Nothing is timed, so
    the choice is the same on every run. `is_quick_run` lets `runtime: auto` skip INT8, which takes long to make.
    """
    user_network = trained.manifest.network.code
    runtime: str = settings.runtime
    if user_network and runtime == "auto":  # Only a graph can serve it, even on a machine with a GPU.
        runtime = _graph_runtime(is_quick_run)
    targets = targets_to_try(runtime, is_quick_run)
    tiling = {"aspect": _training_aspect(dataset), "tile": settings.tile}
    preprocessing = trained.manifest.preprocessing.model_copy(update=tiling)
    variant = trained.manifest.variant
    if any(target.device == "cuda" for target in targets):  # Crops of many shapes would break a GPU's batches up.
        variant = variant.model_copy(update={"crop_margin": None})
    bundle = trained.with_changes({}, preprocessing=preprocessing, variant=variant, package=settings)

    with explain_errors(user_network):
        comparison = compare_variants(VariantCandidates(bundle, dataset, images), targets, dataset, images)
    if user_network and (
        comparison.accepted is None or comparison.accepted.detector.manifest.variant.backend == "torch"
    ):
        figures = "\n".join(f"  {variant}" for variant in comparison.all_scored)
        raise user_network.error(
            "It can be served only from its graph, and no graph scores as well as PyTorch. A graph is traced on one "
            f"image, so `candidates` must not branch on a tensor's values or turn its shape into numbers.\n{figures}"
        )
    bundle, val_map50 = finish_bundle(comparison.accepted or comparison.reference, dataset, images)
    return PackagedModel(bundle, val_map50, comparison)


def targets_to_try(runtime: str, is_quick_run: bool) -> list[Target]:
    """Return the targets that a value of `package.runtime` stands for on this machine, in the order to try them."""
    if runtime == "auto":
        runtime = _automatic_runtime(is_quick_run)
    targets = [NAMED_TARGETS[name] for name in TARGETS_BY_RUNTIME[runtime]]
    for target in targets:
        if not is_available(target):
            lacking = "GPU" if target.device == "cuda" else target.backend
            raise ThreatscopeError(f"package.runtime is {runtime}, but this machine has no {lacking} to score it on.")
    return targets


def _automatic_runtime(is_quick_run: bool) -> str:
    if is_available(NAMED_TARGETS["cuda"]):
        return "cuda"
    return _graph_runtime(is_quick_run)


def _graph_runtime(is_quick_run: bool) -> str:
    return "openvino" if is_quick_run else "int8"


def _training_aspect(dataset: Dataset) -> float:
    """Return the longer side over the shorter, of the most elongated training images."""
    aspect = pl.max_horizontal("width", "height") / pl.min_horizontal("width", "height")
    return dataset.in_split("train").images.select(aspect.quantile(ASPECT_QUANTILE)).item()
