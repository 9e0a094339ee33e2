"""The GPU runner's logic on a CPU, with fake graphs, against the plain runner. tests/cuda/ has the real graphs."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from threatscope.config.networks import Network, network_values
from threatscope.models.batch_norm import recalibrate_batch_norm
from threatscope.models.build import build_model, traits_of
from threatscope.models.candidates import CandidateBatch, best_classes
from threatscope.models.cuda_graphs import Recording
from threatscope.models.protocol import Model, Traits
from threatscope.models.shortlist import shortlist
from threatscope.models.torch_backend import MAX_STAGED_BATCHES, GpuRunner, TorchRunner
from threatscope.runtime.postprocessing import postprocess
from threatscope.runtime.tiling import Tile

GROUPS = [[0], [1, 2]]
MIN_SCORE = 0.9
WAIT_SECONDS = 30


class PixelModel(Model):
    """Each pixel is a cell, and its channels are the classes' scores. No rounding depends on the batch."""

    def __init__(self, **traits):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.traits = Traits(**{"inference_graphs": True} | traits)
        self.class_groups = GROUPS
        self.batch_sizes = []

    def loss(self, batch, forward):
        raise NotImplementedError

    def candidates(self, images):
        self.batch_sizes.append(len(images))
        scores, classes = best_classes(self.gain * images.flatten(2).transpose(1, 2), self.class_groups)
        rows, columns = (torch.arange(side, device=images.device).float() for side in images.shape[2:])
        corners = torch.cartesian_prod(rows, columns).flip(1).repeat(len(self.class_groups), 1)
        return CandidateBatch(torch.cat([corners, corners + 1], 1).expand(len(images), -1, -1), scores, classes)


class FakeGraph:
    """As a real graph does, it writes to the same tensors each time, and spoils the outputs of the rest of its pool."""

    def __init__(self, function, argument, result, pool):
        self.run = lambda: function(argument)
        self.outputs = tensors_in(result)
        self.pool = pool
        self.replays = 0
        pool += self.outputs

    def replay(self):
        self.replays += 1
        for output in self.pool:
            output.fill_(-1)
        for output, value in zip(self.outputs, tensors_in(self.run()), strict=True):
            output.copy_(value)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


@pytest.fixture
def recorder(monkeypatch):
    """Records fake graphs, and lists them in `recordings`. A test may set `spoil`, which is given each new graph."""
    recorder = SimpleNamespace(recordings=[], spoil=lambda graph: None)

    def record(function, example, share_pool_with=None):
        result = tree_map_only(Tensor, lambda tensor: torch.full_like(tensor, -1), function(example))
        graph = FakeGraph(function, example, result, share_pool_with.graph.pool if share_pool_with else [])
        recorder.spoil(graph)
        recorder.recordings.append(Recording(graph, example, result))
        return recorder.recordings[-1]

    monkeypatch.setattr("threatscope.models.verified_graphs.record", record)
    return recorder


def pictures(count, shape=(24, 32), seed=0):
    """Noise that stays under `MIN_SCORE`, with bright pixels: none, a few, or more than a shortlist holds."""
    rng = np.random.default_rng(seed)
    images = rng.integers(200, size=(count, *shape, 3), dtype=np.uint8)
    for rgb in images:
        rgb[rng.random(rgb.shape) < rng.choice([0, 0.01, 0.01, 0.5])] = 250
    return list(images)


def assert_same_as_plain(model, inputs, all_candidates, min_score=MIN_SCORE, half=False):
    for rgb, ours, plain in zip(inputs, all_candidates, TorchRunner(model, half)(inputs), strict=True):
        arguments = Tile(0, 0, rgb, rgb.shape[:2]), np.ones(2), min_score, True, GROUPS
        np.testing.assert_equal(tuple(postprocess(ours, *arguments)), tuple(postprocess(plain, *arguments)))
        for group in GROUPS:
            best_below = [
                each.scores.max(initial=0, where=np.isin(each.classes, group) & (each.scores < min_score))
                for each in (ours, plain)
            ]
            assert best_below[0] == best_below[1]


def run_and_compare(runner, inputs):
    assert_same_as_plain(runner.model, inputs, runner(inputs, MIN_SCORE))


def built(name, **switches):
    torch.manual_seed(0)
    model = build_model(Network(**network_values(name, "n") | switches), 3)
    model.class_groups = GROUPS
    return model


def test_mixed_shapes_come_back_in_order_from_one_graph_for_each_bucket_and_shape(recorder):
    runner = GpuRunner(PixelModel(), GROUPS)
    inputs = pictures(37) + pictures(3, (32, 24)) + pictures(1, (8, 8))
    for seed in range(3):
        run_and_compare(runner, [inputs[index] for index in np.random.default_rng(seed).permutation(len(inputs))])
    shapes = sorted(tuple(recording.argument.shape[:3]) for recording in recorder.recordings)
    assert shapes == [(1, 8, 8), (4, 32, 24), (8, 24, 32), (32, 24, 32)]
    assert [recording.graph.replays for recording in recorder.recordings] == [3] * 4
    assert len({id(recording.graph.pool) for recording in recorder.recordings}) == 1
    assert runner([]) == []


def test_candidates_outlive_later_replays(recorder):
    runner = GpuRunner(PixelModel(), GROUPS)
    calls = [pictures(count, seed=seed) for seed, count in enumerate([4, 3, 1, 4, 1, 3])]
    outputs = [runner(inputs, MIN_SCORE) for inputs in calls]
    for inputs, candidates in zip(calls, outputs, strict=True):
        assert_same_as_plain(runner.model, inputs, candidates)


def test_concurrent_callers_get_their_own_candidates(recorder):
    runner = GpuRunner(PixelModel(), GROUPS)
    calls = [pictures(1 + seed % 5, seed=seed) + pictures(2, (32, 24), seed) for seed in range(24)]
    with ThreadPoolExecutor(6) as pool:
        outputs = list(pool.map(lambda inputs: runner(inputs, MIN_SCORE), calls))
    for inputs, candidates in zip(calls, outputs, strict=True):
        assert_same_as_plain(runner.model, inputs, candidates)


def test_a_caller_stages_its_next_batch_while_the_network_runs_and_no_more(monkeypatch):
    runner = GpuRunner(PixelModel(inference_graphs=False), GROUPS)
    stage = runner._stage
    staging_threads = []
    next_is_staged = threading.Event()
    batches_held = []

    def watched_stage(inputs):
        staging_threads.append(threading.current_thread())
        if len(staging_threads) == MAX_STAGED_BATCHES:
            next_is_staged.set()
        return stage(inputs)

    def slow_normalise(rgb):
        assert next_is_staged.wait(WAIT_SECONDS)
        batches_held.append(len(staging_threads) - len(batches_held))
        return rgb.float()

    monkeypatch.setattr(runner, "_stage", watched_stage)
    monkeypatch.setattr(runner.model, "normalise", slow_normalise)
    runner(pictures(5 * 32, (4, 4)))
    assert staging_threads == [threading.current_thread()] * 5
    assert max(batches_held) == MAX_STAGED_BATCHES


def test_shapes_beyond_the_limit_run_eagerly(recorder, monkeypatch):
    monkeypatch.setattr("threatscope.models.torch_backend.MAX_GRAPHS", 2)
    runner = GpuRunner(PixelModel(), GROUPS)
    for seed, count in enumerate([1, 2, 4, 8] * 2):
        run_and_compare(runner, pictures(count, seed=seed))
    assert [(len(recording.argument), recording.graph.replays) for recording in recorder.recordings] == [(1, 2), (2, 2)]


def test_a_model_without_the_trait_is_never_recorded(recorder):
    run_and_compare(GpuRunner(PixelModel(inference_graphs=False), GROUPS), pictures(3))
    assert recorder.recordings == []


def test_a_verified_graph_runs_without_the_eager_pass(recorder):
    runner = GpuRunner(PixelModel(), GROUPS)
    runner(pictures(3))
    runner.model.batch_sizes.clear()
    runner(pictures(3, seed=1))
    assert (runner.model.batch_sizes, recorder.recordings[0].graph.replays) == ([4], 2)


def ignore_the_input(graph):
    frozen = graph.run()
    graph.run = lambda: frozen


def refuse_to_record(graph):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize("spoil", [ignore_the_input, refuse_to_record])
def test_a_faulty_graph_is_never_served_even_after_a_warm_up(recorder, caplog, spoil):
    runner = GpuRunner(PixelModel(), GROUPS)
    run_and_compare(runner, pictures(2))
    recorder.spoil = spoil
    runner.warm_up(np.zeros((24, 32, 3), np.uint8))
    run_and_compare(runner, pictures(1))
    replays = [recording.graph.replays for recording in recorder.recordings]
    for seed, count in enumerate([1, 2, 4]):
        run_and_compare(runner, pictures(count, seed=seed))
    assert [recording.graph.replays for recording in recorder.recordings] == replays
    assert ["without CUDA graphs" in message for message in caplog.messages] == [True]


def test_an_error_in_the_network_reaches_the_caller_and_the_next_call_works(recorder):
    runner = GpuRunner(PixelModel(), GROUPS)
    with pytest.raises(IndexError):
        runner([np.zeros((8, 8, 1), np.uint8)])
    run_and_compare(runner, pictures(2))


def test_nan_scores_come_through_a_graph(recorder, caplog):
    runner = GpuRunner(PixelModel().requires_grad_(False), GROUPS)
    runner.model.gain.fill_(torch.nan)
    for _ in range(2):
        assert np.isnan(runner(pictures(1), MIN_SCORE)[0].scores).any()
    assert caplog.messages == []


@pytest.mark.parametrize(("name", "half"), [("gema-seg", False), ("yolo26", False), ("swift", False), ("swift", True)])
def test_real_networks_give_the_detections_of_the_plain_runner(recorder, caplog, name, half):
    model = built(name)
    # An untrained network's scores hardly depend on the image until its BatchNorm has seen some.
    model = recalibrate_batch_norm(model, [torch.rand(4, 3, 64, 64)])
    model.eval().fuse_for_inference()
    model.traits = replace(model.traits, inference_graphs=True)
    runner = GpuRunner(model, GROUPS, half)
    for seed in range(2):
        inputs = pictures(2, (128, 128), seed)
        min_score = float(np.sort(TorchRunner(model, half)(inputs)[0].scores)[-10])
        assert_same_as_plain(model, inputs, runner(inputs, min_score), min_score, half)
    assert (recorder.recordings[0].graph.replays, caplog.messages) == (2, [])


def test_the_anchors_that_a_graph_reads_outlive_the_next_shape(recorder):
    model = built("yolov8").eval()
    head = model.model[-1]
    read_by_graphs = []
    recorder.spoil = lambda graph: read_by_graphs.extend(map(weakref.ref, (head.anchors, head.strides)))
    runner = GpuRunner(model, GROUPS)
    runner(pictures(1, (32, 32)) + pictures(1, (32, 64)))
    gc.collect()
    assert [reference().shape[1] for reference in read_by_graphs] == [21, 21, 42, 42]


class HostWork(TorchFunctionMode):
    """Lists the calls that make a tensor from Python's values, or that touch one on the host."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        is_upload = function.__name__ in ("tensor", "new_tensor", "as_tensor")
        if is_upload or any(tensor.is_cpu for tensor in tensors_in([args, kwargs, result])):
            self.calls.append(function.__name__)
        return result


@torch.no_grad()
def host_work_of_second_pass(model):
    """Run on the meta device, which stands in for a GPU. Any attempt to read one of its values raises an error."""
    model.eval().to("meta")
    if hasattr(model, "stride"):  # A YOLO's head reads these values in the first pass of a shape.
        model.model[-1].stride = model.stride
    rgb = torch.zeros(2, 3, 64, 64, dtype=torch.uint8, device="meta")
    for _ in range(2):
        with HostWork() as host_work:
            shortlist(model.candidates(model.normalise(rgb)), GROUPS)
    return host_work.calls


@pytest.mark.parametrize(
    ("name", "switches"),
    [
        ("gema-seg", {}),
        ("yolo26", {}),
        ("swift", {}),
        ("lim", {"doam": True}),
        ("yolov8", {"backbone": "mobilenetv4_conv_small"}),
    ],
)
def test_a_pass_that_is_recorded_does_no_work_on_the_host(name, switches):
    assert host_work_of_second_pass(built(name, **switches)) == []


def test_standardising_the_input_does_no_work_on_the_host():
    assert host_work_of_second_pass(PixelModel(pixel_mean_and_std=([0.5, 0.4, 0.3], [0.2, 0.2, 0.1]))) == []


def test_networks_that_work_on_the_host_lack_the_trait():
    assert "tensor" in host_work_of_second_pass(built("fcos"))
    networks = [Network(**network_values(name)) for name in ("fcos", "ssd", "faster-rcnn", "qaga", "rtdetr")]
    assert not any(traits_of(network).inference_graphs for network in [*networks, Network(backbone="test_vit")])
    assert traits_of(Network()).inference_graphs
