"""Training, packaging and scanning on a GPU. `make test-cuda` runs these, and they need no DVC or MLflow."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from threatscope import Detector
from threatscope.config.datasets import Ingest, Split
from threatscope.config.evaluation import Evaluate
from threatscope.config.networks import NETWORKS
from threatscope.config.package import Package
from threatscope.config.params import load_params
from threatscope.config.paths import ProjectPaths
from threatscope.config.training import Train
from threatscope.core.errors import ThreatscopeError
from threatscope.core.files import read_json, write_json
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.ingestion.ingest import ingest
from threatscope.datasets.sample.folders import write_sample
from threatscope.datasets.splitting.ledger import LEDGER
from threatscope.datasets.splitting.split import split
from threatscope.datasets.storage import Shards
from threatscope.models.batch import Batch
from threatscope.models.cuda_graphs import GraphedFunction
from threatscope.models.heat_maps import Explainer
from threatscope.pipeline.stages import evaluate, package
from threatscope.training.augmentation.training_image import RunState
from threatscope.training.batches import Batches
from threatscope.training.cache import ImageCache
from threatscope.training.forward import LossModule
from threatscope.training.job import Job
from threatscope.training.muon import orthogonalise
from threatscope.training.run import train
from threatscope.training.trainer import Trainer

pytestmark = pytest.mark.cuda


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    assert torch.cuda.is_available(), "these tests need a GPU"
    project = ProjectPaths(tmp_path_factory.mktemp("cuda"))
    write_sample("xray", project.raw("xray"), 400)
    dataset = ingest(project.raw("xray"), Ingest(), "raw", project.derived("xray", "original"))
    split(dataset, Split(), LEDGER.to_frame())[0].save(project.derived("xray", "split"))
    return project


@pytest.fixture
def job(project, tmp_path):
    def make(**settings):
        defaults = {"dataset": "xray", "data": "split", "pixels": "original", "network": "yolov8", "steps": 4}
        data = Dataset.load(project.derived("xray", "split")), Shards(project.derived("xray", "original"))
        return Job(Train(**defaults | settings), *data, tmp_path)

    return make


@pytest.mark.parametrize("network", NETWORKS)
def test_every_network_trains(job, network):
    trained = train(job(network=network))
    assert trained.steps == 4
    assert all(tensor.isfinite().all() and not tensor.is_cuda for tensor in trained.weights.values())


@pytest.mark.parametrize("recipe", ["tuned", "paper"])
def test_a_gpu_without_bfloat16_learns_in_float16(job, monkeypatch, recipe):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    history = train(job(recipe=recipe, steps=150, image_size=160)).history
    assert history[-1]["cls_loss"] < 0.7 * history[0]["cls_loss"]


@pytest.mark.parametrize("network", ["gema-seg", "yolo26"])
def test_recorded_passes_give_the_gradients_of_plain_ones(job, monkeypatch, tmp_path, network):
    run = job(network=network)
    cache = ImageCache(tmp_path / "cache", run.shards, run.shards.hashes(), run.plan.image_size)
    monkeypatch.setattr("threatscope.training.learner.fastest_dtype", lambda _: torch.float32)

    def gradients():
        learner, batches = Trainer(run, cache).learner, Batches(run, cache)
        for step in range(2):
            learner.model.zero_grad()
            loaded = batches[RunState(step)]
            batch = Batch(learner.model.normalise(loaded.rgb.cuda()), loaded.targets.to(learner.device))
            learner.loss_module(batch).total.backward()
        grads = [weight.grad for weight in learner.model.parameters() if weight.grad is not None]
        return [torch.cat([tensor.flatten() for tensor in tensors]) for tensors in (grads, learner.model.buffers())]

    recorded = gradients()
    monkeypatch.setattr(LossModule, "record_cuda_graphs", lambda *_: None)
    for ours, plain in zip(recorded, gradients(), strict=True):
        assert (ours - plain).norm() < 0.01 * plain.norm()


def test_a_replayed_function_follows_its_input():
    replayed = GraphedFunction(orthogonalise)
    for shape in [(2, 16, 64), (1, 64, 16)] * 2:
        matrices = torch.randn(shape, device="cuda")
        torch.testing.assert_close(replayed(matrices), orthogonalise(matrices), atol=1e-3, rtol=0)


def test_a_run_can_be_repeated_exactly_and_continued(job, tmp_path):
    def interrupt(epoch):
        raise KeyboardInterrupt

    run = job(network="fer", size="n", steps=None, epochs=3)
    with pytest.raises(KeyboardInterrupt):
        train(run, interrupt)
    first, second = (train(replace(run, checkpoints=tmp_path / name)) for name in "ab")
    torch.testing.assert_close(first.weights, second.weights, atol=0, rtol=0)
    assert train(run).history[-1]["cls_loss"] == pytest.approx(first.history[-1]["cls_loss"], rel=0.1)


def test_a_full_gpu_is_a_clear_error(job):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**29 / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(ThreatscopeError, match=r"Lower train\.batch"):
            train(job(network="yolov8x", image_size=640))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_model_is_trained_packaged_evaluated_and_explained(project, job):
    run, folders = job(network="gema-seg", switches={"gelan": "neck"}, steps=200), project.model("gema")
    trained = train(run)
    run.save_bundle(folders.run, trained.weights)
    write_json(folders.run / "history.json", trained.history)
    package.package_model(project, folders, load_params(project.params).model("gema").train, Package())
    evaluate.write_evaluation(project, folders, "xray", Evaluate(resamples=200))
    assert read_json(folders.report / "metrics.json")["map50"] > 0.8

    detector, images = Detector.load(folders.bundle), sorted((project.raw("xray") / "images").iterdir())[:100]
    assert (detector.manifest.variant.target, detector.runner.half) == (("torch", "cuda", "fp16"), True)
    together = detector.scan(images)
    with ThreadPoolExecutor(4) as pool:
        alone = [result for (result,) in pool.map(detector.scan, images)]
    scores = [[result.statistics["score"] for result in results] for results in (together, alone)]
    assert scores[0] == pytest.approx(scores[1], abs=0.01)

    armed = max(together, key=lambda result: result.statistics["score"])
    (explanation,) = Explainer(detector).explain(detector.decode(armed.source), armed.detections[:1])
    (y, x), (x1, y1, x2, y2) = np.argwhere(explanation.heat == 1)[0], explanation.detection.box_xyxy
    assert x1 - 8 <= x <= x2 + 8
    assert y1 - 8 <= y <= y2 + 8
