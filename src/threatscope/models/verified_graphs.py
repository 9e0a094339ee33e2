"""Replays a model's inference pass as CUDA graphs, each of which must first reproduce the eager pass."""

import copy
import logging
from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from threatscope.models.cuda_graphs import Recording, record

logger = logging.getLogger(__name__)

Output = TypeVar("Output")


class VerifiedGraphs(Generic[Output]):
    """Wraps a function that runs `model` on a batch of images, and records it once for each shape of the batch.

    Shapes after the first `max_graphs` run eagerly. So does everything once a graph has failed to record or has
    differed from the eager pass. The graphs share their memory, so **any call overwrites all earlier outputs**.
    Only one thread may call this.
    """

    def __init__(self, function: Callable[[Tensor], Output], model: nn.Module, max_graphs: int) -> None:
        self._function = function
        self._model = model
        self._max_graphs = max_graphs
        self._recordings: dict[torch.Size, Recording] = {}
        self._verified_shapes: set[torch.Size] = set()
        self._layers_as_recorded: list[nn.Module] = []

    def __call__(self, images: Tensor) -> Output:
        if images.shape in self._verified_shapes:
            return self._recordings[images.shape].replay(images)
        if images.shape in self._recordings or len(self._recordings) < self._max_graphs:
            try:
                return self._run_and_verify(images)
            except (RuntimeError, AssertionError) as error:
                logger.warning(
                    "The network runs without CUDA graphs from now on, which may be slower. A graph for batches of "
                    "shape %s could not be recorded, or differed from the eager pass: %s",
                    tuple(images.shape),
                    " ".join(str(error).split()),
                )
                self._drop_graphs()
        return self._function(images)

    def _run_and_verify(self, images: Tensor) -> Output:
        """Return the eager pass's output. Raises `AssertionError` if the graph for this shape gives another."""
        if images.shape not in self._recordings:
            # Recording on black images exposes a graph that has frozen something of its example.
            self._record(torch.zeros_like(images))
        expected = self._function(images)
        replayed = self._recordings[images.shape].replay(images)
        torch.testing.assert_close(replayed, expected, equal_nan=True)
        if images.any():  # The black images of a warm-up prove nothing.
            self._verified_shapes.add(images.shape)
        return expected

    def _record(self, example: Tensor) -> None:
        first_recording = next(iter(self._recordings.values()), None)
        self._recordings[example.shape] = record(self._function, example, share_pool_with=first_recording)
        # A YOLO's head caches the anchors of its last shape only. The graph reads them by their address, so they must
        # outlive the next shape. A shallow copy of each layer keeps them.
        self._layers_as_recorded += map(copy.copy, self._model.modules())

    def _drop_graphs(self) -> None:
        self._max_graphs = 0
        self._recordings.clear()
        self._verified_shapes.clear()
        self._layers_as_recorded.clear()
