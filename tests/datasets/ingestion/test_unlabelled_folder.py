"""Which files of a folder of unlabelled images a model may learn from."""

import hashlib

import numpy as np
import polars as pl
import pytest
from PIL import Image, ImageOps

from threatscope.config.datasets import Ingest, Split
from threatscope.core.errors import ThreatscopeError
from threatscope.datasets.denoise import denoise
from threatscope.datasets.ingestion.ingest import ingest
from threatscope.datasets.ingestion.unlabelled_folder import read_unlabelled
from threatscope.datasets.splitting.ledger import LEDGER
from threatscope.datasets.splitting.split import split
from threatscope.datasets.storage import Shards

from builders import encoded, picture, voc, write

SPLIT_OF_SEED = dict.fromkeys(range(8), "train") | {8: "val", 9: "val", 10: "test", 11: "test", 12: "test"}
PICTURES = {f"{split_name}/p{seed}_x.png": seed for seed, split_name in SPLIT_OF_SEED.items()}


class Labelled:
    """A split dataset with its pixels and its ledger. Each image's name begins with its person."""

    def __init__(self, root, images=PICTURES, **settings):
        self.root = root
        self.settings = Ingest(**settings)
        labels = {name.rpartition(".")[0] + ".xml": voc(("gun", 10, 10, 40, 40)) for name in images}
        dataset = ingest(write(root / "raw", images | labels), self.settings, "raw", root / "pixels")
        self.dataset, self.ledger = split(dataset, Split(), LEDGER.to_frame())
        self.shards = Shards(root / "pixels")

    def read(self, files, **options):
        folder = write(self.root / "pile", files)
        return read_unlabelled(folder, "pile", self.settings, self.dataset, self.shards, self.ledger, **options)


def rules_of(unlabelled):
    return {name.removeprefix("pile/"): rule for name, rule in unlabelled.left_out["name", "rule"].rows()}


def used(unlabelled):
    return sorted(unlabelled.images["name"])


def altered_copies():
    return {
        "same.png": 10,
        "saved/again.JPG": encoded(picture(11).resize((200, 160)), "JPEG", quality=85),
        "mirrored.webp": encoded(ImageOps.mirror(picture(8)), "WEBP", lossless=True),
        "cropped.png": encoded(picture(12).crop((4, 3, 97, 78))),
    }


def test_every_file_is_used_or_named_and_none_is_written(tmp_path):
    others = {
        "a.jpg": 100,
        "día 2/b.tif": encoded(picture(101), "TIFF"),
        "twice.jpg": 100,
        "training.jpg": 3,
        "broken.jpg": b"not a picture",
        "blank.png": encoded(Image.new("RGB", (100, 80), "white")),
        "a.txt": "0 0.5 0.5 0.1 0.1",
    }
    files = altered_copies() | others
    unlabelled = Labelled(tmp_path).read(files)
    assert used(unlabelled) == ["a.jpg", "día 2/b.tif"]
    assert rules_of(unlabelled) == dict.fromkeys(altered_copies(), "leak") | {
        "twice.jpg": "repeated",
        "training.jpg": "labelled",
        "broken.jpg": "corrupt-image",
        "blank.png": "blank",
        "a.txt": "not-an-image",
    }
    reasons = dict(unlabelled.left_out["name", "why"].rows())
    assert reasons["pile/cropped.png"] == "it is a copy of the test image test/p12_x.png"
    assert reasons["pile/twice.jpg"] == "it is the same file as a.jpg"
    assert sum(path.is_file() for path in (tmp_path / "pile").rglob("*")) == len(files)

    sha256 = unlabelled.images.filter(name="día 2/b.tif")["sha256"].item()
    assert np.array_equal(unlabelled.shards.pixels(sha256), picture(101))
    write(tmp_path / "pile", {"día 2/b.tif": encoded(picture(10), "TIFF")})
    with pytest.raises(ThreatscopeError, match=r"b\.tif was changed"):
        unlabelled.shards.pixels(sha256)


def test_a_copy_takes_its_group_and_that_groups_copies_with_it(tmp_path):
    labelled = Labelled(tmp_path, group="person", pattern=r"(?P<person>p\d+)_")
    files = {
        "p10_new.png": 100,  # A test person.
        "p50_copy.png": 8,
        "p50_other.png": 101,
        "p51_copy.jpg": 101,
        "p51_other.png": 102,
        "p3_new.png": 103,  # A training person.
        "p52_new.png": 104,
        "nobody.png": 105,
    }
    unlabelled = labelled.read(files)
    assert dict(unlabelled.images["name", "group"].rows()) == {"p3_new.png": "p3", "p52_new.png": "p52"}
    assert rules_of(unlabelled) == dict.fromkeys(list(files)[:5], "leak") | {"nobody.png": "no-group"}


def test_a_spreadsheets_spelling_hides_no_test_person(tmp_path):
    images = {name.replace("/p", "/0"): seed for name, seed in PICTURES.items()}
    labelled = Labelled(tmp_path, images, group="person", pattern=r"(?P<person>\d+)_")
    people = {"a.png": "10", "b.png": "11.0", "c.png": "N/A", "d.png": "Unknown", "e.png": "3", "f.png": "100"}
    table = "filename,person\n" + "".join(f"{name},{person}\n" for name, person in people.items())
    unlabelled = labelled.read({name: seed for seed, name in enumerate(people, 100)} | {"people.csv": table})
    assert dict(unlabelled.images["name", "group"].rows()) == {"e.png": "03", "f.png": "100"}
    assert [rules_of(unlabelled)[name] for name in list(people)[:4]] == ["leak", "leak", "no-group", "no-group"]


@pytest.mark.parametrize("tie", ["group", "unit"])
def test_a_table_can_supply_groups_and_units_and_without_one_they_are_refused(tmp_path, tie):
    labelled = Labelled(tmp_path, pattern=r"(?P<person>p\d+)_", **{tie: "person"})
    with pytest.raises(ThreatscopeError, match="CSV table with the columns filename and person"):
        labelled.read({"a.png": 100, "b.png": 101})
    assert used(labelled.read({"who.csv": "File name;Person\na.png;P11\nb.png;P70\n"})) == ["b.png"]


def test_held_out_images_that_are_deleted_or_set_aside_still_count(tmp_path):
    labelled = Labelled(tmp_path, group="person", pattern=r"(?P<person>p\d+)_")
    dataset = labelled.dataset.where(~pl.col("group").is_in(["p10", "p11"]))
    dataset.images[dataset.images["group"].index_of("p12"), "split"] = None
    labelled.dataset = dataset
    files = {"p10_new.png": 100, "p60_a.jpg": 11, "p61_a.png": altered_copies()["cropped.png"], "p62_a.png": 101}
    assert used(labelled.read(files)) == ["p62_a.png"]


def test_roboflow_names_tie_an_upload_and_its_other_exports(tmp_path):
    labelled = Labelled(tmp_path, PICTURES | {"test/my-bag_jpg.rf.0a1b.jpg": 13})
    files = {"my bag.jpg": 100, "x/my-bag_jpg.rf.ffff.jpg": 101, "p10_x.png": 102}
    assert used(labelled.read(files)) == ["p10_x.png"]


def test_later_frames_of_a_test_video_are_left_out(tmp_path):
    scene = picture(200, (400, 320))
    frames = [encoded(scene.crop((6 * step, 0, 6 * step + 200, 160)).resize((100, 80))) for step in range(24)]
    labelled = Labelled(tmp_path, PICTURES | {f"test/cam_{step:03}.png": frames[step] for step in range(3)})
    files = {f"night/cam_{step:03}.png": frames[step] for step in range(7, 24, 4)}
    assert used(labelled.read(files | {f"{name}.png": 100 + seed for seed, name in enumerate("abc")})) == [
        "a.png",
        "b.png",
        "c.png",
    ]


def test_images_get_the_datasets_window_and_filter(tmp_path):
    def deep(seed):
        noise = np.random.default_rng(seed).integers(0, 300, (80, 100))
        return encoded(Image.fromarray((np.asarray(picture(seed).convert("L"), int) * 8 + noise).astype(np.uint16)))

    labelled = Labelled(tmp_path, {name: deep(seed) for name, seed in PICTURES.items()}, window=[0.0, 8191.0])
    denoise(labelled.shards, 5, tmp_path / "denoised")
    labelled.shards = Shards(tmp_path / "denoised")
    cropped = encoded(Image.open(tmp_path / "raw/test/p12_x.png").crop((4, 3, 97, 78)))
    unlabelled = labelled.read({"new.png": deep(100), "cropped.png": cropped})
    assert used(unlabelled) == ["new.png"]

    as_labelled = Labelled(tmp_path / "other", PICTURES | {"train/new.png": deep(100)}, window=[0.0, 8191.0])
    denoise(as_labelled.shards, 5, tmp_path / "expected")
    sha256 = unlabelled.images["sha256"].item()
    assert np.array_equal(unlabelled.shards.pixels(sha256), Shards(tmp_path / "expected").pixels(sha256))


def test_a_large_folder_is_sampled_by_the_hashes_of_its_names(tmp_path):
    files = {f"{letter}.png": 100 + seed for seed, letter in enumerate("abcdefghij")}
    unlabelled = Labelled(tmp_path).read(files, most_images=3)
    assert used(unlabelled) == sorted(sorted(files, key=lambda name: hashlib.sha256(name.encode()).hexdigest())[:3])
    assert unlabelled.left_out["rule", "files"].rows() == [("not-sampled", 7)]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"notes.txt": "none"}, "holds no images"),
        ({"a.png": b"broken"}, r"Left out: 1 \(corrupt-image\)"),
        ({"a.png": 10, "b.png": 11, "c.png": 0}, r"Left out: 2 \(leak\), 1 \(labelled\)"),
    ],
)
def test_a_folder_with_nothing_to_learn_from_is_refused(tmp_path, files, message):
    with pytest.raises(ThreatscopeError, match=message):
        Labelled(tmp_path).read(files)


def test_a_linked_subfolder_which_dvc_cannot_watch_is_refused(tmp_path):
    write(tmp_path / "pile", {"a.png": 100}).joinpath("more").symlink_to(write(tmp_path / "elsewhere", {"b.png": 101}))
    with pytest.raises(ThreatscopeError, match="pile/more is reached by a link"):
        Labelled(tmp_path).read({})
