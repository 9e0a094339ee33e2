"""What the detectors that are built on torchvision share as models."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert

from threatscope.config.networks import Network
from threatscope.core.arrays import Pixels
from threatscope.models.batch import Batch, Loss
from threatscope.models.onnx_export import ExportedModel
from threatscope.models.pretrained import PretrainedWeights
from threatscope.models.protocol import Model, NumberedLayer, Traits
from threatscope.models.torchvision.backbones import IMAGENET_MEAN_AND_STD, Backbone
from threatscope.models.torchvision.weights import ClassRows, load_pretrained

# torchvision's losses are means, but the trainer adds up the losses of several devices. So each image counts for a
# fixed share, which gives exactly the mean at the batch size of LIM's paper.
NOMINAL_BATCH = 32
# AdamW's rate by size. The rates that suit a YOLO would wipe out what a backbone has learnt from ImageNet.
LEARNING_RATES = {"n": 1e-3, "m": 1e-4}


class TorchvisionModel(Model):
    """A backbone with a head. A subclass also derives from torchvision's detector, which keeps its weights' names.

    That detector's own `forward` is never called, because it resizes the images and thresholds the boxes.
    """

    backbone: Backbone

    @classmethod
    def describe(cls, network: Network) -> Traits:
        adamw = {"optimizer": "AdamW", "lr": LEARNING_RATES[network.size]}
        # Ultralytics' defaults, which fill the gaps in the papers' settings, are meant for its own loss.
        plain_sgd = {"accumulate_to": None, "warmup_epochs": 0.0, "first_bias_lr": 0.0}
        return Traits(
            network.interface,
            pixel_mean_and_std=None if network.backbone else IMAGENET_MEAN_AND_STD,  # timm's standardises by itself.
            half_precision=True,
            recipe_changes={"quick": adamw, "tuned": adamw, "paper": plain_sgd},
        )

    @classmethod
    def from_pretrained(cls, network: Network, classes: list[str], pretrained: PretrainedWeights) -> tuple[Self, float]:
        """Take the weights of a bundle, of torchvision's detector, or of an ImageNet classifier with this backbone."""
        model = cls(network, len(classes))
        return model, load_pretrained(model, network, classes, pretrained, model.class_rows())

    def class_rows(self) -> list[ClassRows]:
        """Return the layers that have weights for each class, and how those are laid out."""
        raise NotImplementedError

    def head_layers(self) -> list[nn.Module]:
        """Return the layers after the backbone."""
        return [self.head]

    def numbered_layers(self) -> list[NumberedLayer]:
        return [NumberedLayer(layer) for layer in (*self.backbone, *self.head_layers())]

    def export(self, image_size: int, sample: Sequence[Pixels] = (), single_graph: bool = True) -> ExportedModel:
        exported = super().export(image_size, sample, single_graph)
        return replace(exported, float_scopes=["/doam/"], scopes_after_backbone=["/fpn/", "head"])


def targets_by_image(batch: Batch, first_label: int) -> list[dict[str, Tensor]]:
    """Return each image's `boxes` (N, 4), as corners in pixels, and `labels` (N,), which count from `first_label`."""
    targets = batch.targets
    image_count, _, height, width = batch.images.shape
    boxes_xyxy = box_convert(targets.boxes_cxcywh, "cxcywh", "xyxy")
    boxes_xyxy = boxes_xyxy * boxes_xyxy.new_tensor([width, height, width, height])
    counts = torch.bincount(targets.image_indices, minlength=image_count).tolist()
    labels = targets.class_ids + first_label
    return [
        {"boxes": image_boxes, "labels": image_labels}
        for image_boxes, image_labels in zip(boxes_xyxy.split(counts), labels.split(counts), strict=True)
    ]


def total_loss(parts: dict[str, Tensor], batch: Batch) -> Loss:
    """Return the sum of a batch's mean losses, in proportion to its number of images."""
    total: Any = sum(parts.values()) * len(batch.images) / NOMINAL_BATCH
    return Loss(total, {name: part.detach() for name, part in parts.items()})


def grid_anchors(feature_map: Tensor, stride: int, shapes_xyxy: Tensor) -> Tensor:
    """Return (H * W * A, 4) anchors for a (B, C, H, W) map: the (A, 4) shapes about each cell's top left corner.

    torchvision infers a stride from the sizes of the image and the map. For the coarse levels, that moves the anchors
    whenever an image is cropped or padded.
    """
    rows, columns = feature_map.shape[2:]
    y = torch.arange(rows, device=feature_map.device).float() * stride
    x = torch.arange(columns, device=feature_map.device).float() * stride
    is_x = shapes_xyxy.new_tensor([1, 0, 1, 0])
    corners = x[None, :, None, None] * is_x + y[:, None, None, None] * (1 - is_x)
    return (corners + shapes_xyxy).reshape(-1, 4)
