"""Units over HTTP, and the log of the server's answers."""

import hashlib
import io
import random
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pydicom
import pytest
from PIL import Image

from threatscope import Detector, evaluate
from threatscope.core.units import ViewCount
from threatscope.packaging.calibration import count_views
from threatscope.serving.decision_log.search import Query, find_entries
from threatscope.serving.decision_log.writer import DecisionLog
from threatscope.serving.http import schemas
from threatscope.serving.model_reloading import LoadedModel

from builders import in_memory
from dicos_files import by_pydicom


@pytest.fixture
def log(tmp_path, disk):
    with DecisionLog(tmp_path / "log") as log:
        yield log


@pytest.fixture
def files(bags):
    """The contents of an armed bag's image, and of two clean ones."""
    return [Path(result.source).read_bytes() for result in (bags["alarm"][0], *bags["clear"][:2])]


def post_unit(client, *views, unit="bag-7"):
    return client.post("/scan/unit", params={"unit": unit}, files=[("file", ("view.jpg", view)) for view in views])


def test_a_unit_gets_one_decision(serve, files):
    service, client = serve(views=2)
    armed, clean, other = files
    for views, expected in [
        ([clean, other], ["clear"]),
        ([clean, armed], ["alarm"]),
        ([clean], ["review", "missing-view"]),
        ([clean, clean], ["review", "missing-view"]),
        ([clean, b"no image"], ["review", "unreadable-view"]),
        ([clean, other, armed, b""], ["alarm", "extra-view", "unreadable-view"]),  # More than the queue holds.
    ]:
        response = post_unit(client, *views)
        answer = schemas.UnitAnswer.model_validate(response.json(), extra="forbid")
        assert (response.status_code, answer.unit, [answer.decision, *answer.reasons]) == (200, "bag-7", expected)
    for views, status in (([b"no", b"image"], 422), ([b"x"] * 65, 400)):
        response = post_unit(client, *views)
        assert response.status_code == status
        assert schemas.UnitRefusal.model_validate(response.json(), extra="forbid").unit == "bag-7"
    assert client.post("/scan?unit=7", content=clean).status_code == 400
    assert service.uploads.held_bytes == 0
    assert 'unit_decisions_total{decision="review",model="gema"} 3.0' in client.get("/metrics").text


def test_all_views_of_a_unit_meet_one_model(serve, files, monkeypatch):
    service, client = serve()
    old = service.served.current
    new = LoadedModel(Detector(old.detector.bundle, old.detector.runner, version="gema/2"), old.drift)
    scan_named = Detector.scan_named
    scanned_by = []

    def scan_and_swap(detector, *arguments):
        scanned_by.append(detector.version)
        monkeypatch.setattr(service.served, "current", new)
        return scan_named(detector, *arguments)

    monkeypatch.setattr(Detector, "scan_named", scan_and_swap)
    assert post_unit(client, *files[:2]).json()["model"] == "gema/2"
    assert scanned_by == ["gema", "gema/2", "gema/2", "gema/2"]


@pytest.mark.parametrize(
    ("counts", "expected"),
    [([2] * 9 + [1], (2, 2)), ([2] * 9 + [3], (2, 3)), ([1, 2, 2, 3], (1, 3)), ([4, 6, 9], (4, 9)), ([], None)],
)
def test_the_views_to_expect_are_those_of_whole_validation_units(counts, expected):
    images = [
        {"name": f"{unit}-{view}", "unit": str(unit)} for unit, count in enumerate(counts) for view in range(count)
    ]
    views = count_views(in_memory([*images, {"name": "alone"}]))
    assert views == (expected and ViewCount(least=expected[0], most=expected[1]))


def test_served_units_are_decided_as_in_the_report(serve, trained, bundle, tmp_path):
    pairs = shutil.copytree(trained.raw("xray"), tmp_path / "pairs")
    paths = sorted((pairs / "images").iterdir())
    random.Random(0).shuffle(paths)
    table = pl.DataFrame({"image": [path.name for path in paths], "bag": [index // 2 for index in range(len(paths))]})
    table.write_csv(pairs / "bags.csv")
    report = evaluate(bundle, pairs, table="bags.csv", unit="bag", resamples=200).decisions
    _, client = serve(views=2)
    units = report.group_by("unit", "unit_decision").agg("image").sort("unit").head(60)
    served = [post_unit(client, *((pairs / name).read_bytes() for name in names)).json() for names in units["image"]]
    assert [answer["decision"] for answer in served] == units["unit_decision"].to_list()
    assert {"alarm", "clear"} <= set(units["unit_decision"])


def test_every_answer_is_in_the_log_and_no_pixel_is(serve, files, log):
    _, client = serve(log=log)
    armed, clean, _ = files
    answers = [
        client.post("/scan?source=lane-3", content=armed).json(),
        post_unit(client, armed, clean).json(),
        client.post("/explain", content=clean).json(),
        client.post("/scan", content=b"no image").json(),
        client.post("/scan", files={"a": ("a", clean), "b": ("b", clean)}).json(),
    ]
    assert client.post("/scan", content=clean, headers={"Host": "example.test"}).status_code == 401
    entries = list(find_entries(log.folder, Query()))
    keys = ("id", "decision", "reasons", "score", "model", "bundle")
    assert [[entry[key] for key in keys] for entry in entries] == [[answer[key] for key in keys] for answer in answers]
    hashes = [hashlib.sha256(content).hexdigest() for content in (armed, clean)]
    first, unit, explained, *_ = entries
    assert (first["sha256"], first["sender"], first["detections"]) == (hashes[0], "lane-3", answers[0]["detections"])
    assert [image["sha256"] for image in unit["images"]] == hashes
    assert ("picture" in answers[2], "picture" in explained) == (True, False)


def test_with_a_full_disk_nothing_is_clear_until_there_is_room(serve, files, log, disk):
    _, client = serve(log=log)
    disk.free = 0
    for response in (client.post("/scan", content=files[1]), post_unit(client, *files[1:])):
        assert (response.status_code, response.json()["decision"]) == (507, "error")
        assert "clear" not in response.text
    assert "would have been alarm" in client.post("/scan", content=files[0]).json()["error"]
    assert (client.get("/ready").status_code, "threatscope_log_up 0.0" in client.get("/metrics").text) == (503, True)
    disk.free = 10_000
    assert client.get("/ready").status_code == 200
    assert client.post("/scan", content=files[1]).json()["decision"] == "clear"


def test_dicos_views_name_their_bag_and_can_be_answered_with_a_report(serve, files, log):
    _, client = serve(log=log)
    pixels = [np.asarray(Image.open(io.BytesIO(content))) for content in files[1:]]
    for bags, decision in ((["7", "7"], "CLEAR"), (["7", "8"], "ALARM")):
        parts = [("file", ("view", by_pydicom(each, PatientID=bag))) for each, bag in zip(pixels, bags, strict=True)]
        response = client.post("/scan/unit", files=parts, headers={"Accept": "application/dicom"})
        (entry,) = find_entries(log.folder, Query(response.headers["X-Decision-Id"]))
        assert (entry["unit"], pydicom.dcmread(io.BytesIO(response.content)).AlarmDecision) == ("7", decision)
    assert entry["reasons"] == ["mixed-views"]
    assert [image["bag"] for image in entry["images"]] == bags
