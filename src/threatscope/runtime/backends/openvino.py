"""The OpenVINO backend: a network on the CPU, in single precision or INT8, without torch."""

import io
import logging
import tempfile
from importlib.util import find_spec
from pathlib import Path

from threatscope.runtime.backends.onnx import box_graph_files
from threatscope.runtime.backends.protocol import BuildSource, Runner
from threatscope.runtime.bundle import GRAPH, GRAPH_WEIGHTS, Bundle
from threatscope.runtime.variant import Device, Precision


class OpenVinoBackend:
    """Converts a model's ONNX graph to OpenVINO's own form, and runs that."""

    def available(self, device: Device) -> bool:
        """Return whether OpenVINO is installed. It is used on the CPU only."""
        return device != "cuda" and find_spec("openvino") is not None

    def build(self, source: BuildSource, precision: Precision) -> dict[str, bytes]:
        """Return `model.xml`, `model.bin` and any box graphs. INT8 is calibrated on the source's inputs."""
        import openvino

        exported = source.exported
        # The converter asks torch for a CUDA compiler, and warns that there is none.
        logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
        graph = openvino.convert_model(io.BytesIO(exported.onnx))
        if precision in ("int8", "int8-backbone"):
            from threatscope.runtime.backends.quantisation import quantise_to_int8

            float_scopes = list(exported.float_scopes)
            if precision == "int8-backbone":
                float_scopes += exported.scopes_after_backbone
            graph = quantise_to_int8(graph, source.calibration_inputs, float_scopes)
        with tempfile.TemporaryDirectory() as scratch:
            openvino.save_model(graph, Path(scratch) / GRAPH, compress_to_fp16=False)
            files = {name: (Path(scratch) / name).read_bytes() for name in (GRAPH, GRAPH_WEIGHTS)}
        return files | box_graph_files(exported)

    def load(self, bundle: Bundle) -> Runner:
        """Return the bundle's graph, ready to be compiled for each input shape."""
        from threatscope.runtime.backends.openvino_runner import OpenVinoRunner

        return OpenVinoRunner(bundle.files, keep_shapes=bool(bundle.sha256))
