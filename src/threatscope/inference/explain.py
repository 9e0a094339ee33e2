"""Grad-CAM++ for a detection (Chattopadhay et al. 2018), and any layer's feature maps."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from threatscope.data.decode import Pixels
from threatscope.data.geometry import Floats
from threatscope.data.pictures import PREDICTED, drawn
from threatscope.errors import UsageError
from threatscope.inference.runtime import as_batch, select
from threatscope.inference.scanner import Detection, Scanner
from threatscope.nn.outputs import candidates, needs_nms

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


def explain(scanner: Scanner, pixels: Pixels) -> list[Explanation]:
    """One for each detection that `scan` lists, from the level that made it: the others have no gradient."""
    model, given = scanner.model, scanner.prepare(pixels)
    if not needs_nms(model):
        raise UsageError(
            f"Grad-CAM++ needs a head with a box for each cell, and {model.network.stock_name}'s has none."
        )
    head, levels = model.model[-1], []
    images = as_batch(model, [given.rgb])
    with head.register_forward_pre_hook(lambda _, inputs: levels.extend(inputs[0])), torch.no_grad():
        found, cells = select(model, candidates(model, images), 0, given, scanner.lowest_threshold)
    starts = np.cumsum([0] + [level[0, 0].numel() for level in levels])

    explanations = []
    for at, detection in zip(scanner.shown(found), scanner.decide("", found).detections, strict=True):
        level = int(starts.searchsorted(cells[at], "right")) - 1
        activations = levels[level].clone().requires_grad_()
        with torch.enable_grad():
            logit = head.cv3[level](activations)[0, found.class_ids[at]].flatten()[cells[at] - starts[level]]
            (gradients,) = torch.autograd.grad(logit, activations)
        heat = grad_cam_plus_plus(activations[0].detach(), gradients[0]).cpu().numpy()
        heat = cv2.resize(heat, tuple(images.shape[:1:-1]))[: given.rgb.shape[0], : given.rgb.shape[1]]
        explanations.append(Explanation(detection, heat / max(float(heat.max()), 1e-12)))
    return explanations


def heat_picture(pixels: Pixels, explanation: Explanation) -> Pixels:
    # In grey, because an X-ray scan has the same colours as the heat.
    grey = pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    picture = drawn(grey, PICTURE_SIDE, [(explanation.detection.box_xyxy, PREDICTED)])
    heat = cv2.resize(explanation.heat, picture.shape[1::-1])
    opacity = 0.65 * heat[..., None]
    return (picture * (1 - opacity) + _coloured(heat, cv2.COLORMAP_TURBO) * opacity).astype(np.uint8)


def feature_picture(scanner: Scanner, pixels: Pixels, layer: int, most: int = 64) -> Pixels:
    """A grid of a layer's first channels, each scaled by itself. `threatscope model` lists the layers' numbers."""
    model, outputs = scanner.model, []
    if not 0 <= layer < len(model.model) - 1:
        raise UsageError(f"Layer {layer} has no feature maps. Choose from 0 to {len(model.model) - 2}.")
    with model.model[layer].register_forward_hook(lambda *call: outputs.append(call[2])), torch.no_grad():
        model(as_batch(model, [scanner.prepare(pixels).rgb]))
    # LIM returns all its levels; the finest stands for them.
    maps = (outputs[0][0] if isinstance(outputs[0], list) else outputs[0])[0, :most].cpu().numpy()
    columns, scale = math.ceil(math.sqrt(len(maps))), 160 / max(maps.shape[1:])
    tiles = []
    for plane in maps:
        shares = cv2.resize(
            cv2.normalize(plane, None, 0, 1, cv2.NORM_MINMAX), None, fx=scale, fy=scale, interpolation=cv2.INTER_NEAREST
        )
        tiles.append(np.pad(_coloured(shares, cv2.COLORMAP_VIRIDIS), ((1, 1), (1, 1), (0, 0))))
    tiles += [np.zeros_like(tiles[0])] * (-len(tiles) % columns)
    return np.vstack([np.hstack(tiles[start : start + columns]) for start in range(0, len(tiles), columns)])


def _coloured(shares: Floats, colour_map: int) -> Pixels:
    return cv2.applyColorMap((255 * shares.clip(0, 1)).astype(np.uint8), colour_map)[..., ::-1]
