"""The `score` command, against pycocotools and on results that name their images and classes in many ways."""

import json

import numpy as np
import pytest
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from builders import voc, write


def random_case(rng):
    """With crowds, gaps in the ids, tied scores, a class without labels, and more than 100 boxes on one image."""
    images = rng.choice(500, 14, replace=False).tolist()
    labels, results = [], []

    def shaped(image, category, box):
        x, y, w, h = box = [float(round(value)) for value in box]
        return {
            "image_id": image,
            "category_id": int(category),
            "bbox": box,
            "segmentation": [[x, y, x + w, y, x + w, y + h]],
        }

    for image in images:
        for _ in range(rng.integers(0, 5)):
            box, category = (np.array([*rng.uniform(10, 150, 2), *rng.uniform(15, 140, 2)]), rng.choice([2, 7, 11]))
            labels.append(
                shaped(image, category, box) | {"id": 3 * len(labels) + 1, "iscrowd": int(rng.random() < 0.15)}
            )
            labels[-1]["area"] = labels[-1]["bbox"][2] * labels[-1]["bbox"][3] / 2  # Its mask is a triangle.
            for _ in range(rng.integers(0, 4) + 110 * (len(labels) == 1)):
                near = shaped(image, rng.choice([category, category, 40]), np.maximum(box + rng.normal(0, 5, 4), 2))
                results.append(near | {"score": round(rng.random(), 1)})
    categories = [{"id": number, "name": f"class {number}"} for number in (11, 2, 40, 7)]
    return {
        "info": {},
        "images": [{"id": image, "width": 320, "height": 320} for image in images],
        "categories": categories,
        "annotations": labels,
    }, results


@pytest.mark.parametrize("seed", range(8))
def test_map_equals_pycocotools(tmp_path, cli, seed):
    truth, results = random_case(np.random.default_rng(seed))
    write(tmp_path, {"truth.json": truth, "results.json": results})
    ours = json.loads(
        cli("score", tmp_path / "truth.json", tmp_path / "results.json", "--json", "--resamples", 200).out
    )
    labels = COCO(tmp_path / "truth.json")
    for kind, prefix in (("segm", "mask_"), ("bbox", "")):
        evaluator = COCOeval(labels, labels.loadRes(str(tmp_path / "results.json")), kind)
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
        assert [ours[f"{prefix}map50_95"], ours[f"{prefix}map50"]] == pytest.approx(evaluator.stats[:2], abs=1e-6)
    sizes = {entry["name"]: entry["map50_95"] for entry in ours["sizes"]}
    areas = [label["area"] for label in truth["annotations"] if not label["iscrowd"]]
    large = sum(entry["pd"]["of"] for entry in ours["sizes"] if entry["name"] == "large")
    assert large == sum(area >= 96**2 for area in areas)
    assert [sizes.get(name, -1) for name in ("small", "medium", "large")] == pytest.approx(
        evaluator.stats[3:6], abs=1e-6
    )


def test_results_with_masks_only_score_as_in_pycocotools(tmp_path, cli):
    truth, results = random_case(np.random.default_rng(0))
    for result in results:
        del result["bbox"]
        (runs,) = coco_mask.frPyObjects(result["segmentation"], 320, 320)
        result["segmentation"] = runs | {"counts": runs["counts"].decode()}
    write(tmp_path, {"truth.json": truth, "results.json": results})
    done = cli("score", tmp_path / "truth.json", tmp_path / "results.json", "--json", "--resamples", 200)
    ours, labels = json.loads(done.out), COCO(tmp_path / "truth.json")
    for kind, key in (("segm", "mask_map50_95"), ("bbox", "map50_95")):
        evaluator = COCOeval(labels, labels.loadRes(str(tmp_path / "results.json")), kind)
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
        assert ours[key] == pytest.approx(evaluator.stats[0], abs=1e-6)
    assert any("on crowds" in note for note in ours["notes"])


def test_names_in_results_outrank_their_ids(tmp_path, cli):
    box = {"bbox": [10, 20, 50, 30]}
    truth = {
        "images": [{"id": 1, "file_name": "a.jpg"}, {"id": 2, "file_name": "b.jpg"}],
        "categories": [{"id": id_, "name": name} for id_, name in enumerate(["weapons", "gun", "knife"])],
        "annotations": [box | {"image_id": id_, "category_id": id_} for id_ in (1, 2)],
    }
    shifted = [box | {"image_id": id_ + 1, "category_id": id_, "score": 0.9} for id_ in (0, 1)]

    def score(results):
        write(tmp_path, {"truth.json": truth, "results.json": results})
        return cli("score", tmp_path / "truth.json", tmp_path / "results.json", "--json", "--resamples", 200)

    named = [result | {"category_name": name} for result, name in zip(shifted, ["Gun", "knife"], strict=True)]
    whole_file = {
        "images": [{"id": 2, "file_name": "a.jpg"}, {"id": 1, "file_name": "b.jpg"}],
        "categories": [{"id": 0, "name": "knife"}, {"id": 1, "name": "gun"}],
        "annotations": shifted,
    }
    assert [json.loads(score(results).out)["map50"] for results in (named, whole_file)] == [1, 1]
    assert "its class is 'pistol', but the truth's are" in score([shifted[1] | {"category_name": "pistol"}]).err
    assert "Only the predictions have weapons" in json.loads(score(shifted).out)["notes"][-1]


@pytest.mark.parametrize(
    ("file", "more"),
    [("annotations/instances_val.json", {}), ("valid/set.json", {}), ("instances_test.json", {"split": "Valid"})],
)
def test_a_coco_truths_split_is_its_images_or_else_its_files(tmp_path, cli, file, more):
    box = {"image_id": 1, "category_id": 1, "bbox": [10, 20, 50, 30]}
    truth = {
        "images": [{"id": 1, "file_name": "a.jpg"} | more],
        "categories": [{"id": 1, "name": "gun"}],
        "annotations": [box],
    }
    write(tmp_path, {f"set/{file}": truth, "set/a.jpg": 1, "results.json": [box | {"score": 0.9}]})
    for source in (tmp_path / "set", tmp_path / "set" / file):
        result = cli("score", source, tmp_path / "results.json", "--split", "val", "--json", "--resamples", 200)
        assert json.loads(result.out)["map50"] == 1


def test_difficult_threats_count_and_the_figures_say_so(tmp_path, cli):
    plain, hard = ("gun", 10, 20, 30, 60), ("gun", 60, 20, 80, 60)
    marked = voc(plain, hard).replace("</object></annotation>", "<difficult>1</difficult></object></annotation>")
    write(tmp_path / "voc", {"a.jpg": 1, "a.xml": voc(plain), "b.jpg": 2, "b.xml": marked})
    hit = {"category_id": 1, "bbox": [10, 20, 20, 40], "score": 0.9}
    write(tmp_path, {"results.json": [hit | {"image_id": name} for name in "ab"]})
    cli("convert", tmp_path / "voc", tmp_path / "coco", "--to", "coco")
    for truth in ("voc", "coco"):
        figures = json.loads(cli("score", tmp_path / truth, tmp_path / "results.json", "--json").out)
        caught = {part["name"]: part["pd"]["value"] for part in figures["slices"]}
        assert (figures["pd"], caught["difficult=no"], caught["difficult=yes"]) == (2 / 3, 1, 1 / 2)
        assert "1 of 3 threats are marked difficult. They count in every figure" in figures["notes"][-1]


def test_score_takes_any_dataset_and_refuses_ids_that_it_cannot_place(tmp_path, cli):
    truth = write(
        tmp_path / "set",
        {
            "test/a.jpg": 1,
            "test/a.xml": voc(("gun", 10, 20, 30, 60)),
            "train/b.jpg": 2,
            "train/b.xml": voc(("gun", 1, 2, 30, 40)),
        },
    )
    hit = {"image_id": "a", "category_id": 1, "bbox": [10, 20, 20, 40], "score": 0.9}

    def score(results, *options):
        return cli("score", truth, write(tmp_path, {"results.json": results}) / "results.json", "--json", *options)

    assert "--split" in score([hit]).err
    for results, wanted in (([hit], 1), ([hit | {"image_id": 1}], 1), ([], 0)):
        figures = json.loads(score(results, "--split", "test").out)
        assert (figures["map50"], figures["pd"], figures["pfa"]) == (wanted, wanted, None)
    write(truth, {"train/1.jpg": 3, "train/1.xml": voc()})
    assert "one image's number and another's name" in score([hit | {"image_id": 1}], "--split", "test").err
    assert "no image 'c'" in score([hit | {"image_id": "c"}]).err
    assert "category_id is 0" in score([hit | {"category_id": 0}]).err
    assert "from 0 to 1" in score([hit | {"score": 90}]).err
