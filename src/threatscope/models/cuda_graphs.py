"""Replays a function of one tensor as a CUDA graph. A GPU runs small kernels faster than Python can launch them."""

from collections.abc import Callable
from dataclasses import dataclass
from threading import Lock
from typing import Any

import torch
from torch import Tensor

_RECORDING_LOCK = Lock()  # PyTorch allows one recording at a time in a process.


@dataclass(frozen=True)
class Recording:
    """A function as a CUDA graph, for one shape of its argument."""

    graph: torch.cuda.CUDAGraph
    argument: Tensor  # The memory that the graph reads.
    result: Any  # The tensors that the graph writes.

    def replay(self, argument: Tensor) -> Any:
        """Return the function's result for `argument`. The next replay of any graph of its pool overwrites it."""
        self.argument.copy_(argument)
        self.graph.replay()
        return self.result


def record(function: Callable[[Tensor], Any], example: Tensor, share_pool_with: Recording | None = None) -> Recording:
    """Record a function on the GPU. The recording keeps `example`, and overwrites it with each argument.

    Its memory comes from a new pool, or from that of `share_pool_with`.
    """
    function(example)  # Libraries set themselves up on their first call, which must not be recorded.
    graph = torch.cuda.CUDAGraph()
    pool = share_pool_with.graph.pool() if share_pool_with else None
    with (
        _RECORDING_LOCK,
        # A recording that fails would leave this thread on the recording's own stream.
        torch.cuda.stream(torch.cuda.current_stream()),
        # The mode is thread-local, because other threads pin memory meanwhile.
        torch.cuda.graph(graph, pool, capture_error_mode="thread_local"),
    ):
        result = function(example)
    return Recording(graph, example, result)


class GraphedFunction:
    """Wraps a function without side effects, and records it once for each shape of its argument.

    On a GPU, a result is overwritten by the next call with the same shape. On a CPU, the function is simply called.
    """

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self.function = function
        self._recordings: dict[torch.Size, Recording] = {}

    def __call__(self, argument: Tensor) -> Tensor:
        if not argument.is_cuda:
            return self.function(argument)
        if argument.shape not in self._recordings:
            self._recordings[argument.shape] = record(self.function, argument.clone())
        return self._recordings[argument.shape].replay(argument)
