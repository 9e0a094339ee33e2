import errno
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel

from threatscope.config.networks import SIZES, Network
from threatscope.config.overrides import apply_overrides
from threatscope.config.training import Train
from threatscope.core.errors import ThreatscopeError
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.storage import Shards
from threatscope.models.build import build_pretrained_model
from threatscope.models.pretrained import read_pretrained
from threatscope.training.cache import ImageCache
from threatscope.training.job import Job
from threatscope.training.run import train
from threatscope.training.trainer import Trainer

from projects import DATA_STAGES, run_stages, small_project

CLASSES = ["gun", "knife", "scissors"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = small_project(tmp_path_factory.mktemp("training"))
    run_stages(project, "xray", *DATA_STAGES)
    return project


@pytest.fixture
def job(project, tmp_path):
    def make(**changes):
        settings = {
            "dataset": "xray",
            "data": "split",
            "pixels": "original",
            "network": "yolov8",
            "recipe": "quick",
            "image_size": 64,
            "epochs": 1,
        }
        return Job(
            Train(**apply_overrides(settings, changes)),
            Dataset.load(project.derived("xray", "split")),
            Shards(project.derived("xray", "original")),
            tmp_path,
        )

    return make


def cache_for(job):
    return ImageCache(job.checkpoints / "images.bin", job.shards, job.shards.hashes(), job.plan.image_size)


@pytest.mark.parametrize(
    ("network", "name", "lr", "momentum", "batch", "epochs", "mixup"),
    [
        ("gema", "SGD", 0.01, 0.937, 16, 300, 0.6),
        ("lim", "SGD", 1e-4, 0.9, 32, 100, 0),
        ("fer", "AdamW", 0.01, 0.9, 16, 100, 0),
        ("eod", "SGD", 0.01, 0.937, 16, 100, 0),
    ],
)
def test_the_papers_settings_reach_the_optimiser(job, network, name, lr, momentum, batch, epochs, mixup):
    run = job(network=network, size="n", recipe="paper", epochs=None)
    (optimiser,) = Trainer(run, cache_for(run)).learner.optimisers
    assert (type(optimiser).__name__, run.plan.batch, run.plan.epochs) == (name, batch, epochs)
    for group in optimiser.param_groups:
        assert (group["lr"], group.get("momentum") or group["betas"][0]) == (lr, momentum)
    assert sorted({group["weight_decay"] for group in optimiser.param_groups}) == [0, 5e-4]
    assert run.plan.augmentation.mixup == mixup


def test_a_papers_gradients_add_up_to_64_images_once_it_is_warm(job):
    run = job(recipe="paper", epochs=None, steps=16)
    train(run)
    assert run.load_checkpoint()["learner"]["updates"] == 4  # After 2 batches of 16, then after every 4.


def test_the_schedule_fits_a_budget_of_steps_or_minutes(job):
    by_steps = train(job(epochs=None, steps=7, lr=0.007))
    assert by_steps.steps == 7
    assert [epoch["lr"] for epoch in by_steps.history[1:]] == pytest.approx(
        [0.007 * (1 - 0.99 * done / 7) for done in (3, 5, 6)]
    )
    by_time = train(job(epochs=None, minutes=0.04, recipe="tuned"))
    assert by_time.history[-1]["seconds"] >= 2.4


def test_a_run_by_the_clock_lengthens_epochs_that_are_mostly_validation(job, monkeypatch):
    monkeypatch.setattr("threatscope.training.trainer.MAX_PAUSE_SHARE", 0)

    def enough(epoch):
        if epoch["epoch"] == 3:
            raise KeyboardInterrupt

    for budget, steps in (({"minutes": 10}, 2 + 4 + 8), ({"steps": 100}, 6)):
        with pytest.raises(KeyboardInterrupt):
            train(run := job(epochs=None, **budget), enough)
        assert run.load_checkpoint()["learner"]["steps"] == steps


def test_a_run_continues_only_with_the_same_inputs(job):
    def interrupt(epoch):
        if epoch["epoch"] == 2:
            raise KeyboardInterrupt

    run = job(epochs=4)
    with pytest.raises(KeyboardInterrupt):
        train(run, interrupt)
    early, seen = run.history(), []
    relabelled = replace(run.dataset, boxes=run.dataset.boxes.with_columns(x1=run.dataset.boxes["x1"] + 1))
    for other in (
        job(epochs=5),
        job(epochs=4, seed=1),
        job(epochs=4, switches={"box_loss": "inner-ciou"}),
        replace(run, dataset=relabelled),
        replace(run, code="other"),
    ):
        assert other.history() == []
    assert job(network="gema").folder != job(network="gema", switches={"attention": False}).folder
    done = train(job(epochs=4), seen.append)
    assert (done.history[:2], [epoch["epoch"] for epoch in seen], done.steps) == (early, [3, 4], 8)


def test_an_interrupted_run_ends_with_the_very_weights_of_a_whole_one(job, tmp_path):
    def interrupt(epoch):
        raise KeyboardInterrupt

    run = job(network="fer", size="n", recipe="tuned", epochs=3)
    with pytest.raises(KeyboardInterrupt):
        train(run, interrupt)
    whole = replace(run, checkpoints=tmp_path / "whole")
    train(run), train(whole)
    ours, expected = (each.load_checkpoint()["learner"]["average"] for each in (run, whole))
    assert all(torch.equal(ours[name], expected[name]) for name in expected)


def test_tuned_learns_the_sample_from_windows(job, trained):
    data = {
        "dataset": Dataset.load(trained.derived("xray", "split")),
        "shards": Shards(trained.derived("xray", "original")),
    }
    run = replace(job(recipe="tuned", epochs=None, steps=120, batch=4, image_size=None), **data)
    assert train(run).val_map50 > 0.5


def test_a_diverged_loss_and_a_full_disk_are_clear_errors(job, monkeypatch, cli, project):
    weights = DetectionModel("yolov8n.yaml", nc=3, verbose=False).state_dict()
    weights["model.22.cv3.0.2.weight"].fill_(1e38)  # The class logits overflow.
    torch.save(weights, parent := project.root / "huge.pt")
    with pytest.raises(ThreatscopeError, match=r"diverged.*Lower train\.lr"):
        train(replace(job(epochs=10), pretrained=parent))

    def fill(path, content):
        if "checkpoint" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device", str(path))
        return real(path, content)

    real = Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", fill)
    monkeypatch.chdir(project.root)
    done = cli("stage", "train", "gema")
    assert done.status == 1
    assert "No space left on device. Free some space" in done.err


def test_masks_need_polygons_and_a_slice_must_exist(job):
    run = job(network="gema-seg")
    with pytest.raises(ThreatscopeError, match="learns masks"):
        train(replace(run, dataset=replace(run.dataset, boxes=run.dataset.boxes.with_columns(mask=None))))
    with pytest.raises(ThreatscopeError, match="the slices are difficulty"):
        train(job(only={"weather": "fine"}))


def test_an_ultralytics_checkpoint_is_read_without_running_it(tmp_path):
    stock = DetectionModel("yolov8n.yaml", nc=2, verbose=False)
    stock.names, stock.args = {0: "Knife", 1: "cat"}, get_cfg()
    stock.criterion = stock.init_criterion()
    torch.save({"model": None, "ema": stock.half(), "train_args": {}}, tmp_path / "best.pt")
    model, carried = build_pretrained_model(Network(head_convs=3), CLASSES, read_pretrained(tmp_path / "best.pt"))
    assert carried > 0.99
    assert torch.equal(model.model[0].conv.weight, stock.model[0].conv.weight.float())
    assert torch.equal(model.model[-1].cv3[0][-1].weight[1], stock.model[-1].cv3[0][-1].weight[0].float())
    for network in (Network(size="s"), Network(base="yolo11")):
        with pytest.raises(ThreatscopeError, match="does not fit"):
            build_pretrained_model(network, CLASSES, read_pretrained(tmp_path / "best.pt"))

    class Writes:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"model": Writes()}, tmp_path / "odd.pt")
    (tmp_path / "plain.pt").write_bytes(pickle.dumps(Writes()))
    for name in ("odd.pt", "plain.pt"):
        with pytest.raises(ThreatscopeError, match=name):
            read_pretrained(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_a_parent_trained_here_gives_a_head_start(job, trained):
    run = job(network="gema-seg", switches={"gelan": "neck"}, image_size=96, lr=1e-4)
    done = train(replace(run, pretrained=trained.model("gema").bundle / "model.safetensors"))
    assert done.carried == pytest.approx(1)
    assert done.val_map50 > 0.5


def test_a_level_that_the_parent_left_silent_can_learn_again(job, tmp_path):
    save_file(
        {name: tensor.contiguous() for name, tensor in train(job(recipe="tuned")).weights.items()},
        path := tmp_path / "d.safetensors",
    )
    assert read_pretrained(path).tensors["model.22.cv3.2.2.bias"].max() == -20
    assert build_pretrained_model(Network(), CLASSES, read_pretrained(path))[0].model[-1].cv3[2][-1].bias.min() > -10


@pytest.mark.long
@pytest.mark.parametrize("base", SIZES)
@pytest.mark.parametrize("recipe", ["quick", "tuned"])
def test_every_stock_network_trains(job, base, recipe):
    done = train(job(network=base, recipe=recipe, epochs=None, steps=2, batch=4))
    assert all(tensor.isfinite().all() for tensor in done.weights.values())
    assert done.history[0]["cls_loss"] > 0
