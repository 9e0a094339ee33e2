"""The ImageNet backbones, each as a module that turns images into a list of feature maps, from fine to coarse."""

from collections import OrderedDict

from torch import Tensor, nn
from torchvision.models import resnet18, resnet50

IMAGENET_MEAN_AND_STD = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


class Body(nn.Module):
    """A classifier without its classifying layers. `channels` holds the width of each map that it returns."""

    channels: list[int]

    def from_classifier(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return an ImageNet classifier's tensors by their names in this module, without its classifying layers."""
        raise NotImplementedError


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


class Backbone(nn.Sequential):
    """All that comes before a detector's head. Its parts have the names that torchvision gives them."""

    def __init__(self, body: Body, pyramid: nn.Module, out_channels: int | list[int]) -> None:
        """`out_channels` is the width of the pyramid's maps, which torchvision's detectors read."""
        super().__init__(OrderedDict(body=body, fpn=pyramid))
        self.out_channels = out_channels
