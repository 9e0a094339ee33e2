"""What labelme, Create ML, DOTA and VOC tools write."""

import base64
import json

import numpy as np
import pytest
from PIL import Image

from threatscope.datasets.summary import summarise

from builders import boxes_of, column, encoded, read, rules, voc
from tool_exports import (
    BOX,
    corners,
    datumaro,
    labelme,
    painted,
)


def test_labelme(tmp_path):
    patch = base64.b64encode(encoded(Image.fromarray(np.array([[0, 1], [1, 1]], np.uint8)))).decode()
    drawn = [
        ("Rectangle ", [[30, 60], [10, 20]], {}),
        ("circle", [[80, 70], [83, 74]], {}),
        ("polygon", [[50, 20], [60, 20], [60, 30]], {"group_id": 1}),
        ("polygon", [[70, 50], [90, 50], [90, 60]], {"group_id": 1}),
        ("mask", [[4, 6], [5, 7]], {"mask": patch}),
    ]
    files = {f"{name}.jpg": seed for seed, name in enumerate("abcdef")} | {
        "a.json": labelme(*drawn),
        "b.json": labelme(),
        "c.json": labelme(("point", [[5, 5]], {})),
        "d.json": labelme(flags={"gun": True}),
        "e.json": json.dumps(labelme(*drawn))[:-20],
        "renamed.json": labelme(drawn[0], imagePath="f.jpg"),
    }
    dataset = read(tmp_path, files)
    assert corners(dataset) == [(4, 6, 6, 8), BOX, (50, 20, 90, 60), (75, 65, 85, 75), BOX]
    assert painted(dataset) == [[6, 5], [7, 4], [7, 5]]
    assert dataset.images["set_aside"].to_list() == [None, None, "no-box", "no-box", None, None]
    assert [error.file for error in dataset.list_findings("error")] == ["raw/e.json"]
    assert summarise(dataset)["clean"] == 1


def test_createml_for_a_split_and_for_an_image(tmp_path):
    knife = {"label": "knife", "coordinates": {"x": 20, "y": 40, "width": 20, "height": 40}}
    files = {
        "valid/_annotations.createml.json": [
            {"image": "a.jpg", "annotations": [knife]},
            {"image": "b.jpg", "annotations": []},
        ],
        "c.json": [{"imagefilename": "old.jpg", "annotation": [knife]}],
    }
    dataset = read(tmp_path, files | {"valid/a.jpg": 1, "valid/b.jpg": 2, "c.jpg": 3})
    assert boxes_of(dataset) == [("c.jpg", "knife", *BOX), ("valid/a.jpg", "knife", *BOX)]
    assert (summarise(dataset)["clean"], rules(dataset)) == (1, [])


def test_dota_with_a_class_of_two_words_and_a_difficult_object(tmp_path):
    files = {"a.txt": "10 20 30 20 30 60 10 60 box cutter 1", "b.txt": "10 20 30 20 30 60 10 60 gun\n1 2 3"}
    dataset = read(tmp_path, files | {"a.jpg": 1, "b.jpg": 2})
    assert boxes_of(dataset) == [("a.jpg", "box cutter", *BOX), ("b.jpg", "gun", *BOX)]
    assert column(dataset, "slice:difficult") == {"a.jpg": "yes", "b.jpg": "no"}
    assert [(error.file, error.line) for error in dataset.list_findings("error")] == [("raw/b.txt", 2)]


def test_a_box_of_one_pixel_in_the_corner_is_not_taken_for_shares(tmp_path):
    files = {"a.jpg": 1, "a.xml": voc(("knife", 0, 0, 1, 1))}
    assert rules(read(tmp_path, files)) == ["bad-label"]
    dataset = read(tmp_path, {"b.jpg": 2, "b.xml": voc(("knife", *BOX))})
    assert (corners(dataset), rules(dataset)) == ([(0, 0, 1, 1), BOX], [])


def scored(score):
    """One knife on a.jpg, and nothing on b.jpg, in each format that can hold a score."""
    knife = {"label": "knife", "confidence": score, "coordinates": {"x": 20, "y": 40, "width": 20, "height": 40}}
    in_datumaro = datumaro({"type": "bbox", "bbox": [10, 20, 20, 40], "attributes": {"score": score}})
    in_datumaro["items"].append({"id": "b"})
    return {
        "csv": {"set.csv": f"file,class,x1,y1,x2,y2,Confidence\na.jpg,knife,10,20,30,60,{score}\nb.jpg"},
        "labelme": {"a.json": labelme(("rectangle", [[10, 20], [30, 60]], {"score": score})), "b.json": labelme()},
        "kitti": {"a.txt": f"knife 0 0 0 10 20 30 60 0 0 0 0 0 0 0 {score}", "b.txt": ""},
        "dota": {"a.txt": f"10 20 30 20 30 60 10 60 knife {score}", "b.txt": ""},
        "voc": {"a.xml": voc(("knife", *BOX)).replace("</name>", f"</name><score>{score}</score>"), "b.xml": voc()},
        "createml": {"set.json": [{"image": "a.jpg", "annotations": [knife]}, {"image": "b.jpg", "annotations": []}]},
        "datumaro": {"set.json": in_datumaro},
    }


@pytest.mark.parametrize(("score", "role"), [(0.41, "labelled"), (1, None)])
@pytest.mark.parametrize("kind", scored(1))
def test_scores_show_that_labels_are_a_models_in_any_format(tmp_path, kind, score, role):
    dataset = read(tmp_path, {"a.jpg": 1, "b.jpg": 2} | scored(score)[kind])
    assert (boxes_of(dataset), dataset.images["model_role"].to_list()) == ([("a.jpg", "knife", *BOX)], [role, role])
    assert ("model-labelled" in rules(dataset)) == bool(role)


def test_a_table_may_give_scores_in_percent_and_hold_peoples_rows_too(tmp_path):
    rows = [f"{name}.jpg,knife,10,20,30,60,{score}" for name, score in zip("abc", ["87%", "100%", ""], strict=True)]
    files = {"a.jpg": 1, "b.jpg": 2, "c.jpg": 3, "set.csv": "\n".join(["file,class,x1,y1,x2,y2,score", *rows])}
    assert read(tmp_path, files).images["model_role"].to_list() == ["labelled", "labelled", None]
