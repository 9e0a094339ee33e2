"""Runs a model in PyTorch, for `runtime/backends/pytorch.py`: as the reference, or in half precision on CUDA."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from threatscope.core.arrays import Pixels
from threatscope.core.environment import cores
from threatscope.models.inference import find_candidates, load_model
from threatscope.models.protocol import Model
from threatscope.runtime.bundle import Bundle
from threatscope.runtime.postprocessing import Candidates

MIN_WORKER_THREADS = 2  # One decodes while the network runs for another.
# More threads would share a short list out in small batches, and a GPU takes as long for one image as for 32.
MAX_WORKER_THREADS = 4


class TorchRunner:
    """A `Runner` for a model that is ready for inference. With `half`, it runs in half precision."""

    def __init__(self, model: Model, half: bool = False) -> None:
        self.model = model
        self.half = half
        self.worker_threads = min(max(MIN_WORKER_THREADS, cores()), MAX_WORKER_THREADS)
        # The network always runs in the same thread, because cuDNN plans afresh for each.
        self._network_thread = ThreadPoolExecutor(1)

    def __call__(self, inputs: Sequence[Pixels], min_score: float = 0.0, alone: bool = False) -> list[Candidates]:
        """Return all candidates for each (H, W, 3) input. Calls take turns, and each has all cores."""
        return self._network_thread.submit(find_candidates, self.model, inputs, self.half).result()

    def warm_up(self, network_input: Pixels) -> None:
        """Run one input, so that the next of its shape is quick."""
        self([network_input])


def has_cuda() -> bool:
    """Return whether PyTorch can use a GPU."""
    return torch.cuda.is_available()


def load_runner(bundle: Bundle, half: bool) -> TorchRunner:
    """Return a runner for the bundle's weights, on a GPU if there is one."""
    return TorchRunner(load_model(bundle), half)
