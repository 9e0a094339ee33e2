"""Each layout, on a small tree shaped as its authors ship it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from threatscope.core.errors import ThreatscopeError

from builders import boxes_of, column, encoded, picture, read, rules, voc

ROW = "0 0.2 0.5 0.2 0.5\n"  # (10, 20, 30, 60) on a 100x80 image
BOX = (10, 20, 30, 60)
NAMES = {"data.yaml": "names: [gun, knife]"}


def test_roboflow_yolo_with_polygons_clean_and_unlabelled_images(tmp_path):
    dataset = read(
        tmp_path,
        {
            "data.yaml": (
                "path: /content/elsewhere\ntrain: ../train/images\nval: ../valid/images\nnames: {0: gun, 1: no}"
            ),
            "train/images/a.JPG": 1,
            "train/labels/a.txt": "\ufeff0 0.2 0.5 0.2 0.5\r\n\r\n1 0.5 0.25 0.9 0.25 0.7 0.75",
            "train/images/clean.jpg": 2,
            "train/labels/clean.txt": "",
            "valid/images/a.jpg": 3,
            "valid/labels/a.txt": ROW,
            "valid/images/bare.jpg": 4,
            "valid/labels/orphan.txt": ROW,
            "train/images/.ipynb_checkpoints/a.jpg": 5,
            "__MACOSX/train/._a.jpg": b"x",
            "train/images/Thumbs.db": b"x",
        },
    )
    assert boxes_of(dataset) == [
        ("train/images/a.JPG", "gun", *BOX),
        ("train/images/a.JPG", "no", 50, 20, 90, 60),
        ("valid/images/a.jpg", "gun", *BOX),
    ]
    assert dataset.boxes["mask"].to_list() == [None, "[[50.0,20.0,90.0,20.0,70.0,60.0]]", None]
    assert dataset.images["supplied_split"].to_list() == ["train", "train", "val", "val"]
    assert dataset.images["set_aside"].to_list() == [None, None, None, "unlabelled"]
    assert rules(dataset) == ["missing-image", "unlabelled"]
    assert read(tmp_path, unlabelled="clean").images["set_aside"].null_count() == 4


def test_yolo_splits_follow_the_yaml_file_then_lists(tmp_path):
    files = {"images/first/a.jpg": 1, "labels/first/a.txt": ROW, "images/second/b.jpg": 2, "labels/second/b.txt": ROW}
    by_yaml = read(
        tmp_path / "1",
        files | {"set.yml": "train: D:\\work\\images\\first\nval: images/first\ntest: [images/second]\nnames: [gun]"},
    )
    by_list = read(
        tmp_path / "2", files | {"obj.names": "gun\n", "train.txt": "data/images/first/a.jpg\n", "test.txt": "b\n"}
    )
    for dataset in (by_yaml, by_list):
        assert dataset.images["supplied_split"].to_list() == ["train", "test"]
        assert dataset.info.classes == ["gun"]


def test_a_label_whose_image_is_gone_does_not_land_in_another_split(tmp_path):
    dataset = read(tmp_path, NAMES | {"train/images/1.jpg": 1, "val/labels/1.txt": ROW})
    assert (boxes_of(dataset), rules(dataset)) == ([], ["missing-image", "unlabelled"])


def test_yolo_without_names_goes_by_numbers_that_can_be_renamed(tmp_path):
    dataset = read(tmp_path, {"a.png": 1, "a.txt": "10 0.2 0.5 0.2 0.5\n7 0.6 0.5 0.2 0.5"}, rename={"7": "gun"})
    assert (dataset.info.classes, rules(dataset)) == (["gun", "10"], ["unnamed-classes"])


@pytest.mark.parametrize(
    "row", ["0,0.2,0.5,0.2,0.5", "0\t0,2\t0,5\t0,2\t0,5", "0.0, 2e-1, .5, 0.2, 0.5  # gun", "0;0,2;0,5;0,2;0,5"]
)
def test_yolo_rows_as_people_write_them(tmp_path, row):
    assert boxes_of(read(tmp_path, NAMES | {"a.jpg": 1, "a.txt": row.encode("utf-16")})) == [("a.jpg", "gun", *BOX)]


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ("7 0.2 0.5 0.2 0.5", "class 7, but data.yaml names only 2 classes (0-1)"),
        ("0 0.2 0.5 0.2", "3 numbers follow the class"),
        ("0 0.2 0.5 0.2 0.5 0.9", "5 numbers follow the class"),
        ("0 20 40 20 40", "looks like pixels"),
        ("0 nan 0.5 0.2 0.5", "'nan' is not a number"),
        ("-1 0.2 0.5 0.2 0.5", "whole number from 0"),
    ],
)
def test_a_bad_yolo_row_names_its_file_and_line(tmp_path, row, said):
    (error,) = read(tmp_path, NAMES | {"a.jpg": 1, "a.txt": ROW + row}).list_findings("error")
    assert str(error).startswith("raw/a.txt, line 2: ")
    assert said in error.message


@given(st.lists(st.text("0123456789.,-e ;\tx", max_size=24), max_size=5))
def test_no_yolo_row_vanishes(tmp_path_factory, lines):
    dataset = read(tmp_path_factory.mktemp("yolo"), NAMES | {"a.jpg": 1, "a.txt": "\n".join(lines)}, format="yolo")
    explained = set(dataset.boxes["line"]) | set(dataset.findings["line"])
    assert {number for number, line in enumerate(lines, 1) if any(map(str.isalnum, line))} <= explained


def coco(names, annotations):
    return {
        "images": [
            {"id": 10 * number, "file_name": name, "width": 100, "height": 80} for number, name in enumerate(names, 1)
        ],
        "categories": [{"id": 9, "name": "knife"}, {"id": 3, "name": "gun"}],
        "annotations": [
            {"id": number, "image_id": 10, "category_id": 3, "bbox": [10, 20, 20, 40]} | more
            for number, more in enumerate(annotations, 1)
        ],
    }


def test_clcxray_coco_with_id_gaps_crowds_masks_and_a_withheld_split(tmp_path):
    crowd = {"category_id": "9", "iscrowd": 1, "segmentation": {"size": [80, 100], "counts": [100, 20, 7880]}}
    only_mask = {"bbox": [], "segmentation": [[50, 20, 90, 20, 70, 60]]}
    dataset = read(
        tmp_path,
        {
            "annotations/instances_train2017.json": coco(["1.jpg", "2.jpg"], [{}, crowd, only_mask]),
            "annotations/instances_test2017.json": coco(["1.jpg"], []),
            "train2017/1.jpg": 1,
            "train2017/2.jpg": 2,
            "test2017/1.jpg": 3,
        },
    )
    assert dataset.info.classes == ["gun", "knife"]
    assert boxes_of(dataset) == [
        ("train2017/1.jpg", "gun", *BOX),
        ("train2017/1.jpg", "gun", 50, 20, 90, 60),
        ("train2017/1.jpg", "knife", *BOX),
    ]
    assert dataset.boxes["crowd"].to_list() == [False, True, False]
    assert column(dataset, "set_aside") == {
        "test2017/1.jpg": "unlabelled",
        "train2017/1.jpg": None,
        "train2017/2.jpg": None,
    }


def test_pidray_test_sets_become_slices(tmp_path):
    files = {"annotations/xray_train.json": coco(["x.png"], [{}]), "train/x.png": 0}
    for seed, level in enumerate(("easy", "hard", "hidden"), 1):
        files |= {f"annotations/xray_test_{level}.json": coco(["x.png"], [{}]), f"{level}/x.png": seed}
    dataset = read(tmp_path, files)
    assert dataset.images.select("supplied_split", "slice:difficulty").rows() == [
        ("test", "easy"),
        ("test", "hard"),
        ("test", "hidden"),
        ("train", None),
    ]
    assert (len(dataset.boxes), dataset.info.difficulty_is_derived, rules(dataset)) == (4, False, [])


def test_coco_errors_name_the_annotation(tmp_path):
    dataset = read(
        tmp_path,
        {"a.jpg": 1, "a_set.json": coco(["a.jpg"], [{"category_id": 4}, {"bbox": [1, 2, 3]}, {"image_id": 77}])},
    )
    assert [(finding.rule, finding.message[:12]) for finding in dataset.list_findings()] == [
        ("unknown-class", "annotation 1"),
        ("bad-label", "annotation 2"),
        ("missing-image", "annotation 3"),
    ]
    with pytest.raises(ThreatscopeError, match=r"a_set\.json is not valid JSON"):
        read(tmp_path, {"a_set.json": '{"images": [{"id": 1'})


def test_terahertz_voc_with_png_data_sizes_of_zero_and_the_person_in_the_name(tmp_path):
    dataset = read(
        tmp_path,
        {
            "JPEGImages/S_N_F1_a.jpg": encoded(picture(1)),
            "Annotations/S_N_F1_a.xml": voc(("HUMAN", 0, 0, 90, 81), ("GA", *BOX), size=(0, 0)),
            "JPEGImages/S_N_M2_b.jpg": 2,
            "Annotations/S_N_M2_b.xml": voc(size=(80, 100)),
            "ImageSets/Main/test.txt": "S_N_M2_b\n",
        },
        pattern="^._._(?P<person>[^_]+)",
        group="person",
    )
    assert boxes_of(dataset) == [
        ("JPEGImages/S_N_F1_a.jpg", "GA", *BOX),
        ("JPEGImages/S_N_F1_a.jpg", "HUMAN", 0, 0, 90, 80),
    ]
    assert dataset.images.select("group", "supplied_split", "set_aside").rows() == [
        ("f1", None, None),
        ("m2", "test", None),
    ]
    assert (rules(dataset), rules(dataset, "info")) == (["clipped-box"], ["clipped-box"])


def test_an_xml_entity_expansion_is_refused(tmp_path):
    entities = "".join(f'<!ENTITY e{level} "{f"&e{level - 1};" * 10}">' for level in range(1, 12))
    bomb = f'<!DOCTYPE annotation [<!ENTITY e0 "gun">{entities}]>' + voc(("&e11;", *BOX))
    (error,) = read(tmp_path, {"a.jpg": 1, "a.xml": bomb}).list_findings("error")
    assert "entities" in error.message


@pytest.mark.parametrize(("lists", "name"), [("knife", "Straight_Knife"), ("name", "Portable_Charger_1")])
def test_opixray_and_hixray(tmp_path, lists, name):
    files = {f"train/train_{lists}.txt": "1\n", f"test/test_{lists}.txt": "2\n3\n"}
    for number, split in ((1, "train"), (2, "test"), (3, "test")):
        files[f"{split}/{split}_image/{number}.{'TIFF' if number == 3 else 'jpg'}"] = number
        files[f"{split}/{split}_annotation/{number}.txt"] = f"wrong.jpg {name} 10 20 30 60\n"
    levels = {"test/test_knife-1.txt": "2\n", "test/test_knife-3.txt": "3\n"} if lists == "knife" else {}
    dataset = read(tmp_path, files | levels)
    assert [box[1:] for box in boxes_of(dataset)] == [(name, *BOX)] * 3
    assert (dataset.info.read_as, rules(dataset)) == (["opixray"], [])
    assert dataset.images["supplied_split"].to_list() == ["test", "test", "train"]
    assert not levels or dataset.images["slice:occlusion"].to_list() == ["1", "3", None]


def test_sixray_with_its_reported_faults(tmp_path):
    dataset = read(
        tmp_path,
        {
            **{
                f"JPEGImage/{name}.jpg": seed
                for seed, name in enumerate(["N0000001", "P00001", "P00002", "P00003", "P00004"])
            },
            "Annotation/P00001.xml": voc(
                ("Gun", 10.5, 20, 30, 60),
                ("Gun", 40, 20, 60, 60),
                extra="<object></object><owner><name>me</name></owner>",
            ),
            "Annotation/P00002.xml": voc(("gun", *BOX)),
            "Annotation/P00004.xml": voc(("", *BOX)),
            "ImageSet/10/train.csv": "name,Gun,Knife\nP00001,1,-1\nN0000001,-1,-1\nN0000002,-1,-1\n",
            "ImageSet/10/test.csv": "name,Gun,Knife\nP00002,1,-1\n",
        },
    )
    assert (dataset.info.read_as, dataset.info.classes, len(dataset.boxes)) == (["sixray"], ["Gun"], 3)
    assert dataset.images["set_aside"].to_list() == [None, None, None, "unlabelled", "nameless-object"]
    assert dataset.images["supplied_split"].to_list() == ["train", "train", "test", None, None]


@pytest.mark.parametrize(
    "labels",
    [{"xml": voc(("gun", *BOX)), "txt": "4" + ROW[1:]}, {"txt": "4" + ROW[1:]}, {"txt": "3" + ROW[1:]}],
    ids=["both", "authors' ids", "sorted ids"],
)
def test_hod(tmp_path, labels):
    table = "Category,Case Type,Image Name,Annotation Name (YOLOv5),Annotation Name (Faster R-CNN),Reference\n"
    files = {}
    for number, case in ((1, "Normal"), (2, "Hard")):
        stem = f"img_hod_00000{number}"
        table += f"gun,{case},{stem}.jpg,{stem}.txt,{stem}.xml,web\n"
        for kind, content in ({"jpg": number} | labels).items():
            files[f"dataset/all/{kind}/{stem}.{kind}"] = files[
                f"dataset/class/gun/{case.lower()}_cases/{kind}/{stem}.{kind}"
            ] = content
    dataset = read(tmp_path, files | {"dataset/metadata.csv": table})
    assert [box[1:] for box in boxes_of(dataset)] == [("gun", *BOX)] * 2
    assert dataset.in_use().images["slice:difficulty"].to_list() == ["normal", "hard"]
    assert (dataset.images["set_aside"].to_list(), rules(dataset)) == (
        [None, None, "shipped-twice", "shipped-twice"],
        [],
    )


@pytest.mark.parametrize(
    "table",
    [
        "filename,class,xmin,ymin,xmax,ymax,person\na.jpg,épée,10.5,20,30,60,P1\nb.jpg,,,,,,P2",
        (
            "Boxes of March\r\n\r\nFile Name;Label;X Min;Y Min;X Max;Y Max;Person;\r\n"
            "A.JPG;épée;10,5;20;30;60;p1 ;\r\n;;;;;;;\r\nb.jpg;;;;;;P2;\r\n"
        ).encode("cp1252"),
        (
            "sep=\t\nperson\timage\tclass\tleft (px)\ttop (px)\twidth\theight\n"
            "P1\tC:\\scans\\a.jpg\tépée\t10.5\t20\t19.5\t40\nP2\tb\n"
        ).encode("utf-16"),
        '\ufeff"image_path", "label", "x_center", "y_center", "w", "h", "person"\n'
        '"a.jpg", "épée", 0.2025, 0.5, 0.195, 0.5, P1\nb.jpg,none,NA,NA,NA,NA,P2',
    ],
    ids=["plain", "excel", "utf-16", "centres"],
)
def test_tables_as_people_save_them(tmp_path, table):
    dataset = read(
        tmp_path, {"images/a.jpg": 1, "images/b.jpg": 2, "images/c.jpg": 3, "boxes.csv": table}, group="Person"
    )
    assert boxes_of(dataset) == [("images/a.jpg", "épée", 10.5, 20, 30, 60)]
    assert dataset.images.select("group", "set_aside").rows() == [("p1", None), ("p2", None), (None, "unlabelled")]


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ("file,class,x,y,w,h\na.jpg,gun,1,2,3,4", "corner or its centre"),
        ('file,class,x1,y1,x2,y2\na.jpg,gun,"1,100",2,"1,300",4', "thousands separator"),
        ("file,class,x1,y1,x2,y2\na.jpg,gun,1,5,2,3,4", "line 2: 7 cells under 6 headings"),
        ("file,x1,y1,x2,y2\na.jpg,1,2,3,4", "no column of classes"),
        ("a.jpg,1,2,3,4,gun", "in no format that can be read"),
    ],
)
def test_an_ambiguous_table_names_the_cause(tmp_path, table, said):
    with pytest.raises(ThreatscopeError, match=said):
        read(tmp_path, {"a.jpg": 1, "boxes.csv": table})


def test_two_formats_need_a_choice(tmp_path):
    with pytest.raises(ThreatscopeError, match="several formats: yolo, voc"):
        read(tmp_path, NAMES | {"a.jpg": 1, "a.txt": ROW, "a.xml": voc(("knife", *BOX))})
    assert boxes_of(read(tmp_path, format="voc")) == [("a.jpg", "knife", *BOX)]


def test_a_name_that_fits_two_images_is_an_error(tmp_path):
    dataset = read(
        tmp_path,
        {
            "one/a.jpg": 1,
            "two/a.jpg": 2,
            "boxes.csv": "file,class,x1,y1,x2,y2\na.jpg,gun,1,2,3,4\ntwo/a.jpg,gun,10,20,30,60",
        },
    )
    assert (rules(dataset, "error"), boxes_of(dataset)) == (["ambiguous-image"], [("two/a.jpg", "gun", *BOX)])


@pytest.mark.parametrize(
    "labels",
    [
        {"boxes.csv": "file,class,x1,y1,x2,y2\ncam1/1.jpg,gun,10,20,30,60"},
        {"labels/cam1/1.txt": "", "labels/cam1/2.txt": ""},
        {"annotations/val.json": coco(["1.jpg"], [{}]), "val/3.jpg": 3, "train/1.jpg": 4},
    ],
    ids=["table", "yolo", "coco"],
)
def test_a_label_whose_image_is_gone_does_not_land_on_a_namesake(tmp_path, labels):
    images = {} if "train/1.jpg" in labels else {"images/cam1/2.jpg": 1, "images/cam2/1.jpg": 2}
    dataset = read(tmp_path, images | labels)
    assert "missing-image" in rules(dataset)
    assert not [name for name in dataset.in_use().images["name"] if name.endswith("1.jpg")]


def test_paths_from_another_machine_find_their_images_among_namesakes(tmp_path):
    rows = "".join(f"D:\\scans\\bag{bag}\\top.jpg,c{bag},10,20,30,60\n" for bag in range(3))
    dataset = read(
        tmp_path, {f"bag{bag}/top.jpg": bag for bag in range(3)} | {"b.csv": "file,class,x1,y1,x2,y2\n" + rows}
    )
    assert [box[:2] for box in boxes_of(dataset)] == [(f"bag{bag}/top.jpg", f"c{bag}") for bag in range(3)]


def test_labels_that_went_unread_stop_images_from_being_taken_as_clean(tmp_path):
    files = {
        "a.jpg": 1,
        "b.jpg": 2,
        "one.csv": "file,class,x1,y1,x2,y2\na.jpg,gun,10,20,30,60",
        "two.csv": "b.jpg,gun,1,2,30,40",
    }
    assert rules(read(tmp_path, files), "error") == []
    assert rules(read(tmp_path, unlabelled="clean"), "error") == ["unread-file"]
    assert boxes_of(read(tmp_path / "yolo", NAMES | {"a.jpg": 1, "a.jpg.txt": ROW})) == [("a.jpg", "gun", *BOX)]


def test_nested_overlapping_and_trainval_splits(tmp_path):
    files = {
        f"images/{name}.{kind}": content
        for n, name in enumerate(["a", "b", "val/c"])
        for kind, content in (("jpg", n), ("txt", ROW))
    }
    nested = read(tmp_path / "1", files | {"data.yaml": "train: images\nval: images/val\nnames: [gun]"})
    listed = read(
        tmp_path / "2",
        files
        | {"data.yaml": "train: train.txt\ntest: test.txt\nnames: [gun]", "train.txt": "a\nb", "test.txt": "b\nc"},
    )
    both = read(tmp_path / "3", files | NAMES | {"trainval.txt": "a\nb", "test.txt": "c"})
    assert nested.images["supplied_split"].to_list() == ["train", "train", "val"]
    assert (listed.images["supplied_split"].to_list(), rules(listed)) == (["train", "test", "test"], ["leak"])
    assert both.images["supplied_split"].to_list() == ["train", "train", "test"]


@pytest.mark.parametrize("corners", ['"1,010.5",20,"1,300",60', '"1.010,5",20,"1.300",60', "1 010.5,20,1 300,60"])
def test_thousands_separators_that_the_table_itself_explains(tmp_path, corners):
    files = {
        "a.jpg": encoded(picture(1, (1400, 80)), "JPEG"),
        "b.csv": f"file,class,x1,y1,x2,y2\n,,px,px,px,px\na.jpg,gun,{corners}",
    }
    assert boxes_of(read(tmp_path, files)) == [("a.jpg", "gun", 1010.5, 20, 1300, 60)]


def test_shares_are_not_read_as_pixels_nor_the_images_size_as_the_boxs(tmp_path):
    assert rules(
        read(tmp_path / "1", {"a.jpg": 1, "set.json": coco(["a.jpg"], [{"bbox": [0.1, 0.1, 0.4, 0.4]}])}), "error"
    ) == ["bad-label"]
    table = "filename,width,height,class,left,top,w,h\na.jpg,100,80,gun,10,20,20,40"
    assert boxes_of(read(tmp_path / "2", {"a.jpg": 1, "b.csv": table})) == [("a.jpg", "gun", *BOX)]
