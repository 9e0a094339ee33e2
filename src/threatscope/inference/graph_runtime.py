"""Runs a bundle's graph in OpenVINO, without torch.

Each input shape is compiled when it is first needed. One graph for all shapes takes half as long again for each
image, and in INT8 it crashes on CPUs with AMX.
"""

import threading
from collections import defaultdict
from queue import SimpleQueue
from typing import Any

import numpy as np
import openvino

from threatscope.data.decode import Pixels
from threatscope.environment import cores
from threatscope.inference.bundle import GRAPH, GRAPH_WEIGHTS, ONNX, Bundle
from threatscope.inference.selection import Proposals

MOST_STREAMS = 4  # Each holds its own activations for each shape.
_SETTINGS = {
    "INFERENCE_PRECISION_HINT": "f32",  # Left alone, some CPUs would use bfloat16, which was never scored.
    "ENABLE_CPU_PINNING": False,
}


class GraphRuntime:
    def __init__(self, bundle: Bundle) -> None:
        self._core, files = openvino.Core(), bundle.files
        self._graph = (
            self._core.read_model(files[ONNX])
            if ONNX in files
            else self._core.read_model(files[GRAPH], files[GRAPH_WEIGHTS])
        )
        self._streams = min(cores(), MOST_STREAMS)
        # More than there are streams, so that images are decoded and boxes selected while the network runs.
        self.lanes = cores() + 1
        self._requests: dict[tuple[int, ...], SimpleQueue[Any]] = {}
        self._compiling: dict[tuple[int, ...], threading.Lock] = defaultdict(threading.Lock)

    def __call__(self, canvas: Pixels, alone: bool = False) -> Proposals:
        """An image that is `alone` gets all cores. Otherwise it shares them with other threads' images."""
        idle = self._compiled(1 if alone else self._streams, *canvas.shape[:2])
        request = idle.get()
        try:
            request.set_input_tensor(openvino.Tensor(canvas[None], shared_memory=True))
            return Proposals(*map(np.asarray, request.infer().to_tuple()))
        finally:
            idle.put(request)

    def _compiled(self, streams: int, height: int, width: int) -> SimpleQueue[Any]:
        key = streams, height, width
        with self._compiling[key]:
            if key not in self._requests:
                graph = self._graph.clone()
                graph.reshape([1, height, width, 3])
                settings = _SETTINGS | {"NUM_STREAMS": streams, "INFERENCE_NUM_THREADS": cores()}
                compiled, idle = self._core.compile_model(graph, "CPU", settings), SimpleQueue[Any]()
                for _ in range(streams):
                    idle.put(compiled.create_infer_request())
                self._requests[key] = idle
        return self._requests[key]
