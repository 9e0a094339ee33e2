"""Albumentations' containers and options keep their meaning, and boxes and masks stay on their objects."""

import numpy as np
import pytest

from threatscope.core.errors import ThreatscopeError
from threatscope.user_code.augmentations import load_augmentation

from builders import own_part

START = """import albumentations as A
flip = A.HorizontalFlip(p=1)
crop = A.Crop(0, 0, 6, 64)
strict_boxes = A.BboxParams('coco', min_visibility=0.5)
"""
BOX = [4, 10, 14, 20]
FLIPPED = [50, 10, 60, 20]


def augment(folder, pipeline):
    part = own_part(folder, "mine:f", {"mine.py": f"{START}f = {pipeline}"})
    load_augmentation(part)  # A first load must leave the user's object as it was.
    instances = np.zeros((64, 64), np.int32)
    instances[10:20, 4:14] = 1
    rgb = np.dstack([instances * 255] * 3).astype(np.uint8)
    return load_augmentation(part)(rgb, np.array([BOX], float), np.array(["gun"]), np.random.default_rng(0), instances)


@pytest.mark.parametrize(
    ("pipeline", "box"),
    [
        ("A.ReplayCompose([flip])", FLIPPED),
        ("A.ReplayCompose([flip], A.BboxParams('yolo', ['labels']), save_key='log')", FLIPPED),
        ("A.ReplayCompose([flip], p=0)", BOX),
        ("A.Compose([flip], p=0)", BOX),
        ("A.Compose([flip], strict_boxes, p=0)", BOX),
        ("A.Compose([A.ReplayCompose([flip])])", FLIPPED),
        ("A.Compose([A.Compose([flip])], strict_boxes)[0]", FLIPPED),
        ("A.OneOf([flip], p=1)", FLIPPED),
        ("A.OneOf([flip], p=0)", BOX),
        ("A.SomeOf([flip], 1)", FLIPPED),
        ("A.RandomOrder([flip], 1)", FLIPPED),
        ("A.Sequential([flip], p=1)", FLIPPED),
        ("A.OneOrOther(A.NoOp(), flip, p=0)", FLIPPED),
        ("A.SelectiveChannelTransform([A.InvertImg(p=1)], channels=[2])", BOX),
        ("A.Compose([flip], additional_targets={'depth': 'image'}, strict=True, save_applied_params=True)", FLIPPED),
        ("A.Compose([flip], strict_boxes, A.KeypointParams('xy', ['points']))", FLIPPED),
        ("A.Compose([crop])", [4, 10, 6, 20]),
    ],
)
def test_the_box_and_the_mask_stay_on_the_object(tmp_path, pipeline, box):
    result = augment(tmp_path, pipeline)
    np.testing.assert_allclose(result.boxes_xyxy, [box], atol=0.01)
    rows, columns = np.nonzero(result.image[..., 0])
    assert [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] == box
    np.testing.assert_array_equal(result.instances, result.image[..., 0] > 0)


@pytest.mark.parametrize(
    "pipeline",
    [
        "A.Compose([crop], strict_boxes)",
        "A.ReplayCompose([crop], strict_boxes)",
        "A.OneOf([A.Compose([crop], strict_boxes)], p=1)",
    ],
)
def test_min_visibility_drops_a_box_that_is_mostly_cut_off(tmp_path, pipeline):
    result = augment(tmp_path, pipeline)
    assert (len(result.boxes_xyxy), len(result.classes), result.instances.max()) == (0, 0, 0)


def test_pipelines_that_disagree_about_boxes_are_refused(tmp_path):
    with pytest.raises(ThreatscopeError, match="differ in their bbox_params"):
        augment(tmp_path, "A.OneOf([A.Compose([crop], strict_boxes), A.Compose([crop], A.BboxParams('coco'))])")


def test_a_mask_is_never_blended(tmp_path):
    linear = augment(tmp_path / "b", "A.Compose([A.Resize(23, 23)], mask_interpolation=1)")
    expected = augment(tmp_path / "c", "A.Compose([A.Resize(23, 23)])")
    np.testing.assert_array_equal(linear.instances, expected.instances)
