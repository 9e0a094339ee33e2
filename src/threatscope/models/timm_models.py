"""Finds timm's models by name, and builds them with or without a classifier's weights. timm downloads nothing here.

timm is imported only when it is used, because it takes seconds to load and most networks do not need it.
"""

import difflib
import logging
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from threatscope.config.backbones import timm_architecture
from threatscope.core.errors import ThreatscopeError, format_list
from threatscope.models.pretrained import PretrainedWeights


def pretrained_config(name: str) -> Any:
    """Return timm's `PretrainedCfg` for a name. A name without a tag gets that of timm's default tag."""
    import timm

    architecture = timm_architecture(name)
    if not timm.is_model(architecture):
        near_names = difflib.get_close_matches(architecture.lower(), timm.list_models(), n=4)
        hint = f"Did you mean {format_list(near_names)}?" if near_names else "`timm.list_models()` lists them."
        raise ThreatscopeError(
            f"timm {timm.__version__} has no model {architecture}. {hint} "
            "For a file of another name, write backbone: NAME and weights: FILE."
        )
    try:
        return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        tagged_names = timm.models.get_arch_pretrained_cfgs(architecture)
        raise ThreatscopeError(f"timm has no weights named {name}. Use {format_list(tagged_names)}.") from None


def tagged_name(name: str) -> str:
    """Return the name with its tag, which is timm's default one if it has none."""
    tag = pretrained_config(name).tag
    return f"{timm_architecture(name)}.{tag}" if tag else name


def create_feature_extractor(name: str, tensors: dict[str, Tensor] | None = None) -> nn.Module:
    """Return a model that gives a list of feature maps. It takes what fits of a whole classifier's `tensors`."""
    import timm

    logging.getLogger("timm").setLevel(logging.ERROR)  # It would warn of the classifying layers that are left over.
    if not tensors:  # Given no tensors, timm would download some.
        return timm.create_model(name, features_only=True)
    return timm.create_model(name, features_only=True, pretrained=True, pretrained_cfg_overlay={"state_dict": tensors})


def feature_extractor_weights(name: str, pretrained: PretrainedWeights) -> dict[str, Tensor]:
    """Turn a classifier's weights into the state dict of its feature extractor. Another model's are refused."""
    import timm

    def misfit(problem: str) -> ThreatscopeError:
        return ThreatscopeError(
            f"{pretrained.path} does not fit the backbone {timm_architecture(name)}: {problem}. "
            "Give a state dict of that model of timm's, or a bundle's folder."
        )

    tensors = timm.models.clean_state_dict(pretrained.tensors)
    # timm renames older files' tensors, and passes over missing ones. Loading NaNs shows what the file leaves unset.
    markers = {
        key: torch.full_like(tensor, torch.nan) if tensor.is_floating_point() else tensor
        for key, tensor in tensors.items()
    }
    try:
        marked = create_feature_extractor(name, markers)
    except Exception as error:  # Each of timm's models converts a file in its own way, and fails in its own way.
        raise misfit(" ".join(str(error).split())[:200]) from None
    for key, tensor in marked.state_dict(keep_vars=True).items():
        is_learnt = isinstance(tensor, nn.Parameter) or key.endswith("running_var")
        if is_learnt and not tensor.isnan().any():
            raise misfit(f"it lacks {key}")

    expected = _count_by_kind(timm.create_model(name).state_dict())
    for kind, count in _count_by_kind(tensors).items():
        if count > expected.get(kind, count):
            raise misfit(f"it is deeper, with {count} of {kind} instead of {expected[kind]}")
    return create_feature_extractor(name, tensors).state_dict()


def _count_by_kind(tensor_names: Iterable[str]) -> Counter[str]:
    """Count the names that differ only in the numbers of their stages and blocks, such as `layer1.N.conv1.weight`."""
    return Counter(re.sub(r"(?<=\.)\d+(?=\.)", "N", name) for name in tensor_names)
