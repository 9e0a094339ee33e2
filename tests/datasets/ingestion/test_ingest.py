import numpy as np
import pytest
from PIL import Image

from threatscope.config.datasets import Ingest
from threatscope.core.errors import ThreatscopeError
from threatscope.core.files import sha256_of
from threatscope.datasets import storage as shards
from threatscope.datasets.ingestion.ingest import ingest

from builders import boxes_of, column, encoded, picture, read, rules, voc, write

HEADER = "filename,class,xmin,ymin,xmax,ymax\n"


def test_blemishes_are_mended_and_counted(tmp_path):
    table = (
        "a.jpg,gun,10,20,101,60\na.jpg,gun,10,20,101,60\na.jpg,Gun ,5,5,5,9\nb.jpg,gun,5,5,9,5\nc.jpg,gun,-8,0,30,60"
    )
    dataset = read(tmp_path, {"a.jpg": 1, "b.jpg": 2, "c.jpg": 3, "boxes.csv": HEADER + table})
    assert boxes_of(dataset) == [("a.jpg", "gun", 10, 20, 100, 60), ("c.jpg", "gun", 0, 0, 30, 60)]
    assert rules(dataset, "info") == ["class-spelling", "clipped-box", "repeated-box"]
    assert rules(dataset, "warning") == ["clipped-box", "empty-box"]
    assert column(dataset, "set_aside")["b.jpg"] == "empty-box", "an image that lost its only box is not clean"


def test_labels_made_for_another_size_are_an_error(tmp_path):
    assert rules(read(tmp_path, {"a.jpg": 1, "a.xml": voc(("gun", 1, 2, 30, 40), size=(200, 160))}), "error") == [
        "wrong-size"
    ]


@pytest.mark.parametrize(
    ("declared", "box"), [((100, 80), (20, 10, 60, 30)), ((80, 100), (10, 20, 30, 60))], ids=["as stored", "upright"]
)
def test_labels_follow_the_exif_rotation(tmp_path, declared, box):
    exif = Image.Exif()
    exif[274] = 6
    dataset = read(
        tmp_path,
        {"a.jpg": encoded(picture(1), "JPEG", exif=exif), "a.xml": voc(("gun", 10, 20, 30, 60), size=declared)},
    )
    assert dataset.images.select("width", "height").row(0) == (80, 100)
    assert boxes_of(dataset) == [("a.jpg", "gun", *box)]


def test_classes_are_merged_and_keep_their_ids(tmp_path):
    files = {
        "a.jpg": 1,
        "boxes.csv": HEADER + "a.jpg,KK,1,1,9,9\na.jpg,CK,11,1,19,9\na.jpg,HUMAN,0,0,90,70\na.jpg,axe,21,1,29,9",
    }
    merged = read(tmp_path, files, rename={"kk": "knife", "CK": "knife"}, classes=["knife", "HUMAN", "axe"])
    assert merged.boxes["class_id"].to_list() == [0, 0, 1, 2]
    everything = read(tmp_path, rename={"*": "object"}, context=["human"])
    assert (everything.info.classes, everything.info.threats) == (["object", "HUMAN"], ["object"])
    with pytest.raises(ThreatscopeError, match="rename names KJ"):
        read(tmp_path, rename={"KJ": "knife"})


def test_a_side_table_gives_groups_units_slices_and_splits(tmp_path):
    side = "Scans\n\nImage;Person;Bag;Lane;Split\na;Ann;1;north;Training\nb;;1;south;valid\n"
    dataset = read(
        tmp_path,
        {"a.jpg": 1, "a.xml": voc(), "b.jpg": 2, "b.xml": voc(), "side.csv": side},
        table="side.csv",
        group="person",
        unit="bag",
        slices=["lane"],
    )
    assert dataset.images.select("group", "unit", "slice:lane", "supplied_split").rows() == [
        ("ann", "1", "north", "train"),
        (None, "1", "south", "val"),
    ]
    assert [str(error) for error in dataset.list_findings("error")] == ["raw/b.jpg: it has no person. Give it one."]
    with pytest.raises(ThreatscopeError, match=r"no column 'subject'.*lane, person"):
        read(tmp_path, table="side.csv", group="subject")


def test_difficulty_is_derived_from_small_or_overlapped_threats(tmp_path):
    table = (
        "plain.jpg,gun,10,10,40,40\nplain.jpg,person,0,0,90,70\nsmall.jpg,gun,1,1,6,6\nunder.jpg,gun,10,10,40,40\n"
        "under.jpg,gun,25,10,70,40"
    )
    dataset = read(
        tmp_path, {"plain.jpg": 1, "small.jpg": 2, "under.jpg": 3, "boxes.csv": HEADER + table}, context=["person"]
    )
    assert dataset.images["slice:difficulty"].to_list() == ["normal", "hard", "hard"]
    assert dataset.info.difficulty_is_derived


def test_a_later_delivery_may_have_another_format_and_corrects_labels(tmp_path):
    files = {
        "a.jpg": 1,
        "boxes.csv": HEADER + "a.jpg,gun,1,1,9,9",
        "added-002/x.jpg": 1,
        "added-002/x.xml": voc(("axe", 1, 1, 9, 9)),
        "added-003/y.jpg": 2,
    }
    dataset = read(tmp_path, files, batches={"added-003": {"unlabelled": "clean"}})
    assert column(dataset, "set_aside") == {"a.jpg": "superseded", "added-002/x.jpg": None, "added-003/y.jpg": None}
    assert boxes_of(dataset.in_use()) == [("added-002/x.jpg", "axe", 1, 1, 9, 9)]


def test_the_window_is_fixed_for_the_dataset(tmp_path):
    files = {f"{top}.png": encoded(Image.fromarray(np.full((8, 8), top, np.uint16))) for top in (1000, 4000)}
    dataset = ingest(write(tmp_path / "raw", files), Ingest(unlabelled="clean"), "raw", tmp_path / "pixels")
    stored = shards.Shards(tmp_path / "pixels")
    assert stored.window == [0, 4095]
    assert [stored.pixels(sha256)[0, 0] for sha256 in dataset.images["sha256"]] == [62, 249]


def test_labels_never_change_a_shard_and_a_new_image_changes_few(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "MEAN_SHARD_BYTES", 10_000)
    raw = write(
        tmp_path / "raw", {f"{n}.{kind}": content for n in range(60) for kind, content in (("jpg", n), ("xml", voc()))}
    )

    def stored(name):
        dataset = ingest(raw, Ingest(), "raw", tmp_path / name)
        opened = shards.Shards(tmp_path / name)
        assert all(
            opened.read_bytes(sha256) == (raw / image).read_bytes()
            for image, sha256 in column(dataset, "sha256").items()
        )
        return {path.name: sha256_of(path) for path in (tmp_path / name).iterdir()}

    first = stored("first")
    write(raw, {"7.xml": voc(("gun", 1, 1, 9, 9))})
    (raw / "8.xml").unlink()
    assert stored("second") == first
    write(raw, {"30b.jpg": 99})
    assert len(first) > 8
    assert len(first.items() - stored("third").items()) <= 2  # One shard, and the index.


def test_a_hot_pixel_or_a_stray_image_does_not_darken_the_dataset(tmp_path):
    scans = np.full((12, 60, 60), 4000, np.uint16)
    scans[:, 0, 0] = scans[11] = 65535
    files = {f"{number:02}.png": encoded(Image.fromarray(scan)) for number, scan in enumerate(scans)}
    dataset = ingest(write(tmp_path / "raw", files), Ingest(unlabelled="clean"), "raw", tmp_path / "pixels")
    assert shards.Shards(tmp_path / "pixels").window == [0, 4095]
    assert [(finding.rule, finding.image) for finding in dataset.list_findings()] == [("over-window", "11.png")]


def test_a_threat_is_never_lost_to_an_empty_box_or_an_assumption(tmp_path):
    files = {
        "a.jpg": 1,
        "b.jpg": 2,
        "boxes.csv": HEADER + "a.jpg,person,0,0,90,70\na.jpg,gun,5,5,5,9\nb.jpg,gun,1,1,9,9",
        "added-002/b.jpg": 2,
    }
    dataset = read(tmp_path, files, context=["person"], batches={"added-002": {"unlabelled": "clean"}})
    assert column(dataset, "set_aside") == {"a.jpg": "empty-box", "b.jpg": None, "added-002/b.jpg": "superseded"}


@pytest.mark.parametrize(("name", "mode"), [("a.pbm", "1"), ("a.pgm", "L"), ("a.pnm", "RGB")])
def test_every_netpbm_file_is_an_image_of_a_dataset(tmp_path, name, mode):
    Image.effect_noise((100, 80), 60).convert(mode).save(tmp_path / name, "PPM")
    dataset = read(tmp_path, {"boxes.csv": f"{HEADER}{name},gun,10,20,40,60"})
    assert boxes_of(dataset) == [(name, "gun", 10, 20, 40, 60)]
    assert rules(dataset, "error") == []
