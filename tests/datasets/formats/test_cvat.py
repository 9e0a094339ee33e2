"""CVAT's exports, and those of Datumaro, on which it is built."""

import json

import pytest

from threatscope.datasets.summary import summarise

from builders import boxes_of, column, read, rules, voc, write
from tool_exports import (
    BOX,
    ROW,
    RUNS,
    STANDING,
    TRIANGLE,
    coco,
    corners,
    datumaro,
    painted,
)


@pytest.mark.parametrize(
    "document",
    [coco(RUNS | {"attributes": {"occluded": False}}), coco(RUNS, licenses=[{"name": "", "id": 0, "url": ""}])],
    ids=["attributes", "licence"],
)
def test_cvats_masks_are_objects_to_train_on_and_to_catch(tmp_path, cli, document):
    dataset = read(tmp_path / "set", {"a.jpg": 1, "set.json": document})
    assert (corners(dataset), dataset.boxes["crowd"].to_list()) == ([(10, 0, 12, 80)], [False])
    assert rules(dataset, "info") == rules(dataset) == ["mask-not-crowd"]
    write(tmp_path, {"none.json": []})
    figures = json.loads(cli("score", tmp_path / "set" / "set.json", tmp_path / "none.json", "--json").out)
    assert figures["decisions"][0]["pd"]["of"] == 1


def test_cvat_for_images(tmp_path):
    document = """<annotations><version>1.1</version>
      <meta><project><labels>
        <label><name>knife</name></label><label><name>gun</name></label>
        <label><name>seen</name><type>tag</type></label>
      </labels></project></meta>
      <image id="0" name="a.jpg" subset="Train" width="100" height="80">
        <polygon label="gun" points="50,20;90,20;70,60"/>
        <polyline label="knife" points="10,60;30,20"/>
        <mask label="knife" rle="1, 3, 2" left="4" top="6" width="3" height="2"/>
        <tag label="seen"/>
      </image>
      <image id="1" name="a.jpg" subset="Test" width="100" height="80"/>
      <image id="2" name="b.jpg" subset="Test" width="100" height="80"><points label="gun" points="5,5"/></image>
      <image id="3" name="c.jpg" subset="Test" width="100" height="80"><tag label="gun"/></image>
      <image id="4" name="d.jpg" subset="Test" width="100" height="80"><tag label="No threat"/></image>
      <image id="5" name="e.jpg" subset="Test" width="100" height="80"><box label="gun" xtl="1"/></image>
    </annotations>"""
    files = {f"images/Test/{name}.jpg": seed for seed, name in enumerate("abcde")}
    dataset = read(tmp_path, files | {"images/Train/a.jpg": 9, "annotations.xml": document})
    assert (dataset.info.read_as, dataset.info.classes) == (["cvat"], ["knife", "gun"])
    assert corners(dataset) == [(50, 20, 90, 60), (4, 6, 7, 8), BOX]
    assert set(dataset.boxes["image"]) == {"images/Train/a.jpg"}
    assert painted(dataset) == [[6, 5], [6, 6], [7, 4]]
    assert dataset.images["set_aside"].to_list() == [None, "no-box", "no-box", None, None, None]
    assert dataset.images["supplied_split"].to_list() == ["test"] * 5 + ["train"]
    assert [(error.rule, error.image) for error in dataset.list_findings("error")] == [
        ("bad-label", "images/Test/e.jpg")
    ]
    assert summarise(dataset)["clean"] == 2


def test_cvat_for_video(tmp_path):
    box = '<box frame="{}" outside="{}" xtl="30" ytl="35" xbr="70" ybr="45" rotation="90"/>'.format
    document = (
        "<annotations><meta><task><stop_frame>5</stop_frame></task></meta>"
        f'<track label="knife">{box(1, 0)}{box(3, 0)}{box(4, 1)}</track></annotations>'
    )
    dataset = read(tmp_path, {f"images/frame_{n:06}.PNG": n for n in range(7)} | {"annotations.xml": document})
    assert boxes_of(dataset) == [(f"images/frame_00000{n}.PNG", "knife", *STANDING) for n in (1, 3)]
    assert dataset.images["set_aside"].to_list() == [None, None, "no-box", None, None, None, "unlabelled"]


def test_datumaro_json(tmp_path):
    annotations = [
        {"type": "polygon", "points": TRIANGLE},
        {"type": "mask", "rle": RUNS["segmentation"]},
        {"type": "bbox", "bbox": [1, 1, 5, 5], "attributes": {"outside": True}},
        {"type": "caption", "caption": "a bag"},
    ]
    dataset = read(tmp_path, {"images/val/a.jpg": 1, "annotations/val.json": datumaro(*annotations)})
    assert (corners(dataset), rules(dataset)) == ([(10, 0, 12, 80), (50, 20, 90, 60)], [])


KNIFE = '<box label="knife" source="{}" xtl="10" ytl="20" xbr="30" ybr="60"/>'.format


def project(*images):
    """From each image's name, task, subset and shapes."""
    listed = "".join(
        f'<image id="{id_}" name="{name}.jpg" task_id="{task}" subset="{subset}">{drawn}</image>'
        for id_, (name, task, subset, drawn) in enumerate(images)
    )
    files = {f"images/{subset}/{name}.jpg": seed for seed, (name, _, subset, _) in enumerate(images)}
    return files | {"annotations.xml": f"<annotations>{listed}</annotations>"}


def test_a_task_that_nobody_has_begun_is_not_clean(tmp_path):
    files = project(
        ("a", 1, "Train", KNIFE("manual")), ("b", 1, "Train", ""), ("c", 2, "Train", ""), ("d", 3, "Test", "")
    )
    assert read(tmp_path, files).images["set_aside"].to_list() == ["unlabelled", None, None, "unlabelled"]
    assert rules(read(tmp_path, unlabelled="clean"), "error") == ["unlabelled-split"]


def test_a_video_task_that_nobody_has_begun_is_not_clean(tmp_path):
    tasks = 2 * "<task><stop_frame>1</stop_frame></task>"
    track = '<track label="knife" source="auto"><box frame="0" xtl="10" ytl="20" xbr="30" ybr="60"/></track>'
    files = {f"images/frame_{n:06}.PNG": n for n in range(4)}
    files["annotations.xml"] = (
        f"<annotations><meta><project><tasks>{tasks}</tasks></project></meta>{track}</annotations>"
    )
    images = read(tmp_path, files).images
    assert images["set_aside"].to_list() == [None, None, "unlabelled", "unlabelled"]
    assert images["model_role"].to_list() == ["labelled", "labelled", None, None]


BOX_OF_CREATEML = {"label": "knife", "coordinates": {"x": 20, "y": 40, "width": 20, "height": 40}}
NAMES = ["train/a.jpg", "train/b.jpg", "test/c.jpg"]
KITTI_ROW = "knife 0 0 0 10 20 30 60 0 0 0 0 0 0 0"
UNBEGUN_TEST_SPLIT = {
    "coco": {"set.json": coco({"bbox": [10, 20, 20, 40]}, names=NAMES)},
    "createml": {
        "set.json": [
            {"image": name, "annotations": [] if place else [BOX_OF_CREATEML]} for place, name in enumerate(NAMES)
        ]
    },
    "yolo": {
        "data.yaml": "names: [knife]\npath: .\ntrain: train.txt",
        "train/a.txt": ROW,
        "train/b.txt": "",
        "test/c.txt": "",
    },
    "voc": {
        "labelmap.txt": "# label:color_rgb:parts:actions\nknife:::",
        "train/a.xml": voc(("knife", *BOX)),
        "train/b.xml": voc(),
        "test/c.xml": voc(),
    },
    "labelme xml": {
        name: voc(*objects, extra="<source><sourceAnnotation>Datumaro</sourceAnnotation></source>")
        for name, objects in {"train/a.xml": [("knife", *BOX)], "train/b.xml": [], "test/c.xml": []}.items()
    },
    "kitti": {"train/label_2/a.txt": KITTI_ROW, "train/label_2/b.txt": "", "test/label_2/c.txt": ""},
}


@pytest.mark.parametrize("files", UNBEGUN_TEST_SPLIT.values(), ids=UNBEGUN_TEST_SPLIT)
def test_a_split_that_nobody_has_begun_is_not_clean_in_any_export(tmp_path, files):
    dataset = read(tmp_path, files | {name: seed for seed, name in enumerate(NAMES)})
    assert column(dataset, "set_aside") == {"train/a.jpg": None, "train/b.jpg": None, "test/c.jpg": "unlabelled"}


def test_a_split_that_people_labelled_clean_stays_so_and_survives_convert(tmp_path, cli):
    files = {"train/a.jpg": 1, "train/a.xml": voc(("knife", *BOX)), "test/c.jpg": 2, "test/c.xml": voc()}
    cli("convert", write(tmp_path / "set", files), tmp_path / "again", "--to", "coco")
    assert [summarise(read(tmp_path / name))["clean"] for name in ("set", "again")] == [1, 1]


@pytest.mark.parametrize(("source", "role"), [("auto", "labelled"), ("semi-auto", None), ("file", None)])
def test_only_the_shapes_that_a_model_drew_and_nobody_edited_are_a_models(tmp_path, source, role):
    files = project(
        ("a", 1, "Test", KNIFE(source)), ("b", 1, "Test", ""), ("c", 2, "Train", KNIFE("manual")), ("d", 2, "Train", "")
    )
    assert read(tmp_path, files).images["model_role"].to_list() == [role, role, None, None]
