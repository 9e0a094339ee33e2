"""A network as the files of a graph: ONNX, OpenVINO's own form, or that in INT8."""

import io
import logging
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import cached_property
from pathlib import Path
from typing import Any

import openvino
import torch
from torch import nn

from threatscope.data.decode import Pixels
from threatscope.inference.bundle import GRAPH, GRAPH_WEIGHTS, ONNX
from threatscope.inference.selection import Proposals
from threatscope.nn.serving import Served


class Graphs:
    def __init__(self, model: nn.Module, image_size: int) -> None:
        self.model, self.image_size = model, image_size

    @cached_property
    def _onnx(self) -> bytes:
        file, example = io.BytesIO(), torch.zeros(1, self.image_size, self.image_size, 3, dtype=torch.uint8)
        outputs = Proposals._fields[: 5 if self.model.network.segment else 3]
        sizes = {"rgb": {1: "height", 2: "width"}} | {name: {0: "proposals"} for name in outputs[:4]}
        with warnings.catch_warnings(action="ignore"):  # The tracer's, of which the check on validation data disposes.
            torch.onnx.export(
                Served(self.model, self.image_size).eval(),
                (example,),
                file,
                dynamo=False,
                input_names=["rgb"],
                output_names=list(outputs),
                dynamic_axes=None if self.model.network.needs_squares else sizes,
            )
        return file.getvalue()

    def onnx(self) -> dict[str, bytes]:
        return {ONNX: self._onnx}

    def openvino(self) -> dict[str, bytes]:
        return _files(self._converted())

    def int8(self, canvases: Sequence[Pixels]) -> dict[str, bytes]:
        """Calibrated on `canvases`. Attention, and the making of boxes and scores, stay in floating point."""
        import nncf
        from nncf.quantization.range_estimator import RangeEstimatorParametersSet

        nncf.set_log_level(logging.ERROR)
        graph = self._converted()
        operations = graph.get_ordered_ops()
        feeding: set[str] = set()
        for operation in reversed(operations):
            if operation.get_type_name() == "Convolution" or operation.get_friendly_name() in feeding:
                feeding |= {operation.get_friendly_name()}
                feeding |= {given.get_node().get_friendly_name() for given in operation.input_values()}
        names = [operation.get_friendly_name() for operation in operations]
        floating = [name for name in names if name not in feeding or "/attention/" in name]
        with redirect_stdout(io.StringIO()):  # Its progress bars.
            quantised = nncf.quantize(
                graph,
                nncf.Dataset([canvas[None] for canvas in canvases]),
                preset=nncf.QuantizationPreset.MIXED,
                subset_size=len(canvases),
                # By default a range is the mean of the images' extremes. That clips the strongest responses, which are
                # the threats, and moves scores seven times as far. Correcting the biases moves them twice as far.
                advanced_parameters=nncf.AdvancedQuantizationParameters(
                    activations_range_estimator_params=RangeEstimatorParametersSet.MINMAX, disable_bias_correction=True
                ),
                ignored_scope=nncf.IgnoredScope(names=floating, validate=False),
            )
        return _files(quantised)

    def _converted(self) -> Any:
        # The converter asks torch for a CUDA compiler, and warns that there is none.
        logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
        return openvino.convert_model(io.BytesIO(self._onnx))


def _files(graph: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        openvino.save_model(graph, Path(scratch) / GRAPH, compress_to_fp16=False)
        return {name: (Path(scratch) / name).read_bytes() for name in (GRAPH, GRAPH_WEIGHTS)}
