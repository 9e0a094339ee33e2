"""The model protocol: all that training, packaging and serving may ask of a network.

To add a network, subclass `Model`, write `__init__`, `forward`, `loss` and `candidates`, and name the class in
`models/build.py`, or by its import path in params.yaml. Everything else has a default.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from threatscope.config.networks import Network
from threatscope.core.arrays import Pixels
from threatscope.core.model_interface import ModelInterface
from threatscope.models.batch import Batch, Loss, LossSettings
from threatscope.models.candidates import CandidateBatch
from threatscope.models.device_constants import device_constant
from threatscope.models.layers.timm_backbone import TimmBackbone
from threatscope.models.onnx_export import ExportedModel, export_main_graph
from threatscope.models.pretrained import PretrainedWeights, copy_matching_weights


@dataclass(frozen=True)
class Traits:
    """The facts about a network that are known before it is built."""

    interface: ModelInterface = field(default_factory=ModelInterface)
    # The mean and the standard deviation of each RGB channel, on a scale of 0 to 1, if the input is standardised.
    pixel_mean_and_std: tuple[Sequence[float], Sequence[float]] | None = None
    fixed_image_size: int | None = None  # The only size, in pixels, that the network can be trained at.
    finest_stride: int = 8  # The pixels of the input for each cell of the head's finest level.
    half_precision: bool = False  # `forward` bears float16 and bfloat16 in training.
    # In training, `forward` takes the images alone and always does the same work, so a CUDA graph can replay it.
    cuda_graphs: bool = False
    # A CUDA graph can replay `normalise` and `candidates`: once a shape has been run, they copy nothing to or from the
    # host. A tensor that they cache for a shape must be a plain attribute of a layer, and never be written to.
    inference_graphs: bool = False
    soft_labels: bool = False  # `loss` reads the `scores` and the `known_classes` of its targets.
    # Fields of a training plan that stand in for the `tuned` recipe, for a network that this recipe does not suit.
    tuned_recipe: Mapping[str, Any] | None = None
    # By a recipe's name, the fields of a training plan that this network needs changed, such as a lower rate.
    recipe_changes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    weights_url: str | None = None  # The folder that holds the family's published weights, unless they are timm's.


class NumberedLayer(NamedTuple):
    """A layer as `threatscope model` lists it."""

    module: nn.Module
    reads: int | list[int] = -1  # The numbers of the layers that feed it. -1 is the one before.


class Model(nn.Module, ABC):
    """A detection network. Its constructor takes a `Network` and the number of classes.

    Its `state_dict` is what a bundle stores.
    """

    # `build_model` sets these two.
    traits: Traits
    class_groups: list[list[int]]  # Class ids. Only the classes of one group compete for a candidate.

    @classmethod
    def describe(cls, network: Network) -> Traits:
        """Return the traits of the model that `network` would build."""
        return Traits()

    @abstractmethod
    def loss(self, batch: Batch, forward: Callable[..., Any]) -> Loss:
        """Return the loss of a batch. The model is in training mode.

        Call `forward` in place of the model itself. It runs the model as fast as the device and the traits allow, and
        returns the outputs in single precision.
        """

    @abstractmethod
    def candidates(self, images: Tensor) -> CandidateBatch:
        """Return the candidates for (B, 3, H, W) images from `normalise`. The model is in evaluation mode.

        A class must never displace one of another of `class_groups`. A dense head sees to that with `best_classes`.
        """

    def normalise(self, rgb: Tensor) -> Tensor:
        """Turn (B, 3, H, W) RGB bytes into the network's float32 input."""
        images = rgb.float() / 255
        if self.traits.pixel_mean_and_std is None:
            return images
        mean, std = (device_constant(values, images.dtype, images.device) for values in self.traits.pixel_mean_and_std)
        return (images - mean[:, None, None]) / std[:, None, None]

    @classmethod
    def from_pretrained(cls, network: Network, classes: list[str], pretrained: PretrainedWeights) -> tuple[Self, float]:
        """Return a model that starts from `pretrained`, and the share of the pretrained parameters that it took."""
        model = cls(network, len(classes), **network.arguments)
        copied = copy_matching_weights(pretrained, model, network.stock_name, classes, model.class_layers())
        return model, pretrained.share_of(copied)

    def class_layers(self) -> list[nn.Module]:
        """Return the layers whose weights have a row for each class. Pretrained rows are matched by class name."""
        return []

    def timm_backbone(self) -> TimmBackbone | None:
        """Return the layer that `Network.backbone` names, if there is one."""
        return next((layer for layer in self.modules() if isinstance(layer, TimmBackbone)), None)

    def backbone_parameters(self) -> list[Tensor]:
        """Return the pretrained parameters of `Network.backbone`, which have a learning rate of their own."""
        backbone = self.timm_backbone()
        return list(backbone.body.parameters()) if backbone else []

    def start_boxes_small(self) -> None:
        """Make an untrained head predict small boxes, which suit threats."""

    def keep_finest_level(self) -> dict[str, Tensor]:
        """Stop computing the head's coarser levels, because all objects are small.

        Returns the weights that the whole network needs besides those that remain in `state_dict`.
        """
        return {}

    def configure_loss(self, settings: LossSettings) -> None:
        """Set the loss up. The trainer calls this once, when the model is on its device."""

    def set_progress(self, progress: float) -> None:
        """Tell the loss what share of the run is done. The trainer calls this before each step."""

    def fuse_for_inference(self) -> None:
        """Merge layers, such as a convolution and its BatchNorm. The model cannot be trained or saved afterwards."""
        if backbone := self.timm_backbone():
            backbone.fuse_branches()

    def export(self, image_size: int, sample: Sequence[Pixels] = (), single_graph: bool = True) -> ExportedModel:
        """Return the fused model as ONNX, for inputs of at most `image_size` pixels a side.

        `sample` holds typical (H, W, 3) inputs, from which a model may learn what it can leave out. Unless
        `single_graph` is set, it may leave its boxes to graphs of their own.
        """
        interface = self.traits.interface
        output_names = CandidateBatch._fields if interface.has_masks else CandidateBatch._fields[:3]
        module = _OneImageModel(self.copy_for_export())
        return ExportedModel(export_main_graph(module, output_names, image_size, not interface.square_input))

    def copy_for_export(self) -> Self:
        """Return a copy on the CPU, in the memory layout that the ONNX exporter expects."""
        return deepcopy(self).cpu().to(memory_format=torch.contiguous_format)

    def count_flops(self, image_size: int) -> float:
        """Return the operations for one square image, with two for each multiply-add."""
        model = self.copy_for_export().eval().requires_grad_(False)
        # The counter does not see into a CPU's fused attention.
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            model.candidates(torch.zeros(1, 3, image_size, image_size))
        return counter.get_total_flops()

    def numbered_layers(self) -> list[NumberedLayer]:
        """Return the top-level layers in order. The last is the head, and the others' feature maps can be drawn."""
        return [NumberedLayer(module) for module in self.children()]

    def candidates_and_features(self, images: Tensor) -> tuple[CandidateBatch, list[Tensor]]:
        """Return `candidates`, and the feature maps that the head read. A model with heat maps must have this."""
        raise NotImplementedError

    def class_logit(self, features: list[Tensor], candidate: int, class_id: int) -> tuple[Tensor, Tensor]:
        """Return the (1, C, H, W) feature map behind a candidate of one image, and a class's logit for that candidate.

        The logit can be differentiated with respect to the map. A model with heat maps must have this.
        """
        raise NotImplementedError


class _OneImageModel(nn.Module):
    """A model with the inputs and outputs that `ExportedModel` describes."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, rgb: Tensor) -> tuple[Tensor, ...]:
        candidates = self.model.candidates(self.model.normalise(rgb.permute(0, 3, 1, 2)))
        return tuple(tensor[0] for tensor in candidates if tensor is not None)
