"""The GPU runner with real CUDA graphs and pinned memory, against the plain runner. `make test-cuda` runs these."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from threatscope.config.networks import NETWORKS, Network, network_values
from threatscope.models.batch_norm import recalibrate_batch_norm
from threatscope.models.build import build_model
from threatscope.models.torch_backend import GpuRunner, TorchRunner
from threatscope.models.verified_graphs import VerifiedGraphs
from threatscope.runtime.postprocessing import postprocess
from threatscope.runtime.tiling import Tile

pytestmark = pytest.mark.cuda

GROUPS = [[0], [1, 2]]


def served_model(name):
    """An untrained network, whose scores depend on the image because its BatchNorm has seen some."""
    torch.manual_seed(0)
    model = build_model(Network(**network_values(name)), 3).cuda()
    model.class_groups = GROUPS
    if model.traits.inference_graphs:
        model = recalibrate_batch_norm(model, [torch.rand(8, 3, 256, 256, device="cuda")])
    model.eval().fuse_for_inference()
    return model.to(memory_format=torch.channels_last).requires_grad_(False)


def pictures(count, shape, seed):
    return list(np.random.default_rng(seed).integers(256, size=(count, *shape, 3), dtype=np.uint8))


def tenth_best_score(candidates):
    return float(np.sort(candidates.scores)[-10])


def assert_same_detections(inputs, all_ours, all_plain, min_score):
    for rgb, ours, plain in zip(inputs, all_ours, all_plain, strict=True):
        arguments = Tile(0, 0, rgb, rgb.shape[:2]), np.ones(2), min_score, True, GROUPS
        np.testing.assert_equal(tuple(postprocess(ours, *arguments)), tuple(postprocess(plain, *arguments)))


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("name", NETWORKS)
def test_every_network_gives_the_detections_of_the_plain_runner(caplog, name, half):
    model = served_model(name)
    runner = GpuRunner(model, GROUPS, half)
    side = model.traits.fixed_image_size or 256
    shapes = [(side, side)] if model.traits.interface.square_input else [(side, side), (128, side)]
    for seed, count in enumerate([1, 3, 1, 4]):
        inputs = [rgb for shape in shapes for rgb in pictures(count, shape, seed)]
        plain = TorchRunner(model, half)(inputs)
        for min_score in (tenth_best_score(plain[0]), 0.0):  # The second overflows the shortlists.
            assert_same_detections(inputs, runner(inputs, min_score), plain, min_score)
    assert "without CUDA graphs" not in caplog.text


def test_a_graph_is_replayed_soundly_after_other_shapes_have_run_and_memory_was_reused():
    model = served_model("yolov8")
    runner = GpuRunner(model, GROUPS, half=True)
    inputs = pictures(1, (256, 256), seed=0)
    (wanted,) = runner(inputs)
    runner(pictures(2, (128, 256), seed=1))
    torch.cuda.empty_cache()
    litter = [torch.full((2**power,), torch.nan, device="cuda") for power in range(8, 18) for _ in range(64)]
    passes = []
    with model.register_forward_hook(lambda *_: passes.append("eager")):
        (replayed,) = runner(inputs)
    np.testing.assert_equal(tuple(replayed), tuple(wanted))
    assert passes == []
    assert all(tensor.isnan().all() for tensor in litter), "the graph wrote to memory that is not its own"


def test_two_runners_record_and_serve_concurrent_callers(caplog):
    runners = [GpuRunner(served_model("yolov8"), GROUPS, half=True) for _ in range(2)]
    calls = [pictures(1 + 5 * (seed % 8), (128, 256), seed) for seed in range(32)]
    plain_runner = TorchRunner(served_model("yolov8"), half=True)
    plain = [plain_runner(inputs) for inputs in calls]
    min_score = tenth_best_score(plain[0][0])
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda index: runners[index // 3 % 2](calls[index], min_score), range(len(calls))))
    for inputs, ours, wanted in zip(calls, outputs, plain, strict=True):
        assert_same_detections(inputs, ours, wanted, min_score)
    assert "without CUDA graphs" not in caplog.text


def test_a_pass_that_cannot_be_recorded_runs_eagerly_on_the_usual_stream(caplog):
    graphs = VerifiedGraphs(lambda images: images + images.max().item(), torch.nn.Identity(), max_graphs=1)
    assert graphs(torch.ones(2, device="cuda")).tolist() == [2, 2]
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert "without CUDA graphs" in caplog.text
