"""Replays a function of one tensor as a CUDA graph. A GPU runs small kernels faster than Python can launch them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    argument: Tensor  # The memory that the graph reads.
    result: Tensor  # The memory that the graph writes.


class GraphedFunction:
    """Wraps a function without side effects, and records it once for each shape of its argument.

    On a GPU, a result is overwritten by the next call with the same shape. On a CPU, the function is simply called.
    """

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self.function = function
        self._recordings: dict[torch.Size, _Recording] = {}

    def __call__(self, argument: Tensor) -> Tensor:
        if not argument.is_cuda:
            return self.function(argument)
        if argument.shape not in self._recordings:
            self._recordings[argument.shape] = self._record(argument.clone())
        recording = self._recordings[argument.shape]
        recording.argument.copy_(argument)
        recording.graph.replay()
        return recording.result

    def _record(self, argument: Tensor) -> _Recording:
        self.function(argument)  # Libraries set themselves up on their first call, which must not be recorded.
        graph = torch.cuda.CUDAGraph()
        # The mode is thread-local, because the loader's thread pins memory meanwhile.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            result = self.function(argument)
        return _Recording(graph, argument, result)
