"""One form for what all networks predict, whatever their heads return."""

from typing import NamedTuple

from torch import Tensor, nn
from ultralytics.utils.ops import xywh2xyxy


class Candidates(NamedTuple):
    boxes_xyxy: Tensor  # (B, N, 4), in the input's pixels
    scores: Tensor  # (B, N)
    classes: Tensor  # (B, N)
    coefficients: Tensor | None = None  # (B, N, M): a mask is their sum over the prototypes
    prototypes: Tensor | None = None  # (B, M, H/4, W/4)


def candidates(model: nn.Module, images: Tensor) -> Candidates:
    """Run `model`, in evaluation mode, on (B, 3, H, W) RGB images scaled to 0..1."""
    (output, raw), prototypes = model(images)[:2], None
    if model.network.base == "rtdetr":
        boxes = xywh2xyxy(output[..., :4]) * output.new_tensor([images.shape[3], images.shape[2]] * 2)
        return Candidates(boxes, output[..., 4], output[..., 5].long())
    if model.end2end:  # Every cell, as the other heads give. Its own choice of 300 does not export at any size.
        output = model.model[-1]._inference(raw["one2one"])
    if model.network.segment:
        output, prototypes = output
    output = output.transpose(1, 2)
    scores, classes = output[..., 4 : 4 + model.nc].max(2)
    coefficients = output[..., 4 + model.nc :] if model.network.segment else None
    boxes = output[..., :4] if model.end2end else xywh2xyxy(output[..., :4])
    return Candidates(boxes, scores, classes, coefficients, prototypes)
