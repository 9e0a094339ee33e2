"""Round trips through Datumaro's own writers, which CVAT exports with.

Datumaro needs an environment of its own, named by THREATSCOPE_DATUMARO_PYTHON.
"""

import os
import subprocess

import numpy as np
import pytest

from threatscope.datasets.summary import summarise

from builders import boxes_of, read, voc, write

PYTHON = os.environ.get("THREATSCOPE_DATUMARO_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="THREATSCOPE_DATUMARO_PYTHON names no Python with datumaro")

BOX_WRITERS = [
    "coco", "coco_instances", "voc", "voc_detection", "yolo", "yolo_ultralytics", "cvat", "datumaro", "label_me",
    "kitti_detection", "open_images",
]  # fmt: skip
SHAPE_WRITERS = ["coco", "coco_instances", "cvat", "datumaro", "label_me"]
EXPORT = """
import sys
import datumaro as dm
import numpy as np
from datumaro.components.annotation import RotatedBbox

root, box_writers, shape_writers = sys.argv[1], sys.argv[2].split(), sys.argv[3].split()
boxes = dm.Dataset.import_from(f"{root}/source", "voc_detection")
for writer in box_writers:
    boxes.export(f"{root}/boxes/{writer}", writer, save_media=True)

mask = np.zeros((80, 100), np.uint8)
mask[10:30, 40:50] = 1
drawn = {
    "rotated": [dm.Bbox(30, 35, 40, 10, label=0, attributes={"rotation": 90.0})],
    "polygon": [dm.Polygon([50, 20, 90, 20, 70, 60], label=0)],
    "mask": [dm.Mask(mask, label=0)],
}

def export(drawn, writer, **options):
    picture = dm.Image.from_numpy(np.full((80, 100, 3), 99, np.uint8), ext=".jpg")
    items = [dm.DatasetItem(name, media=picture, annotations=shapes) for name, shapes in drawn.items()]
    dataset = dm.Dataset.from_iterable(items, categories=["knife"])
    dataset.export(f"{root}/shapes/{writer}", writer, save_media=True, **options)

for writer in [*shape_writers, "voc"]:
    export(drawn, writer, **({"allow_undeclared_attrs": True} if writer == "cvat" else {}))
export({"rotated": [RotatedBbox(50, 40, 40, 10, 90, label=0)]}, "dota")
"""


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    root, rng, files = tmp_path_factory.mktemp("datumaro"), np.random.default_rng(0), {}
    for number in range(12):
        starts, sizes = rng.integers(0, 40, (2, 1 + number % 3, 2))
        objects = [
            (rng.choice(["gun", "knife"]), *start, *(start + size + 2) - 0.5)
            for start, size in zip(starts, sizes, strict=True)
        ]
        files |= {f"JPEGImages/scan{number}.jpg": number, f"Annotations/scan{number}.xml": voc(*objects)}
    for first, split in enumerate(["train", "val", "test"]):
        files[f"ImageSets/Main/{split}.txt"] = "".join(f"scan{number}\n" for number in range(first, 12, 3))
    write(root / "source", files | {"labelmap.txt": "background:::\ngun:::\nknife:::\n"})
    subprocess.run([PYTHON, "-I", "-c", EXPORT, root, " ".join(BOX_WRITERS), " ".join(SHAPE_WRITERS)], check=True)
    return root


def by_stem(dataset):
    splits = dict(dataset.images.select("name", "supplied_split").rows())
    return sorted((image.rpartition("/")[2], splits[image], *rest) for image, *rest in boxes_of(dataset.in_use()))


@pytest.mark.parametrize("writer", BOX_WRITERS)
def test_every_box_and_split_is_kept(exported, writer):
    dataset, wanted = read(exported / "boxes" / writer), by_stem(read(exported / "source"))
    assert (by_stem(dataset), dataset.list_findings("error"), len(wanted)) == (wanted, [], 24)


@pytest.mark.parametrize("writer", SHAPE_WRITERS)
def test_rotated_boxes_polygons_and_masks_are_kept(exported, writer):
    dataset = read(exported / "shapes" / writer)
    assert [box[3:] for box in by_stem(dataset)] == [(40, 10, 50, 30), (50, 20, 90, 60), (45, 20, 55, 60)]
    assert not dataset.boxes["crowd"].any()


@pytest.mark.parametrize("writer", ["voc", "dota"])
def test_where_only_the_rotated_box_is_written_no_image_becomes_clean(exported, writer):
    dataset = read(exported / "shapes" / writer)
    assert ([box[3:] for box in by_stem(dataset)], summarise(dataset)["clean"]) == ([(45, 20, 55, 60)], 0)
