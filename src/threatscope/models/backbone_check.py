"""Tries out the export of a timm backbone before it is trained, so that the result can be served."""

import io

import numpy as np
import torch

from threatscope.core.errors import ThreatscopeError
from threatscope.models.layers.timm_backbone import TimmBackbone
from threatscope.models.onnx_export import export_onnx

STRIDES = (8, 16, 32)
TRACED_SHAPE = (128, 128)  # In pixels.
OTHER_SHAPE = (96, 288)  # It spans two of most classifiers' windows.
MAX_RELATIVE_ERROR = 0.01


def check_backbone_exports(name: str) -> None:
    """Refuse a backbone whose graph, traced at one shape, does not give PyTorch's maps at another."""
    backbone = TimmBackbone(name, STRIDES).eval().requires_grad_(False)
    images = torch.rand(1, 3, *OTHER_SHAPE, generator=torch.Generator().manual_seed(0))
    try:
        expected_maps = [feature_map.numpy() for feature_map in backbone(images)]
        backbone.fuse_branches()
        for exported, expected in zip(_run_exported(backbone, images), expected_maps, strict=True):
            if not np.linalg.norm(exported - expected) <= MAX_RELATIVE_ERROR * np.linalg.norm(expected):
                raise ValueError("its graph gives other values than PyTorch")
    except Exception as error:  # timm, the exporter and OpenVINO each have errors of their own.
        reason = str(error).strip().rpartition("\n")[2][:200]
        raise ThreatscopeError(
            f"{name} cannot be a backbone: it does not export for images of any shape ({reason}). Choose another."
        ) from None


def _run_exported(backbone: TimmBackbone, images: torch.Tensor) -> tuple[np.ndarray, ...]:
    """Return the maps that OpenVINO computes for (1, 3, H, W) images."""
    from threatscope.runtime.backends.openvino_runner import CORE

    onnx = export_onnx(
        backbone,
        (torch.zeros(1, 3, *TRACED_SHAPE),),
        input_names=["images"],
        dynamic_axes={"images": {2: "height", 3: "width"}},
    )
    graph = CORE.read_model(io.BytesIO(onnx))
    graph.reshape(list(images.shape))
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
    return CORE.compile_model(graph, "CPU", settings)(images.numpy()).to_tuple()
