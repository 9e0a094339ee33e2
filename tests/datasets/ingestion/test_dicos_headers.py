import numpy as np
import pytest

from threatscope.config.datasets import Ingest, Split
from threatscope.datasets.ingestion.ingest import ingest
from threatscope.datasets.ingestion.unlabelled_folder import read_unlabelled
from threatscope.datasets.splitting.ledger import LEDGER
from threatscope.datasets.splitting.split import split
from threatscope.datasets.storage import Shards

from builders import boxes_of, column, picture, read, rules, write
from dicos_files import by_pydicom, by_toolkit
from image_files import deep


def image(seed, bag, scan, station="L1"):
    values = deep(np.asarray(picture(seed).convert("L")), 12)
    return by_pydicom(values, PatientID=bag, StudyInstanceUID=f"1.2.{scan}", StationName=station)


def folder(*headers):
    """Return a YOLO dataset with an image for each (bag, scan) or (bag, scan, station). Every other has a gun."""
    files = {"classes.txt": "gun"}
    for number, header in enumerate(headers):
        files[f"images/{number:02}.dcs"] = image(number, *header)
        files[f"labels/{number:02}.txt"] = "0 0.5 0.5 0.5 0.5" if number % 2 else ""
    return files


def values(dataset, name):
    return list(column(dataset, name).values())


def test_a_scan_is_a_unit_a_bag_a_group_and_a_scanner_a_slice(tmp_path):
    dataset = read(tmp_path, folder(("A", 1), ("A", 1), ("A", 2, "L2"), ("B", 3), ("C", 3)))
    assert values(dataset, "unit") == ["a/1.2.1", "a/1.2.1", "a/1.2.2", "b/1.2.3", "c/1.2.3"]
    assert values(dataset, "group") == ["a", "a", "a", "b", "c"]
    assert values(dataset, "slice:scanner") == ["l1", "l1", "l2", "l1", "l1"]
    assert rules(dataset) == []


def test_a_bag_that_was_scanned_twice_is_in_one_split(tmp_path):
    dataset = read(tmp_path, folder(*((f"bag{scan % 12}", scan) for scan in range(24))))
    splits = values(split(dataset, Split(), LEDGER.to_frame())[0], "split")
    assert splits[:12] == splits[12:]
    assert set(splits) == {"train", "val", "test"}


@pytest.mark.parametrize("bag", ["", "unknown", "0000", "SAME"])
def test_an_id_that_names_no_bag_leaves_the_scan_and_a_warning(tmp_path, bag):
    dataset = read(tmp_path, folder((bag, 1), (bag, 1), (bag, 2), (bag, 3)))
    assert values(dataset, "group") == values(dataset, "unit")
    assert [unit[-1] for unit in values(dataset, "unit")] == ["1", "1", "2", "3"]
    assert rules(dataset) == ["dicos-ids"]


def test_ids_that_every_file_has_tie_nothing(tmp_path):
    dataset = read(tmp_path, folder(*[("A", 1)] * 33))
    assert set(values(dataset, "unit") + values(dataset, "group")) == {None}
    assert [finding.rule for finding in dataset.list_findings()] == ["dicos-ids"] * 2


def test_the_users_own_columns_win(tmp_path):
    files = folder(("A", 1), ("A", 2), ("B", 3), ("C", 4))
    dataset = read(tmp_path, files, unit="bag", group="scanner", pattern=r"(?P<scanner>\d)\.")
    assert values(dataset, "unit") == ["a", "a", "b", "c"]
    assert values(dataset, "group") == values(dataset, "slice:scanner") == ["0", "1", "2", "3"]


def test_a_mixed_folder_with_a_report_and_a_damaged_file(tmp_path):
    grey = np.asarray(picture(1, (80, 60)).convert("L"))
    files = {
        "a.dicos": by_toolkit(deep(grey, 12)),
        "a.tdr.dcs": by_pydicom(grey, SOPClassUID="1.2.840.10008.5.1.4.1.1.501.3"),
        "b.png": 2,
        "c.dcm": image(3, "C", 3)[:-9],
        "boxes.csv": "filename,class,xmin,ymin,xmax,ymax\na.dicos,gun,1,2,30,40\nb.png,,,,,\nc.dcm,,,,,\n",
    }
    dataset = read(tmp_path, files)
    assert boxes_of(dataset) == [("a.dicos", "gun", 1, 2, 30, 40)]
    assert [unit is None for unit in values(dataset, "unit")] == [False, True, False]
    found = {(finding.rule, finding.file) for finding in dataset.list_findings()}
    assert found == {("dicos-report", "raw/a.tdr.dcs"), ("corrupt-image", "raw/c.dcm"), ("dicos-ids", "raw")}


def test_an_unlabelled_scan_of_a_test_bag_is_left_out(tmp_path):
    files = folder(*((f"bag{scan}", scan) for scan in range(12)))
    dataset = ingest(write(tmp_path / "raw", files), Ingest(), "raw", tmp_path / "pixels")
    dataset, ledger = split(dataset, Split(), LEDGER.to_frame())
    test_bag = dataset.in_split("test").images["group"][0]
    files = {"again.dcs": image(50, test_bag, 50), "thrice.dcs": image(51, test_bag, 51), "new.dcs": image(52, "Z", 52)}
    shards = Shards(tmp_path / "pixels")
    unlabelled = read_unlabelled(write(tmp_path / "new", files), "new", Ingest(), dataset, shards, ledger)
    assert unlabelled.images["name"].to_list() == ["new.dcs"]
