import csv
import io
import json
import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO

from threatscope.cli.result_lines import result_lines
from threatscope.core.errors import UsageError
from threatscope.core.results import Detection, Result
from threatscope.io.annotation import REFERRED, annotate_image
from threatscope.io.review_tags import remove_tag
from threatscope.serving.scanning import appendable_json
from threatscope.serving.scanning.coco_file import CocoFile
from threatscope.serving.scanning.csv_file import COLUMNS, CsvTable
from threatscope.serving.scanning.outputs import Outputs, Writers
from threatscope.serving.scanning.pictures import redact_image
from threatscope.serving.scanning.review_set import LABELS
from threatscope.serving.scanning.video_events import Timeline

GUN = Detection("gun", 0.9, [10.0, 20.0, 30.0, 40.0])
ALARM = Result("alarm.png", "alarm", [GUN], size_wh=(200, 100), score=0.9)
CLEAR = Result("clear.png", "clear", [], size_wh=(200, 100), score=0.01)
UNFAMILIAR = replace(CLEAR, source="unfamiliar.png", decision="review", reasons=["unfamiliar"])
OPAQUE = replace(UNFAMILIAR, source="opaque.png", reasons=["opaque"], opaque_boxes_xyxy=[[100.0, 40.0, 140.0, 80.0]])
ERROR = Result("error.png", "error", [], "the file is empty")
ABOUT = "Model-labelled by gema/1."


def rows(path):
    return list(csv.DictReader(io.StringIO(path.read_bytes().decode("utf-8-sig"), newline=""), strict=True))


def write_csv(path, *results, resume=True):
    with closing(CsvTable(path, "gema/1", resume)) as table:
        for result in results:
            table.add(result)


def write_coco(path, *results, about=ABOUT):
    with closing(CocoFile(path, ["gun"], about, resume=True)) as coco:
        for result in results:
            coco.add(result)
    return json.loads(path.read_bytes())


def names(entries):
    return [entry["file_name"] for entry in entries]


def test_a_referred_image_passes_for_clean_nowhere(detector, tmp_path):
    both = replace(ALARM, reasons=["opaque", "unfamiliar"])
    with Writers(detector, Outputs(csv=tmp_path / "t.csv", coco=tmp_path / "t.json")) as writers:
        for result in (CLEAR, OPAQUE, both, ERROR):
            writers.record(result.source, b"", result)
    assert [(row["reasons"], row["best_score"], row["opaque_boxes_xyxy"]) for row in rows(tmp_path / "t.csv")] == [
        ("", "0.01", ""),
        ("opaque", "0.01", "[[100.0,40.0,140.0,80.0]]"),
        ("opaque unfamiliar", "0.9", ""),
        ("", "", ""),
    ]
    coco = COCO(tmp_path / "t.json").dataset
    assert [(image["file_name"], image["reasons"]) for image in coco["images"]] == [
        ("clear.png", []),
        ("alarm.png", both.reasons),
    ]
    assert names(coco["unjudged"]) == ["opaque.png", "error.png"]
    assert result_lines(both.as_json()) == ["alarm   alarm.png  opaque, unfamiliar, gun 0.90"]


def test_copies_show_reasons_and_hide_what_could_not_be_judged(detector):
    white = np.full((100, 200), 255, np.uint8)
    marked = (
        annotate_image(detector.bundle.rule.alarm, white, [], OPAQUE.reasons, OPAQUE.opaque_boxes_xyxy) == REFERRED
    ).all(axis=2)
    assert (marked[0, 0], marked[80, 100:140].all(), marked[60, 120]) == (True, True, False)
    hidden = redact_image(detector, white, [OPAQUE, ALARM])
    assert (hidden[40:80, 100:140].max(), hidden[20:40, 10:30].max(), hidden[:, 160:].min()) == (0, 0, 255)
    assert not redact_image(detector, white, [CLEAR, UNFAMILIAR]).any()


def test_a_frame_with_a_reason_is_an_event_and_an_alarm_is_worse():
    timeline = Timeline()
    weak_alarm = replace(ALARM, score=0.3)
    for start, result in ((0, CLEAR), (1, OPAQUE), (5, replace(UNFAMILIAR, score=0.4)), (5.5, weak_alarm), (6, CLEAR)):
        timeline.add(start, start + 0.5, result)
    video = timeline.result("belt.mp4", None).as_json()
    assert (video["decision"], video["reasons"], video["score"]) == ("alarm", ["opaque", "unfamiliar"], 0.4)
    assert [(event["time"], event["decision"], event["reasons"], event["score"]) for event in video["events"]] == [
        (1, "review", ["opaque"], 0.01),
        (5.5, "alarm", ["unfamiliar"], 0.4),
    ]
    assert video["events"][0]["opaque_boxes_xyxy"] == OPAQUE.opaque_boxes_xyxy


@pytest.mark.parametrize(("judged", "referred", "chosen"), [(9, 9, (2, 2)), (9, 1, (3, 1)), (1, 9, (1, 3))])
def test_a_review_set_is_shared_with_referred_images(detector, tmp_path, judged, referred, chosen):
    blank = replace(UNFAMILIAR, reasons=["blank"])
    with Writers(detector, Outputs(review=tmp_path / "review", review_size=4)) as writers:
        for result in [blank, ERROR] + [ALARM] * judged + [UNFAMILIAR] * referred:
            writers.record(result.source, b"image", result)
    reasons = [image.get("reasons") for image in COCO(tmp_path / "review" / LABELS).imgs.values()]
    assert (reasons.count(None), reasons.count(["unfamiliar"])) == chosen


def test_a_restart_keeps_the_earlier_review_set(detector, tmp_path):
    for result in (ALARM, CLEAR):
        with Writers(detector, Outputs(review=tmp_path / "review", resume=True)) as writers:
            writers.record(result.source, b"image", result)
    kept = [names(json.loads((tmp_path / name / LABELS).read_bytes())["images"]) for name in ("review", "review-2")]
    assert [list(map(remove_tag, names)) for names in kept] == [["alarm.png"], ["clear.png"]]


@given(st.text('a",\r\né', max_size=8), st.floats(0, 1))
def test_a_csv_that_is_cut_anywhere_keeps_its_whole_rows_and_takes_more(tmp_path_factory, name, share):
    path = tmp_path_factory.mktemp("cut") / "t.csv"
    write_csv(path, CLEAR)
    whole = path.stat().st_size
    write_csv(path, replace(ALARM, source=f"x{name}"))
    os.truncate(path, whole + round(share * (path.stat().st_size - whole)))
    write_csv(path, ERROR)
    written = rows(path)
    assert [row["source"] for row in written] in (["clear.png", "error.png"], ["clear.png", f"x{name}", "error.png"])
    assert all(tuple(row) == COLUMNS and None not in row.values() for row in written)
    assert share < 1 or len(written) == 3


def test_a_csv_with_the_first_columns_only_is_widened(tmp_path):
    header = "\ufeffsource,decision,class,score,x1,y1,x2,y2,start,end,error"
    (path := tmp_path / "t.csv").write_bytes(f'{header}\r\n"a,\nb.png",alarm,gun,0.9,1,2,3,4,,,\r\nc.png,cle'.encode())
    write_csv(path, UNFAMILIAR)
    assert [(row["source"], row["x2"], row["reasons"]) for row in rows(path)] == [
        ("a,\nb.png", "3", ""),
        ("unfamiliar.png", "", "unfamiliar"),
    ]
    write_csv(path, CLEAR, resume=False)
    assert [row["source"] for row in rows(path)] == ["clear.png"]
    for edited in (f"{header},note\r\na.png,clear,,,,,,,,,,fine\r\n", f"{header}\ra.png,clear,,,,,,,,,\r"):
        path.write_bytes(edited.encode())
        with pytest.raises(UsageError, match="other columns or line ends"):
            write_csv(path, CLEAR)
        assert path.read_bytes() == edited.encode()
    for length in (0, 2, 20, 80):  # Cut short in the header.
        path.write_bytes(f"\ufeff{','.join(COLUMNS)}".encode()[:length])
        write_csv(path, CLEAR)
        assert [row["decision"] for row in rows(path)] == ["clear"]


def test_a_refused_scan_leaves_every_file_as_it_was(detector, tmp_path):
    write_csv(table := tmp_path / "t.csv", ALARM)
    (tmp_path / "truth.json").write_text("{}")
    with pytest.raises(UsageError, match="no scan wrote it"):
        Writers(detector, Outputs(csv=table, coco=tmp_path / "truth.json"))
    with Writers(detector, Outputs(csv=table, coco=tmp_path / "t.json", resume=True)):
        for outputs in (Outputs(csv=table), Outputs(coco=tmp_path / "t.json")):
            with pytest.raises(UsageError, match="Another scan"):
                Writers(detector, outputs)
    assert len(rows(table)) == 1


def test_a_coco_file_is_whole_after_each_result(tmp_path, monkeypatch):
    monkeypatch.setattr(appendable_json, "LEAST_ROOM_BYTES", 10)
    with closing(CocoFile(path := tmp_path / "t.json", ["gun"], ABOUT)) as coco:
        for count in range(1, 40):
            coco.add(ALARM)
            coco.add(ERROR)
            document = json.loads(path.read_bytes())
            assert [len(document[key]) for key in ("images", "annotations", "unjudged")] == [count] * 3
    assert (json.loads(path.read_bytes()), list(tmp_path.iterdir())) == (document, [path])
    assert b"  " not in path.read_bytes()


@given(st.floats(0, 1))
def test_a_coco_file_with_a_torn_result_is_continued(tmp_path_factory, share):
    path = tmp_path_factory.mktemp("torn") / "t.json"
    with closing(CocoFile(path, ["gun"], ABOUT)) as coco:
        coco.add(ALARM)
        torn = np.frombuffer(path.read_bytes(), np.uint8).copy()
        coco.add(replace(ALARM, source="torn.png", detections=[GUN, GUN]))
        after = np.frombuffer(path.read_bytes(), np.uint8)
    changed, boxes_start = np.flatnonzero(torn != after), after.tobytes().index(b'"annotations"')
    in_order = np.concatenate([changed[changed > boxes_start], changed[changed < boxes_start]])
    written = in_order[: round(share * len(in_order))]
    torn[written] = after[written]
    path.write_bytes(torn.tobytes())
    document = write_coco(path, replace(ALARM, source="next.png"))
    images = {image["id"]: image["file_name"] for image in document["images"]}
    expected = ["alarm.png", *["torn.png"] * 2 * (len(written) == len(in_order)), "next.png"]
    assert [images[box["image_id"]] for box in document["annotations"]] == names(document["annotations"]) == expected


def test_a_coco_file_is_continued_or_kept_aside(tmp_path):
    head = '{"info":{"description":"Model-labelled by gema/1."},"categories":[{"id":1,"name":"gun"}],\n"images":['
    images = '{"id":1,"file_name":"old.png","width":9,"height":9}'
    (path := tmp_path / "t.json").write_text(f'{head}{images}],\n"annotations":[]}}\n')
    assert names(write_coco(path, ALARM, CLEAR)["images"]) == ["old.png", "alarm.png", "clear.png"]
    document = write_coco(path, ALARM, replace(ALARM, source="clear.png"))
    assert names(document["annotations"]) == ["alarm.png", "clear.png"]

    assert write_coco(path, about="Model-labelled by gema/2.")["images"] == []
    assert json.loads((tmp_path / "t-2.json").read_bytes()) == document
    path.write_text(head + images)  # Its images have lost their boxes.
    assert write_coco(path)["images"] == []
    assert (tmp_path / "t-3.json").read_text() == head + images


def test_tables_can_be_written_to_a_pipe(detector):
    (csv_out, csv_in), (coco_out, coco_in) = os.pipe(), os.pipe()
    with Writers(detector, Outputs(csv=Path(f"/dev/fd/{csv_in}"), coco=Path(f"/dev/fd/{coco_in}"))) as writers:
        writers.record("alarm.png", b"", ALARM)
    assert b"alarm.png,alarm,gun" in os.read(csv_out, 9999)
    assert names(json.loads(os.read(coco_out, 9999))["annotations"]) == ["alarm.png"]
    for descriptor in (csv_out, csv_in, coco_out, coco_in):
        os.close(descriptor)
