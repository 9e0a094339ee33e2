"""RT-DETR as a model. It has queries where a YOLO has cells, and predicts boxes as shares of a square input."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from ultralytics.nn.tasks import RTDETRDetectionModel, yaml_model_load
from ultralytics.utils.ops import xywh2xyxy

from threatscope.config.networks import Network
from threatscope.core.arrays import Pixels
from threatscope.models.batch import Batch, Loss, LossSettings
from threatscope.models.candidates import CandidateBatch
from threatscope.models.onnx_export import ExportedModel
from threatscope.models.protocol import Traits
from threatscope.models.ultralytics.base import WEIGHTS_URL, UltralyticsModel, as_ultralytics_batch


class RtDetrModel(UltralyticsModel, RTDETRDetectionModel):
    """Ultralytics' RT-DETR, unedited."""

    def __init__(self, network: Network, class_count: int) -> None:
        super().__init__(yaml_model_load(f"{network.stock_name}.yaml"), nc=class_count, verbose=False)
        self.network = network
        self.nc = class_count

    @classmethod
    def describe(cls, network: Network) -> Traits:
        return Traits(network.interface, tuned_recipe={"epochs": 100, "lr": 2e-4}, weights_url=WEIGHTS_URL)

    def configure_loss(self, settings: LossSettings) -> None:
        self.criterion = self.init_criterion()  # It has no assigner and no class weight that `settings` could set.

    def loss(self, batch: Batch, forward: Callable[..., Any]) -> Loss:
        # The decoder takes the labels as an input, so Ultralytics' own loss runs the network.
        total, parts = RTDETRDetectionModel.loss(self, as_ultralytics_batch(batch))
        return Loss(total, parts)

    def candidates(self, images: Tensor) -> CandidateBatch:
        _, decoded = self(images)
        boxes_cxcywh = decoded[0].squeeze(0)
        logits = decoded[1].squeeze(0)
        rows = torch.cat([self._best_queries(boxes_cxcywh, logits, group) for group in self.class_groups], 1)
        height, width = images.shape[2:]
        boxes_xyxy = xywh2xyxy(rows[..., :4]) * rows.new_tensor([width, height, width, height])
        return CandidateBatch(boxes_xyxy, rows[..., 4], rows[..., 5].long())

    def class_layers(self) -> list[nn.Module]:
        return [layer for name, layer in self.model[-1].named_children() if name.endswith("score_head")]

    def export(self, image_size: int, sample: Sequence[Pixels] = (), single_graph: bool = True) -> ExportedModel:
        return replace(super().export(image_size), scopes_after_backbone=self.scopes_after_backbone())

    def _best_queries(self, boxes_cxcywh: Tensor, logits: Tensor, group: Sequence[int]) -> Tensor:
        """Return the best pairs of a query and a class of `group`, as (B, N, 6) rows of a box, a score and a class."""
        is_in_group = logits.new_tensor([class_id in group for class_id in range(self.nc)])
        return self.model[-1].postprocess(boxes_cxcywh, logits.sigmoid() * is_in_group)
