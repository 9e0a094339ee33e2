"""A network as the files of a graph: ONNX, OpenVINO's own form, or that in INT8."""

import io
import logging
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import openvino

from threatscope.core.arrays import Pixels
from threatscope.models.onnx_export import ExportedModel
from threatscope.runtime.bundle import BOX_GRAPH, GRAPH, GRAPH_WEIGHTS, ONNX


class Graphs:
    def __init__(self, exported: ExportedModel) -> None:
        self.exported, self._onnx = exported, exported.onnx
        self.silent = list(exported.silent_strides)
        self._box_graphs = {BOX_GRAPH % stride: graph for stride, graph in exported.box_graphs.items()}

    def onnx(self) -> dict[str, bytes]:
        return {ONNX: self._onnx} | self._box_graphs

    def openvino(self) -> dict[str, bytes]:
        return _files(self._converted()) | self._box_graphs

    def int8(self, canvases: Sequence[Pixels], backbone_only: bool = False) -> dict[str, bytes]:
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
        exact = [*self.exported.float_scopes, *(self.exported.scopes_after_backbone if backbone_only else ())]
        floating = [name for name in names if name not in feeding or any(part in name for part in exact)]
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
        return _files(quantised) | self._box_graphs

    def _converted(self) -> Any:
        # The converter asks torch for a CUDA compiler, and warns that there is none.
        logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
        return openvino.convert_model(io.BytesIO(self._onnx))


def _files(graph: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        openvino.save_model(graph, Path(scratch) / GRAPH, compress_to_fp16=False)
        return {name: (Path(scratch) / name).read_bytes() for name in (GRAPH, GRAPH_WEIGHTS)}
