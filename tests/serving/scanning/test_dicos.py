"""DICOS images in, and a report on each bag out. The reference toolkit reads the reports."""

import numpy as np
import pytest
from PIL import Image

from threatscope.serving.decision_log.search import Query, find_entries

from builders import write
from dicos_files import by_pydicom, edited, read_by_toolkit

pydicos = pytest.importorskip("pydicos")


@pytest.fixture
def view(bags):
    """Makes a DICOS file of one of the sample's images."""

    def make(decision, number, bag, scan):
        pixels = np.asarray(Image.open(bags[decision][number].source))
        return by_pydicom(pixels, PatientID=bag, StudyInstanceUID=f"1.2.{scan}")

    return make


def test_each_pass_of_a_bag_gets_a_line_and_a_report(scan, view, tmp_path):
    views = [("clear", 0, "../7", 1), ("alarm", 0, "../7", 1), ("clear", 0, "8", 2), ("clear", 1, "8", 2)]
    views.append(("clear", 2, "8", 3))  # The same tray again, with a view missing.
    inbox = write(tmp_path / "inbox", {f"{number}.dcs": view(*each) for number, each in enumerate(views)})
    done = scan(inbox, "--tdr", tmp_path / "reports", "--views", 2)
    said = [(line["unit"], line["decision"]) for line in done.results]
    assert (done.status, said) == (0, [("../7", "alarm"), ("8", "clear"), ("8", "review")])

    paths = sorted((tmp_path / "reports").iterdir(), key=lambda path: path.name.split("-")[1])
    reports = [read_by_toolkit(pydicos.TDRLoader(), path.read_bytes()).get_data() for path in paths]
    decided = [(report["OOIID"], report["AlarmDecision"].name) for report in reports]
    assert decided == [("../7", "enumAlarm"), ("8", "enumClear"), ("8", "enumAlarm")]
    corners = [[threat["Base"]["x"], threat["Base"]["y"]] for threat in reports[0]["PTOs"]]
    assert np.allclose(corners, [found["box_xyxy"][:2] for found in done.results[0]["images"][1]["detections"]])

    paths[0].rename(inbox / "report.dcs")
    assert len(scan(inbox).results) == len(views)


def test_views_with_scans_of_their_own_can_be_one_bag(scan, view, tmp_path):
    inbox = write(tmp_path, {"a.dcs": view("clear", 0, "7", 1), "b.dcs": view("alarm", 0, "7", 2)})
    (line,) = scan(inbox, "--unit", "dicos-bag", "--views", 2).results
    assert (line["decision"], line["reasons"]) == ("alarm", [])


def test_neither_another_bags_view_nor_one_that_is_sent_again_completes_a_bag(scan, detector, view, tmp_path):
    first = view("clear", 0, "7", 1)
    for second, reason in ((view("clear", 1, "8", 2), "mixed-views"), (edited(first, StudyID="2"), "missing-view")):
        inbox = write(tmp_path, {"7_a.dcs": first, "7_b.dcs": second})
        assert scan(inbox, "--unit", "(.)_", "--views", 2).results[0]["reasons"] == [reason]
        assert detector.scan_unit([first, second], views=2).reasons == [reason]


def test_a_report_that_cannot_be_written_makes_an_error_in_the_log_too(scan, view, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("threatscope.serving.threat_reports.write_atomically", full)
    inbox = write(tmp_path / "inbox", {"a.dcs": view("clear", 0, "7", 1), "b.dcs": view("alarm", 0, "8", 2)})
    done = scan(inbox, "--tdr", tmp_path / "reports", "--views", 1, "--log", tmp_path / "log")
    assert (done.status, [line["decision"] for line in done.results]) == (1, ["error", "error"])
    assert [entry["decision"] for entry in find_entries(tmp_path / "log", Query("7"))] == ["clear", "error"]
