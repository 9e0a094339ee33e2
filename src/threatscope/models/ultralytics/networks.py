"""Builds a network from its description."""

from collections.abc import Sequence
from typing import Any

from ultralytics.nn.tasks import DetectionModel, RTDETRDetectionModel, yaml_model_load
from ultralytics.utils.loss import E2ELoss, v8DetectionLoss, v8SegmentationLoss

from threatscope.config.networks import Network
from threatscope.models.ultralytics.edits import edit
from threatscope.models.ultralytics.losses import InnerBoxLoss, ThreatsFirst, Varifocal


class YoloModel(DetectionModel):
    """Any of the YOLOs, with the losses that `network` asks for."""

    network: Network
    context_ids: Sequence[int] = ()
    overlap_power = 6.0

    def init_criterion(self) -> v8DetectionLoss | E2ELoss:
        criterion = v8SegmentationLoss(self) if self.network.segment else super().init_criterion()
        if self.network.box_loss == "inner-ciou":
            criterion.bbox_loss = InnerBoxLoss(criterion.reg_max, self.network.inner_ratio)
        if self.network.class_loss == "varifocal":
            criterion.bce = Varifocal()
        for part in (criterion.one2many, criterion.one2one) if isinstance(criterion, E2ELoss) else (criterion,):
            part.assigner.beta = self.overlap_power
            if self.context_ids:
                part.assigner = ThreatsFirst(part.assigner, list(self.context_ids))
        return criterion


def build_stock(network: Network, classes: int) -> DetectionModel:
    """`network` before any edit: the form that pretrained weights fit."""
    layout: dict[str, Any] = yaml_model_load(f"{network.stock_name}.yaml")
    if network.segment:
        layout["head"][-1][2:] = ["Segment", ["nc", 32, 256]]
    model = (RTDETRDetectionModel if network.base == "rtdetr" else YoloModel)(layout, nc=classes, verbose=False)
    model.network, model.nc = network, classes
    model.class_groups = [list(range(classes))]  # Each cell proposes the best class of each group.
    if network.base in ("yolov10", "yolo26"):
        model.end2end = True  # These are designed to be served through their head that needs no NMS.
    return model


def build(network: Network, classes: int) -> DetectionModel:
    model = build_stock(network, classes)
    edit(model, network, pretrained=False)
    return model
