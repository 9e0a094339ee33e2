"""A rotated rectangle is read as the box around it, whichever tool wrote it."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from threatscope.datasets.formats import shapes

from builders import boxes_of, read, rules, voc
from tool_exports import (
    BOX,
    LYING,
    ROW,
    SQUARE,
    STANDING,
    circle,
    coco,
    corners,
    cvat,
    datumaro,
    region,
    rotated,
    task,
)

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
