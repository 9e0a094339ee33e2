"""A model as ONNX graphs, with the facts that a backend needs in order to convert and quantise them."""

import io
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class ExportedModel:
    """A model's graphs. Their normalisation is inside them.

    `onnx` takes `rgb`, which is (1, H, W, 3) bytes, and gives the fields of a `CandidateBatch` for that one image.
    If there are `box_graphs`, it gives `scores`, `classes` and then each level's (rows, columns, channels) features
    instead, and the box graph of a level's stride computes boxes from them for the few cells that need one.
    """

    onnx: bytes
    box_graphs: Mapping[int, bytes] = field(default_factory=dict)  # By stride, from fine to coarse.
    silent_strides: Sequence[int] = ()  # The head's levels that never score, which the graph leaves out.
    # A scope is a piece of text that occurs in the names of its nodes.
    float_scopes: Sequence[str] = ()  # These nodes do not bear INT8.
    scopes_after_backbone: Sequence[str] = ()  # These stay in floating point too if only the backbone is quantised.


def export_main_graph(module: nn.Module, output_names: Sequence[str], image_size: int, any_shape: bool) -> bytes:
    """Export a module that takes (1, H, W, 3) bytes. Without `any_shape`, H and W are fixed at `image_size`."""
    dynamic_axes = {"rgb": {1: "height", 2: "width"}} | {name: {0: f"{name}_length"} for name in output_names}
    return export_onnx(
        module,
        (torch.zeros(1, image_size, image_size, 3, dtype=torch.uint8),),
        input_names=["rgb"],
        output_names=list(output_names),
        dynamic_axes=dynamic_axes if any_shape else None,
    )


def export_onnx(module: nn.Module, example_inputs: tuple[Tensor, ...], **options: Any) -> bytes:
    """Trace `module` in evaluation mode, and return its ONNX file. `options` are those of `torch.onnx.export`."""
    file = io.BytesIO()
    # The tracer warns of every branch that it fixes. Packaging scores the graph on validation data, which settles it.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), example_inputs, file, dynamo=False, **options)
    return file.getvalue()
