"""COCO's crowds, and the files of its other tasks."""

import json

from threatscope.datasets.summary import describe_dataset, summarise

from builders import boxes_of, read, rules, write
from tool_exports import (
    BOX,
    RUNS,
    coco,
)


def test_a_real_crowd_is_counted_and_reported_and_stays_one_when_converted(tmp_path, cli):
    write(tmp_path / "set", {"a.jpg": 1, "set.json": coco(RUNS)})
    cli("convert", tmp_path / "set", tmp_path / "again", "--to", "coco")
    for dataset in (read(tmp_path / "set"), read(tmp_path / "again")):
        summary = summarise(dataset)
        assert (summary["crowds"], summary["clean"], rules(dataset, "warning")) == (1, 0, ["crowd"])
        assert "1 on crowds" in describe_dataset(dataset)


def test_a_coco_folder_with_other_tasks_files(tmp_path, cli):
    names, box = ["a.jpg", "b.jpg", "c.jpg", "d.jpg"], {"bbox": [10, 20, 20, 40]}
    segment = {"category_id": 1, "bbox": [1, 1, 50, 50]}
    files = {
        "instances": coco(box, names=names),
        "captions": coco(names=names) | {"annotations": [{"image_id": 1, "caption": "a bag"}]},
        "image_info": coco(names=names),
        "stuff": coco(segment | {"image_id": 2}, names=names),
        "panoptic": coco(names=names) | {"annotations": [{"image_id": 1, "segments_info": [segment]}]},
        "person_keypoints": coco(segment | {"keypoints": []}, box | {"image_id": 3, "keypoints": []}, names=names),
        "labels": coco({"image_id": 4}, names=names),
    }
    files = {f"annotations/{name}_val2017.json": document for name, document in files.items()}
    files["detections.json"] = [box | {"image_id": 1, "category_id": 1, "score": 0.9}]
    dataset = read(tmp_path, files | {f"val2017/{name}": seed for seed, name in enumerate(names)})
    assert boxes_of(dataset) == [("val2017/a.jpg", "knife", *BOX), ("val2017/c.jpg", "knife", *BOX)]
    assert (dataset.images["set_aside"].to_list(), rules(dataset)) == ([None, None, None, "no-box"], ["no-box"])
    figures = json.loads(cli("score", tmp_path, tmp_path / "detections.json", "--json").out)
    assert (figures["map50"], figures["images"]) == (1, 2)
