"""From a batch to its loss, as fast as the device allows."""

import gc
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from threatscope.models.batch import Batch as ModelBatch
from threatscope.models.batch import Targets
from threatscope.training.batches import Batch


class Losses(nn.Module):
    """The network runs in `dtype`, and its loss in single precision."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.predict = model, _InPrecision(model, dtype)

    def forward(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor], Tensor | None]:
        """The loss, its named parts, and each cell's best score at the finest level if the network has cells."""
        targets = Targets(batch["batch_idx"], batch["cls"][:, 0], batch["bboxes"], batch.get("masks"))
        return self.model.loss(ModelBatch(batch["img"], targets), self.predict)

    def record(self, pictures: int, side: int) -> None:
        """Make the network's two passes CUDA graphs. Each backward pass then overwrites the last's gradients."""
        gc.collect()  # An earlier run's graphs lie in reference cycles, and hold on to the GPU's memory.
        before = deepcopy(self.model.state_dict())
        torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)  # It records on a stream of its own.
        example = torch.rand(pictures, side, side, 3, device="cuda").permute(0, 3, 1, 2)
        torch.cuda.make_graphed_callables(self.predict, (example,), allow_unused_input=True)
        self.model.load_state_dict(before)  # BatchNorm has learnt from the example.


class _InPrecision(nn.Module):
    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.dtype = model, dtype

    def forward(self, images: Tensor) -> Any:
        with torch.autocast(images.device.type, self.dtype, self.dtype != torch.float32, cache_enabled=False):
            return tree_map_only(Tensor, Tensor.float, self.model(images))


def fast_dtype(device: torch.device) -> torch.dtype:
    """Half precision where the hardware computes in it. Emulated, it is slower than single."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32
