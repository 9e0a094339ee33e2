"""Runs a model in PyTorch, for `runtime/backends/pytorch.py`: as the reference, or in half precision on CUDA."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from torch import Tensor

from threatscope.core.arrays import Pixels
from threatscope.core.environment import cores
from threatscope.models.inference import CUDA_BATCH, batch_bucket, batches_by_shape, find_candidates, load_model
from threatscope.models.protocol import Model
from threatscope.models.shortlist import ShortlistedBatch, copy_to_host, shortlist
from threatscope.models.verified_graphs import VerifiedGraphs
from threatscope.runtime.bundle import Bundle
from threatscope.runtime.postprocessing import Candidates, ClassGroups
from threatscope.runtime.tiling import MAX_SHAPES

MIN_WORKER_THREADS = 2  # One decodes while the network runs for another.
# More threads would share a short list out in small batches, and a GPU takes as long for one image as for 32.
MAX_WORKER_THREADS = 4
MAX_GRAPHS = MAX_SHAPES * CUDA_BATCH.bit_length()  # One for each of a bundle's shapes in each batch bucket.
MAX_STAGED_BATCHES = 2  # For each caller: one that the GPU works on, and the next. Pinned memory is scarce.


class TorchRunner:
    """The plain `Runner` for a model that is ready for inference. With `half`, it runs in half precision."""

    def __init__(self, model: Model, half: bool = False) -> None:
        self.model = model
        self.half = half
        self.worker_threads = _worker_threads()
        # The network always runs in the same thread, because cuDNN plans afresh for each.
        self._network_thread = ThreadPoolExecutor(1)

    def __call__(self, inputs: Sequence[Pixels], min_score: float = 0.0, alone: bool = False) -> list[Candidates]:
        """Return all candidates for each (H, W, 3) input. Calls take turns, and each has all cores."""
        return self._network_thread.submit(find_candidates, self.model, inputs, self.half).result()

    def warm_up(self, network_input: Pixels) -> None:
        """Run one input, so that the next of its shape is quick."""
        self([network_input])


class GpuRunner:
    """The `Runner` that serves on a GPU. Its candidates give the same results as those of a `TorchRunner`.

    Callers stage their batches in pinned memory. One thread uploads each, runs the network, as a CUDA graph if the
    model's traits allow, and copies back a shortlist of the candidates.
    """

    def __init__(self, model: Model, class_groups: ClassGroups, half: bool = False) -> None:
        """`class_groups` are the manifest's. A model of format 1 has one group, which mixes threats with context."""
        self.model = model
        self.half = half
        self.worker_threads = _worker_threads()
        self._device = next(model.parameters()).device
        max_graphs = MAX_GRAPHS if model.traits.inference_graphs else 0
        self._network = VerifiedGraphs(partial(_run_network, model, class_groups, half), model, max_graphs)
        # With one thread, a graph's outputs are read before the next replay, and cuDNN plans each shape only once.
        self._network_thread = ThreadPoolExecutor(1)

    def __call__(self, inputs: Sequence[Pixels], min_score: float = 0.0, alone: bool = False) -> list[Candidates]:
        """Return the candidates for each (H, W, 3) input, in order. Callers take turns batch by batch.

        Of the candidates under `min_score`, only the best of each class group is sure to be among them.
        """
        candidates: dict[int, Candidates] = {}
        pending: deque[tuple[list[int], Future[list[Candidates]]]] = deque()

        def collect_oldest() -> None:
            indices, future = pending.popleft()
            candidates.update(zip(indices, future.result(), strict=True))

        for indices in batches_by_shape(inputs, CUDA_BATCH):
            if len(pending) == MAX_STAGED_BATCHES:
                collect_oldest()
            staged = self._stage([inputs[index] for index in indices])
            pending.append((indices, self._network_thread.submit(self._run_batch, staged, len(indices), min_score)))
        while pending:
            collect_oldest()
        return [candidates[index] for index in range(len(inputs))]

    def warm_up(self, network_input: Pixels) -> None:
        """Run one input, so that the next of its shape is quick."""
        self([network_input])

    def _stage(self, inputs: Sequence[Pixels]) -> Tensor:
        """Return (H, W, 3) inputs as (B, H, W, 3) bytes in pinned memory, repeated to fill their batch bucket."""
        padded = [inputs[index % len(inputs)] for index in range(batch_bucket(len(inputs)))]
        # PyTorch caches pinned memory, and reuses a block only once its upload is done.
        staged = torch.empty((len(padded), *padded[0].shape), dtype=torch.uint8, pin_memory=self._device.type == "cuda")
        np.stack(padded, out=staged.numpy())
        return staged

    def _run_batch(self, staged: Tensor, image_count: int, min_score: float) -> list[Candidates]:
        """Return the candidates for the first `image_count` images of a staged batch."""
        batch = self._network(staged.to(self._device, non_blocking=True))
        return copy_to_host(batch, image_count, min_score)


def has_cuda() -> bool:
    """Return whether PyTorch can use a GPU."""
    return torch.cuda.is_available()


def load_runner(bundle: Bundle, half: bool) -> TorchRunner | GpuRunner:
    """Return a runner for the bundle's weights, on a GPU if there is one."""
    model = load_model(bundle)
    if next(model.parameters()).is_cuda:
        return GpuRunner(model, bundle.manifest.class_groups, half)
    return TorchRunner(model, half)


@torch.no_grad()
def _run_network(model: Model, class_groups: ClassGroups, half: bool, rgb: Tensor) -> ShortlistedBatch:
    """Turn (B, H, W, 3) RGB bytes on the model's device into candidates. This is what a CUDA graph records."""
    images = model.normalise(rgb.permute(0, 3, 1, 2))
    # A graph must not read weights from autocast's cache, which is freed after the pass.
    with torch.autocast(rgb.device.type, enabled=half, cache_enabled=False):
        candidates = model.candidates(images)
    return shortlist(candidates, class_groups)


def _worker_threads() -> int:
    return min(max(MIN_WORKER_THREADS, cores()), MAX_WORKER_THREADS)
