"""Pretrained weights: read without running any code from their file, and copied into a model."""

import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from threatscope.config.networks import Network
from threatscope.core.errors import ThreatscopeError, format_list
from threatscope.runtime.bundle import MANIFEST, WEIGHTS, Bundle, Manifest

# What a checkpoint may pickle beside its tensors. None of it is imported: each loads as an `_InertObject`.
ALLOWED_PICKLES = ("ultralytics.", "torch.nn.", "numpy.", "pathlib.", "types.SimpleNamespace", "argparse.Namespace")
# The share of parameters that must match. The rest may be a head for other classes or another task.
MIN_MATCHING_SHARE = 0.7
CHECKPOINT_KEYS = ("ema", "state_dict_ema", "model", "state_dict")  # Ultralytics' and timm's, the better ones first.
# How the names of BatchNorm's buffers end, and those of a timm backbone's normalisation.
STATISTICS = ("running_mean", "running_var", "num_batches_tracked", ".mean", ".std")


@dataclass(frozen=True)
class PretrainedWeights:
    """The tensors of a weights file, by their names in a state dict."""

    path: Path
    tensors: dict[str, Tensor]
    classes: list[str]  # Empty if the file does not name them.
    network: Network | None = None  # Known only for a bundle's weights.

    @property
    def parameter_count(self) -> int:
        """The number of learnt values, which leaves out BatchNorm's statistics."""
        return sum(tensor.numel() for name, tensor in self.tensors.items() if not name.endswith(STATISTICS))

    def share_of(self, parameters: Iterable[Tensor]) -> float:
        """Return the size of `parameters` as a share of all pretrained parameters."""
        return sum(parameter.numel() for parameter in parameters) / self.parameter_count


def manifest_beside(path: Path) -> Manifest | None:
    """Return the manifest of the bundle whose weights are at `path`, or None if they are no bundle's."""
    is_in_bundle = path.name == WEIGHTS and (path.parent / MANIFEST).is_file()
    return Bundle.load(path.parent).manifest if is_in_bundle else None


def read_pretrained(path: Path) -> PretrainedWeights:
    """Read a bundle's weights, a safetensors file, a checkpoint with a pickled model, or a saved state dict."""
    try:
        if manifest := manifest_beside(path):
            return PretrainedWeights(path, load_file(path), manifest.classes, manifest.network)
        if path.suffix == ".safetensors":
            return PretrainedWeights(path, load_file(path), [])
        stored = _unpickle_inertly(path)
    except (pickle.UnpicklingError, SafetensorError, RuntimeError, ValueError, EOFError) as error:
        raise ThreatscopeError(f"{path} cannot be read as weights: {str(error).splitlines()[0]}") from None

    if isinstance(stored, dict):  # A trainer's checkpoint holds the model, or better its moving average.
        stored = next((stored[key] for key in CHECKPOINT_KEYS if stored.get(key)), stored)
    if isinstance(stored, dict):
        tensors = {name: value for name, value in stored.items() if isinstance(value, Tensor)}
        return PretrainedWeights(path, tensors, [])
    names = getattr(stored, "names", [])
    classes = list(names.values() if isinstance(names, dict) else names)
    return PretrainedWeights(path, _state_dict_of(stored), classes)


@torch.no_grad()
def copy_matching_weights(
    pretrained: PretrainedWeights,
    model: nn.Module,
    network_name: str,
    classes: list[str],
    class_layers: Iterable[nn.Module],
    skipped: Iterable[str] = (),
) -> list[Tensor]:
    """Copy the tensors that match by name and shape into `model`, and return the parameters that were filled whole.

    The rows of `class_layers` are matched by class name instead, and tensors named in `skipped` are left out.
    Weights that are mostly another network's are refused.
    """
    pretrained_rows = {name.casefold(): row for row, name in enumerate(pretrained.classes)}
    source_rows = {
        row: pretrained_rows[name.casefold()] for row, name in enumerate(classes) if name.casefold() in pretrained_rows
    }
    by_class = {id(parameter) for layer in class_layers for parameter in layer.parameters()}
    offered = pretrained.tensors.keys() - set(skipped)

    copied = []
    for name, target in model.state_dict(keep_vars=True).items():
        if name not in offered:
            continue
        source = pretrained.tensors[name]
        if id(target) in by_class and pretrained.classes:
            if source.shape[1:] == target.shape[1:]:
                target[list(source_rows)] = source[list(source_rows.values())].to(target.dtype)
                if len(source_rows) == len(classes):
                    copied.append(target)
        elif source.shape == target.shape:
            target.copy_(source)
            if isinstance(target, nn.Parameter):
                copied.append(target)

    larger_count = max(pretrained.parameter_count, sum(parameter.numel() for parameter in model.parameters()))
    matching_share = sum(parameter.numel() for parameter in copied) / larger_count
    if matching_share < MIN_MATCHING_SHARE:
        raise ThreatscopeError(
            f"{pretrained.path} does not fit: only {matching_share:.0%} of the parameters match {network_name}. "
            f"Use unfused weights of {network_name}, or of this very network."
        )
    return copied


class _InertObject:
    """Stands in for a pickled class. It keeps the object's attributes, and does nothing."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.__dict__.update(state)


def _unpickle_inertly(path: Path) -> Any:
    """Load a PyTorch file with an `_InertObject` in place of each class that it names."""
    class_names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    if refused := sorted(name for name in class_names if not name.startswith(ALLOWED_PICKLES)):
        raise ThreatscopeError(
            f"{path} would run {format_list(refused)}, which weights do not need. Save them as safetensors."
        )
    with torch.serialization.safe_globals([(type("Inert", (_InertObject,), {}), name) for name in class_names]):
        return torch.load(path, map_location="cpu", weights_only=True)


def _state_dict_of(module: Any, prefix: str = "") -> dict[str, Tensor]:
    """Return the state dict of a module that was loaded as an `_InertObject`."""
    attributes = getattr(module, "_parameters", {}) | getattr(module, "_buffers", {})
    tensors = {prefix + name: tensor for name, tensor in attributes.items() if isinstance(tensor, Tensor)}
    for name, child in getattr(module, "_modules", {}).items():
        tensors |= _state_dict_of(child, f"{prefix}{name}.")
    return tensors
