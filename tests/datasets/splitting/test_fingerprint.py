"""What the ledger and the gate still know of an image once its file has been replaced."""

import hashlib

import numpy as np
import polars as pl
import pytest
from PIL import Image

from threatscope.config.datasets import Split
from threatscope.core.errors import ThreatscopeError
from threatscope.datasets.splitting.duplicates.fingerprint import fingerprints, match_fingerprints
from threatscope.datasets.splitting.ledger import LEDGER, read_ledger, write_ledger
from threatscope.datasets.splitting.seen_images import SEEN, find_test_leakage, ledger_of_version, read_seen
from threatscope.datasets.splitting.split import split
from threatscope.io.images import inspect

from builders import column, encoded, in_memory, picture, read, rules

COUNT = 30
NO_LEDGER = LEDGER.to_frame()


def fingerprint_of(*files):
    return fingerprints(np.array([inspect(file).thumbnail for file in files]))


def ingested(folder, files):
    return read(folder, files, unlabelled="clean")


def seen_in(dataset):
    return dataset.images.filter(pl.col("split") != "test").select(SEEN.names())


def as_released(table):
    return table.with_columns(fingerprint=pl.lit(None, pl.String))


@pytest.fixture(scope="module")
def jpegs(tmp_path_factory):
    return ingested(tmp_path_factory.mktemp("jpegs"), {f"{number}.jpg": number for number in range(COUNT)})


@pytest.fixture(scope="module")
def pngs(tmp_path_factory):
    return ingested(tmp_path_factory.mktemp("pngs"), {f"{number}.png": number for number in range(COUNT)})


@pytest.fixture(scope="module")
def renamed(tmp_path_factory):
    """The same pictures under other names, resized and turned."""
    files = {
        f"new-{number}.webp": encoded(picture(number).resize((150, 120)).transpose(number % 7), "WEBP")
        for number in range(COUNT)
    }
    return ingested(tmp_path_factory.mktemp("renamed"), files)


def splits_by_picture(dataset):
    return {name.removeprefix("new-").partition(".")[0]: place for name, place in column(dataset, "split").items()}


def test_a_stored_fingerprint_still_matches_its_picture():
    stored = "05f2da12093418f9ca2cfe441b2bfb18dff0fcf8fe0110fc1f00080f09f1d216"
    assert match_fingerprints(
        fingerprint_of(encoded(picture(0)), encoded(picture(1))), pl.Series([stored])
    ).to_list() == [
        stored,
        None,
    ]


def test_a_fingerprint_holds_no_shapes_and_a_blank_picture_has_none():
    image = picture(0, (96, 96)).convert("L")
    negative = Image.fromarray(255 - np.asarray(image))
    ours, of_negative, blank = fingerprint_of(*map(encoded, (image, negative, Image.new("L", (9, 9), 200))))
    assert len(bytes.fromhex(ours)) == 32
    assert match_fingerprints(pl.Series([of_negative, blank]), pl.Series([ours, blank])).to_list() == [ours, None]


def test_pictures_keep_their_splits_when_their_files_are_replaced(jpegs, pngs, renamed):
    first, ledger = split(jpegs, Split(), NO_LEDGER)
    for dataset in (renamed, pngs):
        later, ledger = split(dataset, Split(seed=7, test=0.5), ledger)
        assert splits_by_picture(later) == splits_by_picture(first)
        assert find_test_leakage(seen_in(first), later).leaked == []


def test_the_gate_knows_seen_pictures_in_a_test_set_drawn_afresh(jpegs, renamed):
    first, afresh = (split(dataset, Split(), NO_LEDGER)[0] for dataset in (jpegs, renamed))
    was = splits_by_picture(first)
    expected = [name for name in afresh.in_split("test").images["name"] if was[name[4:-5]] != "test"]
    assert expected
    assert find_test_leakage(seen_in(first), afresh).leaked == expected


def test_a_released_ledger_gains_fingerprints_and_moves_nothing(tmp_path, jpegs, pngs, renamed):
    first, ledger = split(jpegs, Split(), NO_LEDGER)
    ledger.drop("fingerprint").write_csv(path := tmp_path / "set.splits.csv")
    released = ledger_of_version(tmp_path)
    # Files that were saved again before they had fingerprints are known by their names.
    assert splits_by_picture(split(pngs, Split(seed=7), released)[0]) == splits_by_picture(first)

    again, migrated = split(jpegs, Split(seed=7), released)
    write_ledger(path, migrated)
    assert again.images.equals(first.images)
    assert read_ledger(path).equals(ledger.sort("name"))
    assert splits_by_picture(split(renamed, Split(seed=7), read_ledger(path))[0]) == splits_by_picture(first)

    path.write_text(path.read_text()[:-9])
    with pytest.raises(ThreatscopeError, match="damaged"):
        read_ledger(path)


def test_a_leak_that_a_released_ledger_holds_is_reported_and_set_aside(tmp_path):
    files = {
        "train.png": encoded(picture(1).transpose(Image.Transpose.FLIP_LEFT_RIGHT)),
        "test.png": encoded(picture(1)),
    }
    rows = [(name, hashlib.sha256(file).hexdigest()[:16], None, None, name[:-4], None) for name, file in files.items()]
    dataset, ledger = split(ingested(tmp_path, files), Split(), pl.DataFrame(rows, LEDGER, orient="row"))
    assert column(dataset, "set_aside") == {"train.png": "leak", "test.png": None}
    assert dict(ledger.select("name", "split").rows()) == {"train.png": "train", "test.png": "test"}
    assert rules(dataset) == ["leak"]
    assert "is a copy of test.png" in dataset.list_findings()[0].message
    released_model_saw = dataset.images.filter(name="train.png").select("sha256", "group", "unit")
    assert find_test_leakage(released_model_saw, dataset).leaked == ["test.png"]


def test_a_released_versions_images_are_traced_through_the_ledgers(tmp_path, jpegs, pngs, renamed):
    first, ledger = split(jpegs, Split(), NO_LEDGER)
    seen_in(first).drop("fingerprint").write_parquet(tmp_path / "seen.parquet")
    seen, its_ledger = read_seen(tmp_path / "seen.parquet"), as_released(ledger)
    assert find_test_leakage(seen, first, its_ledger, its_ledger) == ([], [])

    for dataset, ledger_now in ((pngs, NO_LEDGER), (renamed, ledger)):  # By name, and by the project's fingerprints.
        afresh = split(dataset, Split(), NO_LEDGER)[0]
        leaked = find_test_leakage(seen_in(first), afresh).leaked
        assert leaked
        assert find_test_leakage(seen, afresh, ledger_now, its_ledger) == (leaked, [])

    untraceable = find_test_leakage(seen, afresh, NO_LEDGER, its_ledger)
    assert untraceable == ([], afresh.in_split("test").images["name"].to_list())
    assert "left no fingerprint" in untraceable.describe()


@pytest.mark.parametrize(("group", "unverified"), [(None, ["new"]), ("bob", [])])
def test_a_lost_image_casts_no_doubt_on_another_group(group, unverified):
    seen = in_memory([{"name": "lost", "group": "ann"}]).images
    dataset = in_memory([{"name": "new", "split": "test", "uses": 1, "group": group}])
    assert find_test_leakage(seen, dataset, NO_LEDGER, NO_LEDGER) == ([], unverified)


@pytest.mark.parametrize("tie", ["group", "unit"])
def test_a_seen_image_exposes_the_group_that_it_got_later(tie):
    dataset = in_memory([{"name": "1", tie: "ann"}, {"name": "2", tie: "ann", "split": "test", "uses": 1}])
    seen = dataset.images.head(1).drop(tie)
    assert find_test_leakage(seen, dataset).leaked == ["2"]


def test_a_seen_frame_exposes_its_video():
    dataset = in_memory([{"name": "1", "sequence": "v"}, {"name": "2", "sequence": "v", "split": "test", "uses": 1}])
    assert find_test_leakage(dataset.images.head(1), dataset).leaked == ["2"]
