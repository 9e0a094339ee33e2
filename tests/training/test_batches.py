"""Training pictures, made from images whose objects are plain rectangles, so that pixels tell where a box belongs."""

import pickle
import random
from dataclasses import replace
from operator import itemgetter
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from torch.utils._pytree import tree_leaves
from ultralytics.cfg import get_cfg
from ultralytics.data import build_yolo_dataset
from ultralytics.data.augment import RandomHSV

from benchmarks.stock import write_yolo
from threatscope.config.training import Train
from threatscope.datasets.storage import Shards, ShardWriter
from threatscope.training.augmentation.mosaic import MosaicSettings, shift_hsv
from threatscope.training.augmentation.training_image import RunState, SourceImage, TrainingImage
from threatscope.training.batches import Batches
from threatscope.training.cache import ImageCache
from threatscope.training.job import Job

from builders import encoded, in_memory, picture

WIDTH, HEIGHT = 640, 480
SMALL, LARGE = (200, 100, 260, 140), (100, 200, 400, 260)


def draw_dataset(folder, boxes, ground=(255, 255, 255), **settings):
    """An image for each box, with a red gun on it, or a green one if it is large."""
    rows = [{"name": str(n), "width": WIDTH, "height": HEIGHT, "split": "train", "uses": 1} for n in range(len(boxes))]
    labels = [(str(n), "rifle" if box == LARGE else "gun", *box) for n, box in enumerate(boxes)]
    dataset = in_memory(
        [*rows, rows[0] | {"name": "v", "split": "val"}], [*labels, ("v", "gun", *SMALL)], ("gun", "rifle")
    )
    outline = pl.format("[[{},{},{},{},{},{},{},{}]]", "x1", "y1", "x2", "y1", "x2", "y2", "x1", "y2")
    dataset = replace(dataset, boxes=dataset.boxes.with_columns(mask=outline))
    writer = ShardWriter(folder / "shards")
    for sha256, box in zip(dataset.images["sha256"], [*boxes, SMALL], strict=True):
        image = Image.new("RGB", (WIDTH, HEIGHT), ground)
        ImageDraw.Draw(image).rectangle((8, 8, WIDTH - 8, HEIGHT - 8), outline=(128, 128, 128))  # Nothing is cropped.
        image.paste((0, 255, 0) if box == LARGE else (255, 0, 0), box)
        writer.add(sha256, encoded(image))
    writer.finish(None)
    defaults = {"dataset": "d", "data": "split", "pixels": "original", "network": "gema-seg", "image_size": 320}
    job = Job(Train(**defaults | settings), dataset, Shards(folder / "shards"), folder)
    cache = ImageCache(folder / "cache", job.shards, job.shards.hashes(), job.plan.image_size)
    return SimpleNamespace(job=job, plan=job.plan, cache=cache, batches=Batches(job, cache))


def corners(batch):
    centres, sizes = (batch.targets.boxes_cxcywh * batch.rgb.shape[2]).split(2, 1)
    return torch.cat([centres - sizes / 2, centres + sizes / 2], 1)


@given(st.floats(0.5, 2), st.booleans(), st.booleans(), st.booleans(), st.floats(-20, 20), st.floats(-20, 20))
def test_a_box_and_its_mask_follow_their_pixels(scale, across, down, turned, right, below):
    pixels = np.zeros((40, 50, 3), np.uint8)
    pixels[10:22, 15:45] = 255
    image = SourceImage(
        "", np.array([1]), np.array([[15.0, 10, 45, 22]]), [[np.array([[15, 10], [45, 10], [45, 22], [15, 22]])]]
    )
    linear = np.diag([-scale if across else scale, -scale if down else scale])[:: -1 if turned else 1]
    training_image = TrainingImage(np.zeros((96, 96, 3), np.uint8), 0)
    shift = np.array([64 + right, 32 + below]) - linear @ (30, 16)
    training_image.place(image, pixels, np.column_stack([linear, shift]), (32, 0, 96, 64), 0)
    shown = training_image.rgb[..., 0] > 127
    rows, columns = np.nonzero(shown)
    assert training_image.boxes_xyxy[0] == pytest.approx(
        [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=0.6
    )
    assert (training_image.masks() != shown[2::4, 2::4]).sum() <= 16 * scale + 2  # At most a row along an edge.


def test_a_long_run_sees_some_whole_scans_and_a_short_one_does_not(tmp_path):
    batches = draw_dataset(tmp_path, [SMALL] * 128).batches

    def whole(step, progress):
        targets = [batches[RunState(step + more, progress)].targets for more in range(20)]
        threats_per_image = torch.cat([batch.image_indices.bincount() for batch in targets])
        return (threats_per_image == 1).float().mean().item()

    assert whole(0, 0.85) == 0
    assert whole(1000, 0.5) == pytest.approx(0.3, abs=0.1)


@pytest.mark.parametrize("recipe", ["tuned", "quick", "paper"])
def test_labels_lie_on_their_objects(tmp_path, recipe):
    batches = draw_dataset(tmp_path, [SMALL, SMALL, LARGE, LARGE], recipe=recipe, paper="eod").batches
    checked = 0
    for batch in (batches[RunState(step)] for step in range(8)):
        numbers = {}
        for at, kind, box in zip(
            batch.targets.image_indices.int().tolist(), batch.targets.class_ids.int(), corners(batch), strict=True
        ):
            x1, y1, x2, y2 = (box + torch.tensor([1, 1, -1, -1])).round().int().tolist()
            inside = batch.rgb[at, :, y1:y2, x1:x2]
            assert (inside.argmax(0) == kind).all()
            assert (inside[2] < inside.amax(0)).all()
            numbers[at] = numbers.get(at, 0) + 1
            if min(x2 - x1, y2 - y1) > 8:
                assert batch.targets.masks[at, (y1 + y2) // 8, (x1 + x2) // 8] == numbers[at]
                checked += 1
    assert checked > 20


def test_threats_lie_anywhere_on_the_training_image(tmp_path):
    batches = draw_dataset(tmp_path, [SMALL] * 4).batches
    centres = torch.cat([batches[RunState(step)].targets.boxes_cxcywh[:, :2] for step in range(60)])
    counts = torch.histc(centres, 16, 0.15, 0.85)
    assert counts.min() > 0.6 * counts.max()


def test_a_rare_large_threat_is_seen_whole_and_about_as_often_as_any_other(tmp_path):
    made = draw_dataset(tmp_path, [SMALL] * 9 + [LARGE])
    batches = [made.batches[RunState(step, 1)] for step in range(40)]
    lengths = torch.cat(
        [batch.targets.boxes_cxcywh[:, 2:].amax(1) * made.plan.training_image_size for batch in batches]
    )
    large = torch.cat([batch.targets.class_ids == 1 for batch in batches])
    assert large.float().mean() == pytest.approx(0.1, abs=0.05)
    assert lengths[large].median() == pytest.approx(150, abs=15)


@pytest.mark.parametrize(
    ("ground", "kind"), [((255, 255, 255), "xray"), ((20, 20, 20), "body"), ((90, 120, 200), "photos")]
)
def test_the_kind_of_image_is_recognised_and_only_baggage_is_turned(tmp_path, ground, kind):
    made = draw_dataset(tmp_path, [SMALL] * 4, ground)
    sizes = torch.cat([made.batches[RunState(step)].targets.boxes_cxcywh[:, 2:] for step in range(5)])
    assert (made.plan.kind, isinstance(made.plan.augmentation, MosaicSettings)) == (kind, kind == "photos")
    assert ((sizes[:, 1] > sizes[:, 0]).float().mean() > 0.3) == (kind == "xray")
    assert draw_dataset(tmp_path / "told", [SMALL] * 4, ground, kind="photos").plan.kind == "photos"


def test_the_coarse_levels_are_trained_only_if_a_threat_needs_them(tmp_path):
    assert draw_dataset(tmp_path / "small", [SMALL, LARGE]).plan.finest_level_only
    assert not draw_dataset(tmp_path / "large", [SMALL, LARGE], image_size=640).plan.finest_level_only


def test_workers_and_ranks_make_the_batches_that_one_process_would(tmp_path):
    made = draw_dataset(tmp_path, [SMALL, LARGE] * 4, devices=2, batch=4)
    moments = [RunState(step) for step in range(4)]
    for alone, shared in zip(made.batches.load(moments), made.batches.load(moments, workers=2), strict=True):
        for first, second in zip(tree_leaves(alone), tree_leaves(shared), strict=True):
            assert first is second is None or torch.equal(first, second)
    whole = Batches(replace(made.job, settings=made.job.settings.model_copy(update={"devices": 1})), made.cache)
    assert torch.equal(whole[RunState(3)].rgb[1::2], Batches(made.job, made.cache, rank=1)[RunState(3)].rgb)
    assert len(pickle.dumps(made.batches)) < (tmp_path / "cache").stat().st_size / 100, "a worker gets no pixels"


def test_mosaics_have_the_statistics_of_ultralytics(tmp_path):
    made = draw_dataset(tmp_path, [SMALL, LARGE] * 8, recipe="paper", network="yolov8", image_size=96)
    images = write_yolo(tmp_path / "yolo", made.job).parent / "images"
    random.seed(0)
    np.random.seed(0)
    stock = build_yolo_dataset(get_cfg(overrides={"imgsz": 96}), str(images), 16, {"names": {0: "a", 1: "b"}})

    def statistics(batches):
        boxes, pixels = (torch.cat(tensors).float() for tensors in zip(*batches, strict=True))
        return [len(boxes), *boxes.mean(0).tolist(), *boxes.std(0).tolist(), pixels.mean().item(), pixels.std().item()]

    theirs = statistics(itemgetter("bboxes", "img")(stock.collate_fn([stock[n] for n in range(16)])) for _ in range(80))
    ours = (made.batches[RunState(step)] for step in range(80))
    assert statistics((batch.targets.boxes_cxcywh, batch.rgb) for batch in ours) == pytest.approx(theirs, rel=0.06)


@pytest.mark.parametrize("seed", range(6))
def test_recolouring_is_ultralytics_to_rounding(seed):
    rgb = np.array(picture(seed))
    np.random.seed(seed)
    theirs = RandomHSV(0.1, 0.7, 0.4).apply_image({"img": rgb[..., ::-1].copy()})["img"][..., ::-1]
    np.random.seed(seed)
    shift_hsv(rgb, *np.random.uniform(-1, 1, 3) * (0.1, 0.7, 0.4))
    assert np.abs(rgb.astype(int) - theirs).max() <= 17  # Two steps of hue, on a pure colour.


@pytest.mark.parametrize(
    ("ground", "changes", "image_size", "backbone_lr"),
    [
        ((255, 255, 255), {}, 416, 8e-4),
        ((255, 255, 255), {"backbone": None}, 320, None),
        ((255, 255, 255), {"image_size": 320, "backbone_lr": 0.01}, 320, 0.01),
        ((20, 20, 20), {}, 320, 3e-4),
        ((90, 120, 200), {}, 320, 2e-4),
        ((90, 120, 200), {"lr": 1e-5}, 320, 1e-5),
        ((255, 255, 255), {"recipe": "paper"}, 640, 1e-3),
    ],
)
def test_a_backbones_rate_and_input_follow_the_kind_of_image(tmp_path, ground, changes, image_size, backbone_lr):
    job = draw_dataset(tmp_path, [SMALL] * 4, ground).job
    dataset = replace(job.dataset, images=job.dataset.images.with_columns(width=320, height=240))
    settings = job.settings.model_copy(update={"backbone": "test_resnet", "image_size": None} | changes)
    plan = replace(job, settings=settings, dataset=dataset).plan
    assert (plan.image_size, plan.backbone_lr) == (image_size, pytest.approx(backbone_lr))
