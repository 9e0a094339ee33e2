"""A user's augmentation keeps labels on their objects, is repeatable in any process, and has its result checked."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from threatscope.config.training import Train
from threatscope.core.errors import ThreatscopeError
from threatscope.datasets.storage import Shards, ShardWriter
from threatscope.training.augmentation.training_image import RunState, SourceImage, TrainingImage
from threatscope.training.augmentation.user_step import UserStep
from threatscope.training.batches import Batches
from threatscope.training.cache import ImageCache
from threatscope.training.job import Job

from builders import encoded, in_memory, own_part, picture

SIDE = 64
BOXES = np.array([[0.0, 0, 12, 16], [40, 30, 64, 50]])  # A red gun and a green knife, each touching an edge.


def augmented(folder, code, with_masks=False, seed=0, **arguments):
    pixels = np.zeros((SIDE, SIDE, 3), np.uint8)
    for channel, (x1, y1, x2, y2) in enumerate(BOXES.astype(int)):
        pixels[y1:y2, x1:x2, channel] = 255
    outlines = [[box[[0, 1, 2, 1, 2, 3, 0, 3]].reshape(4, 2)] for box in BOXES]
    image = TrainingImage(np.empty_like(pixels), 0)
    image.place(SourceImage("", np.arange(2), BOXES, outlines), pixels, np.eye(2, 3), (0, 0, SIDE, SIDE))
    part = own_part(folder, "mine:f", {"mine.py": f"import albumentations as A, numpy as np\n{code}"}, **arguments)
    UserStep(part, ["gun", "knife"], with_masks).apply(image, np.random.default_rng(seed))
    return image


def box_of(is_object):
    rows, columns = np.nonzero(is_object)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize(
    "settings",
    [
        "None",
        "A.BboxParams('pascal_voc')",
        "A.BboxParams('coco', ['labels'])",
        "A.BboxParams('yolo', ['class_labels', 'more'], min_visibility=0.3)",
        "{'format': 'albumentations', 'label_fields': ['ids']}",
    ],
)
def test_boxes_and_masks_follow_a_pipeline_that_flips_crops_and_drops(tmp_path, settings):
    code = f"f = A.Compose([A.HorizontalFlip(p=1), A.Crop(0, 16, 32, 64)], bbox_params={settings})"
    image = augmented(tmp_path, code, with_masks=True)
    assert image.classes.tolist() == [1]
    np.testing.assert_allclose(image.boxes_xyxy[0], box_of(image.rgb[..., 1] > 200), atol=1.1)
    np.testing.assert_allclose(image.boxes_xyxy[0], box_of(image.instances() == 1), atol=2)
    assert image.masks().max() == 1


@pytest.mark.parametrize(
    ("code", "arguments"),
    [
        ("f = A.VerticalFlip(p=1)", {}),
        ("f = A.VerticalFlip", {"p": 1}),
        ("def f(chance): return A.Compose([A.VerticalFlip(p=chance)])", {"chance": 1}),
        (
            "def f(i, b, c, r, side): return i[::-1], b[:, [0, 3, 2, 1]] * [1, -1, 1, -1] + [0, side] * 2, c",
            {"side": 64},
        ),
    ],
)
def test_each_form_of_augmentation_is_taken(tmp_path, code, arguments):
    image = augmented(tmp_path, code, **arguments)
    np.testing.assert_allclose(image.boxes_xyxy, [[0, 48, 12, 64], [40, 14, 64, 34]], atol=0.01)
    assert box_of(image.rgb[..., 0]) == [0, 48, 12, 64]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("image", "must return \\(image, boxes, classes\\)"),
        ("image / 255, boxes, classes", "ndarray of float64"),
        ("image.T, boxes, classes", "shape \\(3, 64, 64\\)"),
        ("image, boxes[:1], classes", "boxes must be \\(2, 4\\)"),
        ("image, boxes[:, [2, 1, 0, 3]], classes", "is not left, top, right and bottom"),
        ("image, boxes * np.nan, classes", "is not left, top, right and bottom"),
        ("image, boxes, ['gun', 'axe']", "the class axe"),
        ("boxes[9]", "IndexError"),
    ],
)
def test_a_wrong_result_is_refused(tmp_path, result, message):
    with pytest.raises(ThreatscopeError, match=f"some.key is mine:f. mine.py, line 2: .*{message}"):
        augmented(tmp_path, f"def f(image, boxes, classes, rng): return {result}")


def test_a_plain_function_is_refused_for_a_network_with_masks(tmp_path):
    with pytest.raises(ThreatscopeError, match="learns masks"):
        augmented(tmp_path, "f = lambda a, b, c, d: (a, b, c)", with_masks=True)


def test_the_example_function_changes_one_row(tmp_path):
    example = (Path(__file__).parents[2] / "examples" / "augmentation.py").read_text()
    code = f"{example}\nf = lambda image, *rest, chance: dead_detector_row(image | 1, *rest, chance)"
    image = augmented(tmp_path, code, chance=1)
    assert (image.rgb.max((1, 2)) == 0).sum() == 1


NOISY = """
import random, numpy, torch
def f(image, boxes, classes, rng):
    image[0, :4, 0] = random.randrange(256), numpy.random.randint(256), torch.randint(256, ()), rng.integers(256)
    return image, boxes, classes
"""


@pytest.mark.parametrize(
    "code", [NOISY, "import albumentations as A\nf = A.Compose([A.Affine(rotate=(-40, 40), p=1)])"]
)
def test_a_batch_is_the_same_in_a_worker_and_after_a_resume(tmp_path, code):
    rows = [{"name": str(n), "width": 100, "height": 80, "split": "train" if n else "val", "uses": 1} for n in range(5)]
    dataset = in_memory(rows, [(row["name"], "gun", 24, 24, 48, 48) for row in rows])
    writer = ShardWriter(tmp_path / "shards")
    for seed, sha256 in enumerate(dataset.images["sha256"]):
        writer.add(sha256, encoded(picture(seed)))
    writer.finish(None)
    settings = {"dataset": "d", "data": "split", "pixels": "original", "network": "yolov8", "recipe": "quick"}
    part = own_part(tmp_path / "project", "mine:f", {"mine.py": code})
    job = Job(Train(**settings, augmentation=part), dataset, Shards(tmp_path / "shards"), tmp_path)
    cache = ImageCache(tmp_path / "cache", job.shards, sorted(dataset.images["sha256"]), job.plan.image_size)
    batches = Batches(job, cache)
    plain = Batches(Job(Train(**settings), dataset, job.shards, tmp_path), cache)

    torch_state = torch.get_rng_state()
    in_order = list(batches.load([RunState(0), RunState(1)]))
    assert torch.equal(torch_state, torch.get_rng_state()), "dropout must not depend on where images are made"
    batches.augmentation.user_step = pickle.loads(pickle.dumps(batches.augmentation.user_step))
    (resumed,) = batches.load([RunState(1)], workers=1)
    assert torch.equal(resumed.rgb, in_order[1].rgb)
    assert torch.equal(resumed.targets.boxes_cxcywh, in_order[1].targets.boxes_cxcywh)
    assert not torch.equal(resumed.rgb, plain[RunState(1)].rgb)

    first_folder = job.folder
    (tmp_path / "project" / "mine.py").write_text(code + "\nCHANGED = 1")
    assert Job(job.settings, dataset, job.shards, tmp_path).folder != first_folder, "a checkpoint would be resumed"
