"""What a model is made of, and what it costs."""

from dataclasses import dataclass

from torch import nn

from threatscope.models.protocol import Model


@dataclass(frozen=True)
class LayerSummary:
    """One row of `threatscope model`."""

    index: int
    reads: int | list[int]  # The layers that feed it. -1 is the one before.
    kind: str
    parameters: int


def count_parameters(module: nn.Module) -> int:
    """Return the number of values that a module learns."""
    return sum(parameter.numel() for parameter in module.parameters())


def count_gflops(model: Model, image_size: int = 640) -> float:
    """Return the GFLOPs for one square image. An unfused model's count compares with the papers' figures."""
    return round(model.count_flops(image_size) / 1e9, 2)


def summarise_layers(model: Model) -> list[LayerSummary]:
    """Return a summary of each top-level layer, in order."""
    return [
        LayerSummary(index, layer.reads, _kind_of(layer.module), count_parameters(layer.module))
        for index, layer in enumerate(model.numbered_layers())
    ]


def _kind_of(module: nn.Module) -> str:
    """Return the name of a module's class, or for a plain sequence the names of its members."""
    if type(module) is nn.Sequential:
        return " + ".join(map(_kind_of, module))
    return type(module).__name__
