"""A function of one tensor as CUDA graphs. A GPU runs small kernels faster than Python can launch them."""

from collections.abc import Callable

import torch
from torch import Tensor


class Replayed:
    """`function` has no side effects. Its result is overwritten by the next call with the same shape."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self.function = function
        self._recorded: dict[torch.Size, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}

    def __call__(self, given: Tensor) -> Tensor:
        if not given.is_cuda:
            return self.function(given)
        if given.shape not in self._recorded:
            self.function(place := given.clone())  # Libraries set themselves up on their first call.
            # Thread-local, because the loader's thread pins memory meanwhile.
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
                self._recorded[given.shape] = graph, place, self.function(place)
        graph, place, result = self._recorded[given.shape]
        place.copy_(given)
        graph.replay()
        return result
