"""Runs a bundle's graph in OpenVINO, without torch.

Each input shape is compiled when it is first needed. One graph for all shapes takes half as long again for each
image, and in INT8 it crashes on CPUs with AMX. A saved bundle's compiled shapes are kept between runs.

A model may leave its boxes to small box graphs, one for each level of its head. Its main graph then gives each level's
features in place of boxes, and boxes are computed only for the few cells that score.
"""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from queue import LifoQueue
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from threatscope.core.arrays import Floats, Pixels
from threatscope.core.environment import cores
from threatscope.runtime.backends.compiled_graphs import MAX_GRAPH_BYTES, cache_key, keep_compiled, read_compiled
from threatscope.runtime.backends.openvino_converter import converter_deferred
from threatscope.runtime.bundle import GRAPH, GRAPH_WEIGHTS, ONNX, box_graphs_by_stride
from threatscope.runtime.postprocessing import Candidates

with converter_deferred():
    import openvino

MAX_PARALLEL_REQUESTS = 4  # Each holds its own weights and activations for each shape.
_PATCH_OFFSETS = np.arange(-2, 3)  # A box comes from two 3x3 convolutions, so from the 5x5 cells about its own.
_SETTINGS = {
    "INFERENCE_PRECISION_HINT": "f32",  # Left alone, some CPUs would use bfloat16, which was never scored.
    "ENABLE_CPU_PINNING": False,
    "NUM_STREAMS": 1,  # It then runs in the caller's thread. Handing images to streams leaves cores idle.
}

# OpenVINO fills a table of types on first use. Two threads that get there at once deadlock, over its guard and the GIL.
openvino.Type.u8.to_dtype()

# The process has one Core, and never frees it. Each Core gives its thread a stack for signal handlers, and freeing two
# in the order of their making leaves the thread on a freed one. The next signal, such as Ctrl-C, then crashes it.
CORE = openvino.Core()


class OpenVinoRunner:
    """A `Runner` for the graph among a bundle's files, which is ONNX or in OpenVINO's own form."""

    def __init__(self, files: Mapping[str, bytes], keep_shapes: bool = False) -> None:
        """With `keep_shapes`, the compiled shapes of a small graph are kept on the disk."""
        box_graphs = {stride: CORE.read_model(graph) for stride, graph in box_graphs_by_stride(files).items()}
        graph_files = [files[ONNX]] if ONNX in files else [files[GRAPH], files[GRAPH_WEIGHTS]]
        graph = CORE.read_model(*graph_files)
        self.worker_threads = cores()
        is_kept = keep_shapes and sum(map(len, graph_files)) <= MAX_GRAPH_BYTES
        graph_sha256 = hashlib.sha256(b"".join(graph_files)).hexdigest() if is_kept else None
        make_requests = partial(_InferRequests, graph, box_graphs, graph_sha256)

        # One set of infer requests uses all cores, for a caller that is alone. The others divide the cores.
        parallel_count = min(cores(), MAX_PARALLEL_REQUESTS)
        for_lone_caller = make_requests(cores())
        for_threads = [make_requests(cores() // parallel_count) for _ in range(parallel_count)]
        self._all_requests = [for_lone_caller, *for_threads]
        self._idle_for_lone_caller = _pool_of([for_lone_caller])
        self._idle_for_threads = _pool_of(for_threads)

    def __call__(self, inputs: Sequence[Pixels], min_score: float = 0.0, alone: bool = False) -> list[Candidates]:
        """Return each input's candidates. A caller that is `alone` gets all cores, and others share them."""
        pool = self._idle_for_lone_caller if alone else self._idle_for_threads
        requests = pool.get()
        try:
            # Inputs of one shape follow one another, which keeps that shape's weights in the CPU's cache.
            by_shape = sorted(range(len(inputs)), key=lambda index: inputs[index].shape)
            candidates = {index: requests.infer(inputs[index], min_score) for index in by_shape}
            return [candidates[index] for index in range(len(inputs))]
        finally:
            pool.put(requests)

    def warm_up(self, network_input: Pixels) -> None:
        """Compile the graph for this input's shape."""
        for requests in self._all_requests:
            requests.request_for_shape(network_input.shape)


class _InferRequests:
    """An infer request for each input shape and each box graph, for one calling thread at a time."""

    def __init__(self, graph: Any, box_graphs: Mapping[int, Any], graph_sha256: str | None, threads: int) -> None:
        """Without `graph_sha256`, no compiled shape is read from the disk or kept there."""
        self._graph = graph
        self._box_graphs = box_graphs
        self._graph_sha256 = graph_sha256
        self._settings = _SETTINGS | {"INFERENCE_NUM_THREADS": threads}
        self._by_shape: dict[tuple[int, ...], Any] = {}
        self._by_stride: dict[int, Any] = {}

    def request_for_shape(self, shape: tuple[int, ...]) -> Any:
        """Return the main graph's request for (H, W, 3). Any thread may ask: at worst, two compile the same shape."""
        if shape not in self._by_shape:
            compiled = self._read_or_compile(shape) if self._graph_sha256 else self._compile(shape)
            self._by_shape[shape] = compiled.create_infer_request()
        return self._by_shape[shape]

    def infer(self, rgb: Pixels, min_score: float) -> Candidates:
        """Return the candidates for one (H, W, 3) input."""
        outputs = _run(self.request_for_shape(rgb.shape), rgb[None])
        if not self._box_graphs:
            return Candidates(*(output.copy() for output in outputs))

        scores, classes, *levels = outputs  # Each level's features are (rows, columns, channels).
        cell_counts = [features.shape[0] * features.shape[1] for features in levels]
        # A cell has a score for each group of classes, and one box for them all.
        scores_by_group = scores.reshape(-1, sum(cell_counts))
        needs_box = scores_by_group.max(0) >= min_score
        boxes = np.zeros((len(needs_box), 4), np.float32)
        level_start = 0
        for stride, features, cell_count in zip(self._box_graphs, levels, cell_counts, strict=True):
            cells = np.flatnonzero(needs_box[level_start : level_start + cell_count])
            if len(cells):
                boxes[level_start + cells] = self._boxes_of_cells(stride, features, cells)
            level_start += cell_count
        return Candidates(np.tile(boxes, (len(scores_by_group), 1)), scores.copy(), classes.copy())

    def _boxes_of_cells(self, stride: int, features: Floats, cells: NDArray[np.intp]) -> Floats:
        """Return the (N, 4) boxes, in the input's pixels, of N cells of one level. Cells are counted row by row."""
        if stride not in self._by_stride:
            compiled = CORE.compile_model(self._box_graphs[stride], "CPU", _SETTINGS | {"INFERENCE_NUM_THREADS": 1})
            self._by_stride[stride] = compiled.create_infer_request()
        request = self._by_stride[stride]
        batch_size = request.get_input_tensor(0).shape[0]
        rows, columns, channels = features.shape
        patches = _patches(rows, columns)
        features_by_cell = features.reshape(-1, channels)
        boxes = []
        for start in range(0, len(cells), batch_size):
            # The graph takes a fixed number of cells, so the last one is repeated to fill the last batch.
            batch = cells.take(range(start, start + batch_size), mode="clip")
            (offsets,) = _run(request, features_by_cell.take(patches.cells[batch], 0), patches.is_on_map[batch])
            boxes.append((patches.centres_xyxy[batch] + offsets) * stride)
        return np.concatenate(boxes)[: len(cells)]

    def _compile(self, shape: tuple[int, ...]) -> Any:
        graph = self._graph.clone()
        graph.reshape([1, *shape])
        return CORE.compile_model(graph, "CPU", self._settings)

    def _read_or_compile(self, shape: tuple[int, ...]) -> Any:
        key = cache_key([self._graph_sha256, shape, self._settings, *_describe_compiler()])
        if stored := read_compiled(key):
            with suppress(RuntimeError):  # What OpenVINO will not take back is compiled again.
                return CORE.import_model(stored, "CPU", self._settings)
        compiled = self._compile(shape)
        keep_compiled(key, compiled.export_model().getvalue())
        return compiled


@cache
def _describe_compiler() -> list[object]:
    """Return all that decides a compiled graph besides the graph itself. Several machines may share one cache."""
    cpu = [CORE.get_property("CPU", name) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")]
    return [openvino.get_version(), *cpu, np.show_config("dicts")["SIMD Extensions"]]


class _Patches(NamedTuple):
    """What a box graph needs to know of each of a feature map's N cells."""

    cells: NDArray[np.intp]  # (N, 5, 5): the cells about it. Those beyond the map's edge wrap round.
    is_on_map: Floats  # (N, 5, 5): 1 for a real neighbour, and 0 for one beyond the edge.
    centres_xyxy: Floats  # (N, 4): its centre, in cells, as a box with no area.


@cache
def _patches(height: int, width: int) -> _Patches:
    y, x = np.divmod(np.arange(height * width), width)
    rows = (y[:, None] + _PATCH_OFFSETS)[:, :, None]
    columns = (x[:, None] + _PATCH_OFFSETS)[:, None]
    is_on_map = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    cells = rows % height * width + columns % width
    return _Patches(cells, is_on_map.astype(np.float32), np.stack([x, y, x, y], 1) + 0.5)


def _pool_of(all_requests: list[_InferRequests]) -> LifoQueue[_InferRequests]:
    """Return a queue that hands out the set which was used last, whose shapes are the likeliest to be compiled."""
    pool: LifoQueue[_InferRequests] = LifoQueue()
    for requests in all_requests:
        pool.put(requests)
    return pool


def _run(request: Any, *inputs: NDArray[Any]) -> tuple[NDArray[Any], ...]:
    """Run an infer request. The outputs are its own memory, and hold only until it runs again."""
    return request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()
