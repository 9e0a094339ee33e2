"""What a model looks at: a heat map for a detection, by LayerCAM or Grad-CAM++, and any layer's feature maps.

LayerCAM is from Jiang et al. 2021, and Grad-CAM++ from Chattopadhay et al. 2018. Both start from the gradient of the
detection's own class logit with respect to the feature map that the head read. The detection's box serves only to
find that logit, and has no part in the heat.
"""

import math
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from threatscope.core.arrays import Floats, Pixels
from threatscope.core.boxes import intersection_areas, iou
from threatscope.core.errors import UsageError
from threatscope.core.results import Detection
from threatscope.io.drawing import apply_colour_map
from threatscope.models.candidates import CandidateBatch
from threatscope.models.inference import load_model, to_input_batch
from threatscope.runtime.detector import Detector
from threatscope.runtime.explanations import DEFAULT_METHOD, Explanation, HeatMapMethod
from threatscope.runtime.tiling import Tile

CHANNEL_SIDE = 160  # Pixels of each channel's longer side in a grid of feature maps.
# A detection is traced to the candidate with the highest score times IoU to this power, so the box counts for most.
IOU_POWER = 4
# In PyTorch a cell's best class may differ from the served backend's, so another class is unlikely but not ruled out.
OTHER_CLASS_WEIGHT = 0.1
SMOOTHING_CELLS = 1.0  # The standard deviation of LayerCAM's blur. Neighbouring cells see much the same pixels.
CACHED_TILES = 4  # As many as meet at a corner.

ForwardPass = tuple[CandidateBatch, list[Tensor]]  # One tile's candidates, and the feature maps that the head read.


class _Origin(NamedTuple):
    """A candidate that may have become a detection."""

    fit: float  # How well it accounts for the detection. It is 0 if their boxes do not meet.
    tile: Tile
    candidate: int
    features: list[Tensor]


def layer_cam(activations: Tensor, gradients: Tensor) -> Tensor:
    """Return the (H, W) heat of (C, H, W) feature maps, given a logit's gradients with respect to them.

    Each activation is weighted by its own gradient, so a cell that the logit does not depend on gets no heat.
    Grad-CAM++ has one weight for a whole channel, which lights up every object that excites that channel.
    """
    return (gradients.relu() * activations).sum(0).relu()


def grad_cam_plus_plus(activations: Tensor, gradients: Tensor) -> Tensor:
    """Return the (H, W) heat of (C, H, W) feature maps, given a logit's gradients with respect to them."""
    denominator = 2 * gradients**2 + gradients**3 * activations.sum((1, 2), keepdim=True)
    alpha = torch.where(denominator != 0, gradients**2 / denominator, 0)
    channel_weights = (alpha * gradients.relu()).sum((1, 2), keepdim=True)
    return (channel_weights * activations).sum(0).relu()


class Explainer:
    """Explains a detector's results. Gradients need PyTorch, so it loads the weights again, whatever the backend."""

    def __init__(self, detector: Detector) -> None:
        self.detector = detector
        self.model = load_model(detector.bundle)
        self._lock = threading.Lock()  # A hook on the model would also catch the features of another thread.

    def explain(
        self, pixels: Pixels, detections: Sequence[Detection], method: HeatMapMethod = DEFAULT_METHOD
    ) -> list[Explanation]:
        """Return a heat map for each of the detections in a decoded image. Any thread may call this."""
        manifest = self.detector.manifest
        if not manifest.interface.has_heat_maps:
            raise UsageError(
                f"A heat map needs a head with a box for each cell, and {manifest.network.stock_name}'s has none."
            )
        image = self.detector.prepare(pixels)
        tiles = self.detector.split_into_tiles(image)

        @lru_cache(CACHED_TILES)
        def run_tile(index: int) -> ForwardPass:
            with torch.no_grad():
                return self.model.candidates_and_features(to_input_batch(self.model, [tiles[index].network_input()]))

        explanations = []
        for detection in detections:
            box_xyxy = np.array(detection.box_xyxy) / np.tile(image.scale_xy, 2)
            class_id = manifest.classes.index(detection.name)
            heat = np.zeros(image.rgb.shape[:2], np.float32)
            with self._lock:
                origin = _find_origin(box_xyxy, class_id, tiles, run_tile)
                if origin:
                    left, top, right, bottom = origin.tile.box_xyxy
                    tile_heat = self._tile_heat(origin, class_id, method)
                    heat[top:bottom, left:right] = tile_heat[: bottom - top, : right - left]
            explanations.append(Explanation(detection, method, pixels, heat))
        return explanations

    def feature_picture(self, pixels: Pixels, layer: int, max_channels: int = 64) -> Pixels:
        """Return a grid of a layer's first channels, each scaled by itself. `threatscope model` numbers the layers."""
        layers = self.model.numbered_layers()[:-1]
        if not 0 <= layer < len(layers):
            raise UsageError(f"Layer {layer} has no feature maps. Choose from 0 to {len(layers) - 1}.")
        tile = self.detector.split_into_tiles(self.detector.prepare(pixels))[0]
        outputs = []
        with layers[layer].module.register_forward_hook(lambda _, __, output: outputs.append(output)), torch.no_grad():
            self.model.candidates(to_input_batch(self.model, [tile.network_input()]))
        output = outputs[0]
        if isinstance(output, list):  # A layer that returns several levels is shown by its finest.
            output = output[0]
        return _channel_grid(output[0, :max_channels].cpu().numpy())

    def _tile_heat(self, origin: _Origin, class_id: int, method: HeatMapMethod) -> Floats:
        """Return a candidate's heat (H, W) over the network's input, padding included."""
        with torch.enable_grad():
            activations, logit = self.model.class_logit(origin.features, origin.candidate, class_id)
            (gradients,) = torch.autograd.grad(logit, activations)
        size_wh = origin.tile.shape[::-1]
        if method == "gradcam++":
            return cv2.resize(grad_cam_plus_plus(activations[0].detach(), gradients[0]).cpu().numpy(), size_wh)
        cell_heat = layer_cam(activations[0].detach(), gradients[0]).cpu().numpy()
        # The blur is our addition to LayerCAM. With cubic interpolation, it lets a peak lie between the cells' centres.
        cell_heat = cv2.GaussianBlur(cell_heat, (0, 0), SMOOTHING_CELLS, borderType=cv2.BORDER_REPLICATE)
        return cv2.resize(cell_heat, size_wh, interpolation=cv2.INTER_CUBIC).clip(0)


def _find_origin(
    box_xyxy: Floats, class_id: int, tiles: Sequence[Tile], run_tile: Callable[[int], ForwardPass]
) -> _Origin | None:
    """Return the candidate, of any tile, that best accounts for a detection, or None if none meets its box.

    The box is in the resized image's pixels. `run_tile` runs the network on the tile that has the given index.
    """
    best = None
    for index, tile in enumerate(tiles):
        if not intersection_areas(box_xyxy, np.array(tile.box_xyxy)):
            continue
        candidates, features = run_tile(index)
        left, top, right, bottom = tile.box_xyxy
        boxes_xyxy = candidates.boxes_xyxy[0].cpu().numpy() + np.array([left, top, left, top])
        boxes_xyxy = boxes_xyxy.clip([left, top, left, top], [right, bottom, right, bottom])  # As postprocessing does.
        class_weights = np.where(candidates.classes[0].cpu().numpy() == class_id, 1, OTHER_CLASS_WEIGHT)
        fits = candidates.scores[0].cpu().numpy() * class_weights * iou(boxes_xyxy, box_xyxy) ** IOU_POWER
        if fits.max() > (best.fit if best else 0):
            best = _Origin(float(fits.max()), tile, int(fits.argmax()), features)
    return best


def _channel_grid(channels: Floats) -> Pixels:
    """Draw (C, H, W) maps in a nearly square grid, with a black line around each."""
    scale = CHANNEL_SIDE / max(channels.shape[1:])
    pictures = []
    for channel in channels:
        values = cv2.normalize(channel, None, 0, 1, cv2.NORM_MINMAX)
        values = cv2.resize(values, None, fx=scale, fy=scale, interpolation=cv2.INTER_NEAREST)
        pictures.append(np.pad(apply_colour_map(values, cv2.COLORMAP_VIRIDIS), ((1, 1), (1, 1), (0, 0))))
    columns = math.ceil(math.sqrt(len(pictures)))
    while len(pictures) % columns:
        pictures.append(np.zeros_like(pictures[0]))
    return np.vstack([np.hstack(pictures[start : start + columns]) for start in range(0, len(pictures), columns)])
