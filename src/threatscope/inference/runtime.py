"""Runs a network on resized images, and returns boxes in the original images' pixels."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from threatscope.data.decode import Pixels
from threatscope.data.geometry import outlines
from threatscope.evaluation.predictions import MOST_BOXES, SCORE_FLOOR, Found
from threatscope.inference.preprocess import padded
from threatscope.nn.outputs import Candidates, candidates, needs_nms

NMS_IOU = 0.6
MOST_CANDIDATES = 3000


class Input(NamedTuple):
    rgb: Pixels  # From `preprocess.resized`.
    original_wh: tuple[int, int]


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def as_batch(model: nn.Module, images: Sequence[Pixels]) -> Tensor:
    """Images of one shape as the (B, 3, H, W) that `model` takes."""
    # RT-DETR predicts boxes as shares of its input, and has seen only squares.
    stacked = np.stack([padded(image, square=model.network.base == "rtdetr") for image in images])
    return torch.from_numpy(stacked).to(next(model.parameters()).device).permute(0, 3, 1, 2).float() / 255


@torch.no_grad()
def predict(model: nn.Module, inputs: Sequence[Input], floor: float = SCORE_FLOOR) -> list[Found]:
    by_shape = defaultdict(list)
    for place, (rgb, _) in enumerate(inputs):
        by_shape[rgb.shape].append(place)
    found = {}
    for places in by_shape.values():
        batch = candidates(model, as_batch(model, [inputs[place].rgb for place in places]))
        if not batch.scores.isfinite().all():
            raise FloatingPointError("the network's scores are not numbers")
        for row, place in enumerate(places):
            found[place] = select(model, batch, row, inputs[place], floor)[0]
    return [found[place] for place in range(len(inputs))]


def select(model: nn.Module, batch: Candidates, row: int, given: Input, floor: float) -> tuple[Found, list[int]]:
    """One image's final boxes, best first, and the candidates that they came from."""
    height, width = given.rgb.shape[:2]
    boxes = batch.boxes_xyxy[row].clamp(min=0).minimum(batch.boxes_xyxy.new_tensor([width, height] * 2))
    scores, classes = batch.scores[row], batch.classes[row]
    # A box in the padding has no area once it is clipped.
    kept = ((scores >= floor) & (boxes[:, 2:] > boxes[:, :2]).all(1)).nonzero()[:, 0]
    kept = kept[scores[kept].argsort(descending=True, stable=True)][:MOST_CANDIDATES]
    if needs_nms(model):
        # OpenCV's, because importing torchvision for its own would double the time to a first result.
        xywh = torch.cat([boxes[kept, :2], boxes[kept, 2:] - boxes[kept, :2]], 1).double()
        survivors = cv2.dnn.NMSBoxesBatched(xywh.tolist(), scores[kept].tolist(), classes[kept].tolist(), 0, NMS_IOU)
        kept = kept[sorted(map(int, survivors))]
    kept = kept[:MOST_BOXES]

    scale = np.array(given.original_wh) / (width, height)
    corners = boxes[kept].cpu().numpy()
    masks = None
    if batch.coefficients is not None and batch.prototypes is not None:
        logits = torch.einsum("nm,mhw->nhw", batch.coefficients[row, kept], batch.prototypes[row]).cpu().numpy()
        masks = [_polygons(plane, box, scale) for plane, box in zip(logits, corners, strict=True)]
    found = Found(corners * np.tile(scale, 2), scores[kept].cpu().numpy(), classes[kept].cpu().numpy(), masks)
    return found, kept.tolist()


def _polygons(logits: np.ndarray, box_xyxy: np.ndarray, scale: np.ndarray) -> list[list[float]]:
    """The mask inside its box, from logits at a quarter of the input's size."""
    x1, y1 = np.floor(box_xyxy[:2]).astype(int).tolist()
    x2, y2 = np.ceil(box_xyxy[2:]).astype(int).tolist()
    inside = cv2.resize(logits, None, fx=4, fy=4)[y1:y2, x1:x2] > 0
    return [((part + np.array([x1, y1])) * scale).round(2).ravel().tolist() for part in outlines(inside.view(np.uint8))]
