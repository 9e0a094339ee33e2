"""Measures BatchNorm's statistics again, so that they fit the network as it is served.

Dropout adds variance in training that is gone at inference, so each BatchNorm after it divides by too much
(Li et al. 2019). FER has eight such places, and without this a short run of it detects nothing.
"""

from collections.abc import Iterable
from copy import deepcopy

import torch
from torch import Tensor, nn

from threatscope.models.protocol import Model


@torch.no_grad()
def recalibrate_batch_norm(model: Model, batches: Iterable[Tensor]) -> Model:
    """Return a copy of `model` in evaluation mode, with statistics measured on normalised batches with dropout off."""
    model = deepcopy(model).eval()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.reset_running_stats()
            layer.momentum = None  # A plain mean over the batches.
            layer.train()
    for images in batches:
        model(images)
    return model.eval()
