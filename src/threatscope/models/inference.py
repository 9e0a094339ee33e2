"""Loads a bundle's model, and runs a model in PyTorch on arrays of pixels."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from threatscope.core.arrays import Pixels
from threatscope.core.detections import SCORE_FLOOR, Detections
from threatscope.core.errors import ThreatscopeError
from threatscope.models.build import build_model
from threatscope.models.protocol import Model
from threatscope.runtime.bundle import WEIGHTS, Bundle
from threatscope.runtime.postprocessing import Candidates, postprocess
from threatscope.runtime.tiling import split_into_tiles

CPU_BATCH = 8
CUDA_BATCH = 32


def load_model(bundle: Bundle) -> Model:
    """Return a bundle's model, fused and frozen, on the GPU if there is one."""
    manifest = bundle.manifest
    if (code := manifest.network.code) and not code.is_located:
        raise ThreatscopeError(
            f"This needs the model in PyTorch, but its network is a user's own ({code.path}). "
            "Such a bundle runs from its graph alone, and the code that it names is never loaded."
        )
    model = build_model(manifest.network, len(manifest.classes))
    model.load_state_dict(safetensors.torch.load(bundle.files[WEIGHTS]))
    if manifest.format > 1:  # The thresholds of format 1 were chosen with one class for each cell.
        model.class_groups = manifest.class_groups
    model.eval().fuse_for_inference()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return model.to(device, memory_format=torch.channels_last).requires_grad_(False)


def to_input_batch(model: Model, inputs: Sequence[Pixels]) -> Tensor:
    """Turn (H, W, 3) RGB images of one shape into the normalised (B, 3, H, W) that `model` takes, on its device."""
    rgb = torch.from_numpy(np.stack(inputs)).to(next(model.parameters()).device)
    return model.normalise(rgb.permute(0, 3, 1, 2))


@torch.no_grad()
def find_candidates(model: Model, inputs: Sequence[Pixels], half: bool = False) -> list[Candidates]:
    """Return all candidates for each (H, W, 3) RGB input, in order.

    With `half`, the model runs in float16 on a GPU, and in bfloat16 on a CPU.
    """
    on_gpu = next(model.parameters()).is_cuda
    candidates: dict[int, Candidates] = {}
    for indices in batches_by_shape(inputs, CUDA_BATCH if on_gpu else CPU_BATCH):
        count = len(indices)
        images = to_input_batch(model, [inputs[index] for index in indices])
        if on_gpu:
            images = images[torch.arange(batch_bucket(count)) % count]
        with torch.autocast(images.device.type, enabled=half):
            tensors = [tensor[:count] for tensor in model.candidates(images) if tensor is not None]
        arrays = [(tensor.float() if tensor.is_floating_point() else tensor).cpu().numpy() for tensor in tensors]
        for index, *fields in zip(indices, *arrays, strict=True):
            candidates[index] = Candidates(*fields)
    return [candidates[index] for index in range(len(inputs))]


def detect(
    model: Model, images: Sequence[tuple[Pixels, tuple[int, int]]], image_size: int, crop_margin: int | None = None
) -> list[Detections]:
    """Return each image's detections, in its original pixels, from a model that has no bundle yet.

    Each image is already resized to fit `image_size`, and comes with its original width and height.
    `crop_margin` is as in a `Variant`.
    """
    interface = model.traits.interface
    shapes = [[image_size, image_size]] if interface.square_input else []
    tiles = [split_into_tiles(rgb, image_size, crop_margin, shapes, stride=interface.stride)[0] for rgb, _ in images]
    all_candidates = find_candidates(model, [tile.network_input() for tile in tiles])
    detections = []
    for candidates, tile, (rgb, original_wh) in zip(all_candidates, tiles, images, strict=True):
        scale_xy = np.divide(original_wh, rgb.shape[1::-1])
        detections.append(postprocess(candidates, tile, scale_xy, SCORE_FLOOR, interface.needs_nms, model.class_groups))
    return detections


def batches_by_shape(inputs: Sequence[Pixels], batch_size: int) -> Iterator[list[int]]:
    """Yield the indices of at most `batch_size` inputs at a time, all of one shape."""
    indices_by_shape = defaultdict(list)
    for index, rgb in enumerate(inputs):
        indices_by_shape[rgb.shape].append(index)
    for indices in indices_by_shape.values():
        for start in range(0, len(indices), batch_size):
            yield indices[start : start + batch_size]


def batch_bucket(image_count: int) -> int:
    """Return the size to which a batch is padded on a GPU: the next power of two.

    cuDNN plans each new size of batch, which takes far longer than running a few images twice.
    """
    return 1 << (image_count - 1).bit_length()
