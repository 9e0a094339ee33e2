"""The ImageNet backbones, each as a module that turns images into a list of feature maps, from fine to coarse."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchvision.models import resnet18, resnet50, swin_t, vgg
from torchvision.models.detection.ssd import SSDFeatureExtractorVGG

from threatscope.config.networks import Network
from threatscope.models.layers.doam import DeOcclusionAttention, add_edge_channel
from threatscope.models.layers.timm_backbone import TimmBackbone

IMAGENET_MEAN_AND_STD = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
CAFFE_MEAN_AND_STD = ((0.48235, 0.45882, 0.40784), (1 / 255,) * 3)  # What torchvision's SSD was trained with.


class Body(nn.Module):
    """A classifier without its classifying layers. `channels` holds the width of each map that it returns."""

    channels: list[int]
    new_layers: tuple[str, ...] = ()  # How the names of the parameters start that a classifier does not have.

    @property
    def first_convolution(self) -> nn.Conv2d:
        """The layer that reads the image."""
        return next(layer for layer in self.modules() if isinstance(layer, nn.Conv2d))

    def from_classifier(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return an ImageNet classifier's tensors by their names in this module, without its classifying layers."""
        raise NotImplementedError

    def from_detector(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the tensors of a whole detector, ours or torchvision's, by their names in ours."""
        return tensors


class ResNetBody(Body):
    """ResNet-18 for the size `n`, and otherwise ResNet-50. torchvision and timm name their weights alike."""

    def __init__(self, size: str, levels: int) -> None:
        """The maps are those of the last `levels` stages."""
        super().__init__()
        resnet = resnet18() if size == "n" else resnet50()
        for name in ("conv1", "bn1", "relu", "maxpool", "layer1", "layer2", "layer3", "layer4"):
            self.add_module(name, getattr(resnet, name))
        self.channels = [resnet.fc.in_features // 2**halvings for halvings in reversed(range(levels))]

    def forward(self, x: Tensor) -> list[Tensor]:
        outputs = []
        for layer in self.children():
            x = layer(x)
            outputs.append(x)
        return outputs[-len(self.channels) :]

    def from_classifier(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in tensors.items() if not name.startswith("fc.")}


class VggBody(Body, SSDFeatureExtractorVGG):
    """VGG-16 with SSD's extra layers. torchvision and timm name the classifier's convolutions alike."""

    new_layers = ("scale_weight", "extra.0.7.", "extra.1.", "extra.2.", "extra.3.", "extra.4.")

    def __init__(self) -> None:
        convolutions = vgg.make_layers(vgg.cfgs["D"])
        for layer in convolutions:
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
                nn.init.zeros_(layer.bias)
        super().__init__(convolutions, highres=False)
        self.channels = [512, 1024, 512, 256, 256, 256]

    def forward(self, x: Tensor) -> list[Tensor]:
        return list(super().forward(x).values())

    def from_classifier(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """SSD keeps the first four stages as `features`, and makes the fifth the start of its first extra block."""
        renamed = {}
        for name, tensor in tensors.items():
            if match := re.fullmatch(r"features\.(\d+)\.(\w+)", name):
                place_in_block = int(match[1]) - len(self.features)
                renamed[name if place_in_block < 0 else f"extra.0.{place_in_block}.{match[2]}"] = tensor
        return renamed

    def from_detector(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """torchvision's SSD standardises its input in Caffe's way, so its first convolution is converted to ours."""
        if "backbone.features.0.weight" not in tensors:
            return tensors
        tensors = {name.replace("backbone.", "backbone.body."): tensor for name, tensor in tensors.items()}
        mean, std = torch.tensor(IMAGENET_MEAN_AND_STD)[..., None, None]
        caffe_mean, caffe_std = torch.tensor(CAFFE_MEAN_AND_STD)[..., None, None]
        first = "backbone.body.features.0."
        kernel = tensors[first + "weight"]
        tensors[first + "weight"] = kernel * std / caffe_std
        tensors[first + "bias"] = tensors[first + "bias"] + (kernel * (mean - caffe_mean) / caffe_std).sum((1, 2, 3))
        return tensors


class SwinBody(Body):
    """Swin-T (Liu et al. 2021). Each of its four stages gives a map, through a LayerNorm of its own."""

    new_layers = ("norms.",)

    def __init__(self) -> None:
        super().__init__()
        self.features = swin_t().features  # The patch embedding, and then stages and patch mergings in turn.
        self.channels = [96, 192, 384, 768]
        self.norms = nn.ModuleList(nn.LayerNorm(count) for count in self.channels)

    def forward(self, x: Tensor) -> list[Tensor]:
        outputs = []
        for stage, norm in enumerate(self.norms):
            x = self.features[2 * stage + 1](self.features[2 * stage](x))  # (B, H, W, C)
            outputs.append(norm(x).permute(0, 3, 1, 2))
        return outputs

    def from_classifier(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        # timm counts a patch merging to the stage after it. The authors, and timm's older files, to the one before.
        merging_offset = 2 if "layers.0.downsample.reduction.weight" in tensors else 0
        renamed = {}
        for name, tensor in tensors.items():
            name = name.replace("patch_embed.proj", "features.0.0").replace("patch_embed.norm", "features.0.2")
            name = name.replace("mlp.fc1", "mlp.0").replace("mlp.fc2", "mlp.3")
            if match := re.fullmatch(r"layers\.(\d)\.(blocks|downsample)\.(.+)", name):
                offset = 1 if match[2] == "blocks" else merging_offset
                name = f"features.{2 * int(match[1]) + offset}.{match[3]}"
            if name.startswith("features.") and name.endswith(("weight", "bias", "bias_table")):
                renamed[name] = tensor
        return renamed


class TimmBody(TimmBackbone, Body):
    """The model of timm's that `Network.backbone` names."""


def resnet_or_timm_body(network: Network, strides: Sequence[int]) -> Body:
    """Return the body of FCOS or Faster R-CNN, which gives a map at each of `strides`. The last is 32."""
    return TimmBody(network.backbone, strides) if network.backbone else ResNetBody(network.size, len(strides))


class Backbone(nn.Sequential):
    """All that comes before a detector's head. Its parts have the names that torchvision gives them."""

    def __init__(self, body: Body, pyramid: nn.Module | None, out_channels: int | list[int], doam: bool) -> None:
        """`out_channels` is the width of the maps that come out, which torchvision's detectors read."""
        super().__init__()
        if doam and isinstance(body, TimmBody):
            body.add_doam()
        elif doam:
            self.add_module("doam", DeOcclusionAttention(IMAGENET_MEAN_AND_STD))
            add_edge_channel(body.first_convolution)
        self.add_module("body", body)
        if pyramid is not None:
            self.add_module("fpn", pyramid)
        self.out_channels = out_channels
