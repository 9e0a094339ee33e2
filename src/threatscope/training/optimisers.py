"""The optimisers of a plan: the papers' SGD and AdamW as Ultralytics groups them, or Muon."""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from threatscope.training.cuda_graphs import Replayed
from threatscope.training.recipes import Plan

ADAM_LR_SHARE = 1 / 3  # Of Muon's, for what it leaves to AdamW.
# Odd polynomials that take all singular values near to 1 (Amsel et al. 2025, arXiv 2505.16932).
POLYNOMIALS = (
    (8.2872, -23.5959, 17.3004),
    (4.1071, -2.9478, 0.5448),
    (3.9487, -2.9089, 0.5518),
    (3.3184, -2.4885, 0.5100),
)


def optimisers(model: nn.Module, plan: Plan, dtype: torch.dtype) -> list[Optimizer]:
    """Each group keeps its full rate as `peak_lr`, and the rate that its warm-up starts from as `first_lr`."""
    # Convolutions that a BatchNorm follows have no bias. The first one and depthwise ones are hardly matrices.
    hidden = [
        layer.weight
        for layer in model.modules()
        if plan.optimizer == "Muon" and isinstance(layer, nn.Conv2d) and layer.bias is None
        if min(layer.weight.shape[:2]) > 3
    ]
    taken = set(map(id, hidden))
    rest = {name: own for name, own in model.named_parameters() if own.requires_grad and id(own) not in taken}
    biases = [own for name, own in rest.items() if "bias" in name]
    scales = [own for name, own in rest.items() if "bias" not in name and own.ndim == 1]
    weights = [own for name, own in rest.items() if "bias" not in name and own.ndim > 1]
    groups = [
        {"params": weights, "weight_decay": plan.weight_decay},
        {"params": scales, "weight_decay": 0.0},
        {"params": biases, "weight_decay": 0.0, "first_lr": 0.1 if plan.optimizer == "SGD" else 0.0},
    ]
    # Fused, because stepping many small tensors one by one is slow on a CPU too.
    if plan.optimizer == "SGD":
        # If float16 overflows in the first step, as it is meant to, fused SGD is left with a momentum of garbage.
        chosen = [SGD(groups, plan.lr, plan.momentum, nesterov=True, fused=dtype != torch.float16)]
    elif plan.optimizer == "AdamW":
        chosen = [AdamW(groups, plan.lr, (plan.momentum, 0.999), fused=True)]
    else:
        muon = Muon(hidden, plan.lr, plan.momentum, plan.weight_decay, dtype)
        chosen = [AdamW(groups, plan.lr * ADAM_LR_SHARE, (0.9, 0.99), fused=True), muon]
    for group in (group for optimiser in chosen for group in optimiser.param_groups):
        group.update(peak_lr=group["lr"], first_lr=group.get("first_lr", 0.0))
    return chosen


class Muon(Optimizer):
    """Steps along the momentum with its singular values made equal (Jordan et al. 2024).

    torch's own takes no convolutions, and works on one matrix at a time, in bfloat16 even where that is emulated.
    """

    def __init__(self, weights: list[Tensor], lr: float, momentum: float, decay: float, dtype: torch.dtype) -> None:
        super().__init__(weights, {"lr": lr, "beta": momentum, "weight_decay": decay})
        self.dtype = torch.float32 if dtype == torch.float16 else dtype  # Its range is too narrow.
        self.orthogonalised = Replayed(orthogonalised)

    @torch.no_grad()
    def step(self) -> None:
        (group,), by_shape = self.param_groups, defaultdict(list)
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            by_shape[weight.shape].append(weight)
        for (rows, *columns), weights in by_shape.items():
            # With the channels last, as they lie in memory. The order of the columns does not matter.
            gradients = torch.stack([weight.grad.permute(0, 2, 3, 1) for weight in weights])
            if "momentum" not in (state := self.state[weights[0]]):
                state["momentum"] = torch.zeros_like(gradients)
            ahead = gradients.lerp_(state["momentum"].lerp_(gradients, 1 - group["beta"]), group["beta"])
            updates = self.orthogonalised(ahead.flatten(2).to(self.dtype)).reshape(gradients.shape)
            size = 0.2 * math.sqrt(max(rows, math.prod(columns)))  # That of a step of AdamW's.
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_add_(weights, updates.float().permute(0, 1, 4, 2, 3).unbind(), alpha=-group["lr"] * size)


def orthogonalised(matrices: Tensor) -> Tensor:
    """Each of (N, rows, columns), with its singular vectors kept and its singular values near to 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    x = matrices / (1.01 * matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)  # Beyond 1 the polynomials run away.
    for a, b, c in POLYNOMIALS:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
