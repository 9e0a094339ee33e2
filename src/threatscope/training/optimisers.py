"""A plan's optimisers: the papers' SGD and AdamW, with the parameters grouped as Ultralytics groups them, or Muon."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from threatscope.models.protocol import Model
from threatscope.training.muon import Muon
from threatscope.training.plan import Plan

ADAM_LR_SHARE = 1 / 3  # Of Muon's rate, for the parameters that Muon leaves to AdamW.
MIN_MUON_CHANNELS = 4  # The first convolution and depthwise ones have fewer, and are hardly matrices.
MAX_FAST_DEPTHWISE_SIDE = 3  # A CPU has no fast code for the gradient of a wider depthwise kernel.


def freeze_backbone_parts(model: Model, plan: Plan) -> None:
    """Stop the gradients of the pretrained parameters that the plan leaves as they are."""
    for parameter in model.backbone_parameters():
        is_depthwise = parameter.ndim == 4 and parameter.shape[1] == 1
        is_slow = is_depthwise and parameter.shape[-1] > MAX_FAST_DEPTHWISE_SIDE
        if plan.backbone_lr == 0 or (plan.frozen_wide_kernels and is_slow):
            parameter.requires_grad_(False)


def build_optimisers(model: Model, plan: Plan, dtype: torch.dtype) -> list[Optimizer]:
    """Return the optimisers that share the model's parameters, with the main one last. The network runs in `dtype`.

    Each parameter group keeps its full rate as `peak_lr`, and the rate that its warm-up starts from as `first_lr`.
    """
    in_backbone = set(model.backbone_parameters())
    muon_weights = []
    if plan.optimizer == "Muon":
        muon_weights = [weight for weight in _hidden_convolution_weights(model) if weight not in in_backbone]
    groups = _parameter_groups(model, plan, set(model.parameters()) - in_backbone - set(muon_weights))
    if in_backbone:
        own_rate = {"lr": plan.backbone_lr, "first_lr": 0.0}
        groups += [group | own_rate for group in _parameter_groups(model, plan, in_backbone)]
    # They are fused, because stepping many small tensors one by one is slow on a CPU too.
    if plan.optimizer == "SGD":
        # If float16 overflows in the first step, as it is meant to, fused SGD is left with a momentum of garbage.
        optimisers = [SGD(groups, plan.lr, plan.momentum, nesterov=True, fused=dtype != torch.float16)]
    elif plan.optimizer == "AdamW":
        optimisers = [AdamW(groups, plan.lr, (plan.momentum, 0.999), fused=True)]
    else:
        optimisers = [AdamW(groups, plan.lr * ADAM_LR_SHARE, (0.9, 0.99), fused=True)]
        if muon_weights:
            optimisers.append(Muon(muon_weights, plan.lr, plan.momentum, plan.weight_decay, dtype))
    for optimiser in optimisers:
        for group in optimiser.param_groups:
            group["peak_lr"] = group["lr"]
            group.setdefault("first_lr", 0.0)
    return optimisers


def _hidden_convolution_weights(model: nn.Module) -> list[Tensor]:
    """Return the kernels that suit Muon. A hidden convolution is known by having no bias, as BatchNorm follows it."""
    return [
        layer.weight
        for layer in model.modules()
        if isinstance(layer, nn.Conv2d) and layer.bias is None and min(layer.weight.shape[:2]) >= MIN_MUON_CHANNELS
    ]


def _parameter_groups(model: nn.Module, plan: Plan, parameters: set[Tensor]) -> list[dict[str, Any]]:
    """Sort trainable `parameters` into weights, which decay, and normalisation scales and biases, which do not."""
    weights = []
    scales = []
    biases = []
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad or parameter not in parameters:
            continue
        if "bias" in name:
            biases.append(parameter)
        elif parameter.ndim > 1:
            weights.append(parameter)
        else:
            scales.append(parameter)
    return [
        {"params": weights, "weight_decay": plan.weight_decay},
        {"params": scales, "weight_decay": 0.0},
        {"params": biases, "weight_decay": 0.0, "first_lr": plan.first_bias_lr if plan.optimizer == "SGD" else 0.0},
    ]
