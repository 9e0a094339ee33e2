"""Pictures of what a model looks at: a Grad-CAM++ heat map for a detection, and any layer's feature maps.

Grad-CAM++ is from Chattopadhay et al. 2018.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from threatscope.core.arrays import Floats, Pixels
from threatscope.core.boxes import intersection_areas, iou
from threatscope.core.errors import UsageError
from threatscope.core.results import Detection
from threatscope.io.drawing import PREDICTED, draw_boxes
from threatscope.models.inference import load_model, to_input_batch
from threatscope.runtime.detector import Detector
from threatscope.runtime.inputs import PreparedImage

PICTURE_SIDE = 640  # Pixels of a heat map's longer side.
CHANNEL_SIDE = 160  # Pixels of each channel's longer side in a grid of feature maps.
PEAK_OPACITY = 0.65
# A detection is traced to the candidate with the highest score times IoU to this power, so the box counts for most.
IOU_POWER = 4


@dataclass(frozen=True)
class Explanation:
    """A detection with its heat map."""

    detection: Detection
    heat: Floats  # (H, W), from 0 to 1, over the whole image at the network's scale.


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

    def explain(self, pixels: Pixels, detections: Sequence[Detection]) -> list[Explanation]:
        """Return a heat map for each of the detections in a decoded image."""
        manifest = self.detector.manifest
        if not manifest.interface.has_heat_maps:
            raise UsageError(
                f"Grad-CAM++ needs a head with a box for each cell, and {manifest.network.stock_name}'s has none."
            )
        image = self.detector.prepare(pixels)
        return [Explanation(detection, self._heat_map(image, detection)) for detection in detections]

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

    def _heat_map(self, image: PreparedImage, detection: Detection) -> Floats:
        """Run Grad-CAM++ on the tile that holds most of the detection, for the candidate that best accounts for it."""
        scale_xy = np.divide(image.rgb.shape[1::-1], image.original_wh)
        box_xyxy = np.array(detection.box_xyxy) * np.tile(scale_xy, 2)
        tiles = self.detector.split_into_tiles(image)
        tile = max(tiles, key=lambda tile: float(intersection_areas(box_xyxy, np.array(tile.box_xyxy))))
        left, top, right, bottom = tile.box_xyxy

        with torch.no_grad():
            inputs = to_input_batch(self.model, [tile.network_input()])
            candidates, features = self.model.candidates_and_features(inputs)
        overlaps = iou(candidates.boxes_xyxy[0].cpu().numpy() + np.array([left, top, left, top]), box_xyxy)
        candidate = int((candidates.scores[0].cpu().numpy() * overlaps**IOU_POWER).argmax())

        class_id = self.detector.manifest.classes.index(detection.name)
        with torch.enable_grad():
            activations, logit = self.model.class_logit(features, candidate, class_id)
            (gradients,) = torch.autograd.grad(logit, activations)
        cell_heat = grad_cam_plus_plus(activations[0].detach(), gradients[0]).cpu().numpy()

        heat = np.zeros(image.rgb.shape[:2], np.float32)
        heat[top:bottom, left:right] = cv2.resize(cell_heat, tile.shape[::-1])[: bottom - top, : right - left]
        return heat / max(float(heat.max()), 1e-12)


def heat_picture(pixels: Pixels, explanation: Explanation) -> Pixels:
    """Return the decoded image with the detection's box and its heat drawn on it, as RGB."""
    # The image is made grey, because an X-ray scan has the same colours as the heat.
    grey = pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    picture = draw_boxes(grey, PICTURE_SIDE, [(explanation.detection.box_xyxy, PREDICTED)])
    heat = cv2.resize(explanation.heat, picture.shape[1::-1])
    opacity = PEAK_OPACITY * heat[..., None]
    return (picture * (1 - opacity) + _apply_colour_map(heat, cv2.COLORMAP_TURBO) * opacity).astype(np.uint8)


def _channel_grid(channels: Floats) -> Pixels:
    """Draw (C, H, W) maps in a nearly square grid, with a black line around each."""
    scale = CHANNEL_SIDE / max(channels.shape[1:])
    pictures = []
    for channel in channels:
        values = cv2.normalize(channel, None, 0, 1, cv2.NORM_MINMAX)
        values = cv2.resize(values, None, fx=scale, fy=scale, interpolation=cv2.INTER_NEAREST)
        pictures.append(np.pad(_apply_colour_map(values, cv2.COLORMAP_VIRIDIS), ((1, 1), (1, 1), (0, 0))))
    columns = math.ceil(math.sqrt(len(pictures)))
    while len(pictures) % columns:
        pictures.append(np.zeros_like(pictures[0]))
    return np.vstack([np.hstack(pictures[start : start + columns]) for start in range(0, len(pictures), columns)])


def _apply_colour_map(values: Floats, colour_map: int) -> Pixels:
    """Turn (H, W) values from 0 to 1 into RGB."""
    return cv2.applyColorMap((255 * values.clip(0, 1)).astype(np.uint8), colour_map)[..., ::-1]
