"""The Muon optimiser (Jordan et al. 2024), for convolutions.

torch's own takes no convolutions, and works on one matrix at a time, in bfloat16 even where that is emulated.
"""

import math
from collections import defaultdict

import torch
from torch import Tensor
from torch.optim import Optimizer

from threatscope.models.cuda_graphs import GraphedFunction

# The a, b and c of odd polynomials ax + bx³ + cx⁵. In turn, they take all singular values near to 1
# (Amsel et al. 2025, arXiv 2505.16932).
POLYNOMIALS = (
    (8.2872, -23.5959, 17.3004),
    (4.1071, -2.9478, 0.5448),
    (3.9487, -2.9089, 0.5518),
    (3.3184, -2.4885, 0.5100),
)
ADAMW_UPDATE_RMS = 0.2  # Updates are scaled to the usual size of AdamW's, so that the two take like rates.


class Muon(Optimizer):
    """Steps along the Nesterov momentum, with its singular values made equal."""

    def __init__(self, weights: list[Tensor], lr: float, momentum: float, decay: float, dtype: torch.dtype) -> None:
        """`weights` are convolution kernels. Their updates are orthogonalised in `dtype`."""
        super().__init__(weights, {"lr": lr, "beta": momentum, "weight_decay": decay})
        self.dtype = torch.float32 if dtype == torch.float16 else dtype  # The range of float16 is too narrow.
        self.orthogonalise = GraphedFunction(orthogonalise)

    @torch.no_grad()
    def step(self) -> None:
        """Update the kernels that have a gradient. Those of one shape are handled as one batch."""
        (group,) = self.param_groups
        weights_by_shape = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                weights_by_shape[weight.shape].append(weight)
        for weights in weights_by_shape.values():
            self._update(weights, group["lr"], group["beta"], group["weight_decay"])

    def _update(self, weights: list[Tensor], lr: float, beta: float, weight_decay: float) -> None:
        """Take one Muon step on kernels of one shape: orthogonalised Nesterov momentum, and weight decay."""
        # A kernel is a matrix with a row for each output channel. The order of its columns does not matter, so the
        # channels go last, as they lie in memory.
        gradients = torch.stack([weight.grad.permute(0, 2, 3, 1) for weight in weights])
        state = self.state[weights[0]]
        if "momentum" not in state:
            state["momentum"] = torch.zeros_like(gradients)
        state["momentum"].lerp_(gradients, 1 - beta)
        lookahead = gradients.lerp_(state["momentum"], beta)

        matrices = lookahead.flatten(2).to(self.dtype)
        updates = self.orthogonalise(matrices).reshape(gradients.shape).float().permute(0, 1, 4, 2, 3)
        scale = ADAMW_UPDATE_RMS * math.sqrt(max(matrices.shape[1:]))
        torch._foreach_mul_(weights, 1 - lr * weight_decay)
        torch._foreach_add_(weights, updates.unbind(), alpha=-lr * scale)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Return (N, rows, columns) matrices with their singular vectors kept and their singular values near to 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x = matrices / (1.01 * matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)  # Beyond 1, the polynomials run away.
    for a, b, c in POLYNOMIALS:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
