"""Runs a network in PyTorch: as the reference, while it trains, and in half precision on CUDA."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from threatscope.core.arrays import Pixels
from threatscope.core.environment import cores
from threatscope.models.inference import find_candidates, load_model  # noqa: F401  The detector loads through here.
from threatscope.models.protocol import Model
from threatscope.runtime.postprocessing import Candidates

MOST_LANES = 4  # More would share a short list out in small batches, and a GPU takes as long for one image as for 32.


class TorchRunner:
    def __init__(self, model: Model, half: bool = False) -> None:
        self.model, self.half = model, half
        self.worker_threads = min(max(2, cores()), MOST_LANES)  # They decode while the network runs.
        self._runner = ThreadPoolExecutor(1)  # Always the same, because each thread has cuDNN plan afresh.

    def __call__(self, canvases: Sequence[Pixels], floor: float = 0.0, alone: bool = False) -> list[Candidates]:
        return self._runner.submit(find_candidates, self.model, canvases, self.half).result()

    def warm_up(self, canvas: Pixels) -> None:
        self([canvas])
