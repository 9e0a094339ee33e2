"""Label Studio's exports."""

import pytest

from threatscope.datasets.summary import summarise

from builders import read, rules
from tool_exports import (
    BOX,
    RECTANGLE,
    ROW,
    brush,
    coco,
    corners,
    datumaro,
    labelme,
    painted,
    region,
    task,
)


def test_label_studio_json(tmp_path):
    apart = [region(x=10, y=25, width=20, height=50) | {"id": "r"}, region(labels=["knife"]) | {"id": "r"}]
    tasks = [
        task(
            "/data/upload/3/1a2b3c4d-a%20b.jpg",
            *apart,
            region(points=[[50, 25], [90, 25], [70, 75]], polygonlabels=["gun"]),
            region(x=80, y=87.5, radiusX=5, radiusY=6.25, ellipselabels=["gun"]),
            region(rle=brush([(0, 205), (255, 2), (0, 7793)]), brushlabels=["knife"]),
            {"type": "relation"},
        ),
        task("/data/local-files/?d=scans/clean.jpg", region(choices=["Clean"])),
        task("https://host.example/not_begun.jpg?signature=1", annotations=[]),
        task("s3://bucket/predicted.jpg", annotations=[], predictions=[{"result": [RECTANGLE]}]),
        task("skipped.jpg", annotations=[{"result": [], "was_cancelled": True}]),
        task(
            "twice.jpg",
            annotations=[{"result": [RECTANGLE]}, {"result": [region(choices=["clean"])], "updated_at": "2030"}],
        ),
    ]
    names = ["a b", "clean", "not_begun", "predicted", "skipped", "twice"]
    dataset = read(tmp_path, {f"{name}.jpg": seed for seed, name in enumerate(names)} | {"project-3.json": tasks})
    assert corners(dataset) == [(50, 20, 90, 60), (75, 65, 85, 75), (5, 2, 7, 3), BOX, BOX]
    assert painted(dataset) == [[2, 5], [2, 6]]
    assert dataset.images["set_aside"].to_list() == [None, None, *["unlabelled"] * 3, None]
    assert rules(dataset) == ["several-annotations", "unlabelled"]
    assumed = read(tmp_path, unlabelled="clean")
    assert assumed.images["set_aside"].to_list() == [None, None, None, "unlabelled", "unlabelled", None]


def test_label_studio_json_min(tmp_path):
    box = RECTANGLE["value"] | {"original_width": 100, "original_height": 80}
    records = [
        {"image": "/data/upload/1/1a2b3c4d-a.jpg", "id": 1, "label": [box | {"x": 50}], "annotation_id": 1},
        {"image": "/data/upload/1/1a2b3c4d-a.jpg", "id": 1, "label": [box], "annotation_id": 2},
        {"image": "b.jpg", "id": 2, "annotation_id": 3},
        {"image": "c.jpg", "id": 3, "annotation_id": None},
    ]
    dataset = read(tmp_path, {"1a2b3c4d-a.jpg": 1, "b.jpg": 2, "c.jpg": 3, "min.json": records})
    assert (corners(dataset), dataset.images["set_aside"].to_list()) == ([BOX], [None, None, "unlabelled"])


LABEL_STUDIO_EXPORTS = {
    "yolo": {
        "classes.txt": "knife\n",
        "notes.json": {"categories": [{"id": 0, "name": "knife"}], "info": {}},
        "labels/1a2b3c4d-a.txt": ROW,
        "labels/5e6f7a8b-b.txt": "",
    },
    "coco": {
        "result.json": coco(
            {"bbox": [10, 20, 20, 40]},
            names=["images\\1a2b3c4d-a.jpg", "images\\5e6f7a8b-b.jpg"],
            info={"contributor": "Label Studio"},
        )
    },
}


@pytest.mark.parametrize("names", [("1a2b3c4d-a", "5e6f7a8b-b"), ("a", "b")], ids=["its images", "the originals"])
@pytest.mark.parametrize("kind", LABEL_STUDIO_EXPORTS)
def test_label_studios_other_exports_do_not_show_that_an_image_is_clean(tmp_path, kind, names):
    images = {f"images/{name}.jpg": seed for seed, name in enumerate(names)}
    dataset = read(tmp_path, images | LABEL_STUDIO_EXPORTS[kind])
    assert (dataset.info.read_as, corners(dataset)) == ([kind], [BOX])
    assert dataset.images["set_aside"].to_list() == [None, "unlabelled"]
    assert summarise(read(tmp_path, unlabelled="clean"))["clean"] == 1


@pytest.mark.parametrize(
    ("said", "reason"),
    [
        ({"verdict": "suspicious"}, "no-box"),
        ({"found": "gun"}, "no-box"),
        ({"choice": {"choices": ["cleaver", "axe"]}}, "no-box"),
        ({"notes": "gun under laptop"}, "no-box"),
        ({"notes": ["blurred", "a knife?"]}, "no-box"),
        ({"verdict": "clean", "scanner": "A", "notes": "no gun or knife", "question": "Is there a gun?"}, None),
    ],
)
def test_json_min_with_a_choice_or_a_text_and_no_region(tmp_path, said, reason):
    dataset = read(tmp_path, {"a.jpg": 1, "min.json": [{"image": "a.jpg", "id": 1, "annotation_id": 1} | said]})
    assert dataset.images["set_aside"].to_list() == [reason]


@pytest.mark.parametrize(("text", "reason"), [("gun under laptop", "no-box"), ("a little blurred", None)])
def test_a_text_that_names_a_threat_leaves_no_image_clean(tmp_path, text, reason):
    exports = {
        "label studio": {"set.json": [task("a.jpg", region(text=[text]))]},
        "datumaro": {"set.json": datumaro({"type": "caption", "caption": text})},
        "labelme": {"a.json": labelme(description=text)},
    }
    for tool, files in exports.items():
        assert read(tmp_path / tool, files | {"a.jpg": 1}).images["set_aside"].to_list() == [reason]
