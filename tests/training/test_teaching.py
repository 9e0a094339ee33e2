"""Teachers and unlabelled images. The teacher is the suite's trained GEMA, as it is packaged."""

import logging
import math
from dataclasses import replace
from itertools import product

import numpy as np
import polars as pl
import pytest
import torch

from threatscope.config.training import Train
from threatscope.core.boxes import iou
from threatscope.core.detections import NO_DETECTIONS, Detections
from threatscope.core.errors import ThreatscopeError
from threatscope.core.letterbox import PADDING
from threatscope.datasets.dataset import CORNERS, Dataset
from threatscope.datasets.storage import Shards
from threatscope.datasets.unlabelled import UnlabelledImages
from threatscope.evaluation.average_precision import match_coco
from threatscope.models.batch import Batch, LossSettings, Targets
from threatscope.models.build import build_model
from threatscope.runtime.bundle import Bundle
from threatscope.training.augmentation.training_image import RunState, SourceImage
from threatscope.training.batches import Batches
from threatscope.training.cache import ImageCache
from threatscope.training.job import Job
from threatscope.training.run import train
from threatscope.training.teaching.confidence import confident_scores, soften
from threatscope.training.teaching.flips import Flip, fuse_boxes
from threatscope.training.teaching.teacher import Teacher
from threatscope.training.teaching.unlabelled import ModelLabels
from threatscope.training.weight_average import LongAverage

from builders import in_memory, predicted


@pytest.fixture
def job(trained, tmp_path):
    """Make jobs with 24 labelled bags, 24 for validation and 40 unlabelled ones."""
    whole = Dataset.load(trained.derived("xray", "split"))
    shards = Shards(trained.derived("xray", "original"))
    training, validation = (whole.in_split(split).images.sort("sha256") for split in ("train", "val"))
    dataset = whole.where(pl.col("name").is_in([*training["name"][:24], *validation["name"][:24]]))

    def make(teacher=False, unlabelled=False, **changes):
        settings = {"dataset": "xray", "data": "split", "pixels": "original", "network": "yolov8", "recipe": "quick"}
        return Job(
            Train(**settings | {"batch": 4, "steps": 12} | changes),
            dataset,
            shards,
            tmp_path,
            teacher=trained.model("gema").bundle if teacher else None,
            unlabelled=UnlabelledImages(training[24:64], shards) if unlabelled else None,
        )

    return make


def with_classes(job, classes):
    """Return the job with another list of classes, which holds all of the old ones."""
    boxes = job.dataset.boxes.with_columns(class_id=pl.col("class").replace_strict(classes, range(len(classes))))
    info = job.dataset.info.model_copy(update={"classes": classes})
    return replace(job, dataset=replace(job.dataset, info=info, boxes=boxes))


def cache_for(job):
    return ImageCache(job.checkpoints / "images", job.shards, job.dataset.images["sha256"], job.plan.image_size)


def detections(*rows):
    """Return detections from rows of (x1, y1, x2, y2, score, class id)."""
    table = np.array(rows, float)
    return Detections(table[:, :4], table[:, 4], table[:, 5].astype(np.int64))


def corners(targets):
    centres, sizes = targets.boxes_cxcywh.split(2, 1)
    return torch.cat([centres - sizes / 2, centres + sizes / 2], 1).numpy()


@pytest.mark.parametrize("flip", [Flip(*choice) for choice in product((False, True), repeat=3)])
def test_a_box_comes_back_from_every_flip(flip):
    rgb = np.zeros((20, 50, 3), np.uint8)
    rgb[2:7, 10:15] = 255
    flipped = flip.apply(rgb)
    rows, columns = np.nonzero(flipped[..., 0])
    box = np.array([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]) / np.tile(flipped.shape[1::-1], 2)
    assert flip.undo(box)[0] * (50, 20, 50, 20) == pytest.approx([10, 2, 15, 7])


def test_fusion_averages_the_views_and_gives_an_object_one_class():
    first = detections((50, 50, 60, 60, 0.8, 2), (0, 0, 10, 10, 0.6, 1), (0, 0, 10, 10, 0.5, 0))
    second = detections((1, 0, 11, 10, 0.5, 0))
    fused = fuse_boxes([first, second])
    assert (fused.class_ids.tolist(), fused.scores.tolist()) == ([0, 2], [0.5, 0.4])
    assert fused.boxes_xyxy[0] == pytest.approx([0.5 / 1.6, 0, 10 + 0.5 / 1.6, 10])
    assert not len(fuse_boxes([NO_DETECTIONS] * 2).scores)


@pytest.mark.parametrize(("hits", "expected"), [("1101110001", 0.5), ("1110000000", 0.8), ("0001000000", math.inf)])
def test_confidence_ends_where_boxes_begin_to_be_wrong(hits, expected):
    truth = in_memory([{"name": str(n)} for n in range(10)], [(str(n), "gun", 0, 0, 9, 9) for n in range(10)])
    rows = [(str(n), "gun", 1 - n / 10, 0, 0, 9, 9 if hit == "1" else 90) for n, hit in enumerate(hits)]
    assert confident_scores(match_coco(truth, predicted(rows)), ["gun"]) == pytest.approx([expected])


def test_each_class_has_its_own_confidence_or_else_that_of_all():
    classes = ("gun", "knife", "axe")
    truth = in_memory([{"name": "a"}], [("a", "gun", 0, 0, 9, 9), ("a", "knife", 20, 0, 29, 9)], classes)
    rows = [("a", "gun", 0.8, 0, 0, 9, 9), ("a", "knife", 0.4, 20, 0, 29, 9), ("a", "gun", 0.3, 50, 0, 59, 9)]
    scores = confident_scores(match_coco(truth, predicted(rows)), classes)
    assert scores.tolist() == [0.8, 0.4, 0.4]
    assert soften(detections((0, 0, 1, 1, 0.4, 0), (0, 0, 1, 1, 0.5, 1)), scores).scores.tolist() == [0.25, 1]


@pytest.mark.parametrize("network", ["yolov8", "yolo26"])
def test_a_yolo_scales_a_labels_target_by_its_score_and_leaves_unknown_classes_alone(network):
    model = build_model(Train(dataset="d", data="split", pixels="original", network=network).architecture, 2).train()
    model.configure_loss(LossSettings(overlap_power=1))
    model.start_boxes_small()
    images = torch.rand(3, 3, 64, 64)
    outputs = model(images)
    logits = outputs.get("one2many", outputs)["scores"]
    boxes = torch.tensor([[0.25, 0.25, 0.4, 0.4], [0.25, 0.25, 0.4, 0.4], [0.75, 0.75, 0.4, 0.4]])
    targets = Targets(torch.tensor([0, 2, 2]), torch.tensor([0, 0, 1]), boxes)

    def gradient(**fields):
        loss = model.loss(Batch(images, targets._replace(**fields)), lambda _: outputs)
        return torch.autograd.grad(loss.total, logits, retain_graph=True)[0]

    def class_targets(gradient):
        """Solve gradient = factor * (score - target), where the middle image has no target."""
        factor = gradient[1, 0, 0] / logits[1, 0, 0].sigmoid()
        return (logits.sigmoid() - gradient / factor).amax(2)[[0, 2, 2], [0, 0, 1]]

    hard = gradient()
    scores = torch.tensor([1, 0.5, 0.25])
    assert (class_targets(gradient(scores=scores)) / class_targets(hard)).tolist() == pytest.approx(scores, abs=1e-3)
    masked = gradient(known_classes=torch.tensor([[True, False], [True, True], [True, True]]))
    assert hard[0, 1].any()
    assert not masked[0, 1].any()
    assert torch.equal(masked[1:], hard[1:])
    assert torch.equal(gradient(), hard), "nothing stays behind"


def test_a_teacher_labels_in_the_students_classes_and_at_its_own_scale(job, trained):
    base = job(teacher=True, unlabelled=True, image_size=224, batch=16, kind="xray")
    run = with_classes(base, ["axe", *reversed(base.dataset.info.classes)])
    teacher = Teacher.from_bundle(run)
    labels = ModelLabels(run)
    labels.renew(teacher, 0, lambda: 0)
    hidden = Dataset.load(trained.derived("xray", "split")).boxes
    right = []
    for image, found in zip(run.unlabelled.images.iter_rows(named=True), labels.labels, strict=False):
        truth = hidden.filter(image=image["name"])
        true_boxes = truth.select(CORNERS).to_numpy() / np.tile((image["width"], image["height"]), 2)
        for box, class_id in zip(found.boxes_xyxy[found.scores == 1], found.class_ids, strict=False):
            right.append(run.dataset.info.classes[class_id] in truth["class"].filter(iou(true_boxes, box) > 0.5))
    assert len(right) > 10
    assert np.mean(right) > 0.5

    batch = Batches(run, cache_for(run))[RunState(0)]
    taught = teacher.label_batch(batch.rgb)
    is_match = iou(corners(batch.targets)[:, None], corners(taught)) > 0.5
    for field in ("image_indices", "class_ids"):
        is_match &= (getattr(batch.targets, field)[:, None] == getattr(taught, field)).numpy()
    assert is_match.any(1).mean() > 0.6
    assert taught.known_classes[0].tolist() == [False, True, True, True]


@pytest.mark.parametrize(("network", "recipe"), [("yolov8", "tuned"), ("yolov8", "paper"), ("fcos", "tuned")])
def test_a_doubtful_box_is_taught_softly_or_erased(job, network, recipe):
    run = job(network=network, recipe=recipe, image_size=96, batch=6)
    cache = cache_for(run)
    doubtful = detections((44, 20, 64, 40, 0.25, 1))
    source = SourceImage(
        run.dataset.images["sha256"][0], np.array([2]), np.array([[20.0, 20, 40, 40]]), [], doubtful=doubtful
    )
    batches = Batches(run, cache, model_labelled=[source] * 100, known_classes=np.array([False, True, True]))
    batch = batches[RunState(0)]
    by_people = batch.targets.known_classes[:, 0]
    assert by_people.tolist() == [True, False, False] * 2
    assert torch.equal(batch.rgb[by_people], Batches(run, cache)[RunState(0)].rgb[by_people])
    (in_worker,) = batches.load([RunState(0)], workers=1)
    assert torch.equal(in_worker.rgb, batch.rgb)

    by_model = ~by_people[batch.targets.image_indices]
    class_ids = batch.targets.class_ids[by_model].tolist()
    if network == "yolov8":
        assert set(zip(class_ids, batch.targets.scores[by_model].tolist(), strict=True)) == {(2, 1), (1, 0.25)}
    else:
        assert (set(class_ids), batch.targets.scores) == ({2}, None)
        grey_pixels = (batch.rgb == PADDING).all(1).sum((1, 2))
        assert grey_pixels[~by_people].sum() > 400 > grey_pixels[by_people].sum()


def test_a_pile_is_labelled_only_as_far_as_the_budget_goes(job, caplog):
    caplog.set_level(logging.INFO, "threatscope")
    by_steps = ModelLabels(job(teacher=True, unlabelled=True, steps=5))
    teacher = Teacher.from_bundle(by_steps.job)
    by_steps.renew(teacher, 0, lambda: 0)
    assert f"labelled {len(by_steps.labels)} of 40 unlabelled images, which is all that the budget" in caplog.text
    assert 0 < len(by_steps.labels) < 20
    by_clock = ModelLabels(job(teacher=True, unlabelled=True, steps=None, minutes=1))
    by_clock.renew(teacher, 0, iter([0.0, 0.9]).__next__)
    assert len(by_clock.labels) == 32


@pytest.mark.parametrize("with_teacher", [True, False])
def test_an_interrupted_run_ends_with_the_very_weights_of_a_whole_one(job, with_teacher, caplog, monkeypatch):
    def interrupt(epoch):
        raise KeyboardInterrupt

    caplog.set_level(logging.INFO, "threatscope")
    if with_teacher:
        run = job(teacher=True, unlabelled=True, steps=8)
    else:  # So short a run is sure of nothing, unless every box counts.
        monkeypatch.setattr("threatscope.training.teaching.teacher.MIN_SCORE", 0.0)
        monkeypatch.setattr("threatscope.training.teaching.teacher.confident_scores", lambda *_: np.full(3, 1e-6))
        run = job(unlabelled=True, steps=8, image_size=64, batch=6)
    with pytest.raises(KeyboardInterrupt):
        train(run, interrupt)
    whole = replace(run, checkpoints=run.checkpoints / "whole")
    train(run)
    last_epoch = train(whole).history[-1]
    assert "confident boxes" in caplog.text
    assert last_epoch["model_labelled_images"] > 0
    assert ("teacher_loss" in last_epoch) == with_teacher
    ours, expected = (each.load_checkpoint()["learner"]["average"] for each in (run, whole))
    assert all(torch.equal(ours[name], expected[name]) for name in expected)


def test_the_long_average_spans_the_last_tenth_of_the_updates():
    layer = torch.nn.Linear(1, 1).requires_grad_(False)
    average = LongAverage(layer, decay=0.999)
    for update in range(1, 1001):
        layer.bias.fill_(update)
        average.update()
    assert average.model.bias.item() == pytest.approx(910, abs=2)


def test_a_model_that_is_sure_of_nothing_goes_on_with_the_labels_alone(job, caplog):
    alone = train(job(steps=3, image_size=64)).weights
    trained = train(job(unlabelled=True, steps=3, image_size=64))
    weights = trained.weights
    assert trained.history[-1]["model_labelled_images"] == 0
    assert "No box in them can be trusted" in caplog.text
    assert all(torch.equal(weights[name], alone[name]) for name in alone)


def test_what_cannot_be_taught_is_refused(job, tmp_path):
    with pytest.raises(ThreatscopeError, match="learns masks, but"):
        train(job(unlabelled=True, network="gema-seg"))
    run = job(teacher=True, network="fcos")
    with pytest.raises(ThreatscopeError, match="does not know axe, which fcos would then learn as background"):
        train(with_classes(run, [*run.dataset.info.classes, "axe"]))
    bundle = Bundle.load(run.teacher)
    bundle.with_changes(bundle.files, classes=["cat", "dog", "hen"]).save(tmp_path / "pets")
    with pytest.raises(ThreatscopeError, match=r"finds cat, dog.*matched by name"):
        train(replace(run, teacher=tmp_path / "pets"))


@pytest.mark.parametrize(
    "changes",
    [
        {"network": "swift"},
        *(
            pytest.param(changes, marks=pytest.mark.long)
            for changes in ({"devices": 2}, {"network": "fcos"}, {"network": "yolo26"})
        ),
    ],
    ids=str,
)
def test_other_students_learn_from_a_teacher_and_its_labels(job, changes):
    last_epoch = train(job(teacher=True, unlabelled=True, steps=4, **changes)).history[-1]
    assert last_epoch["teacher_loss"] > 0
    assert last_epoch["model_labelled_images"] > 0
