"""What labelling tools write: CVAT, labelme, Label Studio, Create ML and Datumaro, and the dialects of text rows."""

import base64
import json
import math

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_mask

from threatscope.data.formats import shapes, yolo_rows
from threatscope.data.summary import in_words, summarise
from threatscope.errors import ThreatscopeError

from builders import boxes_of, column, encoded, read, rules, voc, write

BOX = (10, 20, 30, 60)
ROW = "0 0.2 0.5 0.2 0.5"  # BOX, on a 100x80 image
TRIANGLE = [50, 20, 90, 20, 70, 60]
# A rectangle of 40x10 at (30, 35), and the box around it once it is rotated by 90 degrees about its centre.
LYING, STANDING = (30, 35, 70, 45), (45, 20, 55, 60)


def corners(dataset):
    return [box[2:] for box in boxes_of(dataset)]


def painted(dataset):
    """The (row, column) of each pixel of the dataset's one run-length mask."""
    (mask,) = [mask for mask in dataset.boxes["mask"].drop_nulls() if "counts" in mask]
    return np.argwhere(coco_mask.decode(json.loads(mask))).tolist()


def coco(*annotations, names=("a.jpg",), **more):
    return {
        "images": [{"id": id_, "file_name": name, "width": 100, "height": 80} for id_, name in enumerate(names, 1)],
        "categories": [{"id": 1, "name": "knife"}],
        "annotations": [{"image_id": 1, "category_id": 1} | annotation for annotation in annotations],
    } | more


def cvat(content):
    return f'<annotations><image id="0" name="a.jpg" width="100" height="80">{content}</image></annotations>'


def datumaro(*annotations):
    item = {"id": "a", "annotations": [{"label_id": 0} | annotation for annotation in annotations]}
    return {"categories": {"label": {"labels": [{"name": "knife"}]}}, "items": [item]}


def labelme(*drawn, **more):
    listed = [{"label": "knife", "shape_type": kind, "points": points} | rest for kind, points, rest in drawn]
    return {"shapes": listed, "imagePath": "..\\old\\name.jpg", "imageWidth": 100, "imageHeight": 80} | more


def region(**value):
    return {"original_width": 100, "original_height": 80, "value": value}


def task(address, *result, **more):
    return {"id": 1, "annotations": [{"result": list(result)}], "data": {"image": address}} | more


RECTANGLE = region(x=10, y=25, width=20, height=50, rectanglelabels=["knife"])
VOC_ROTATION = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes></object>"
LABELME_XML = (
    "<annotation><imagesize><nrows>80</nrows><ncols>100</ncols></imagesize>"
    "<object><name>gone</name><deleted>1</deleted></object>"
    "<object><name>knife</name><deleted>0</deleted><type>bounding_box</type><polygon>"
    + "".join(f"<pt><x>{x}</x><y>{y}</y></pt>" for x, y in [(30, 35), (70, 35), (70, 45), (30, 45)])
    + "</polygon><attributes>occluded=False, rotation=90.0</attributes></object></annotation>"
)
ROTATED = {
    "coco": {"set.json": coco({"bbox": [30, 35, 40, 10], "segmentation": [], "attributes": {"rotation": 90.0}})},
    "coco, as a polygon": {
        "set.json": coco(
            {
                "bbox": [45, 20, 10, 40],
                "segmentation": [[55, 20, 55, 60, 45, 60, 45, 20]],
                "attributes": {"rotation": 90.0},
            }
        )
    },
    "voc": {"a.xml": voc(("knife", *LYING)).replace("</object>", VOC_ROTATION)},
    "labelme xml": {"a.xml": LABELME_XML},
    "rolabelimg": {
        "a.xml": "<annotation><object><name>knife</name><robndbox><cx>50</cx><cy>40</cy><w>40</w><h>10</h>"
        f"<angle>{math.pi / 2}</angle></robndbox></object></annotation>"
    },
    "cvat": {"annotations.xml": cvat('<box label="knife" xtl="30" ytl="35" xbr="70" ybr="45" rotation="270"/>')},
    "cvat ellipse": {"annotations.xml": cvat('<ellipse label="knife" cx="50" cy="40" rx="20" ry="5" rotation="90"/>')},
    "datumaro": {"set.json": datumaro({"type": "bbox", "bbox": [30, 35, 40, 10], "attributes": {"rotation": 90}})},
    "yolo obb": {"classes.txt": "knife", "a.txt": "0 0.55 0.25 0.55 0.75 0.45 0.75 0.45 0.25"},
    "dota": {"labelTxt/a.txt": "imagesource:scanner\ngsd:null\n55 20 55 60 45 60 45 20 knife 0"},
    # Label Studio rotates about the top left corner, and measures in percent.
    "label studio": {
        "set.json": [task("a.jpg", region(x=55, y=25, width=40, height=12.5, rotation=90, rectanglelabels=["knife"]))]
    },
}


@pytest.mark.parametrize("files", ROTATED.values(), ids=ROTATED)
def test_a_rotated_box_is_read_as_the_box_around_it(tmp_path, files):
    dataset = read(tmp_path, {"a.jpg": 1} | files)
    assert (boxes_of(dataset), rules(dataset)) == ([("a.jpg", "knife", *STANDING)], [])


@pytest.mark.parametrize(
    "files",
    [
        {"obj.data": "classes = 1", "obj.names": "knife", "obj_train_data/a.jpg": 1, "obj_train_data/a.txt": ROW},
        {"data.yaml": "names: [knife]\npath: .\ntrain: train.txt", "train.txt": "a.jpg", "a.jpg": 1, "a.txt": ROW},
        {"image_2/a.jpg": 1, "label_2/a.txt": "kitchen knife 0.0 0 -1 10 20 30 60 -1 -1 -1 -1 -1 -1 -1 1.0"},
        {"a.jpg": 1, "set.csv": "file,class,x1,y1,x2,y2,rotation\na.jpg,knife,10,20,30,60,45"},
    ],
    ids=["yolo 1.1", "ultralytics", "kitti", "table"],
)
def test_an_export_that_cannot_hold_a_rotation_says_so(tmp_path, files):
    dataset = read(tmp_path, files)
    assert (corners(dataset), rules(dataset)) == ([BOX], ["lossy-export"])


SQUARE = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) - 0.5


def circle(count):
    angles = np.linspace(0, 2 * np.pi, count, endpoint=False)
    return np.stack([np.cos(angles), np.sin(angles)], 1)


def rotated(points, degrees, pivot=(0, 0)):
    """By OpenCV, whose angles go counter-clockwise."""
    return cv2.transform(points[None], cv2.getRotationMatrix2D(tuple(map(float, pivot)), -degrees, 1))[0]


@given(st.floats(1, 90), st.floats(1, 90), st.floats(-720, 720), st.sampled_from([None, (5, 7)]))
def test_boxes_around_rotated_shapes_agree_with_opencv(width, height, degrees, pivot):
    rectangle = (SQUARE + 0.5) * (width, height) + (5, 7)
    points = rotated(rectangle, degrees, pivot or rectangle.mean(0))
    assert shapes.around_rotated([5, 7, 5 + width, 7 + height], degrees, pivot) == pytest.approx(
        [*points.min(0), *points.max(0)], abs=0.001
    )
    points = rotated(circle(2000) * (width, height), degrees) + np.array([5, 7])
    assert shapes.around_ellipse(5, 7, width, height, degrees) == pytest.approx(
        [*points.min(0), *points.max(0)], abs=0.001
    )


RUNS = {"iscrowd": 1, "segmentation": {"size": [80, 100], "counts": [800, 160, 7040]}}  # Columns 10 and 11.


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


def test_a_real_crowd_is_counted_and_reported_and_stays_one_when_converted(tmp_path, cli):
    write(tmp_path / "set", {"a.jpg": 1, "set.json": coco(RUNS)})
    cli("convert", tmp_path / "set", tmp_path / "again", "--to", "coco")
    for dataset in (read(tmp_path / "set"), read(tmp_path / "again")):
        summary = summarise(dataset)
        assert (summary["crowds"], summary["clean"], rules(dataset, "warning")) == (1, 0, ["crowd"])
        assert "1 on crowds" in in_words(dataset)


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
    assert (dataset.about.read_as, dataset.about.classes) == (["cvat"], ["knife", "gun"])
    assert corners(dataset) == [(50, 20, 90, 60), (4, 6, 7, 8), BOX]
    assert set(dataset.boxes["image"]) == {"images/Train/a.jpg"}
    assert painted(dataset) == [[6, 5], [6, 6], [7, 4]]
    assert dataset.images["set_aside"].to_list() == [None, "no-box", "no-box", None, None, None]
    assert dataset.images["supplied_split"].to_list() == ["test"] * 5 + ["train"]
    assert [(error.rule, error.image) for error in dataset.found("error")] == [("bad-label", "images/Test/e.jpg")]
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
    assert [error.file for error in dataset.found("error")] == ["raw/e.json"]
    assert summarise(dataset)["clean"] == 1


def brush(runs):
    """Label Studio's bit-packed runs, from pairs of a value and a count of pixels."""
    bits = f"{4 * sum(count for _, count in runs):032b}{7:05b}" + 4 * f"{15:04b}"
    bits += "".join(f"100{4 * count - 1:016b}{value:08b}" for value, count in runs)
    return np.packbits(list(map(int, bits))).tolist()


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
        task("twice.jpg", annotations=[{"result": [RECTANGLE]}, {"result": [], "updated_at": "2030"}]),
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
    assert (dataset.about.read_as, corners(dataset)) == ([kind], [BOX])
    assert dataset.images["set_aside"].to_list() == [None, "unlabelled"]
    assert summarise(read(tmp_path, unlabelled="clean"))["clean"] == 1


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


def test_datumaro_json(tmp_path):
    annotations = [
        {"type": "polygon", "points": TRIANGLE},
        {"type": "mask", "rle": RUNS["segmentation"]},
        {"type": "bbox", "bbox": [1, 1, 5, 5], "attributes": {"outside": True}},
        {"type": "caption", "caption": "a bag"},
    ]
    dataset = read(tmp_path, {"images/val/a.jpg": 1, "annotations/val.json": datumaro(*annotations)})
    assert (corners(dataset), rules(dataset)) == ([(10, 0, 12, 80), (50, 20, 90, 60)], [])


def test_dota_with_a_class_of_two_words_and_a_difficult_object(tmp_path):
    files = {"a.txt": "10 20 30 20 30 60 10 60 box cutter 1", "b.txt": "10 20 30 20 30 60 10 60 gun\n1 2 3"}
    dataset = read(tmp_path, files | {"a.jpg": 1, "b.jpg": 2})
    assert boxes_of(dataset) == [("a.jpg", "box cutter", *BOX), ("b.jpg", "gun", *BOX)]
    assert column(dataset, "slice:difficult") == {"a.jpg": "yes", "b.jpg": "no"}
    assert [(error.file, error.line) for error in dataset.found("error")] == [("raw/b.txt", 2)]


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
    (finding,) = [finding for finding in dataset.found() if finding.rule != "model-labelled"]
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
    assert yolo_rows.layout_of([yolo_rows.Row(values, f"{values[-1]:.6f}")]) is None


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


def test_a_box_of_one_pixel_in_the_corner_is_not_taken_for_shares(tmp_path):
    files = {"a.jpg": 1, "a.xml": voc(("knife", 0, 0, 1, 1))}
    assert rules(read(tmp_path, files)) == ["bad-label"]
    dataset = read(tmp_path, {"b.jpg": 2, "b.xml": voc(("knife", *BOX))})
    assert (corners(dataset), rules(dataset)) == ([(0, 0, 1, 1), BOX], [])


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


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-5, 200) | st.text("ax1", max_size=3),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(["x", "size", "counts"]), inner),
    max_leaves=5,
)
DOCUMENTS = [
    ("set.json", "coco", coco(RUNS | {"bbox": [], "area": 9, "attributes": {"rotation": 5}})),
    (
        "set.json",
        "datumaro",
        datumaro({"type": "mask", "rle": RUNS["segmentation"]}, {"type": "bbox", "bbox": [1] * 4}),
    ),
    ("set.json", "label-studio", [task("a.jpg", RECTANGLE, region(rle=brush([(255, 8000)]), brushlabels=["gun"]))]),
    ("a.json", "labelme", labelme(("circle", [[5, 5], [9, 9]], {}), ("polygon", [[1, 1], [9, 1], [9, 9]], {}))),
    ("set.json", "createml", [{"image": "a.jpg", "annotations": [{"label": "gun", "coordinates": {"x": 5}}]}]),
]


@given(st.sampled_from(DOCUMENTS), st.data())
def test_a_wrong_value_anywhere_in_a_document_never_gives_a_traceback(tmp_path_factory, document, data):
    name, label_format, content = document
    node = content = json.loads(json.dumps(content))
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 5))):
            break
        node = node[key]
    node[key] = data.draw(VALUES)
    try:
        dataset = read(tmp_path_factory.mktemp("set"), {"a.jpg": 1, name: content}, format=label_format)
    except ThreatscopeError as error:
        assert name in str(error)
    else:
        assert len(dataset.images) == 1
