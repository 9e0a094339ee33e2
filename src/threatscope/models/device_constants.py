"""Small constant tensors for code that a CUDA graph records. A graph cannot record their upload from the host."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor


def device_constant(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return (N,) `values` as a tensor that must not be written to. It is uploaded to a GPU once, and never freed."""
    if device.type == "cpu":  # Models are exported on a CPU, and a tensor that an exporter traces must not be kept.
        return torch.tensor(values, dtype=dtype)
    return _upload(tuple(values), dtype, device)


@cache
def _upload(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # A later caller may need gradients.
        return torch.tensor(values, dtype=dtype, device=device)
