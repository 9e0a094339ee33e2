"""Copies pretrained weights into one of the detectors that are built on torchvision.

They may be a bundle's, the state dict of torchvision's own detector, or an ImageNet classifier's.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from threatscope.config.networks import IMAGENET_BACKBONES, Network
from threatscope.core.errors import ThreatscopeError
from threatscope.models.layers.doam import with_edge_channel
from threatscope.models.pretrained import PretrainedWeights

BODY = "backbone.body."
# torchvision's published files are older than its wrapping of these convolutions in sequences.
OLD_NAMES = {
    r"(backbone\.fpn\.(?:inner|layer)_blocks\.\d)\.(weight|bias)": r"\1.0.\2",
    r"(rpn\.head\.conv)\.(weight|bias)": r"\1.0.0.\2",
}


class ClassRows(NamedTuple):
    """A layer whose outputs are ordered by anchor, then by class, and then by whatever values a class has."""

    layer: nn.Module
    anchors: int = 1
    has_background: bool = False  # The background comes before the first class.
    may_be_shared: bool = False  # In torchvision's own detector, each anchor has one row for all classes.


@torch.no_grad()
def load_pretrained(
    model: nn.Module,
    network: Network,
    classes: list[str],
    pretrained: PretrainedWeights,
    class_rows: Sequence[ClassRows],
) -> float:
    """Copy what fits into `model`, and return the share of the pretrained parameters that it took.

    The rows of a class are matched by its name, if the file names its classes. Another backbone's weights are refused.
    """
    tensors = _by_our_names(model, pretrained.tensors)
    rows_of_parameter = {id(parameter): rows for rows in class_rows for parameter in rows.layer.parameters()}
    has_edge_channel = network.doam and not network.backbone
    copied = {}
    for name, target in model.state_dict(keep_vars=True).items():
        if name not in tensors:
            continue
        source = tensors[name]
        if has_edge_channel and target is model.backbone.body.first_convolution.weight and source.shape[1] == 3:
            source = with_edge_channel(source)
        rows = rows_of_parameter.get(id(target))
        if rows and rows.may_be_shared and not pretrained.classes and len(source) == rows.anchors:
            source = source.repeat_interleave(len(classes), 0)
        if rows and pretrained.classes:
            if _copy_class_rows(source, pretrained.classes, target, classes, rows):
                copied[name] = tensors[name]
        elif source.shape == target.shape:
            target.copy_(source)
            copied[name] = tensors[name]

    if not network.backbone:  # A bundle names its timm backbone, and that has been compared.
        _check_backbone_fits(model, network, pretrained, tensors, copied)
    return pretrained.share_of(copied[name] for name, _ in model.named_parameters() if name in copied)


def _by_our_names(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a file's tensors by the names that they have in `model`."""
    if not any(name.startswith("backbone.") for name in tensors):
        return {BODY + name: tensor for name, tensor in model.backbone.body.from_classifier(tensors).items()}
    for old_name, new_name in OLD_NAMES.items():
        tensors = {re.sub(old_name, new_name, name): tensor for name, tensor in tensors.items()}
    return model.backbone.body.from_detector(tensors)


def _copy_class_rows(
    source: Tensor, source_classes: list[str], target: Tensor, classes: list[str], rows: ClassRows
) -> bool:
    """Copy the rows of the classes that both tensors have, and return whether that filled `target`."""
    if source.shape[1:] != target.shape[1:]:
        return False
    background = [None] if rows.has_background else []
    source_names = [*background, *map(str.casefold, source_classes)]
    target_names = [*background, *map(str.casefold, classes)]
    source = source.unflatten(0, (rows.anchors, len(source_names), -1))
    target = target.unflatten(0, (rows.anchors, len(target_names), -1))
    for place, name in enumerate(target_names):
        if name in source_names:
            target[:, place] = source[:, source_names.index(name)]
    return set(target_names) <= set(source_names)


def _check_backbone_fits(
    model: nn.Module,
    network: Network,
    pretrained: PretrainedWeights,
    tensors: dict[str, Tensor],
    copied: dict[str, Tensor],
) -> None:
    """Refuse weights that leave part of the backbone untrained, or that are those of a deeper one."""
    body = model.backbone.body
    needed = [name for name, _ in body.named_parameters() if not name.startswith(body.new_layers)]
    missing = [name for name in needed if BODY + name not in copied]
    surplus = [name.removeprefix(BODY) for name in tensors.keys() - copied.keys() if name.startswith(BODY)]
    if missing or surplus:
        problem = f"it lacks {missing[0]}, or has it in another shape" if missing else f"it also has {min(surplus)}"
        backbone = IMAGENET_BACKBONES[network.base][network.size].partition(".")[0]
        raise ThreatscopeError(
            f"{pretrained.path} does not fit the backbone of {network.stock_name}: {problem}. "
            f"Use weights of {backbone}, or of a detector that is built on it."
        )
