"""The YOLOs as models, and with them the papers' networks, which are edits of YOLOv8 and YOLOv5."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

import thop
import torch
from torch import Tensor, nn
from ultralytics.nn.tasks import yaml_model_load
from ultralytics.utils.loss import E2ELoss, v8DetectionLoss, v8SegmentationLoss
from ultralytics.utils.ops import xywh2xyxy

from threatscope.config.networks import Network
from threatscope.core.arrays import Pixels
from threatscope.models.batch import Batch, Loss, LossSettings
from threatscope.models.candidates import CandidateBatch, best_classes, locate_candidate
from threatscope.models.onnx_export import ExportedModel
from threatscope.models.pretrained import PretrainedWeights, copy_matching_weights
from threatscope.models.protocol import Model, Traits
from threatscope.models.ultralytics import levels
from threatscope.models.ultralytics.base import WEIGHTS_URL, UltralyticsModel, as_ultralytics_batch
from threatscope.models.ultralytics.edits import add_doam, apply_switches, use_timm_backbone
from threatscope.models.ultralytics.export import export_yolo
from threatscope.models.ultralytics.losses import InnerBoxLoss, Varifocal, configure_assigner, loss_gains, soft_labels
from threatscope.models.ultralytics.p2 import P2_STRIDE, move_weights_to_p2_layout

# Ultralytics' defaults.
MASK_PROTOTYPES = 32
PROTOTYPE_WIDTH = 256
# A parent's backbone is known to be the same but for its tag.
SWITCHES_WITHOUT_WEIGHTS = {"box_loss", "inner_ratio", "class_loss", "activation", "backbone"}
# Plain chains of layers. Others of timm's may make tensors on the CPU as they run, which a CUDA graph cannot record.
BACKBONES_FOR_CUDA_GRAPHS = ("convnext", "efficientnet", "mobilenet", "regnet", "resnet", "resnext")


class YoloModel(UltralyticsModel):
    """Any YOLO, with the layers and the losses that the network's switches ask for."""

    def __init__(self, network: Network, class_count: int, stock_layers: bool = False) -> None:
        """With `stock_layers`, the switches are not applied yet, so that published weights fit."""
        super().__init__(self.layout_of(network), nc=class_count, verbose=False)
        self.network = network
        self.nc = class_count
        if not network.interface.needs_nms:
            self.end2end = True  # YOLOv10 and YOLO26 are designed to be served through their one-to-one head.
        if network.backbone:
            use_timm_backbone(self, network.backbone, network.p2)
        if not stock_layers:
            apply_switches(self, network, keep_function=False)
            if network.doam:
                add_doam(self)

    @staticmethod
    def layout_of(network: Network) -> dict[str, Any]:
        """Return the content of Ultralytics' model YAML for a network, before any of our edits."""
        layout: dict[str, Any] = yaml_model_load(f"{network.stock_name}{'-p2' if network.p2 else ''}.yaml")
        if network.segment:
            layout["head"][-1][2:] = ["Segment", ["nc", MASK_PROTOTYPES, PROTOTYPE_WIDTH]]
        return layout

    @classmethod
    def describe(cls, network: Network) -> Traits:
        traits = Traits(
            network.interface,
            half_precision=True,
            cuda_graphs=True,
            inference_graphs=True,
            soft_labels=True,
            weights_url=WEIGHTS_URL,
        )
        if network.backbone and not network.backbone.startswith(BACKBONES_FOR_CUDA_GRAPHS):
            traits = replace(traits, cuda_graphs=False, inference_graphs=False)
        return replace(traits, finest_stride=P2_STRIDE) if network.p2 else traits

    @classmethod
    def from_pretrained(cls, network: Network, classes: list[str], pretrained: PretrainedWeights) -> tuple[Self, float]:
        """Load a stock network's weights first, and edit it afterwards. Weights of this very network load directly."""
        is_stock = pretrained.network is None or not _have_same_weights(pretrained.network, network)
        if is_stock and network.doam:  # It comes last, so that the weights of the same network without it fit whole.
            model, share = cls.from_pretrained(network.model_copy(update={"doam": False}), classes, pretrained)
            model.network = network
            add_doam(model)
            return model, share
        model = cls(network, len(classes), stock_layers=is_stock)
        if network.p2:
            pretrained = move_weights_to_p2_layout(pretrained, len(model.model))
        # The new data may need a level that the earlier training left silent.
        silenced = [name for name, tensor in pretrained.tensors.items() if levels.is_silenced(tensor)]
        copied = copy_matching_weights(pretrained, model, network.stock_name, classes, model.class_layers(), silenced)
        absorbed_layers = apply_switches(model, network, keep_function=True) if is_stock else []
        in_use = {id(parameter) for module in (model, *absorbed_layers) for parameter in module.parameters()}
        return model, pretrained.share_of(parameter for parameter in copied if id(parameter) in in_use)

    def fuse_for_inference(self) -> None:
        super().fuse_for_inference()
        Model.fuse_for_inference(self)

    def class_layers(self) -> list[nn.Module]:
        return [branch[-1] for branches in levels.class_branches(self.model[-1]) for branch in branches]

    def start_boxes_small(self) -> None:
        levels.start_boxes_small(self.model[-1])

    def keep_finest_level(self) -> dict[str, Tensor]:
        levels.silence_coarse_levels(self.model[-1])
        all_weights = self.state_dict()
        levels.remove_coarse_levels(self.model)
        return all_weights

    def configure_loss(self, settings: LossSettings) -> None:
        self.args = loss_gains(settings)
        criterion = v8SegmentationLoss(self) if self.network.segment else self.init_criterion()
        if self.network.box_loss == "inner-ciou":
            criterion.bbox_loss = InnerBoxLoss(criterion.reg_max, self.network.inner_ratio)
        if self.network.class_loss == "varifocal":
            criterion.bce = Varifocal()
        for head_loss in _head_losses(criterion):
            configure_assigner(head_loss, settings)
        self.criterion = criterion

    def set_progress(self, progress: float) -> None:
        """Shift the loss of YOLOv10 and YOLO26 from their one-to-many head to the one that is served."""
        criterion = self.criterion
        if isinstance(criterion, E2ELoss):
            criterion.o2m = criterion.o2m_copy + progress * (criterion.final_o2m - criterion.o2m_copy)
            criterion.o2o = criterion.total - criterion.o2m

    def loss(self, batch: Batch, forward: Callable[..., Any]) -> Loss:
        outputs = forward(batch.images)
        with ExitStack() as stack:
            for head_loss in _head_losses(self.criterion):
                stack.enter_context(soft_labels(head_loss, batch.targets))
            terms, parts = self.criterion(outputs, as_ultralytics_batch(batch))
        return Loss(terms.sum(), parts)

    def candidates(self, images: Tensor) -> CandidateBatch:
        """Give every cell once for each group of classes, with the levels from fine to coarse within a group."""
        decoded, raw = self(images)[:2]
        if self.end2end:  # The head's own choice of 300 cells does not export for inputs of any size.
            decoded = self.model[-1]._inference(raw["one2one"])
        prototypes = None
        if self.network.segment:
            decoded, prototypes = decoded
        cells = decoded.transpose(1, 2)  # Each row is a box, the classes' scores, and any mask coefficients.
        scores, classes = best_classes(cells[..., 4 : 4 + self.nc], self.class_groups)
        cells = torch.cat([cells] * len(self.class_groups), 1)
        coefficients = cells[..., 4 + self.nc :] if self.network.segment else None
        boxes_xyxy = cells[..., :4] if self.end2end else xywh2xyxy(cells[..., :4])
        return CandidateBatch(boxes_xyxy, scores, classes, coefficients, prototypes)

    def export(self, image_size: int, sample: Sequence[Pixels] = (), single_graph: bool = True) -> ExportedModel:
        return export_yolo(self, image_size, levels.find_silent_strides(self, sample), single_graph)

    def count_flops(self, image_size: int) -> float:
        if self.network.backbone:  # Ultralytics' counter knows few of timm's layers, and extrapolates from tiny images.
            return Model.count_flops(self, image_size)
        if not self.network.doam:
            return super().count_flops(image_size)
        # Ultralytics would take the image's channels from the first parameter, which is DOAM's.
        multiply_adds, _ = thop.profile(
            self.copy_for_export(), [torch.zeros(1, 3, image_size, image_size)], verbose=False
        )
        return 2 * multiply_adds

    def candidates_and_features(self, images: Tensor) -> tuple[CandidateBatch, list[Tensor]]:
        features: list[Tensor] = []
        with self.model[-1].register_forward_pre_hook(lambda _, inputs: features.extend(inputs[0])):
            return self.candidates(images), features

    def class_logit(self, features: list[Tensor], candidate: int, class_id: int) -> tuple[Tensor, Tensor]:
        level, cell = locate_candidate(candidate, [feature_map[0, 0].numel() for feature_map in features])
        feature_map = features[level].clone().requires_grad_()
        return feature_map, self.model[-1].cv3[level](feature_map)[0, class_id].flatten()[cell]


def _head_losses(criterion: Any) -> list[v8DetectionLoss]:
    """Return the loss of each head. YOLOv10 and YOLO26 have two."""
    return [criterion.one2many, criterion.one2one] if isinstance(criterion, E2ELoss) else [criterion]


def _have_same_weights(first: Network, second: Network) -> bool:
    return first.model_dump(exclude=SWITCHES_WITHOUT_WEIGHTS) == second.model_dump(exclude=SWITCHES_WITHOUT_WEIGHTS)
