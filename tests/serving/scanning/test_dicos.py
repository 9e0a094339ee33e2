"""DICOS images in, and a report on each bag out. The reference toolkit reads the reports."""

import numpy as np
import pytest
from PIL import Image

from builders import write
from dicos_files import by_pydicom, read_by_toolkit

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


@pytest.mark.parametrize("options", [["dicos"], ["dicos-bag", "--views", 2]])
def test_views_with_scans_of_their_own_can_be_one_bag(scan, view, tmp_path, options):
    inbox = write(tmp_path, {"a.dcs": view("clear", 0, "7", 1), "b.dcs": view("alarm", 0, "7", 2)})
    assert [(line["decision"], line["reasons"]) for line in scan(inbox, "--unit", *options).results] == [("alarm", [])]
