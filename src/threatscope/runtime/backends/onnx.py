"""The ONNX backend: the exported graph as it is, for callers with a runtime of their own. OpenVINO runs it here."""

from importlib.util import find_spec

from threatscope.runtime.backends.protocol import BuildSource, OnnxModel, Runner
from threatscope.runtime.bundle import BOX_GRAPH, ONNX, Bundle
from threatscope.runtime.variant import Device, Precision


class OnnxBackend:
    """Stores a model's ONNX graphs unchanged, in single precision."""

    def available(self, device: Device) -> bool:
        """Return whether OpenVINO is installed. The graph runs on the CPU only."""
        return device != "cuda" and find_spec("openvino") is not None

    def build(self, source: BuildSource, precision: Precision) -> dict[str, bytes]:
        """Return `model.onnx`, and the box graphs if the model has any."""
        return {ONNX: source.exported.onnx} | box_graph_files(source.exported)

    def load(self, bundle: Bundle) -> Runner:
        """Return the graph in OpenVINO, which reads ONNX."""
        from threatscope.runtime.backends.openvino_runner import OpenVinoRunner

        return OpenVinoRunner(bundle.files, keep_shapes=bool(bundle.sha256))


def box_graph_files(exported: OnnxModel) -> dict[str, bytes]:
    """Return a model's box graphs by their names in a bundle. They are small, and every backend keeps them as ONNX."""
    return {BOX_GRAPH % stride: graph for stride, graph in exported.box_graphs.items()}
