"""The forward pass from a batch to its loss, sped up by mixed precision and CUDA graphs."""

import gc
from copy import deepcopy
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from threatscope.models.batch import Batch, Loss, Targets
from threatscope.models.protocol import Model

TEACHER_SHARE = 0.5  # Of the loss. The labels have the rest.


class LossModule(nn.Module):
    """A model's loss as a module, which DistributedDataParallel can wrap.

    The network runs in `dtype`, and the loss in single precision.
    """

    def __init__(self, model: Model, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.run_network = _Autocast(model, dtype)

    def forward(self, batch: Batch, teacher_targets: Targets | None = None) -> Loss:
        """Return the loss on the batch's labels, blended with that on a teacher's labels for the same images."""
        if teacher_targets is None:
            return self.model.loss(batch, self.run_network)
        run_once = cache(self.run_network.__call__)

        def run_network(images: Tensor, *other_inputs: Any) -> Any:
            """Let one pass serve both losses, unless it takes more than the images, such as the labels."""
            return self.run_network(images, *other_inputs) if other_inputs else run_once(images)

        loss = self.model.loss(batch, run_network)
        teacher_loss = self.model.loss(Batch(batch.images, teacher_targets), run_network)
        return loss._replace(
            total=(1 - TEACHER_SHARE) * loss.total + TEACHER_SHARE * teacher_loss.total,
            parts=loss.parts | {"teacher_loss": torch.stack(list(teacher_loss.parts.values())).sum()},
        )

    def record_cuda_graphs(self, batch_size: int, side: int) -> None:
        """Record the network's forward and backward passes, for batches of square images of `side` pixels.

        Each backward pass then overwrites the gradients of the one before, so they cannot be accumulated.
        """
        gc.collect()  # An earlier run's graphs lie in reference cycles, and hold on to the GPU's memory.
        weights = deepcopy(self.model.state_dict())
        torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)  # Recording has a stream of its own.
        example = torch.rand(batch_size, side, side, 3, device="cuda").permute(0, 3, 1, 2)
        torch.cuda.make_graphed_callables(self.run_network, (example,), allow_unused_input=True)
        self.model.load_state_dict(weights)  # BatchNorm has learnt from the example.


class _Autocast(nn.Module):
    """Runs a model in `dtype`, and returns its outputs in single precision."""

    def __init__(self, model: Model, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.dtype = dtype

    def forward(self, images: Tensor, *other_inputs: Any) -> Any:
        with torch.autocast(images.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False):
            return tree_map_only(Tensor, Tensor.float, self.model(images, *other_inputs))


def fastest_dtype(device: torch.device) -> torch.dtype:
    """Return half precision if the hardware computes in it. Emulated, it is slower than single precision."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32
