"""What a network is made of, and what it costs."""

from dataclasses import dataclass

from torch import nn
from ultralytics.utils.torch_utils import get_flops

from threatscope.core.errors import ThreatscopeError


@dataclass(frozen=True)
class Layer:
    index: int
    reads: int | list[int]
    kind: str
    parameters: int


def parameters(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def gflops(model: nn.Module, image_size: int = 640) -> float:
    """Counted as Ultralytics counts, unfused, so that it compares with the papers' figures."""
    count = get_flops(model, image_size)
    if not count:  # get_flops turns every error into 0.0.
        raise ThreatscopeError("The network's operations could not be counted. Reinstall ultralytics-thop.")
    return round(count, 2)


def layers(model: nn.Module) -> list[Layer]:
    return [Layer(layer.i, layer.f, _kind(layer), parameters(layer)) for layer in model.model]


def _kind(layer: nn.Module) -> str:
    return " + ".join(map(_kind, layer)) if type(layer) is nn.Sequential else type(layer).__name__
