"""Getting data in and out: zips, S3, `convert` and `diff`."""

import json
import zipfile

import boto3
import pytest
from pycocotools.coco import COCO

from threatscope.core.errors import ThreatscopeError
from threatscope.datasets.ingestion.sources import open_source

from builders import boxes_of, read, voc, write

FILES = {
    "train/a.jpg": 1,
    "train/a.xml": voc(("gun", 10.25, 20, 30, 60), ("no", 0, 0, 100, 7)),
    "train/clean.png": 2,
    "train/clean.xml": voc(),
    "test/a.jpg": 3,
    "test/a.xml": voc(("épée: 1", 1, 2, 3, 4)),
    "loose/b.jpg": 4,
    "loose/b.xml": voc(("gun", 5, 5, 50, 50)),
    "test/unseen.jpg": 5,
}


def by_pixels(dataset):
    images = {
        image["name"]: (image["sha256"], image["supplied_split"] or "")
        for image in dataset.in_use().images.rows(named=True)
    }
    return (
        sorted(images.values()),
        sorted((images[image], *rest) for image, *rest in boxes_of(dataset)),
        dataset.info.classes,
    )


def test_round_trips_keep_every_box_split_and_clean_image(tmp_path, cli):
    source = write(tmp_path / "voc", FILES)
    wanted = by_pixels(read(source))
    for step, kind in enumerate(("coco", "yolo", "coco")):
        assert cli("convert", source, tmp_path / str(step), "--to", kind).status == 0
        dataset = read(source := tmp_path / str(step))
        assert by_pixels(dataset) == wanted
        assert dataset.images["set_aside"].drop_nulls().to_list() == ["unlabelled"]
    assert len(COCO(source / "annotations.json").anns) == 4


def test_masks_survive_a_round_trip(tmp_path, cli):
    source = write(tmp_path / "yolo", {"classes.txt": "gun", "a.jpg": 1, "a.txt": "0 0.5 0.25 0.9 0.25 0.7 0.75"})
    cli("convert", source, tmp_path / "coco", "--to", "coco")
    cli("convert", tmp_path / "coco", tmp_path / "back", "--to", "yolo")
    assert read(tmp_path / "back").boxes["mask"].to_list() == ["[[50.0,20.0,90.0,20.0,70.0,60.0]]"]
    assert COCO(tmp_path / "coco" / "annotations.json").anns[1]["area"] == pytest.approx(800, rel=0.03)


def test_convert_refuses_errors_and_never_overwrites(tmp_path, cli):
    source = write(tmp_path / "voc", FILES | {"loose/b.jpg": b"x"})
    assert "--set-aside corrupt-image" in cli("convert", source, tmp_path / "out", "--to", "coco").err
    assert cli("convert", source, tmp_path / "out", "--to", "coco", "--set-aside", "corrupt-image").status == 0
    assert cli("convert", source, tmp_path / "out", "--to", "yolo").status == 2
    assert cli("convert", source, source / "inside", "--to", "yolo").status == 2


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return str(path)


def test_a_zip_and_an_s3_prefix_read_as_the_folder_does(tmp_path, s3_server):
    folder = write(tmp_path / "voc", FILES)
    contents = {name: (folder / name).read_bytes() for name in FILES}
    with open_source(
        zipped(tmp_path / "set.zip", {"my set\\" + name.replace("/", "\\"): data for name, data in contents.items()})
    ) as unpacked:
        assert by_pixels(read(unpacked)) == by_pixels(read(folder))

    client = boto3.client("s3")
    client.create_bucket(Bucket="scans")
    for key, data in ({f"set/{name}": data for name, data in contents.items()} | {"set-old/x.jpg": b"x"}).items():
        client.put_object(Bucket="scans", Key=key, Body=data)
    with open_source("s3://scans/set") as fetched:
        assert read(fetched).images.equals(read(folder).images)
    for address, said in (("s3://scans/none", "holds nothing"), ("s3://other/set", "cannot be read")):
        with pytest.raises(ThreatscopeError, match=said), open_source(address):
            pass


@pytest.mark.parametrize(
    "name", ["../escaped.txt", "a/../../escaped.txt", "..\\escaped.txt", "/escaped.txt", "C:\\escaped.txt"]
)
def test_a_path_that_leaves_the_archive_is_refused(tmp_path, name):
    (tmp_path / "scratch").mkdir()
    with (
        pytest.raises(ThreatscopeError, match="leaves its folder"),
        open_source(zipped(tmp_path / "a.zip", {"ok.txt": "", name: ""}), tmp_path / "scratch"),
    ):
        pass
    assert list((tmp_path / "scratch").iterdir()) == []


def test_an_archive_that_swells_is_refused_before_it_is_unpacked(tmp_path):
    with (
        pytest.raises(ThreatscopeError, match="over the limit"),
        open_source(zipped(tmp_path / "a.zip", {"a.jpg": bytes(260 << 20)})),
    ):
        pass


def test_diff(tmp_path, cli):
    changed = {name: content for name, content in FILES.items() if not name.startswith(("loose", "test/unseen"))}
    changed |= {
        "val/c.jpg": 4,
        "val/c.xml": FILES["loose/b.xml"],
        "train/new.jpg": 6,
        "train/clean.png": 7,
        "test/a.xml": voc(("gun", 1, 2, 3, 4)),
    }
    assert json.loads(cli("diff", write(tmp_path / "old", FILES), write(tmp_path / "new", changed), "--json").out) == {
        "added": ["train/new.jpg"],
        "removed": ["test/unseen.jpg"],
        "renamed": [{"image": "val/c.jpg", "was": "loose/b.jpg", "now": "val/c.jpg"}],
        "pixels_changed": ["train/clean.png"],
        "relabelled": ["test/a.jpg"],
        "moved": [{"image": "val/c.jpg", "was": None, "now": "val"}],
        "classes": {"gun": {"was": 2, "now": 3}, "épée: 1": {"was": 1, "now": 0}},
    }
    assert cli("diff", tmp_path / "old", tmp_path / "old").out == "No differences.\n"
