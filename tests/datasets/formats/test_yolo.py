"""YOLO's dialects of rows, and its lists of classes."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from threatscope.core.errors import ThreatscopeError
from threatscope.datasets.formats import yolo_rows

from builders import boxes_of, read, rules
from tool_exports import (
    ROW,
    SQUARE,
    TRIANGLE,
    circle,
    corners,
    rotated,
)


@pytest.mark.parametrize(
    ("rest", "taken_as"),
    [
        ("7", "a track id"),
        ("0.87", "a score"),
        ("0.87 1", "a score"),
        ("0.45 0.4 1 0.55 0.6 1", "keypoints"),
        ("0.45 0.4 2", "keypoints"),
        ("0.45 0.4 0.55 0.6", "keypoints"),
        ("0.45 0.4 0.91 0.55 0.6 0.33", "keypoints"),
    ],
)
def test_yolo_rows_with_more_than_a_box(tmp_path, rest, taken_as):
    dataset = read(tmp_path, {"classes.txt": "knife", "a.jpg": 1, "a.txt": f"0 0.5 0.5 0.2 0.5 {rest}"})
    (finding,) = [finding for finding in dataset.list_findings() if finding.rule != "model-labelled"]
    assert (corners(dataset), dataset.boxes["mask"].to_list()) == ([(40, 20, 60, 60)], [None])
    assert (finding.rule, taken_as in finding.message) == ("extra-columns", True)


@pytest.mark.parametrize("rest", ["12", "0.87"])
def test_a_polygon_with_a_track_id_or_a_score(tmp_path, rest):
    dataset = read(tmp_path, {"classes.txt": "knife", "a.jpg": 1, "a.txt": f"0 0.5 0.25 0.9 0.25 0.7 0.75 {rest}"})
    assert json.loads(dataset.boxes["mask"].item()) == [TRIANGLE]


def test_a_fifth_number_that_may_be_an_angle_is_an_error(tmp_path):
    assert rules(read(tmp_path, {"classes.txt": "knife", "a.jpg": 1, "a.txt": f"{ROW} 1.57"})) == ["bad-label"]


@given(st.lists(st.floats(0.01, 0.3), min_size=2, max_size=2), st.floats(0.25, 0.75), st.floats(0, 360), st.booleans())
def test_a_rotated_box_or_a_round_outline_is_never_taken_for_a_pose(size, centre, degrees, is_round):
    outline = rotated((circle(16) / 2 if is_round else SQUARE) * size, degrees)
    values = (outline + centre).ravel().round(6).tolist()
    for row in (values, [*values, 0.83]):
        assert yolo_rows.layout_of([yolo_rows.Row(row, f"{row[-1]:.6f}")]) is None


@pytest.mark.parametrize(
    "lists",
    [
        {"x/classes.txt": "knife\ngun", "y/classes.txt": "gun\nknife"},
        {"classes.txt": "knife\ngun", "y/labels/classes.txt": "gun\nknife"},
        {"x/data.yaml": "names: [knife, gun]", "y/data.yaml": "names: [gun]"},
        {"x/data.yaml": "names: [knife, gun]", "y/obj.names": "gun\nknife"},
    ],
)
def test_each_folder_goes_by_its_own_list_of_classes(tmp_path, lists):
    files = {"x/images/a.jpg": 1, "x/labels/a.txt": ROW, "y/images/b.jpg": 2, "y/labels/b.txt": ROW}
    dataset = read(tmp_path, files | lists)
    assert ([box[1] for box in boxes_of(dataset)], rules(dataset)) == (["knife", "gun"], [])


def test_lists_that_could_both_be_meant_are_refused_without_advice_to_remove_one(tmp_path):
    files = {"a.jpg": 1, "a.txt": ROW, "classes.txt": "knife\ngun", "obj.names": "gun\nknife"}
    with pytest.raises(ThreatscopeError, match="Put each in the folder of the labels made with it"):
        read(tmp_path, files)


def test_yaml_aliases_are_followed_but_not_without_end(tmp_path):
    files = {"images/a.jpg": 1, "labels/a.txt": ROW, "data.yaml": "train: &all images\nval: *all\nnames: [gun]"}
    assert read(tmp_path, files).images["supplied_split"].to_list() == ["train"]
    levels = "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 12))
    with pytest.raises(ThreatscopeError, match="once its aliases are expanded"):
        read(tmp_path, {"data.yaml": f"a0: &a0 [x]\n{levels}train: *a11\nnames: [gun]"})


@pytest.mark.parametrize("declared", [True, False], ids=["kpt_shape", "guessed"])
@pytest.mark.parametrize(
    ("rest", "shape", "role"),
    [
        (".45 .45 .98 .55 .55 .7 .83", [2, 3], "labelled"),
        (".45 .45 .98 .55 .55 .7 .83 12", [2, 3], "labelled"),
        (".45 .45 .98 .55 .55 .7", [2, 3], "labelled"),
        (".45 .45 .55 .55 .83", [2, 2], "labelled"),
        (".45 .45 .55 .55 12", [2, 2], None),
        (".45 .45 2 .55 .55 1", [2, 3], None),
    ],
)
def test_a_pose_gives_its_box_and_is_a_models_if_it_has_scores(tmp_path, rest, shape, role, declared):
    config = "names: [knife]\n" + (f"kpt_shape: {shape}" if declared else "")
    dataset = read(tmp_path, {"data.yaml": config, "a.jpg": 1, "a.txt": f"0 .5 .5 .2 .2 {rest}"})
    assert (corners(dataset), dataset.images["model_role"].to_list()) == ([(40, 32, 60, 48)], [role])
