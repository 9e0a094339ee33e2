"""Runs a bundle's graph in OpenVINO, without torch.

Each input shape is compiled when it is first needed. One graph for all shapes takes half as long again for each
image, and in INT8 it crashes on CPUs with AMX.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from queue import LifoQueue
from typing import Any

import numpy as np
import openvino
from numpy.typing import NDArray

from threatscope.core.arrays import Floats, Pixels
from threatscope.core.environment import cores
from threatscope.runtime.bundle import BOX_GRAPH, GRAPH, GRAPH_WEIGHTS, ONNX
from threatscope.runtime.postprocessing import Candidates

MOST_SEATS = 4  # Each holds its own weights and activations for each shape.
STRIDES = (8, 16, 32)
_REACH = np.arange(-2, 3)  # A box comes from two 3x3 Convs about its cell.
_SETTINGS = {
    "INFERENCE_PRECISION_HINT": "f32",  # Left alone, some CPUs would use bfloat16, which was never scored.
    "ENABLE_CPU_PINNING": False,
    "NUM_STREAMS": 1,  # It then runs in the caller's thread. Handing images to streams leaves cores idle.
}

# OpenVINO fills a table of types on first use. Two threads that get there at once deadlock, over its guard and the GIL.
openvino.Type.u8.to_dtype()


class OpenVinoRunner:
    def __init__(self, files: Mapping[str, bytes]) -> None:
        core = openvino.Core()
        graphs = {stride: core.read_model(files[name]) for stride in STRIDES if (name := BOX_GRAPH % stride) in files}
        main = core.read_model(files[ONNX]) if ONNX in files else core.read_model(files[GRAPH], files[GRAPH_WEIGHTS])
        self.worker_threads, seats = cores(), min(cores(), MOST_SEATS)
        self._seats: dict[bool, LifoQueue[_Seat]] = {False: LifoQueue(), True: LifoQueue()}
        self._all_seats = [_Seat(core, main, graphs, own) for own in [cores(), *[cores() // seats] * seats]]
        for place, seat in enumerate(self._all_seats):
            self._seats[place == 0].put(seat)

    def __call__(self, canvases: Sequence[Pixels], floor: float = 0.0, alone: bool = False) -> list[Candidates]:
        """A call that is `alone` gets all cores. Otherwise it shares them with other threads' calls."""
        seat = self._seats[alone].get()
        try:
            by_shape = sorted(range(len(canvases)), key=lambda place: canvases[place].shape)
            proposals = {place: seat.propose(canvases[place], floor) for place in by_shape}
            return [proposals[place] for place in range(len(canvases))]
        finally:
            self._seats[alone].put(seat)

    def warm_up(self, canvas: Pixels) -> None:
        for seat in self._all_seats:
            seat.compile(canvas.shape)


class _Seat:
    """Compiled graphs for one thread at a time."""

    def __init__(self, core: Any, main: Any, box_graphs: Mapping[int, Any], threads: int) -> None:
        self._core, self._main, self._box_graphs, self._threads = core, main, box_graphs, threads
        self._requests: dict[object, Any] = {}

    def compile(self, shape: tuple[int, ...]) -> Any:
        """Safe while another thread has the seat: at worst, both compile it."""
        if shape not in self._requests:
            (graph := self._main.clone()).reshape([1, *shape])
            self._requests[shape] = self._compiled(graph, self._threads)
        return self._requests[shape]

    def propose(self, canvas: Pixels, floor: float) -> Candidates:
        outputs = _run(self.compile(canvas.shape), canvas[None])
        if not self._box_graphs:
            return Candidates(*(output.copy() for output in outputs))
        # This graph gives each level's features in place of boxes, which are worked out only where they are wanted.
        scores, classes, *levels = outputs
        # A cell has a score for each group of classes, and one box for them all.
        by_group = scores.reshape(-1, sum(features.shape[0] * features.shape[1] for features in levels))
        wanted = by_group.max(0) >= floor
        boxes, start = np.zeros((len(wanted), 4), np.float32), 0
        for stride, features in zip(self._box_graphs, levels, strict=True):
            end = start + features.shape[0] * features.shape[1]
            if len(cells := np.flatnonzero(wanted[start:end])):
                boxes[start + cells] = self._boxes(stride, features, cells)
            start = end
        return Candidates(np.tile(boxes, (len(by_group), 1)), scores.copy(), classes.copy())

    def _boxes(self, stride: int, features: Floats, cells: NDArray[np.intp]) -> Floats:
        if stride not in self._requests:
            self._requests[stride] = self._compiled(self._box_graphs[stride], 1)
        request, (patches, inside, centres), boxes = self._requests[stride], _surroundings(*features.shape[:2]), []
        features, batch = features.reshape(-1, features.shape[2]), request.get_input_tensor(0).shape[0]
        for start in range(0, len(cells), batch):
            own = cells.take(range(start, start + batch), mode="clip")
            (offsets,) = _run(request, features.take(patches[own], 0), inside[own])
            boxes.append((centres[own] + offsets) * stride)
        return np.concatenate(boxes)[: len(cells)]

    def _compiled(self, graph: Any, threads: int) -> Any:
        settings = _SETTINGS | {"INFERENCE_NUM_THREADS": threads}
        return self._core.compile_model(graph, "CPU", settings).create_infer_request()


@cache
def _surroundings(height: int, width: int) -> tuple[NDArray[np.intp], Floats, Floats]:
    """For each cell of a map: the 5x5 cells about it, which of those are on the map, and its centre as a box."""
    y, x = np.divmod(np.arange(height * width), width)
    rows, columns = (y[:, None] + _REACH)[:, :, None], (x[:, None] + _REACH)[:, None]
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    return rows % height * width + columns % width, inside.astype(np.float32), np.stack([x, y, x, y], 1) + 0.5


def _run(request: Any, *inputs: NDArray[Any]) -> tuple[NDArray[Any], ...]:
    """The outputs are the request's own memory, until it runs again."""
    return request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()
