"""No image is clean while a file that might label it went unread, and no advice makes it so."""

import numpy as np
import pytest
from PIL import Image

from threatscope.config.datasets import Validate
from threatscope.core.errors import ThreatscopeError
from threatscope.datasets.summary import summarise
from threatscope.datasets.validation.checks import validate_quickly

from builders import boxes_of, column, encoded, read, rules, voc

BOX = (10, 20, 30, 60)
# A threat, and an image with no labels.
BASE = {"images/a.jpg": 1, "images/a.xml": voc(("axe", *BOX)), "images/b.jpg": 2}
CALLED_CLEAN = {"images/b.xml": voc()}


def mask(value=1, kind="PNG"):
    pixels = np.zeros((80, 100), np.uint8)
    pixels[16:64, 8:32] = value
    return encoded(Image.fromarray(pixels), kind)


LABELME = {"shapes": [{"label": "axe", "points": [[5, 5], [50, 60]], "shape_type": "rectangle"}]}
# These say that b.jpg shows something.
SURE = {
    "images/b.json": LABELME,
    "ann/b.jpg.json": {"objects": [{"classTitle": "axe", "points": {"exterior": [[5, 5], [50, 60]]}}]},
    "images/b.txt": "axe 10 20 30 60",
    "images/b.yaml": "things:\n- {x: 1, y: 2, w: 3, h: 4}",
    "images/b.mat": b"MATLAB\0\0\0",
    "gt/gt_b.txt": "10,20,30,60,axe",
    "via.json": {"b.jpg9": {"filename": "b.jpg", "regions": [{"shape_attributes": {"x": 1, "y": 2}}]}},
    "cvat.xml": '<annotations><image name="b.jpg"><points label="axe" points="1,1"/></image></annotations>',
    "output.manifest": '{"source-ref": "s3://scans/b.jpg", "job": {"annotations": [{"left": 1, "top": 2}]}}',
    "_annotations.txt": "images/b.jpg 10,20,30,60,0",
    "rows.dat": "b 10 20 30 60",
    "rows.csv": "b.jpg,10,20,30,60,axe",
    "verdicts.csv": "filename,finding,case\nb.jpg,axe,normal",
    "onehot.csv": "filename,axe\nb.jpg,1",
    "items.csv": "filename,item\nb.jpg,Handgun",
    "flags.csv": "filename,dangerous\nb.jpg,yes",
    "runs.csv": "filename,EncodedPixels\nb.jpg,100 5 200 5",
    "masks/b.png": mask(),
    "masks/b.jpg": mask(255, "JPEG"),
    "labels/b.png": mask(),
    "elsewhere/b.png": mask(),
    "SegmentationObject/b.png": 5,
    "gtFine/b_gtFine_labelIds.png": mask(),
    "images/b_mask.png": mask(),
}
# These may, for all that can be told.
POSSIBLE = {
    "gt/gt.txt": "2,1,10,20,20,40,1,1,1",
    "boxes.xlsx": b"PK\0\0\0",
    "train.tfrecord": b"\0\0\0",
    "cut-short.json": '{"records": [{"na',
    "images/b.json": "",
    "images/b.note": "cleaver",
    "axe.txt": "b.jpg",
    "positives.txt": "b.jpg",
    "remarks.csv": "filename,label,comment\nb.jpg,1,image is clear",
    "remarks.txt": "filename label\nb.jpg 1 image is clear",
    "kinds.csv": "filename,item,case\na.jpg,Rifle,hard\nb.jpg,Lighter,normal",
    "masks/0002.png": mask(),
}
HARMLESS = {
    "README.roboflow.txt": "Boxes of 1, 2, 3, 4 knives, as in b.jpg.",
    "people.csv": "filename,person,width,height,kv,ma\na.jpg,P1,100,80,140,2\nb.jpg,P2,100,80,140,2",
    "verdicts.csv": "filename,label\na.jpg,axe\nb.jpg,no threat",
    "images/b.json": {"scanner": "A", "taken": "2030-01-02T03:04:05", "kv": 140},
    "flags.csv": "filename,dangerous,axe\na.jpg,yes,1\nb.jpg,no,0",
    "no_gun.txt": "b.jpg",
    "labels.dat": "a.jpg axe\nb.jpg clean",
    "files.txt": "a.jpg\nb.jpg",
    "others.txt": "a.jpg 10,20,30,60,0",
    "ImageSets/Main/axe_train.txt": "a  1\nb -1",
    "runs/args.yaml": "box: 7.5\nclasses: null",
    "runs/results.csv": "epoch,train/box_loss,a,b,c\n1,2,3,4,5",
    "runs/best.pt": b"PK\0\0\0",
}


@pytest.mark.parametrize(("name", "content"), [*SURE.items(), *POSSIBLE.items()], ids=[*SURE, *POSSIBLE])
def test_an_image_is_not_assumed_clean_beside_a_file_that_may_label_it(tmp_path, name, content):
    dataset = read(tmp_path, BASE | {name: content}, unlabelled="clean")
    assert [(error.rule, error.file) for error in dataset.list_findings("error")] == [("unread-file", f"raw/{name}")]
    assert (len(dataset.images), len(dataset.boxes), summarise(dataset)["clean"]) == (2, 1, 0)


@pytest.mark.parametrize("name", SURE)
def test_an_image_that_one_file_calls_clean_and_an_unread_one_labels_is_set_aside(tmp_path, name):
    dataset = read(tmp_path, BASE | CALLED_CLEAN | {name: SURE[name]})
    assert column(dataset, "set_aside") == {"images/a.jpg": None, "images/b.jpg": "unread-file"}
    assert [(finding.severity, finding.file) for finding in dataset.list_findings()] == [("warning", f"raw/{name}")]


def test_other_files_leave_clean_images_clean(tmp_path):
    dataset = read(tmp_path, BASE | HARMLESS, unlabelled="clean")
    assert (summarise(dataset)["clean"], rules(dataset, "error")) == (1, [])
    dataset = read(tmp_path, POSSIBLE | CALLED_CLEAN | {"masks/b.png": mask(0)})
    assert summarise(dataset)["clean"] == 1


def test_going_on_past_an_unread_file_does_not_make_its_image_clean(tmp_path):
    dataset = read(tmp_path, BASE | {"images/b.json": LABELME}, unlabelled="clean")
    eased = validate_quickly(dataset, Validate.parse({"set_aside": {"rules": ["unread-file"]}}, "test"))
    assert (eased.list_findings("error"), eased.in_use().images["name"].to_list()) == ([], ["images/a.jpg"])


def test_a_context_box_does_not_explain_an_unread_label_and_a_chosen_format_hides_none(tmp_path):
    files = BASE | {"images/b.xml": voc(("person", *BOX)), "images/b.txt": "0 0.5 0.5 0.1 0.1"}
    with pytest.raises(ThreatscopeError, match=r"images/b\.txt, images/a\.xml"):
        read(tmp_path, files)
    assert column(read(tmp_path, format="voc", context=["person"]), "set_aside")["images/b.jpg"] == "unread-file"


def test_masks_beside_voc_boxes_are_not_images(tmp_path):
    files = {"ImageSets/Main/train.txt": "a\n", "ImageSets/Main/test.txt": "b\n"}
    for seed, name in enumerate("ab"):
        files[f"JPEGImages/{name}.jpg"] = seed
        files[f"Annotations/{name}.xml"] = voc(("axe", *BOX))
        files[f"SegmentationClass/{name}.png"] = mask()
    dataset = read(tmp_path, files)
    assert (dataset.in_use().images["supplied_split"].to_list(), len(dataset.boxes)) == (["train", "test"], 2)
    assert [(finding.rule, finding.severity) for finding in dataset.list_findings()] == [("unread-file", "warning")]


def test_a_mask_casts_no_doubt_on_a_namesake_in_another_split(tmp_path):
    files = {"train/1.jpg": 1, "train/1.xml": voc(), "train/masks/1.png": mask(), "val/1.jpg": 2, "val/1.xml": voc()}
    assert column(read(tmp_path, files), "set_aside") == {"train/1.jpg": "unread-file", "val/1.jpg": None}


@pytest.mark.parametrize("photo", ["mask/1.png", "masks/1.jpg", "labelled/1.png", "segmentation/images/1.png"])
def test_photos_in_a_folder_with_a_masks_name_are_images(tmp_path, photo):
    table = f"file,class,x1,y1,x2,y2\n{photo},mask,10,20,30,60\ngun/1.jpg,gun,10,20,30,60"
    dataset = read(tmp_path, {photo: 1, "gun/1.jpg": 2, "boxes.csv": table})
    assert ([box[0] for box in boxes_of(dataset)], rules(dataset)) == (["gun/1.jpg", photo], [])


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("via.json", "VGG Image Annotator"),
        ("ann/b.jpg.json", "Supervisely"),
        ("output.manifest", "SageMaker"),
        ("_annotations.txt", "YOLO Keras"),
        ("gt/gt.txt", "MOT"),
        ("train.tfrecord", "TFRecord"),
        ("masks/b.png", "a mask"),
    ],
)
def test_a_format_that_we_know_and_do_not_read_is_named(tmp_path, name, said):
    with pytest.raises(ThreatscopeError, match=f"raw/{name} looks like {said}"):
        read(tmp_path, {"images/b.jpg": 1, name: (SURE | POSSIBLE)[name]}, unlabelled="clean")


@pytest.mark.parametrize(
    "files",
    [
        {"images/b.xml": "<annotation><object>"},
        {"images/b.xml": voc(("axe", *BOX), size=(200, 160))},
        {"images/b.xml": voc(extra="<segmented>1</segmented>")},
        {"images/b.png": 3, "images/b.xml": voc(("axe", *BOX))},
        {"images/b (1).xml": voc(("axe", *BOX))},
    ],
    ids=["cut short", "another size", "a mask that is gone", "two images of one name", "misnamed"],
)
def test_an_image_whose_label_is_bad_is_not_clean(tmp_path, files):
    assert summarise(read(tmp_path, BASE | files, unlabelled="clean"))["clean"] == 0


@pytest.mark.parametrize(("image_ids", "reasons"), [([7], ["unlabelled"] * 2), (["a", 2], ["no-box", None])])
def test_coco_annotations_that_miss_their_images_do_not_leave_them_clean(tmp_path, image_ids, reasons):
    document = {
        "images": [{"id": 1, "file_name": "a.jpg"}, {"id": 2, "file_name": "b.jpg"}],
        "categories": [{"id": 1, "name": "axe"}],
        "annotations": [{"image_id": id_, "category_id": 1, "bbox": [10, 20, 20, 40]} for id_ in image_ids],
    }
    assert read(tmp_path, {"a.jpg": 1, "b.jpg": 2, "set.json": document}).images["set_aside"].to_list() == reasons


def test_images_in_a_folder_named_after_a_threat_are_not_assumed_clean(tmp_path):
    files = {"knife/Threat/a.jpg": 1, "knife/no_threat/b.jpg": 2}
    assert list(advice(read(tmp_path, files)).values()) == [False, False]
    assert read(tmp_path, unlabelled="clean").images["set_aside"].to_list() == ["no-box", None]


@pytest.mark.parametrize(
    ("folder", "reason"),
    [
        *((name, "no-box") for name in ["with_gun", "Gun images", "positives", "WithAxes2", "no_bag/gun"]),
        *((name, None) for name in ["no_gun", "without-threat", "NoGun", "gun-free", "false_positives", "Gunnar"]),
    ],
)
def test_a_folders_name_is_read_word_by_word(tmp_path, folder, reason):
    dataset = read(tmp_path, BASE | {f"{folder}/c.jpg": 3}, unlabelled="clean")
    assert column(dataset, "set_aside")[f"{folder}/c.jpg"] == reason


@pytest.mark.parametrize(
    ("heading", "text", "is_clean"),
    [
        ("label", "gun", False),
        ("threat", "yes", False),
        ("Threat type", "lighter", False),
        ("axes", "2", False),
        ("is_clean", "false", False),
        ("comment", "axe under laptop", False),
        ("label", "clean", True),
        ("label", "no_gun", True),
        ("threat", "0", True),
        ("no_threat", "yes", True),
        ("threat_score", "0.02", True),
        ("video", "gun_03", True),
        ("original", "guns/gun 3.png", True),
        ("category", "luggage", True),
        ("contents", "laptop", True),
    ],
)
def test_a_cell_that_speaks_of_a_threat_leaves_no_image_clean(tmp_path, heading, text, is_clean):
    side = {"meta.csv": f"filename,{heading}\nb.jpg,{text}", "images/a.xml": voc(("axe", *BOX), ("laptop", 1, 1, 9, 9))}
    settings = {"table": "meta.csv", "context": ["laptop"]}
    assert advice(read(tmp_path / "side", BASE | side, **settings)) == {"images/b.jpg": is_clean}
    assumed = read(tmp_path / "side", unlabelled="clean", **settings)
    table = f"file,class,x1,y1,x2,y2,{heading}\na.jpg,axe,10,20,30,60\nb.jpg,,,,,,{text}"
    boxed = read(tmp_path / "boxes", {"a.jpg": 1, "b.jpg": 2, "boxes.csv": table})
    assert [dataset.images["set_aside"].to_list() for dataset in (assumed, boxed)] == 2 * [
        [None, None if is_clean else "no-box"]
    ]


def test_an_unknown_label_in_a_side_table_counts_only_for_an_image_without_labels(tmp_path):
    files = BASE | {"meta.csv": "filename,label\nb.jpg,1"}
    assert summarise(read(tmp_path, files, table="meta.csv", unlabelled="clean"))["clean"] == 0
    assert summarise(read(tmp_path, CALLED_CLEAN, table="meta.csv"))["clean"] == 1


def advice(dataset):
    return {
        finding.image: "unlabelled: clean" in finding.message
        for finding in dataset.list_findings()
        if finding.rule == "unlabelled"
    }


def test_a_split_without_labels_is_neither_advised_to_be_clean_nor_taken_so(tmp_path):
    files = {"train/a.jpg": 1, "train/a.xml": voc(("axe", *BOX)), "train/b.jpg": 2}
    assert advice(read(tmp_path, files)) == {"train/b.jpg": True}
    assert advice(read(tmp_path, {"test/c.jpg": 3})) == {"train/b.jpg": False, "test/c.jpg": False}
    dataset = read(tmp_path, unlabelled="clean")
    assert rules(dataset, "error") == ["unlabelled-split"]
    assert column(dataset, "set_aside") == {"test/c.jpg": "unlabelled", "train/a.jpg": None, "train/b.jpg": None}


@pytest.mark.parametrize(
    "files",
    [
        BASE | {"images/b.json": LABELME},
        BASE | {"images/b (1).xml": voc(("axe", *BOX))},
        {"images/b.jpg": 2, "data.yaml": "names: [axe]"},
        {"train/b.jpg": 2},
        {"JPEGImage/P00001.jpg": 1, "JPEGImage/N0000001.jpg": 2},
    ],
    ids=["unread", "misnamed", "no label files", "only splits", "sixray"],
)
def test_clean_is_not_advised_where_labels_seem_lost(tmp_path, files):
    assert list(advice(read(tmp_path, files)).values()) == [False]


def test_the_advice_for_a_later_delivery_names_its_own_setting(tmp_path):
    (finding,) = read(tmp_path, BASE | CALLED_CLEAN | {"added-002/c.jpg": 3}).list_findings()
    assert "ingest.batches.added-002.unlabelled: clean" in finding.message
