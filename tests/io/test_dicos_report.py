"""Every report here is read back by the reference toolkit, which must log nothing."""

import io
import json
import tarfile
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from threatscope.core.results import Detection, Result
from threatscope.io.dicos.elements import fit_text
from threatscope.io.dicos.identity import Identity, read_identity
from threatscope.io.dicos.report import encode_report
from threatscope.io.file_types import sniff
from threatscope.runtime.detector import Detector

from dicos_files import by_toolkit, edited, read_by_toolkit
from image_files import PLAIN, deep, grey

pydicos = pytest.importorskip("pydicos")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

STARTED = datetime(2026, 3, 4, 5, 6, 7, tzinfo=UTC)
SHA256 = "0123456789abcdef" * 4
CLEAR = Result("clear", "clear", [Detection("tray", 0.9, [0, 0, 50, 50])], size_wh=(128, 96))
ALARM = replace(CLEAR, decision="alarm", detections=[Detection("gun", 0.75, [10.5, 20, 40, 30.25])])
ERROR = Result("broken", "error", [], "the image is damaged")


def report_of(decision, *results, identities=None, **changes):
    arguments = {"unit": "bag-1", "alarm_thresholds": {"gun": 0.75, "laptop": 0.9}, "context": ["tray"]} | changes
    views = list(zip(identities or [None] * len(results), results, strict=True))
    finished = STARTED + timedelta(milliseconds=40)
    return encode_report(
        decision, views, model="xray/3", bundle_sha256=SHA256, started=STARTED, finished=finished, **arguments
    )


def read_back(content):
    return read_by_toolkit(pydicos.TDRLoader(), content).get_data()


def objects_in(report):
    """Return each object as (description, category, flag, ability, box)."""
    rows = []
    for threat in report["PTOs"]:
        base, extent, assessment = threat["Base"], threat["Extent"], threat["Assessment"]
        box = [base["x"], base["y"], base["x"] + extent["x"], base["y"] + extent["y"]]
        words = [assessment[key].name.removeprefix("enum") for key in ("category", "flag", "ability")]
        rows.append((assessment["description"], *words, box))
    return rows


def test_a_toolkits_image_is_scanned_and_the_toolkit_reads_the_same_boxes_back(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "stored" / "0.2.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    detector = Detector.load(next(tmp_path.glob("mlruns/**/bundle.json")).parent)
    thresholds = detector.bundle.rule.alarm
    pictures = [np.asarray(Image.open(path).convert("L")) for path in sorted(tmp_path.glob("data/raw/*/images/*"))]
    box_count = 0
    for pixels in pictures:
        content = edited(by_toolkit(deep(pixels, 12)), PatientID="0074123456")
        result, from_pixels = detector.scan([content, pixels])
        assert (result.decision, result.detections) == (from_pixels.decision, from_pixels.detections)

        identity = read_identity(content)
        report = read_back(report_of(result.decision, result, identities=[identity], alarm_thresholds=thresholds))
        assert (report["OOIID"], report["InstanceUID"]) == ("0074123456", identity.scan)
        assert report["ATR"]["parameters"]["decision"] == result.decision
        assert report["AlarmDecision"].name == ("enumClear" if result.decision == "clear" else "enumAlarm")
        threats = objects_in(report)[: len(result.detections)]
        assert [threat[0] for threat in threats] == result.class_names.tolist()
        np.testing.assert_allclose(
            np.reshape([threat[-1] for threat in threats], (-1, 4)), result.boxes_xyxy, atol=1e-3
        )
        box_count += len(threats)
    assert box_count > 0


@pytest.mark.parametrize(
    ("decision", "results", "alarm_decision", "object_count", "abort_reason"),
    [
        ("clear", [CLEAR, CLEAR], "enumClear", 0, None),
        ("alarm", [CLEAR, ALARM], "enumAlarm", 1, None),
        ("alarm", [ERROR, ALARM], "enumAlarm", 1, "NOT_REVIEWED"),
        ("review", [CLEAR], "enumAlarm", 1, None),
        ("review", [replace(CLEAR, decision="review", reasons=["blank"])], "enumAlarm", 1, None),
        ("error", [CLEAR], "enumUnknownAlarmDecision", 0, "INCOMPLETE_SCAN"),
        ("error", [CLEAR, ERROR], "enumUnknownAlarmDecision", 0, "NOT_REVIEWED"),
        ("error", [], "enumUnknownAlarmDecision", 0, "INCOMPLETE_SCAN"),
    ],
)
def test_only_clear_reads_as_clear(decision, results, alarm_decision, object_count, abort_reason):
    content = report_of(decision, *results)
    report = read_back(content)
    assert (report["AlarmDecision"].name, len(report["PTOs"])) == (alarm_decision, object_count)
    assert report["ATR"]["parameters"]["decision"] == decision
    assert sniff(content) == "other"
    # The toolkit does not read the abort flag, even from its own files.
    elements = pydicom.dcmread(io.BytesIO(content))
    assert (elements.AbortFlag, elements.get("AbortReason")) == ("ABORT" if abort_reason else "SUCCESS", abort_reason)
    summary = json.loads(elements.TextValue)
    assert (summary["decision"], summary["bundle_sha256"]) == (decision, SHA256)


@pytest.mark.parametrize("results", [[], [CLEAR, ERROR], [ALARM], [replace(ALARM, decision="clear")]])
def test_clear_is_refused_unless_every_view_is(results):
    with pytest.raises(ValueError, match="cannot be reported as clear"):
        report_of("clear", *results)


def test_each_object_has_its_flag_and_its_own_view():
    doubtful = replace(
        CLEAR,
        decision="review",
        detections=[Detection("laptop", 0.5, [1, 2, 3, 4]), *CLEAR.detections],
        reasons=["opaque", "unfamiliar"],
        opaque_boxes_xyxy=[[5, 6, 7, 8]],
    )
    identities = [read_identity(by_toolkit(grey(PLAIN))) for _ in range(2)]
    content = report_of("alarm", ALARM, doubtful, identities=identities)
    report = read_back(content)
    assert objects_in(report) == [
        ("gun", "ProhibitedItem", "HighThreat", "NoInterference", [10.5, 20, 40, 30.25]),
        ("laptop", "Laptop", "Threat", "NoInterference", [1, 2, 3, 4]),
        ("opaque", "Anomaly", "Threat", "Shield", [5, 6, 7, 8]),
        ("unfamiliar", "Anomaly", "Threat", "NoInterference", [0, 0, 128, 96]),
    ]
    assert report["PTOs"][0]["Assessment"]["probability"] == 0.75
    with pydicom.config.disable_value_validation():
        threats = pydicom.dcmread(io.BytesIO(content)).ThreatSequence
        images = [threat.PTORepresentationSequence[0].ReferencedInstanceSequence[0] for threat in threats]
        assert [image.ReferencedSOPInstanceUID for image in images] == [
            identities[view].instance for view in (0, 1, 1, 1)
        ]


def test_the_unit_names_the_bag_unless_the_views_agree_on_one():
    def bag_of(*bags):
        identities = [Identity(bag, "1.2", "1.3", "") for bag in bags]
        return read_back(report_of("clear", *[CLEAR] * len(bags), identities=identities))["OOIID"]

    assert [bag_of("A", "A"), bag_of("A", ""), bag_of("A", "B"), bag_of("")] == ["A", "A", "bag-1", "bag-1"]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.text(st.characters() | st.sampled_from("\\=\0\n 刀\udc80"), max_size=90))
def test_any_name_and_any_header_gives_a_report_that_the_toolkit_reads(text):
    details = dict.fromkeys(read_identity(by_toolkit(grey(PLAIN)[:4])).details, text)
    result = replace(ALARM, detections=[Detection(f"<{text}>", 0.5, [1, 2, 3, 4])])
    content = report_of("review", result, identities=[Identity("", text, text, text, text, details)], unit=text)
    report = read_back(content)
    assert report["AlarmDecision"].name == "enumAlarm"
    assert objects_in(report)[0][0] == fit_text(f"<{text}>", "LT")
    with pydicom.config.disable_value_validation():
        elements = pydicom.dcmread(io.BytesIO(content))
        assert json.loads(elements.TextValue)["unit"] == text
        assert elements["PatientID"].VM == 1


def test_text_stays_one_value_and_long_names_stay_different():
    assert fit_text("lane\\7\né", "LO") == "lane%5C7%0Aé"
    assert fit_text("a\\b", "LT") == "a\\b"
    first, second = (fit_text("刀" * 40 + end, "LO") for end in "12")
    assert first != second
    assert first.startswith("刀" * 18 + "~")
    assert len(first.encode()) <= 64
