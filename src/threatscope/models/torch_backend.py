"""Runs a network in PyTorch: as the reference, while it trains, and in half precision on CUDA."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from threatscope.core.arrays import Pixels
from threatscope.core.detections import SCORE_FLOOR, Detections
from threatscope.core.environment import cores
from threatscope.models.ultralytics.networks import build
from threatscope.models.ultralytics.outputs import candidates
from threatscope.runtime.bundle import WEIGHTS, Bundle
from threatscope.runtime.postprocessing import Candidates, postprocess
from threatscope.runtime.tiling import split_into_tiles

CPU_BATCH, CUDA_BATCH = 8, 32
MOST_LANES = 4  # More would share a short list out in small batches, and a GPU takes as long for one image as for 32.


def load_network(bundle: Bundle) -> nn.Module:
    model = build(bundle.manifest.network, len(bundle.manifest.classes))
    model.load_state_dict(safetensors.torch.load(bundle.files[WEIGHTS]))
    if bundle.manifest.format > 1:  # Thresholds of format 1 were chosen with one class for each cell.
        model.class_groups = bundle.manifest.class_groups
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return model.eval().fuse(verbose=False).to(device, memory_format=torch.channels_last).requires_grad_(False)


def as_batch(model: nn.Module, canvases: Sequence[Pixels]) -> Tensor:
    """Images of one shape as the (B, 3, H, W) that `model` takes."""
    return torch.from_numpy(np.stack(canvases)).to(next(model.parameters()).device).permute(0, 3, 1, 2).float() / 255


@torch.no_grad()
def propose(model: nn.Module, canvases: Sequence[Pixels], half: bool = False) -> list[Candidates]:
    """Canvases of one shape share a batch."""
    by_shape, proposals = defaultdict(list), dict[int, Candidates]()
    for place, canvas in enumerate(canvases):
        by_shape[canvas.shape].append(place)
    most = CUDA_BATCH if next(model.parameters()).is_cuda else CPU_BATCH
    for places in (own[start : start + most] for own in by_shape.values() for start in range(0, len(own), most)):
        images = as_batch(model, [canvases[place] for place in places])
        if images.is_cuda:  # Planning for a new size of batch takes far longer than running a few images twice.
            images = images[torch.arange(1 << (len(places) - 1).bit_length()) % len(places)]
        with torch.autocast(images.device.type, torch.float16, enabled=half):
            parts = [part[: len(places)] for part in candidates(model, images) if part is not None]
        arrays = [(part.float() if part.is_floating_point() else part).cpu().numpy() for part in parts]
        proposals |= {place: Candidates(*own) for place, *own in zip(places, *arrays, strict=True)}
    return [proposals[place] for place in range(len(canvases))]


def predict(model: nn.Module, images: Sequence[tuple[Pixels, tuple[int, int]]], image_size: int) -> list[Detections]:
    """For a network in training. Each image is resized already, and comes with its original width and height."""
    shapes = [[image_size] * 2] * model.network.needs_squares
    whole = [split_into_tiles(rgb, image_size, shapes=shapes)[0] for rgb, _ in images]
    return [
        postprocess(
            proposals,
            view,
            np.divide(size_wh, rgb.shape[1::-1]),
            SCORE_FLOOR,
            model.network.needs_nms,
            model.class_groups,
        )
        for proposals, view, (rgb, size_wh) in zip(
            propose(model, [view.network_input() for view in whole]), whole, images, strict=True
        )
    ]


class TorchRunner:
    def __init__(self, model: nn.Module, half: bool = False) -> None:
        self.model, self.half = model, half
        self.worker_threads = min(max(2, cores()), MOST_LANES)  # They decode while the network runs.
        self._runner = ThreadPoolExecutor(1)  # Always the same, because each thread has cuDNN plan afresh.

    def __call__(self, canvases: Sequence[Pixels], floor: float = 0.0, alone: bool = False) -> list[Candidates]:
        return self._runner.submit(propose, self.model, canvases, self.half).result()

    def warm_up(self, canvas: Pixels) -> None:
        self([canvas])
