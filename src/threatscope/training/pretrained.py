"""Pretrained weights: read without running code from the file, and carried into an edited network."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from threatscope.config.networks import Network
from threatscope.core.errors import ThreatscopeError, format_list
from threatscope.models.ultralytics.edits import edit
from threatscope.models.ultralytics.levels import SILENCE, class_branches
from threatscope.models.ultralytics.networks import build, build_stock
from threatscope.runtime.bundle import MANIFEST, WEIGHTS, Bundle

# What an Ultralytics checkpoint pickles beside its tensors. None of it is imported: each loads as an `_Inert`.
ALLOWED = ("ultralytics.", "torch.nn.", "numpy.", "pathlib.", "types.SimpleNamespace", "argparse.Namespace")
# Switches that change no weight's name or shape.
_SAME_WEIGHTS = {"box_loss", "inner_ratio", "class_loss", "activation"}
LEAST_FIT = 0.7  # The rest may be a head for other classes or another task.


@dataclass(frozen=True)
class Donor:
    path: Path
    tensors: dict[str, Tensor]
    classes: list[str]
    network: Network | None = None


class _Inert:
    """Keeps a pickled object's attributes, and does nothing."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.__dict__.update(state)


def read_donor(path: Path) -> Donor:
    """A bundle's weights, a safetensors file, an Ultralytics checkpoint or a saved state dict."""
    try:
        if path.name == WEIGHTS and (path.parent / MANIFEST).is_file():
            manifest = Bundle.load(path.parent).manifest
            return Donor(path, load_file(path), manifest.classes, manifest.network)
        if path.suffix == ".safetensors":
            return Donor(path, load_file(path), [])
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        if refused := sorted(name for name in named if not name.startswith(ALLOWED)):
            raise ThreatscopeError(
                f"{path} would run {format_list(refused)}, which weights do not need. Save them as safetensors."
            )
        with torch.serialization.safe_globals([(type("Inert", (_Inert,), {}), name) for name in named]):
            stored = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, SafetensorError, RuntimeError, ValueError) as error:
        raise ThreatscopeError(f"{path} cannot be read as weights: {str(error).splitlines()[0]}") from None
    model = (stored.get("ema") or stored.get("model") or stored) if isinstance(stored, dict) else stored
    if isinstance(model, dict):
        return Donor(path, {name: value for name, value in model.items() if isinstance(value, Tensor)}, [])
    names = getattr(model, "names", [])
    return Donor(path, _tensors(model), list(names.values() if isinstance(names, dict) else names))


def build_from(donor: Donor, network: Network, classes: list[str]) -> tuple[nn.Module, float]:
    """The network with the donor's weights, and the share of the donor's parameters that it carries."""
    shape = network.model_dump(exclude=_SAME_WEIGHTS)
    already_edited = donor.network is not None and donor.network.model_dump(exclude=_SAME_WEIGHTS) == shape
    model = (build if already_edited else build_stock)(network, len(classes))
    loaded = _load(model, donor, classes)
    offered = sum(tensor.numel() for name, tensor in donor.tensors.items() if name.endswith(("weight", "bias")))
    fit = sum(weight.numel() for weight in loaded) / max(offered, sum(w.numel() for w in model.parameters()))
    if fit < LEAST_FIT:
        raise ThreatscopeError(
            f"{donor.path} does not fit: only {fit:.0%} of the parameters match {network.stock_name}. "
            f"Use unfused weights of {network.stock_name}, or of this very network."
        )
    transplanted = [] if already_edited else edit(model, network, pretrained=True)
    alive = {id(weight) for module in (model, *transplanted) for weight in module.parameters()}
    return model, sum(weight.numel() for weight in loaded if id(weight) in alive) / offered


@torch.no_grad()
def _load(model: nn.Module, donor: Donor, classes: list[str]) -> list[Tensor]:
    """Copy what matches by name and shape; a class's own output goes by the class's name. Returns those parameters."""
    known = {name.casefold(): row for row, name in enumerate(donor.classes)}
    rows = {row: known[name.casefold()] for row, name in enumerate(classes) if name.casefold() in known}
    outputs = _class_outputs(model)
    loaded = []
    for name, own in model.state_dict(keep_vars=True).items():
        given = donor.tensors.get(name)
        if given is None or (id(own) in outputs and (given == SILENCE).all()):  # The new data may need that level.
            continue
        if id(own) in outputs and donor.classes:
            if given.shape[1:] == own.shape[1:]:
                own[list(rows)] = given[list(rows.values())].to(own.dtype)
                loaded += [own] if len(rows) == len(classes) else []
        elif given.shape == own.shape:
            own.copy_(given)
            loaded += [own] if isinstance(own, nn.Parameter) else []
    return loaded


def _class_outputs(model: nn.Module) -> set[int]:
    head = model.model[-1]
    layers = [branch[-1] for branches in class_branches(head) for branch in branches]
    layers += [layer for name, layer in head.named_children() if name.endswith("score_head")]  # RT-DETR
    return {id(weight) for layer in layers for weight in layer.parameters()}


def _tensors(module: Any, prefix: str = "") -> dict[str, Tensor]:
    """The state dict of a module that was loaded inert."""
    own = getattr(module, "_parameters", {}) | getattr(module, "_buffers", {})
    tensors = {prefix + name: tensor for name, tensor in own.items() if isinstance(tensor, Tensor)}
    for name, child in getattr(module, "_modules", {}).items():
        tensors |= _tensors(child, f"{prefix}{name}.")
    return tensors
