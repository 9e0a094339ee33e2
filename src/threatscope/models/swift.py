"""`swift`, a detection network that is made to be served in INT8 on a CPU.

It has only what such a CPU runs at its full rate: dense convolutions, ReLU, and additions that fuse into them. There is
no SiLU, no concatenation and no depthwise convolution, and a box is four numbers instead of four distributions.
docs/swift.md has the measurements behind each choice.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

from threatscope.config.networks import Network
from threatscope.core.arrays import Pixels
from threatscope.models.batch import Batch, Loss, LossSettings
from threatscope.models.candidates import CandidateBatch, best_classes, locate_candidate
from threatscope.models.onnx_export import ExportedModel
from threatscope.models.protocol import Model, NumberedLayer, Traits

STRIDES = (8, 16, 32)
STEM_KERNEL = 6
STEM_STRIDE = 4
STEM_WIDTH = 32
FIRST_SCORE = 0.002  # What each cell scores for each class before training.
FIRST_DISTANCE = 1.5  # From a cell's centre to each side of its box before training, in cells.
MAX_LOG_DISTANCE = 6.0  # This is about 400 cells. The limit keeps a stray value from overflowing.
# So small a network bears twice the usual rate. The product of the two, by which weights shrink, is the usual one.
TUNED_CHANGES = {"lr": 0.008, "weight_decay": 0.025}


class Layout(NamedTuple):
    """The size of a network, with an entry for each of `STRIDES`."""

    widths: tuple[int, int, int]
    depths: tuple[int, int, int]  # In residual blocks.


LAYOUTS = {
    "n": Layout((32, 64, 128), (1, 2, 1)),
    "s": Layout((48, 96, 128), (1, 2, 1)),
    "m": Layout((64, 128, 192), (2, 3, 2)),
}


class ConvNorm(nn.Module):
    """A convolution and its BatchNorm, with no activation."""

    def __init__(self, inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, math.ceil((kernel - stride) / 2), bias=False)
        self.norm: nn.Module = nn.BatchNorm2d(outputs, momentum=0.03)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x))

    def fuse(self) -> None:
        """Fold BatchNorm into the convolution."""
        if isinstance(self.norm, nn.BatchNorm2d):
            self.conv = fuse_conv_bn_eval(self.conv.eval(), self.norm.eval())
            self.norm = nn.Identity()


class ConvRelu(ConvNorm):
    """A convolution, its BatchNorm and a ReLU."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).relu_()


class Residual(nn.Module):
    """Two 3x3 convolutions with a shortcut round them, as in ResNet-18."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = ConvRelu(width, width)
        self.second = ConvNorm(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x)) + x).relu_()


class TopDown(nn.Module):
    """Adds each coarse map to the next finer one, so that a fine cell knows its surroundings."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.narrow = nn.ModuleList(ConvRelu(coarse, fine, 1) for fine, coarse in pairwise(widths))

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        """Take and return the levels' maps from fine to coarse."""
        merged = maps[-1:]
        for fine, narrow in zip(maps[-2::-1], list(self.narrow)[::-1], strict=True):
            merged.insert(0, fine + functional.interpolate(narrow(merged[0]), scale_factor=2.0))
        return merged


class LevelHead(nn.Module):
    """Predicts a box and the classes' logits for each cell of one level."""

    def __init__(self, width: int, class_count: int) -> None:
        super().__init__()
        self.hidden = ConvRelu(width, width)
        self.log_distances = nn.Conv2d(width, 4, 1)  # From the cell's centre to the left, top, right and bottom.
        self.logits = nn.Conv2d(width, class_count, 1)
        for layer, bias in ((self.log_distances, FIRST_DISTANCE), (self.logits, FIRST_SCORE)):
            assert layer.bias is not None
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.constant_(layer.bias, math.log(bias))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return (B, 4, H, W) distances in cells, and (B, classes, H, W) logits."""
        hidden = self.hidden(x)
        return self.log_distances(hidden).float().clamp(max=MAX_LOG_DISTANCE).exp(), self.logits(hidden)


class SwiftModel(Model):
    """A small residual backbone, a top-down path, and a head on each level that the data's objects need."""

    def __init__(self, network: Network, class_count: int) -> None:
        super().__init__()
        layout = LAYOUTS[network.size]
        self.class_count = class_count
        self.level_count = len(STRIDES)
        self.stem = ConvRelu(3, STEM_WIDTH, STEM_KERNEL, STEM_STRIDE)
        self.stages = nn.ModuleList(
            nn.Sequential(ConvRelu(inputs, width, stride=2), *(Residual(width) for _ in range(depth)))
            for (inputs, width), depth in zip(pairwise((STEM_WIDTH, *layout.widths)), layout.depths, strict=True)
        )
        self.top_down = TopDown(layout.widths)
        self.heads = nn.ModuleList(LevelHead(width, class_count) for width in layout.widths)

    @classmethod
    def describe(cls, network: Network) -> Traits:
        return Traits(
            network.interface,
            half_precision=True,
            cuda_graphs=True,
            inference_graphs=True,
            soft_labels=True,
            recipe_changes={"tuned": TUNED_CHANGES},
        )

    def forward(self, images: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return what `LevelHead` gives for each level in use, from fine to coarse."""
        return self._run_heads(self._features(images))

    def get_extra_state(self) -> Tensor:
        """Store with the weights how many levels they use."""
        return torch.tensor(self.level_count)

    def set_extra_state(self, state: Tensor) -> None:
        self.level_count = int(state)

    def keep_finest_level(self) -> dict[str, Tensor]:
        self.level_count = 1
        return {}

    def class_layers(self) -> list[nn.Module]:
        return [head.logits for head in self.heads]

    def configure_loss(self, settings: LossSettings) -> None:
        # Ultralytics takes seconds to import, and only training needs it.
        from threatscope.models.ultralytics.losses import DistanceHeadLoss

        self.criterion = DistanceHeadLoss(self, STRIDES, self.class_count, settings)

    def loss(self, batch: Batch, forward: Callable[..., Any]) -> Loss:
        return self.criterion(forward(batch.images), batch)

    def candidates(self, images: Tensor) -> CandidateBatch:
        return self.candidates_and_features(images)[0]

    def candidates_and_features(self, images: Tensor) -> tuple[CandidateBatch, list[Tensor]]:
        features = self._features(images)
        levels = self._run_heads(features)
        boxes = [_boxes_of_cells(distances, stride) for (distances, _), stride in zip(levels, STRIDES, strict=False)]
        logits = torch.cat([_by_cell(level_logits) for _, level_logits in levels], 1)
        best_logits, classes = best_classes(logits.float(), self.class_groups)
        return CandidateBatch(torch.cat(boxes * len(self.class_groups), 1), best_logits.sigmoid(), classes), features

    def class_logit(self, features: list[Tensor], candidate: int, class_id: int) -> tuple[Tensor, Tensor]:
        level, cell = locate_candidate(candidate, [feature_map[0, 0].numel() for feature_map in features])
        feature_map = features[level].clone().requires_grad_()
        _, logits = self.heads[level](feature_map)
        return feature_map, logits[0, class_id].flatten()[cell]

    def fuse_for_inference(self) -> None:
        for layer in list(self.modules()):
            if isinstance(layer, ConvNorm):
                layer.fuse()

    def export(self, image_size: int, sample: Sequence[Pixels] = (), single_graph: bool = True) -> ExportedModel:
        return replace(super().export(image_size), scopes_after_backbone=["/top_down/", "/heads."])

    def numbered_layers(self) -> list[NumberedLayer]:
        backbone = [NumberedLayer(layer) for layer in (self.stem, *self.stages)]
        return [*backbone, NumberedLayer(self.top_down, [1, 2, 3]), NumberedLayer(self.heads)]

    def _features(self, images: Tensor) -> list[Tensor]:
        """Return the maps that the heads in use read."""
        maps = [self.stem(images)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return self.top_down(maps[1:])[: self.level_count]

    def _run_heads(self, features: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
        return [head(feature_map) for head, feature_map in zip(self.heads, features, strict=False)]


def _by_cell(maps: Tensor) -> Tensor:
    """Turn (B, C, H, W) into (B, cells, C), with the cells row by row."""
    return maps.permute(0, 2, 3, 1).flatten(1, 2)


def _boxes_of_cells(distances: Tensor, stride: int) -> Tensor:
    """Turn one level's (B, 4, H, W) distances into (B, cells, 4) corners, in the input's pixels."""
    rows, columns = (torch.arange(length, device=distances.device) + 0.5 for length in distances.shape[2:])
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    centres_xyxy = torch.stack([x, y, x, y], -1).flatten(0, 1)
    directions = (torch.arange(4, device=distances.device) >= 2) * 2.0 - 1  # Left and up are negative.
    return (centres_xyxy + _by_cell(distances) * directions) * stride
