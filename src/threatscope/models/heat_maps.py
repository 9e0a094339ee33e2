"""Grad-CAM++ for a detection (Chattopadhay et al. 2018), and any layer's feature maps."""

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
from threatscope.models.torch_backend import as_batch, load_network, propose
from threatscope.runtime.detector import Detector
from threatscope.runtime.inputs import PreparedImage

PICTURE_SIDE = 640


@dataclass(frozen=True)
class Explanation:
    detection: Detection
    heat: Floats  # From 0 to 1, over the whole image, at the network's input size.


def grad_cam_plus_plus(activations: Tensor, gradients: Tensor) -> Tensor:
    """(C, H, W) maps A, and the gradients g of a logit with respect to them, to an (H, W) map."""
    denominator = 2 * gradients**2 + gradients**3 * activations.sum((1, 2), keepdim=True)
    alpha = torch.where(denominator != 0, gradients**2 / denominator, 0)
    return ((alpha * gradients.relu()).sum((1, 2), keepdim=True) * activations).sum(0).relu()


class Explainer:
    """Gradients need PyTorch, so this loads the bundle's weights again, whatever variant made the detections."""

    def __init__(self, scanner: Detector) -> None:
        self.scanner, self.model = scanner, load_network(scanner.bundle)

    def explain(self, pixels: Pixels, detections: Sequence[Detection]) -> list[Explanation]:
        if not (network := self.model.network).needs_nms:
            raise UsageError(f"Grad-CAM++ needs a head with a box for each cell, and {network.stock_name}'s has none.")
        given = self.scanner.prepare(pixels)
        return [Explanation(detection, self._heat(given, detection)) for detection in detections]

    def _heat(self, given: PreparedImage, detection: Detection) -> Floats:
        """From the level of the cell that best accounts for the detection: the other levels have no gradient."""
        box = np.array(detection.box_xyxy) * np.tile(np.divide(given.rgb.shape[1::-1], given.original_wh), 2)
        view = max(
            self.scanner.split_into_tiles(given),
            key=lambda view: float(intersection_areas(box, np.array(view.box_xyxy))),
        )
        head, levels = self.model.model[-1], []
        with head.register_forward_pre_hook(lambda _, inputs: levels.extend(inputs[0])):
            (proposals,) = propose(self.model, [view.network_input()])
        fits = iou(proposals.boxes_xyxy + (view.left, view.top) * 2, box)
        starts = np.cumsum([0] + [level[0, 0].numel() for level in levels])
        cell = int((proposals.scores * fits**4).argmax() % starts[-1])  # Cells come once for each group of classes.
        level, class_id = (
            int(starts.searchsorted(cell, "right")) - 1,
            self.scanner.manifest.classes.index(detection.name),
        )

        activations = levels[level].clone().requires_grad_()
        with torch.enable_grad():
            logit = head.cv3[level](activations)[0, class_id].flatten()[cell - starts[level]]
            (gradients,) = torch.autograd.grad(logit, activations)
        cells = grad_cam_plus_plus(activations[0].detach(), gradients[0]).cpu().numpy()
        heat, (left, top, right, bottom) = np.zeros(given.rgb.shape[:2], np.float32), view.box_xyxy
        heat[top:bottom, left:right] = cv2.resize(cells, view.shape[::-1])[: bottom - top, : right - left]
        return heat / max(float(heat.max()), 1e-12)

    def feature_picture(self, pixels: Pixels, layer: int, most: int = 64) -> Pixels:
        """A grid of a layer's first channels, each scaled by itself. `threatscope model` lists the layers' numbers."""
        model, outputs = self.model, []
        if not 0 <= layer < len(model.model) - 1:
            raise UsageError(f"Layer {layer} has no feature maps. Choose from 0 to {len(model.model) - 2}.")
        with model.model[layer].register_forward_hook(lambda *call: outputs.append(call[2])), torch.no_grad():
            model(as_batch(model, [self.scanner.split_into_tiles(self.scanner.prepare(pixels))[0].network_input()]))
        # LIM returns all its levels; the finest stands for them.
        maps = (outputs[0][0] if isinstance(outputs[0], list) else outputs[0])[0, :most].cpu().numpy()
        columns, scale = math.ceil(math.sqrt(len(maps))), 160 / max(maps.shape[1:])
        tiles = []
        for plane in maps:
            shares = cv2.normalize(plane, None, 0, 1, cv2.NORM_MINMAX)
            shares = cv2.resize(shares, None, fx=scale, fy=scale, interpolation=cv2.INTER_NEAREST)
            tiles.append(np.pad(_coloured(shares, cv2.COLORMAP_VIRIDIS), ((1, 1), (1, 1), (0, 0))))
        tiles += [np.zeros_like(tiles[0])] * (-len(tiles) % columns)
        return np.vstack([np.hstack(tiles[start : start + columns]) for start in range(0, len(tiles), columns)])


def heat_picture(pixels: Pixels, explanation: Explanation) -> Pixels:
    # In grey, because an X-ray scan has the same colours as the heat.
    grey = pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    picture = draw_boxes(grey, PICTURE_SIDE, [(explanation.detection.box_xyxy, PREDICTED)])
    heat = cv2.resize(explanation.heat, picture.shape[1::-1])
    opacity = 0.65 * heat[..., None]
    return (picture * (1 - opacity) + _coloured(heat, cv2.COLORMAP_TURBO) * opacity).astype(np.uint8)


def _coloured(shares: Floats, colour_map: int) -> Pixels:
    return cv2.applyColorMap((255 * shares.clip(0, 1)).astype(np.uint8), colour_map)[..., ::-1]
